"""Calling a processor or an encoder on images, against transformers on the same arguments."""

import contextlib
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image

import patchline
from patchline import PatchlineError
from patchline.configs.job import LoaderConfig
from patchline.loaders.call import direct, routes, staged
from patchline.loaders.decode.dali.driver import NvjpegHandle
from patchline.loaders.pixels import Pixels
from patchline.processors.families import FAMILIES
from tests.helpers import PHOTOS, encode, jpeg, picture

SMALL = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}


@pytest.fixture(scope="module")
def clip():
    theirs = transformers.CLIPImageProcessor(**SMALL)
    return patchline.load_processor(theirs), theirs


def assert_same(ours, theirs, atol=1e-5):
    assert isinstance(ours, transformers.BatchFeature)
    torch.testing.assert_close(dict(ours), dict(theirs), atol=atol, rtol=0, check_device=False)


def skip_without_a_hardware_decoder():
    with contextlib.closing(NvjpegHandle(torch.device("cuda", 0))) as handle:
        if not handle.engines():
            pytest.skip("this GPU has no hardware JPEG decoder")


def test_every_kind_of_image(clip, device, tmp_path):
    ours, theirs = clip
    image = picture(1)
    png = encode(image, "PNG")
    (tmp_path / "a.png").write_bytes(png)
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    kinds = [image, np.array(image), tensor, tensor.to(device), png, io.BytesIO(png), tmp_path / "a.png"]
    kinds += [str(tmp_path / "a.png"), Image.open(tmp_path / "a.png")]
    for one in kinds:
        assert_same(ours(one, return_tensors="pt"), theirs(image, return_tensors="pt"))
    inputs = ours(kinds, return_tensors="pt", device=device)
    assert inputs.pixel_values.device.type == device
    assert_same(inputs, theirs([image] * len(kinds), return_tensors="pt"))
    stack = torch.stack([tensor, tensor.flip(1)])
    assert_same(ours(stack, return_tensors="pt"), theirs(stack, return_tensors="pt"))


def test_jpeg_files(clip, device):
    ours, theirs = clip
    inputs = ours(PHOTOS, return_tensors="pt", device=device, dtype=torch.bfloat16)
    assert inputs.pixel_values.dtype == torch.bfloat16
    assert_same(inputs.to(torch.float32), theirs(list(map(str, PHOTOS)), return_tensors="pt"), atol=0.03)


@pytest.mark.parametrize("return_tensors", [None, "np"])
def test_other_return_types(clip, return_tensors):
    ours, theirs = (processor([picture(0), picture(1)], return_tensors=return_tensors) for processor in clip)
    assert type(ours.pixel_values) is type(theirs.pixel_values)
    assert_same(ours, theirs)


def test_a_file_is_turned_upright_and_a_pil_image_is_taken_as_it_is(clip):
    ours, theirs = clip
    tags = Image.Exif()
    tags[274] = 6
    turned = jpeg(exif=tags)
    upright = theirs(load_image(Image.open(io.BytesIO(turned))), return_tensors="pt")
    assert_same(ours(turned, return_tensors="pt"), upright)
    clear = picture(2).convert("RGBA")
    clear.putalpha(picture(3).convert("L"))
    for image in (Image.open(io.BytesIO(turned)), Image.open(io.BytesIO(turned)).convert("RGB"), clear):
        assert_same(ours(image, return_tensors="pt"), theirs(image, return_tensors="pt"))


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.kind != "images"])
def test_lists_are_grouped_into_samples_as_in_transformers(family):
    theirs = getattr(transformers, f"{family}ImageProcessor")()
    processor = patchline.load_processor(theirs)
    counts = []
    with pytest.MonkeyPatch.context() as patch:  # The grouping shows without a pixel being resized.
        patch.setattr(routes, "_load", lambda _, samples, device: counts.append(len(samples)) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            processor([PHOTOS[0]] * 2, return_tensors="pt")
    structure = theirs._prepare_images_structure([picture(0), picture(1)])
    assert not processor.is_native or counts == [len(structure)]


def test_nested_lists():
    theirs = transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    ours, images = patchline.load_processor(theirs), [picture(0), picture(1, (50, 140)), picture(2)]
    for given in (images[0], images, [images[:2], images[2:]]):
        assert_same(ours(given, return_tensors="pt"), theirs(given, return_tensors="pt"), atol=0.02)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("CLIP", {"do_normalize": False, "crop_size": {"height": 200, "width": 300}}),
        ("CLIP", {"resample": Image.Resampling.BILINEAR, "image_mean": (0.1, 0.2, 0.3)}),
        ("CLIP", {"do_rescale": False, "do_normalize": False}),
        ("CLIP", {"input_data_format": "channels_first"}),
        ("Qwen2VL", {"min_pixels": 56 * 56, "max_pixels": 56 * 56}),
        (
            "Detr",
            {"annotations": {"image_id": 1, "annotations": [{"bbox": [1, 2, 9, 9], "category_id": 3, "area": 1}]}},
        ),
        ("Pix2Struct", {"max_patches": 16}),
    ],
)
def test_keywords_mean_what_they_do_in_transformers(family, options):
    theirs = getattr(transformers, f"{family}ImageProcessor")()
    ours, image = patchline.load_processor(theirs), picture(0, (200, 60))
    assert_same(
        ours(encode(image, "PNG"), return_tensors="pt", **options), theirs(image, return_tensors="pt", **options)
    )
    assert_same(ours(image, return_tensors="pt"), theirs(image, return_tensors="pt"))


def test_a_size_in_a_call_replaces_the_whole_size():
    theirs = transformers.CLIPImageProcessor(size={"shortest_edge": 40, "longest_edge": 50}, crop_size=32)
    options = {"size": {"shortest_edge": 36}, "return_tensors": "pt"}
    wide = picture(1, (200, 60))
    assert_same(patchline.load_processor(theirs)(wide, **options), theirs(wide, **options))


def test_floats_go_to_transformers(clip):
    floats = torch.rand(2, 3, 50, 60, generator=torch.Generator().manual_seed(0))
    assert_same(*(processor(floats, do_rescale=False, return_tensors="pt") for processor in clip))


@pytest.mark.parametrize("family", ["CLIP", "Pix2Struct"])
@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([PHOTOS[0], "no/such.jpg"], {}, "no/such.jpg: not found"),
        ([[PHOTOS[0]], [PHOTOS[1], jpeg()[:900]]], {}, r"images\[1\]\[1\]: truncated"),
        (b"\0\0\0\x18ftypisom" + bytes(40), {}, "it is a video. A call takes only images"),
        (b"<html>", {}, "images: not an image"),
        ([PHOTOS[0], None], {}, r"images\[1\] is a NoneType"),
        ([], {}, "no image"),
        (PHOTOS[0], {"sise": 3}, "sise"),
        (PHOTOS[0], {"return_tensors": "tf"}, "return_tensors is 'tf'"),
        (PHOTOS[0], {"dtype": torch.int8}, "dtype is"),
    ],
)
def test_mistakes(family, images, options, message):
    processor = patchline.load_processor({"image_processor_type": f"{family}ImageProcessor"})
    with pytest.raises(PatchlineError, match=message):
        processor(images, **options)


@pytest.mark.parametrize("family", ["CLIP", "Detr", "Qwen2VL", "LlavaOnevision", "Llava", "Owlv2"])
def test_the_direct_route_gives_what_the_stages_give(family, device, monkeypatch):
    small = {"Detr": {"size": {"shortest_edge": 40, "longest_edge": 60}}, "Owlv2": {"size": 48}}.get(family, {})
    processor = patchline.load_processor({"image_processor_type": f"{family}ImageProcessor"}, **small)
    turn = Image.Exif()
    turn[274] = 6
    images = [jpeg(exif=turn), picture(2, (30, 90)), jpeg(4, (77, 131), subsampling=0), np.array(picture(3))]
    images += [encode(picture(5).convert("L")), jpeg(6, (101, 67), subsampling=1), PHOTOS[0]]
    images += [torch.from_numpy(np.array(picture(7))).to(device).permute(2, 0, 1).contiguous()]
    if device == "cpu":
        images.append(encode(picture(1).convert("LA"), "PNG"))
    else:
        skip_without_a_hardware_decoder()
    with monkeypatch.context() as patch:
        patch.delattr(routes, "load_in_stages")
        directly = processor(images, return_tensors="pt", device=device)
    monkeypatch.setattr(routes, "load_directly", lambda *_: None)
    assert_same(directly, processor(images, return_tensors="pt", device=device), atol=0)


@pytest.mark.parametrize(("count", "is_direct"), [(1, True), (3, False)])
def test_a_call_whose_views_are_too_large_for_one_launch_is_left_to_the_stages(clip, count, is_direct, monkeypatch):
    monkeypatch.setattr(direct, "_LIMITS", LoaderConfig(max_batch_pixels=2 * 32 * 32))
    monkeypatch.setattr(direct, "_one_by_one", direct._all_at_once)
    samples = [patchline.Sample(str(index), Pixels(picture(index, (8, 8)))) for index in range(count)]
    assert (direct.load_directly(clip[0], samples, torch.device("cpu")) is not None) == is_direct


def test_other_peoples_files_give_the_same_on_both_routes(clip, device, outside_data, monkeypatch):
    def outcome(file):
        try:
            return clip[0](file, return_tensors="pt", device=device).pixel_values.cpu().numpy().tobytes()
        except PatchlineError as error:
            return str(error)

    files = sorted(path for path in outside_data.glob("images/**/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    directly = list(map(outcome, files))
    monkeypatch.setattr(routes, "load_directly", lambda *_: None)
    assert files
    assert [file.name for file, first in zip(files, directly, strict=True) if outcome(file) != first] == []


@pytest.mark.gpu
def test_calls_on_several_streams_beside_queued_work_keep_their_own_pixels(clip, monkeypatch):
    skip_without_a_hardware_decoder()
    monkeypatch.delattr(routes, "load_in_stages")
    files = [jpeg(seed, (400 + 8 * seed, 300)) for seed in range(24)]

    def pixels(some):
        return clip[0](some, return_tensors="pt", device="cuda").pixel_values

    def on_a_busy_stream(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            busy = torch.ones(4096, 4096, device="cuda")
            results = []
            for at in range(first, len(files), 4):
                busy = busy @ busy
                results.append(pixels(files[first : at + 1]))
            return [result.cpu() for result in results]

    expected = torch.cat([pixels(file).cpu() for file in files])
    with ThreadPoolExecutor(4) as threads:
        for first, results in enumerate(threads.map(on_a_busy_stream, range(4))):
            assert all(result.equal(expected[first : first + len(result)]) for result in results)


def test_a_class_that_does_not_convert_to_rgb_keeps_a_grey_images_one_channel():
    theirs = transformers.ViTImageProcessor(do_convert_rgb=False, image_mean=0.5, image_std=0.5)
    grey = picture(0).convert("L")
    assert_same(patchline.load_processor(theirs)(grey, return_tensors="pt"), theirs(grey, return_tensors="pt"))


def test_deep_and_ambiguous_images_are_read_as_in_transformers(clip):
    ours, theirs = clip
    ramp = np.arange(60 * 80).reshape(60, 80)
    deep = [Image.fromarray(ramp.astype(dtype)) for dtype in (np.uint16, np.int32, np.float32)]
    for image in [*deep, np.array(picture(0, (90, 3)))]:
        assert_same(ours(image, return_tensors="pt"), theirs(image, return_tensors="pt"))


def test_pan_and_scan_has_its_limits_where_transformers_does_the_work():
    processor = patchline.load_processor(transformers.Gemma3ImageProcessor(), do_pan_and_scan=True)
    wide = picture(0, (600, 260))
    assert_same(processor(np.float32(wide), return_tensors="pt"), processor(wide, return_tensors="pt"), atol=0.1)


@pytest.mark.parametrize("family", ["Pix2Struct", "Fuyu"])
def test_a_dtype_casts_only_the_pixels(family):
    processor = patchline.load_processor({"image_processor_type": f"{family}ImageProcessor"})
    inputs = processor(picture(0), return_tensors="pt", dtype=torch.bfloat16)
    cast = [key for key, value in inputs.items() if getattr(value, "dtype", None) == torch.bfloat16]
    assert cast == [{"Pix2Struct": "flattened_patches", "Fuyu": "images"}[family]]


def test_writing_to_the_tensors_of_a_class_that_is_not_native_leaves_the_batch_as_it_was():
    processor = patchline.load_processor({"image_processor_type": "Pix2StructImageProcessor"}, max_patches=16)
    [batch] = patchline.Loader([picture(0)], processor, device="cpu")
    batch.to_hf()["flattened_patches"].zero_()
    assert batch.to_hf()["flattened_patches"].any()


def test_segmentation_maps_may_follow_the_images():
    theirs = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    arguments = picture(0), picture(1).convert("L")
    assert_same(
        patchline.load_processor(theirs)(*arguments, return_tensors="pt"), theirs(*arguments, return_tensors="pt")
    )


def test_a_processor_has_the_settings_and_methods_of_its_class(clip, tmp_path):
    ours, theirs = clip
    assert (ours.size["shortest_edge"], ours.crop_size.height) == (40, 32)
    assert ours.image_mean == theirs.image_mean
    assert_same(ours.preprocess(picture(0), return_tensors="pt"), theirs(picture(0), return_tensors="pt"))
    ours.save_pretrained(tmp_path)
    assert patchline.load_processor(tmp_path) == ours
    with pytest.raises(PatchlineError, match="cannot be changed"):
        ours.size["shortest_edge"] = 50
    with pytest.raises(AttributeError, match=r"load_processor\(processor, do_resize="):
        ours.do_resize = False
    with pytest.raises(AttributeError, match="sise"):
        _ = ours.sise


def test_threads_share_a_processor_and_its_decoders(clip, device, monkeypatch):
    monkeypatch.setattr(routes, "load_directly", lambda *_: None)
    ours, _ = clip
    files = [jpeg(seed) for seed in range(24)]

    def pixels(file):
        return ours(file, return_tensors="pt", device=device).pixel_values

    expected = list(map(pixels, files))
    opened = staged._open_stages.cache_info().misses
    with ThreadPoolExecutor(6) as threads:
        assert all(map(torch.equal, threads.map(pixels, files), expected))
    assert pickle.loads(pickle.dumps(ours))(files[0], return_tensors="pt", device=device).pixel_values.equal(
        expected[0]
    )
    assert staged._open_stages.cache_info().misses == opened
    assert "patchline-decode" not in [thread.name for thread in threading.enumerate()]


def test_a_used_processor_works_in_the_workers_of_a_data_loader(clip):
    ours, _ = clip
    files = [jpeg(seed) for seed in range(4)]
    expected = ours(files, return_tensors="pt").pixel_values
    loader = torch.utils.data.DataLoader(
        files, 2, num_workers=1, timeout=60, collate_fn=lambda some: ours(some, return_tensors="pt").pixel_values
    )
    assert torch.equal(torch.cat(list(loader)), expected)


def test_an_encoder_takes_the_same_inputs(tiny_vit, device):
    encoder = patchline.load_encoder(tiny_vit, device=device, dtype="float32", normalize=False)
    assert isinstance(encoder, patchline.Encoder)
    assert isinstance(encoder.processor, patchline.Processor)
    with patchline.Loader(PHOTOS, encoder.processor, device=device) as loader:
        [expected] = map(encoder, loader)
    close = {"atol": 0.01, "rtol": 0}  # The loader decodes with DALI.
    torch.testing.assert_close(encoder(PHOTOS), expected, **close)
    torch.testing.assert_close(encoder(Image.open(PHOTOS[1])), expected[1:2], **close)
    torch.testing.assert_close(encoder([PHOTOS[:2], PHOTOS[2:]]), expected.unflatten(0, (2, 2)).mean(1), **close)
    with pytest.raises(PatchlineError, match=r"images\[1\]: empty"):
        encoder([PHOTOS[0], b""])
