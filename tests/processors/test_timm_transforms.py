"""timm's and open_clip's transforms as plans, against the libraries' own."""

import json

import pytest
import torch

import patchline
from patchline import PatchlineError
from tests.helpers import encode, errors_to_transformers, picture, write_files

# Their crops start on whole pixels, and on halves that round down and up.
PICTURES = {f"{width}x{height}.png": picture(width, (width, height)) for width, height in
            [(100, 100), (103, 90), (90, 105), (107, 90), (90, 109), (40, 31), (300, 61)]}  # fmt: skip
TIMM = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 64, 64], "crop_pct": 0.9}}
OPEN_CLIP = {"model_cfg": {"vision_cfg": {"image_size": 64}}}


def folder_of(folder, config):
    return write_files(
        folder, {"config.json" if "architecture" in config else "open_clip_config.json": json.dumps(config)}
    )


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (TIMM, {}),
        (TIMM, {"crop_mode": "squash", "interpolation": "bilinear"}),
        (TIMM, {"input_size": [3, 48, 64], "mean": [0.1, 0.2, 0.3]}),
        (TIMM, {"crop_pct": 1.15}),
        (OPEN_CLIP, {}),
        (OPEN_CLIP, {"size": [48, 64]}),
        (OPEN_CLIP, {"resize_mode": "squash", "std": [0.5, 0.5, 0.5]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_pixels_are_the_librarys(tmp_path, route, config, overrides):
    write_files(tmp_path / "images", {name: encode(image, "PNG") for name, image in PICTURES.items()})
    model = folder_of(tmp_path / "model", config)
    errors, _ = errors_to_transformers(tmp_path / "images", model, PICTURES.get, overrides, **route)
    assert errors.keys() == PICTURES.keys()
    assert max(errors.values()) < 0.05


def test_the_stored_form_says_how_crops_round(tmp_path):
    processor = patchline.load_processor(folder_of(tmp_path, TIMM), input_size=[3, 45, 90])
    assert processor.to_dict()["size"] == {"rule": "cover", "height": 50, "width": 100}
    assert processor.to_dict()["crops"] == [{"height": 45, "width": 90, "rounding": "to_even"}]


def test_the_input_norm(tmp_path):
    norm = patchline.load_input_norm(folder_of(tmp_path, TIMM), mean=0.5, std=0.25)
    torch.testing.assert_close(norm(torch.full((1, 3, 1, 1), 255, dtype=torch.uint8)), torch.full((1, 3, 1, 1), 2.0))


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (TIMM, {"crop_mode": "border"}, "crop_mode is 'border', which is not implemented"),
        (TIMM, {"input_size": [1, 64, 64]}, "must be three channels"),
        (TIMM, {"crop_pct": 0}, "must be a fraction"),
        (TIMM, {"interpolation": "random"}, "must be one of bilinear"),
        (TIMM, {"size": 64}, "size is not a setting of timm's transform.*input_size"),
        (TIMM, {"mean": [0, 1]}, "one value or three"),
        (OPEN_CLIP, {"resize_mode": "longest"}, "resize_mode is 'longest', which is not implemented"),
        ({"model_cfg": {"audio_cfg": {}}}, {}, "is not that of an image model"),
    ],
)
def test_refusals(tmp_path, config, overrides, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.load_processor(folder_of(tmp_path, config), **overrides)
