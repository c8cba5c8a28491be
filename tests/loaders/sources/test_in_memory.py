"""PIL images, arrays, tensors and file objects as the entries of a source."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers.image_utils import load_image

import patchline
from patchline import PatchlineError, Sample
from tests.helpers import (
    assert_same_pixels,
    encode,
    errors_to_transformers,
    jpeg,
    load_all,
    picture,
    processor_folder,
    reasons,
    write_files,
)

PILLOW = {"backend": "pillow", "device": "cpu"}


def as_png(array):
    return encode(Image.fromarray(np.ascontiguousarray(array)), "PNG")


def loaded(content):
    image = Image.open(io.BytesIO(content))
    image.load()
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return jpeg(orientation, exif=exif)


def layouts(convert):
    """Each way to hold an image in an array, and the file with the same pixels."""
    rgb, grey = np.array(picture(1)), np.array(picture(2).convert("L"))
    rgba = np.dstack([rgb, grey])
    arrays = [rgb, rgb.transpose(2, 0, 1).copy(), rgba, rgba.transpose(2, 0, 1), grey, grey[None], grey[..., None]]
    return [*map(convert, arrays), convert(rgb)[5:70:2, 9:]], [*map(as_png, [rgb] * 4 + [grey] * 3 + [rgb[5:70:2, 9:]])]


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_arrays_give_the_pixels_of_a_lossless_file(vit, wrap, convert):
    arrays, files = layouts(convert)
    pixels = load_all(wrap(arrays), vit, **PILLOW)[0]
    assert list(pixels) == list("01234567")
    assert_same_pixels(pixels, load_all(files, vit, **PILLOW)[0])


def test_every_kind_joins_one_batch_with_files(vit, route):
    array = np.asarray(picture(3))
    entries = [jpeg(0), picture(1), io.BytesIO(jpeg(2)), Sample("a", array[::-1], {"n": 1}), encode(picture(4), "PNG")]
    files = [jpeg(0), encode(picture(1), "PNG"), jpeg(2), as_png(array[::-1]), entries[4]]
    pixels, metadata, _ = load_all(entries, vit, **route)
    assert metadata == {"0": {}, "1": {}, "2": {}, "a": {"n": 1}, "4": {}}
    assert_same_pixels(pixels, load_all(files, vit, **route)[0])


@pytest.mark.filterwarnings("ignore:Palette images")  # from `load_image`
@pytest.mark.parametrize("whitens", [False, True])
@pytest.mark.parametrize("wrap", [list, iter])
def test_pil_images_are_compared_with_load_image_and_stay_unchanged(tmp_path, wrap, whitens):
    rgba = Image.merge("RGBA", [*picture(1).split(), picture(2).convert("L")])
    images = [rgba, *(picture(3).convert(mode) for mode in ("L", "1", "P", "CMYK", "YCbCr")), rgba.convert("LA")]
    images += [loaded(turned(6)), loaded(encode(picture(4).convert("P"), "PNG", transparency=3))]
    images += [loaded(encode(rgba.quantize(), "PNG"))]
    before = [dict(image.info) for image in images]
    model = processor_folder(tmp_path, "ViT", size=96, do_convert_rgb=whitens)
    errors, rejects = errors_to_transformers(wrap(images), model, lambda n: load_image(images[int(n)].copy()), **PILLOW)
    assert (len(errors), rejects) == (len(images), {})
    assert max(errors.values()) < 1e-3
    assert [image.info for image in images] == before


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("file_format", ["PNG", "PPM", "TIFF"])
def test_deep_grey_is_scaled_as_its_file_is(vit, wrap, file_format):
    file = encode(Image.fromarray(np.asarray(picture().convert("L")).astype(np.uint16) * 200), file_format)
    assert_same_pixels(load_all(wrap([loaded(file)]), vit, **PILLOW)[0], load_all([file], vit, **PILLOW)[0])


def test_an_image_that_is_only_opened_is_read_as_its_file(tmp_path):
    write_files(tmp_path, {"a.jpg": jpeg(), "b.bmp": encode(picture(), "BMP")})

    def images():
        for name in ("a.jpg", "b.bmp"):
            with Image.open(tmp_path / name) as image:
                yield image
        with Image.open(tmp_path / "a.jpg") as image:
            image.draft("RGB", (60, 45))
            yield image
        with Image.open(tmp_path / "a.jpg") as image:
            pass
        yield image

    file, bitmap, draft, closed = patchline.open_source(images())
    assert (file.image, bitmap.image.size, draft.image.size) == (jpeg(), (90, 120), (45, 60))
    assert closed.reason.startswith("unreadable: the PIL image's file was closed")


def test_file_objects_are_read_whole_and_stay_where_they_were(tmp_path):
    class Response:
        read = io.BytesIO(jpeg()).read

    path, written, closed = write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg", io.BytesIO(), io.BytesIO()
    written.write(jpeg())
    closed.close()
    with open(path, "rb") as binary, open(path) as text:
        encoded = torch.frombuffer(bytearray(jpeg()), dtype=torch.uint8)
        *samples, not_binary, not_open = patchline.open_source([binary, written, Response(), encoded, text, closed])
        assert (binary.tell(), written.tell()) == (0, len(jpeg()))
    assert [sample.image for sample in samples] == [jpeg()] * 4
    assert "'rb'" in not_binary.reason
    assert not_open.reason.startswith("unreadable")


def test_a_generator_may_reuse_its_frame(vit):
    def frames():
        array, tensor, image = np.array(picture()), torch.tensor(np.array(picture())), picture()
        for seed in range(3):
            array[...] = picture(seed)
            tensor.copy_(torch.from_numpy(array))
            image.paste(picture(seed))
            yield from (array, Sample(f"t{seed}", tensor), image)

    expected = load_all([picture(seed) for seed in range(3) for _ in range(3)], vit, **PILLOW)[0]
    assert_same_pixels(load_all(frames(), vit, **PILLOW)[0], expected)


def test_what_would_take_a_guess_is_a_reject(vit):
    doubts = [
        (np.zeros((9, 9, 3), np.float32), "float32 has no known range"),
        (torch.zeros(3, 9, 9, dtype=torch.bfloat16, requires_grad=True), "bfloat16 has no known range"),
        (np.zeros((9, 9), np.uint16), "uint16 has no known range"),
        (Image.new("F", (9, 9)), "mode F has no known range"),
        (np.zeros((3, 9, 4), np.uint8), "could be first or last"),
        (np.zeros((9, 9, 5), np.uint8), "is not one image"),
        (np.zeros((2, 9, 9, 3), np.uint8), "is not one image"),
        (np.zeros((0, 9, 3), np.uint8), "empty"),
        (Image.new("RGB", (0, 9)), "empty"),
        (torch.zeros(9, 9, dtype=torch.uint8, device="meta"), "no plain values"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), "too large"),
        (Image.new("La", (9, 9)), "damaged"),
    ]
    pixels, _, loader = load_all([*(entry for entry, _ in doubts), picture()], vit, **PILLOW)
    assert list(pixels) == [str(len(doubts))]
    assert [words for n, (_, words) in enumerate(doubts) if words not in reasons(loader)[str(n)]] == []


def test_a_stack_is_a_list_and_a_single_image_is_no_source(vit):
    stack = np.stack([picture(0), picture(1)])
    expected = load_all([picture(0), picture(1)], vit, **PILLOW)[0]
    for source in (stack, torch.from_numpy(stack).permute(0, 3, 1, 2)):
        assert_same_pixels(load_all(source, vit, **PILLOW)[0], expected)
    for single in (picture(), stack[0], torch.from_numpy(stack[0]), io.BytesIO(jpeg()), jpeg()):
        with pytest.raises(PatchlineError, match=r"Give one image as \[image\]"):
            patchline.open_source(single)
    assert [item.id for item in patchline.open_source(np.array(["a.jpg", "b.jpg"]))] == ["a.jpg", "b.jpg"]


def test_a_source_or_sample_with_a_method_named_read_is_no_file():
    class Row(Sample):
        read = print

    class Reader:
        read = print

        def __iter__(self):
            yield Row("a", b"image")

    assert [(item.id, item.image) for item in patchline.open_source(Reader())] == [("a", b"image")]


def test_a_token_budget_counts_pixels_as_it_does_files(tmp_path):
    images = [picture(n, (60 + 40 * n, 90)) for n in range(6)]
    model = processor_folder(tmp_path, "Qwen2VL")
    steps = [
        [batch.grids for batch in patchline.Loader(source, model, max_patches=200, **PILLOW)]
        for source in (images, [encode(image, "PNG") for image in images])
    ]
    assert steps[0] == steps[1]
    assert len(steps[0]) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_tensors_on_the_gpu(vit, wrap, target):
    tensors, files = layouts(lambda array: torch.from_numpy(array).cuda())
    expected = load_all([*files, jpeg(), as_png(picture())], vit, device=target)[0]
    assert_same_pixels(load_all(wrap([*tensors, jpeg(), picture()]), vit, device=target)[0], expected)
    copies = pickle.loads(pickle.dumps(list(patchline.open_source(tensors))))
    assert_same_pixels(load_all(copies, vit, device=target)[0], load_all(files, vit, device=target)[0])


@pytest.mark.gpu
def test_a_tensor_is_read_only_once_its_stream_has_filled_it(vit):
    pictures = [torch.from_numpy(np.array(picture(seed))).cuda() for seed in range(6)]
    frame, busy = torch.zeros_like(pictures[0]), torch.ones(8192, 8192, device="cuda")
    expected = load_all(pictures, vit, device="cuda")[0]

    def frames():
        for tensor in pictures:
            torch.mm(busy, busy)
            yield frame.copy_(tensor)

    assert_same_pixels(load_all(frames(), vit, device="cuda", batch_size=2)[0], expected)


@pytest.mark.parametrize(("kind", "stored", "changed"), [("JPEG", 6, 1), ("JPEG", None, 6), ("PNG", 6, 1)])
def test_an_orientation_that_was_changed_before_loading(vit, kind, stored, changed):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = stored
    content = encode(picture(0), kind, **({"exif": exif} if stored else {}))
    untouched, ours, theirs = (Image.open(io.BytesIO(content)) for _ in range(3))
    for image in (ours, theirs):
        image.getexif()[ExifTags.Base.Orientation] = changed
    assert [sample.image for sample in patchline.open_source([untouched])] == [content]
    expected = np.asarray(load_image(theirs))
    assert_same_pixels(load_all([ours], vit, **PILLOW)[0], load_all([expected], vit, **PILLOW)[0])


def test_a_dict_of_images_is_not_read_as_its_keys():
    for source in ({"a.jpg": picture(0)}, {"label": [1], "image": [picture(0)]}):
        with pytest.raises(PatchlineError, match="a dict that holds images"):
            patchline.open_source(source)
    assert [sample.id for sample in patchline.open_source({"a.jpg": 3})] == ["a.jpg"]


def test_metadata_that_is_no_mapping():
    assert [x.metadata for x in patchline.open_source([Sample("a", jpeg(), [("label", 3)])])] == [{"label": 3}]
    for metadata in (3, "cat"):
        with pytest.raises(PatchlineError, match="as its metadata: give a dict"):
            patchline.open_source([Sample("a", jpeg(), metadata)])
