"""Chained, padded and turned views, against the same steps done one by one."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as F

import patchline
from patchline.processors.geometry import Geometry, Span, View, ViewRule
from patchline.processors.plan import Patches
from tests.helpers import encode, picture

FILL = (9, 130, 250)


@dataclasses.dataclass(frozen=True)
class Chains(ViewRule):
    def views(self, height, width, count):
        padded = View(Geometry(Span.whole(20).padded(32, 5), Span.whole(24).padded(32)), resample="bilinear", fill=FILL)
        halved = View(Geometry.whole(16, 16), padded)
        return (
            View(Geometry.whole(8, 8), halved, region=(2, 4, 12, 10)),
            View(Geometry.whole(8, 16), padded, resample="nearest"),
            View(Geometry.whole(16, 8), region=(0, 3, 30, 20), orientation=6),
        )

    def to_dict(self):
        return {"rule": "chains"}


def resized(image, height, width, resample=Image.Resampling.BICUBIC):
    mode = F.InterpolationMode.NEAREST_EXACT if resample == Image.Resampling.NEAREST else resample
    return F.to_pil_image(F.resize(F.pil_to_tensor(image), [height, width], mode))


def expected_bytes(image):
    padded = Image.new("RGB", (32, 32), FILL)
    padded.paste(resized(image, 20, 24, Image.Resampling.BILINEAR), (0, 5))
    views = (
        resized(resized(padded, 16, 16).crop((4, 2, 14, 14)), 8, 8),
        resized(padded, 8, 16, Image.Resampling.NEAREST),
        resized(image.transpose(Image.Transpose.ROTATE_270).crop((3, 0, 23, 30)), 16, 8),
    )
    return b"".join(view.tobytes() for view in views)


@pytest.fixture
def processor(vit):
    return dataclasses.replace(patchline.load_processor(vit), size_rule=Chains(), patches=Patches(1))


def only_batch(source, processor, device="cpu", **options):
    with patchline.Loader(source, processor, device=device, **options) as loader:
        [batch] = loader
    return batch


def test_each_image_gets_its_chains(processor, kernel_device):
    images = [picture(0, (50, 40)), picture(1, (33, 45))]
    images[1].getexif()[0x0112] = 7
    files = [encode(image, "PNG", exif=image.getexif()) for image in images]
    batch = only_batch([files[0], b"no image", files[1]], processor, kernel_device)
    assert (batch.grid_counts, batch.grids) == ([3, 3], [(8, 8), (8, 16), (16, 8)] * 2)
    assert batch.pixels.cpu().numpy().tobytes() == b"".join(expected_bytes(ImageOps.exif_transpose(x)) for x in images)


def test_a_flip_mirrors_the_image_and_not_its_padding(processor):
    image = picture(0, (50, 40))
    batch = only_batch([image] * 12, processor, augment={"flip": True})
    found = {part.numpy().tobytes() for part in batch.pixels.chunk(12)}
    assert found == {expected_bytes(image), expected_bytes(ImageOps.mirror(image))}


def test_a_crop_keeps_the_layout_and_the_padding(processor):
    batch = only_batch([picture(0, (50, 40))] * 12, processor, augment={"crop": True, "crop_scale": (0.01, 0.5)})
    assert batch.grids == [(8, 8), (8, 16), (16, 8)] * 12
    parts = batch.pixels.view(12, -1, 3)
    assert len(parts.unique(dim=0)) == 12
    assert (parts[:, 64:80] == torch.tensor(FILL)).all()  # the top row of the second view


def test_dali_changes_the_image_before_it_is_padded(processor):
    fn = pytest.importorskip("nvidia.dali.fn")
    images = [picture(seed, (50, 40)) for seed in range(2)]
    batch = only_batch(images, processor, dali_ops=lambda images, random: fn.flip(images, horizontal=0, vertical=1))
    assert np.asarray(batch.pixels).tobytes() == b"".join(expected_bytes(ImageOps.flip(image)) for image in images)
