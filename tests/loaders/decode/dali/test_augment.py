import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import patchline
from patchline import PatchlineError, Sample
from patchline.configs.job import AugmentConfig
from patchline.loaders import draws
from tests.helpers import encode, jpeg, load_all, picture, processor_folder

FILES = [Sample(f"f{n}", encode(picture(n, (160, 120)), "PNG" if n % 5 == 0 else "JPEG")) for n in range(40)]
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}


@pytest.fixture
def dali(device):
    pytest.importorskip("nvidia.dali")
    return {"backend": "dali", "device": device}


def drawn(ids, size, canvas, seed=0):
    """For each id in epoch 0, the crop's top, left, height and width, and whether it is mirrored."""
    numbers = draws.draw_numbers(seed, 0, ids)
    sizes, canvases = (np.tile(pair, (len(numbers), 1)) for pair in (size, canvas))
    boxes = np.hstack(draws.crops(AugmentConfig(crop=True), numbers, sizes, canvases))
    return list(zip(map(tuple, boxes.tolist()), draws.flips(numbers).tolist(), strict=True))


def turned(orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return jpeg(orientation, (333, 201), exif=exif, **options)


@pytest.mark.parametrize("family", ["ViT", "CLIP"])
def test_a_crop_is_pillows_crop_of_the_upright_photo(tmp_path, route, family):
    files = [*map(turned, range(1, 9)), jpeg(0, (501, 333)), jpeg(1, (300, 400), progressive=True), FILES[0].image]
    model = processor_folder(tmp_path, family, size=96, crop_size=96, resample=3)
    augment = {"crop": True, "flip": True}
    pixels, _, _ = load_all(files, model, augment=augment, seed=3, **route)
    flips = set()
    for index, data in enumerate(files):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        (((top, left, height, width), flip),) = drawn([str(index)], image.size[::-1], (96, 96), seed=3)
        expected = image.crop((left, top, left + width, top + height)).resize((96, 96), Image.Resampling.BICUBIC)
        expected = np.asarray(ImageOps.mirror(expected) if flip else expected).transpose(2, 0, 1)
        assert np.abs(pixels[str(index)][0].numpy().astype(int) - expected).mean() < 0.5
        flips.add(flip)
    assert flips == {False, True}


def test_a_saved_state_resumes_with_the_crops_that_its_release_drew():
    assert drawn(["a.jpg", "b.jpg", "c.jpg"], (375, 500), (224, 224)) == [
        ((110, 7, 230, 220), False),
        ((20, 19, 342, 451), False),
        ((7, 44, 346, 368), False),
    ]


@pytest.mark.parametrize("size", [(300, 400), (40, 2000)])
def test_crops_are_distributed_as_torchvisions(size):
    crop = pytest.importorskip("torchvision.transforms").RandomResizedCrop
    torch.manual_seed(0)
    theirs = np.array([crop.get_params(torch.empty(1, *size), [0.08, 1], [3 / 4, 4 / 3]) for _ in range(3000)])
    ours = np.array([box for box, _ in drawn(map(str, range(3000)), size, (8, 8))])
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) / (size * 2) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quantiles, atol=0.03)


@pytest.mark.parametrize("extra", [JITTER, {"policy": "randaugment"}, {"policy": "trivialaugment"}])
def test_augmentation_depends_on_seed_epoch_and_sample_alone(vit, dali, extra):
    def pixels(source=FILES, epoch=0, augment=extra, **options):
        with patchline.Loader(source, vit, augment={"crop": True, "flip": True} | augment, **dali | options) as loader:
            loader.set_epoch(epoch)
            return {id_: image for batch in loader for id_, image in zip(batch.ids, batch.pixels.cpu(), strict=True)}

    def differing(other):
        return sum(not torch.equal(image, first[id_]) for id_, image in other.items())

    first = pixels()
    assert differing(pixels(FILES[::-1], batch_size=7, threads=1, shuffle=True, rank=1, world_size=2)) == 0
    assert differing(pixels(epoch=1)) == differing(pixels(seed=1)) == len(FILES)
    assert differing(pixels(augment={})) > 0.7 * len(FILES)


@pytest.mark.parametrize("policy", ["randaugment", "trivialaugment"])
def test_a_policy_prints_nothing(vit, capfd, recwarn, policy):
    pytest.importorskip("nvidia.dali")
    assert len(load_all(FILES, vit, backend="dali", augment={"policy": policy})[0]) == len(FILES)
    assert [str(warning.message) for warning in recwarn] == []
    assert capfd.readouterr() == ("", "")


def test_brightness_stays_in_its_range(vit, dali):
    grey = encode(Image.new("RGB", (96, 96), (100, 100, 100)))
    pixels, _, _ = load_all([grey] * 64, vit, augment={"brightness": 0.5}, **dali)
    levels = torch.cat(list(pixels.values())).flatten(1)
    assert torch.equal(levels.amin(1), levels.amax(1))
    assert 50 <= levels.min() < 60 < 140 < levels.max() <= 150


def test_native_resolution_keeps_its_grids(tmp_path, dali):
    model, files = processor_folder(tmp_path, "Siglip2"), [jpeg(n, (100 + 40 * n, 200)) for n in range(6)]
    augment = {"crop": True, "flip": True, "policy": "randaugment"} | JITTER
    (plain,), (augmented,) = (patchline.Loader(files, model, augment=a, **dali) for a in (None, augment))
    assert plain.grids == augmented.grids
    assert not torch.equal(plain.pixels, augmented.pixels)


@pytest.mark.parametrize("augment", [None, {"policy": "trivialaugment"}])
def test_a_users_own_operations(vit, dali, augment):
    from nvidia.dali import fn, types

    def mirror_some(images, random):
        return fn.flip(images, horizontal=fn.cast(random[0] < 0.5, dtype=types.INT32))

    plain, _, _ = load_all(FILES, vit, augment=augment, **dali)
    changed, _, _ = load_all(FILES, vit, augment=augment, dali_ops=mirror_some, **dali)
    mirrored = [id_ for id_ in plain if not torch.equal(changed[id_], plain[id_])]
    assert 10 < len(mirrored) < 30
    assert all(torch.equal(changed[id_], plain[id_].flip(-1)) for id_ in mirrored)
    again, _, _ = load_all(FILES, vit, augment=augment, dali_ops=mirror_some, batch_size=3, **dali)
    assert all(itertools.starmap(torch.equal, zip(again.values(), changed.values(), strict=True)))


def test_operations_that_change_the_shape_or_type_are_refused(vit, dali):
    from nvidia.dali import fn

    for ops in (lambda images, random: fn.resize(images, size=[128, 128]), lambda images, random: images * 0.5):
        with pytest.raises(PatchlineError, match="dali_ops must return uint8"):
            load_all(FILES, vit, dali_ops=ops, **dali)
    for ops in (7, lambda images, random: None):
        with pytest.raises(PatchlineError, match=r"dali_ops (is 7|returned None)"):
            load_all(FILES, vit, dali_ops=ops, **dali)


def test_what_pillow_cannot_do_is_refused(vit):
    with pytest.raises(PatchlineError, match="need the backend dali"):
        patchline.Loader(FILES, vit, backend="pillow", augment=JITTER)
    with pytest.raises(PatchlineError, match=r"did you mean loader\.augment\.flip"):
        patchline.Loader(FILES, vit, augment={"hflip": True})


@pytest.mark.parametrize(
    ("augment", "name", "arguments"),
    [
        ({"grayscale": 0.5}, "rgb_to_grayscale", [3]),
        ({"blur": 0.5, "blur_sigma": (1.5, 1.5)}, "gaussian_blur", [11, 1.5]),
        ({"solarize": 0.5}, "solarize", [0.5]),
        ({"brightness": 0.9, "jitter_probability": 0.5}, None, []),
    ],
)
def test_a_share_of_the_images_changes_as_in_torchvision_and_the_rest_not_at_all(vit, dali, augment, name, arguments):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    [plain], [augmented] = (patchline.Loader(FILES, vit, augment=x, **dali) for x in (None, augment))
    is_changed = (plain.pixels != augmented.pixels).flatten(1).any(1)
    assert 10 < is_changed.sum() < 30
    if name:
        # On uint8, torchvision's grey is rounded down.
        expected = 255 * getattr(functional, name)(plain.pixels[is_changed] / 255, *arguments)
        assert (augmented.pixels[is_changed].int() - expected).abs().round().max() <= 1
