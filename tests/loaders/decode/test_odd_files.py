"""Transparent colours, damage that costs no pixel, and rare formats."""

import io
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import EpsImagePlugin, Image, ImageFile
from transformers.image_transforms import convert_to_rgb
from transformers.image_utils import load_image

from patchline import Sample
from tests.helpers import (
    bad_files,
    encode,
    errors_to_transformers,
    jpeg,
    load_all,
    picture,
    processor_folder,
    reasons,
    write_files,
)
from tests.loaders.chunks import png_chunk


def samples(files):
    return [Sample(*file) for file in files.items()]


def with_black_transparent(image):
    """The image, which is black and white, in each kind of file that can declare one colour transparent."""
    palette = image.convert("RGB").convert("P")
    rgb = encode(image.convert("RGB"), "PNG")
    files = {mode: encode(image.convert(mode), "PNG", transparency=0) for mode in ("1", "L")}
    files["RGB"] = encode(image.convert("RGB"), "PNG", transparency=(0, 0, 0))
    files["after the pixels"] = rgb[:-12] + png_chunk(b"tRNS", bytes(6)) + rgb[-12:]
    return files | {f"palette {name}": encode(palette, name, transparency=0) for name in ("PNG", "GIF")}


@pytest.mark.parametrize("converts", [True, False])
def test_a_transparent_colour_is_white_only_where_the_processor_converts(tmp_path, converts):
    files = with_black_transparent(Image.new("L", (1, 1)))
    pixels, *_ = load_all(
        samples(files), processor_folder(tmp_path, "CLIP", size=8, crop_size=8, do_convert_rgb=converts)
    )
    assert {name: image.unique().tolist() for name, image in pixels.items()} == {x: [255 * converts] for x in files}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("family", ["CLIP", "Qwen2VL", "Gemma4", "ViT"])
def test_transparency_is_treated_as_transformers_treats_it(tmp_path, family):
    if not np.asarray(convert_to_rgb(Image.new("RGBA", (1, 1)))).all():
        pytest.skip("this transformers does not composite transparent pixels")
    photo = picture(size=(56, 56))
    palette = photo.quantize(4)
    files = with_black_transparent(photo.convert("1").convert("L"))
    files |= {f"coloured {name}": encode(palette, name, transparency=2) for name in ("PNG", "GIF")}
    files["palette of alphas"] = encode(palette, "PNG", transparency=b"\0\x80\xff\0")
    photo.putalpha(photo.convert("L"))
    files |= {f"alpha {name}": encode(photo, name) for name in ("PNG", "WEBP")}
    model = processor_folder(tmp_path, family, **({"max_soft_tokens": 70} if family == "Gemma4" else {}))
    errors, _ = errors_to_transformers(
        samples(files), model, lambda name: load_image(Image.open(io.BytesIO(files[name]))), device="cpu"
    )
    assert [name for name in files if errors[name] > 0.5] == []


def test_a_png_needs_nothing_after_its_pixels(vit):
    whole = encode(picture(), "PNG")
    bad_text = png_chunk(b"tEXt", b"Comment\0hello")[:-4] + bytes(4)
    pixels, *_ = load_all([whole, whole[:-12], whole[:-12] + bad_text + whole[-12:]], vit, strict=True)
    assert all(torch.equal(pixels[name], pixels["0"]) for name in "12")


@pytest.fixture(params=[False, True], ids=["default", "LOAD_TRUNCATED_IMAGES"])
def in_threads(request, monkeypatch):
    """Pillow decodes in this process, with and without a setting that other libraries often turn on."""
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


KINDS = [{}, {"subsampling": 0, "quality": 95}, {"restart_marker_blocks": 2}, {"optimize": True, "quality": 20}]
MARKERS = [b"\xff" + bytes([marker]) for marker in (0x01, 0x42, 0xC0, 0xC4, 0xD0, 0xD3, 0xD8, 0xDA, 0xE1, 0xFE)]


def test_a_complete_jpeg_needs_no_end_marker(vit, in_threads):
    tails = [bytes(36), bytes(5000), b"x" * 36, *(random.Random(seed).randbytes(36) for seed in range(12))]
    tails += [marker + rest for marker in MARKERS for rest in (b"", b"\0\4ab", bytes(34), b"\x7f" * 34)]
    for seed, options in enumerate(KINDS):
        whole = jpeg(seed, **options)
        files = {"whole": whole} | {tail[:36].hex() + str(len(tail)): whole[:-2] + tail for tail in tails}
        pixels, _, loader = load_all(samples(files), vit)
        assert reasons(loader) == {}
        assert [name for name in files if not torch.equal(pixels[name], pixels["whole"])] == []


@pytest.mark.parametrize("options", [*KINDS, {"progressive": True}], ids=str)
def test_a_cut_jpeg_is_a_reject_whatever_fills_it_up(vit, in_threads, options):
    whole = jpeg(**options)
    tails = [b"", bytes(36), bytes(len(whole)), b"\xff" * 36, *(marker + b"\x7f" * 4000 for marker in MARKERS)]
    cuts = [whole[: len(whole) - missing] for missing in (60, 200, len(whole) // 3)]
    pixels, _, loader = load_all([whole, *(cut + tail for cut in cuts for tail in tails)], vit)
    assert list(pixels) == ["0"]
    assert {reason.partition(":")[0] for reason in reasons(loader).values()} <= {"truncated", "damaged"}


@pytest.mark.skipif(sys.platform != "linux", reason="it takes worker processes, which exist only on Linux")
def test_pillows_setting_for_truncated_images_lets_no_bad_file_through(vit, monkeypatch):
    files = {name: data for name, (data, _) in bad_files().items()} | {"good": jpeg()}
    files |= {name: encode(picture(), name)[:3000] for name in ("GIF", "BMP", "TIFF", "PPM", "TGA")}
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert list(load_all(samples(files), vit, threads=1)[0]) == ["good"]


@pytest.mark.parametrize("file_format", ["TGA", "ICO", "DDS"])
def test_rare_formats_decode_as_bytes_and_by_path(tmp_path, vit, file_format):
    data = encode(picture(size=(64, 64)), file_format)
    path = write_files(tmp_path, {(name := f"a.{file_format.lower()}"): data}) / name
    expected = encode(load_image(str(path)), "PNG")
    pixels, *_ = load_all([expected, data, Sample("by path", path), str(path)], vit, strict=True)
    assert len(pixels) == 4
    assert all(torch.equal(image, pixels["0"]) for image in pixels.values())


@pytest.mark.parametrize("max_patches", [None, 1000])
def test_eps_is_a_reject_and_starts_no_program(tmp_path, monkeypatch, max_patches):
    eps = encode(picture(), "EPS")
    with_preview = b"\xc5\xd0\xd3\xc6" + (30).to_bytes(4, "little") + len(eps).to_bytes(4, "little") + bytes(18) + eps
    assert [Image.open(io.BytesIO(data)).format for data in (eps, with_preview)] == ["EPS"] * 2
    model, path = processor_folder(tmp_path, "Qwen2VL"), write_files(tmp_path, {"a.png": eps}) / "a.png"
    monkeypatch.setattr(EpsImagePlugin, "gs_binary", "gs")
    monkeypatch.setattr(subprocess, "Popen", popen := mock.Mock(side_effect=OSError))
    pixels, _, loader = load_all([jpeg(), eps, with_preview, path], model, backend="pillow", max_patches=max_patches)
    assert list(pixels) == ["0"]
    assert [reason.partition(":")[0] for reason in reasons(loader).values()] == ["not an image"] * 3
    popen.assert_not_called()
