"""The resize kernels against the reference, and the reference against Pillow's turns, crops and flips."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from patchline import ops
from patchline.ops import _resize_views
from patchline.ops._resize_views import resize_views
from patchline.ops._views import VIEW, ViewLayout, upright_sizes, whole_views
from tests.helpers import picture

PLAIN = ViewLayout(channels_first=False)
LAYOUTS = [PLAIN, ViewLayout(True), ViewLayout(False, 4), ViewLayout(True, 3, 2)]


def random_views(seed, count, largest, device, fills):
    """Views of noise in two buffers, turned, cropped, shrunk, enlarged, padded and flipped at random."""
    generator = np.random.default_rng(seed)
    views = whole_views(generator.integers(1, largest, (count, 2)))
    length = int(3 * views["stored"].prod(1).sum())
    buffers = [torch.from_numpy(generator.integers(0, 256, length, np.uint8)).to(device) for _ in range(2)]
    views["buffer"] = generator.integers(0, 2, count)
    views["flip"] = generator.integers(0, 2, count)
    views["orientation"] = np.arange(count) % 8 + 1
    upright = upright_sizes(views["stored"], views["orientation"])
    views["size"] = generator.integers(1, upright + 1)
    views["corner"] = generator.integers(0, upright - views["size"] + 1)
    views["canvas"] = 12 * generator.integers(1, largest // 24 + 1, (count, 2))
    views["length"] = views["canvas"] - generator.integers(0, 3, (count, 2))
    views["offset"] = generator.integers(0, views["canvas"] - views["length"] + 1)
    views["start"] = generator.integers(0, 4, (count, 2))
    views["resized"] = views["start"] + views["length"] + generator.integers(0, 4, (count, 2))
    views["fill"] = generator.integers(0, 2**24, count) if fills else 0
    return buffers, views


def differences(device, *options, fills=False):
    buffers, views = random_views(0, *((8, 60) if device == "cpu" else (200, 1200)), device, fills)
    ours = resize_views(buffers, views, *options)
    assert ops.last_backend("resize_views") == "triton"
    return (ours.int() - _resize_views.reference(buffers, views, *options).int()).abs().float()


@pytest.mark.parametrize(
    ("resample", "layout"), [("nearest", PLAIN), ("bilinear", PLAIN), *(("bicubic", x) for x in LAYOUTS)], ids=str
)
def test_the_kernels_give_torchs_pixels_exactly(kernel_device, resample, layout):
    assert differences(kernel_device, resample, False, layout).max() == 0


@pytest.mark.parametrize(
    ("resample", "in_float"),
    [("lanczos", False), ("bilinear", True), ("bicubic", True), ("linear", True), ("gaussian", True)],
)
def test_other_arithmetic_differs_only_in_rounding(kernel_device, resample, in_float):
    """The reference takes Lanczos from Pillow, whose weights have more bits, and rounds float halves to even."""
    found = differences(kernel_device, resample, in_float, PLAIN)
    assert found.max() <= 2
    assert found.mean() < 0.02


@pytest.mark.parametrize(("resample", "in_float"), [("bicubic", False), ("nearest", True)])
def test_padding_has_its_views_colour(kernel_device, resample, in_float):
    assert differences(kernel_device, resample, in_float, LAYOUTS[-1], fills=True).max() == 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_two_views_of_one_turned_image(kernel_device, orientation):
    image = picture(0, (30, 20))
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    views = np.zeros(2, VIEW)
    views["stored"], views["orientation"], views["flip"] = (20, 30), orientation, (0, 1)
    views["corner"] = (0, 0), (3, 5)
    for field in ("size", "resized", "length", "canvas"):
        views[field] = upright.size[::-1], (7, 9)
    buffer = torch.from_numpy(np.array(image).ravel()).to(kernel_device)
    expected = upright.tobytes() + upright.crop((5, 3, 14, 10)).transpose(Image.Transpose.FLIP_LEFT_RIGHT).tobytes()
    for function in (resize_views, _resize_views.reference):
        assert function([buffer], views, "bicubic", False, PLAIN).cpu().numpy().tobytes() == expected
