"""Every kind of file gives the reference picture on every route, or a reject with its cause."""

import importlib.util
import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from transformers.image_utils import load_image

import patchline
from patchline import PatchlineError
from patchline.loaders.chunk import Route
from patchline.loaders.probe.prober import Prober
from patchline.pipelines.tools.reference import reference_image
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


def assert_reference_pictures(files, model, route):
    samples = [patchline.Sample(name, data) for name, data in files.items()]
    errors, rejects = errors_to_transformers(
        samples, model, lambda name: load_image(Image.open(io.BytesIO(files[name]))), **route
    )
    assert not rejects
    assert not {name: error for name, error in errors.items() if error > 0.5}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def with_xmp(file_format, orientation):
    packet = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", packet)
    options = {"PNG": {"pnginfo": info}, "TIFF": {"tiffinfo": {700: packet.encode()}}}
    return encode(picture(), file_format, **options.get(file_format, {"xmp": packet.encode()}))


def png(colour_type, depth):
    """Pillow cannot write every depth."""
    channels, generator = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type], np.random.default_rng(0)
    rows = b"".join(b"\0" + generator.bytes(72 * channels * depth // 8) for _ in range(70))
    chunks = [(b"IHDR", struct.pack(">IIBB3x", 72, 70, depth, colour_type))]
    if colour_type == 3:
        chunks += [(b"PLTE", generator.bytes(3 << depth)), (b"tRNS", generator.bytes(2))]
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    framed = (
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_orientations(vit, route):
    files = {}
    for file_format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF"):
        for orientation in range(1, 9):
            files[f"{file_format} exif {orientation}"] = encode(picture(), file_format, exif=exif(orientation))
            files[f"{file_format} xmp {orientation}"] = with_xmp(file_format, orientation)
    as_long = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    files |= {"long": jpeg(exif=as_long), "out of range": jpeg(exif=exif(9))}
    files["exif beats xmp"] = jpeg(exif=exif(3), xmp=b'tiff:Orientation="6"')
    files |= {f"progressive {n}": jpeg(size=(333, 217), exif=exif(n), progressive=True) for n in range(1, 9)}
    files |= {f"odd {n} {s}": jpeg(size=(333, 217), exif=exif(n), subsampling=s) for n in range(1, 9) for s in range(3)}
    assert_reference_pictures(files, vit, route)


def test_kinds_of_jpeg(vit, route):
    cmyk = encode(picture().convert("CMYK"))
    transform = cmyk.index(b"Adobe") + 11
    files = {f"subsampling {n}": jpeg(subsampling=n) for n in range(3)}
    files |= {f"tiny {n}": jpeg(size=(n, n + 1)) for n in (1, 2, 3, 9, 17, 63, 64, 65)}
    files |= {
        "rgb": jpeg(keep_rgb=True),
        "cmyk": cmyk,
        "ycck": cmyk[:transform] + b"\2" + cmyk[transform + 1 :],
        "grey": encode(picture().convert("L")),
        "progressive": jpeg(progressive=True),
        "progressive with restarts": jpeg(progressive=True, restart_marker_blocks=3),
        "restarts": jpeg(restart_marker_rows=1, optimize=True),
        "trailer": jpeg() + b"a video \xff\x01\xff\xd8",
        "two frames": encode(picture(), "MPO", save_all=True, append_images=[picture(1)]),
    }
    assert_reference_pictures(files, vit, route)


def test_other_formats(vit, route):
    depths = {0: (1, 2, 4, 8), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
    files = {f"png {kind} {depth}": png(kind, depth) for kind in depths for depth in depths[kind]}
    files |= {
        name: encode(picture(), name) for name in ("GIF", "WEBP", "AVIF", "TIFF", "BMP", "JPEG2000", "PPM", "QOI")
    }
    frames = {"save_all": True, "append_images": [picture(1)]}
    files |= {f"animated {name}": encode(picture(), name, **frames) for name in ("GIF", "PNG", "WEBP", "TIFF")}
    assert_reference_pictures(files, vit, route)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM", "JPEG2000"])
def test_16_bit_grey_is_scaled(vit, route, file_format):
    levels = np.arange(96 * 96).reshape(96, 96) % 256
    pixels, *_ = load_all([encode(Image.fromarray((levels * 257).astype(np.uint16)), file_format)], vit, **route)
    assert (pixels["0"].numpy() == levels).all()


def test_heic(vit, route, monkeypatch):
    buffer = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(picture()).save(buffer, quality=-1, chroma=444, exif=exif(6))
    pixels, *_ = load_all([buffer.getvalue(), encode(picture(), "PNG", exif=exif(6))], vit, **route)
    assert (pixels["0"].float() - pixels["1"]).abs().mean() <= 0.5
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "`heic` extra" in reasons(load_all([buffer.getvalue(), jpeg()], vit, **route)[2])["0"]


@pytest.mark.parametrize("family", ["Siglip", "ViT", "CLIP", "DINOv3ViT", "Qwen2VL", "Gemma4"])
def test_outside_files(outside_data, tmp_path, route, family):
    folder, model = outside_data / "images", processor_folder(tmp_path, family)
    errors, rejects = errors_to_transformers(
        folder, model, lambda id_: reference_image((folder / id_).read_bytes()), **route
    )
    print(f"{family}: worst {max(errors.values()):.3f} ({max(errors, key=errors.get)})")
    assert not {name: error for name, error in errors.items() if error > 0.5}
    assert len(errors) + len(rejects) == len(os.listdir(folder))
    assert "12-bit" in rejects.pop("monkey12.jpg")  # The reference cannot read it either.
    assert list(rejects) == ([] if importlib.util.find_spec("pillow_heif") else ["RGB_8__29x100.heif", "zPug_3.heic"])


def test_bad_files_are_rejects_and_leave_their_batch_mates_alone(tmp_path, vit, route):
    good = {f"{name}.{seed}.jpg": jpeg(3 * index + seed) for index, name in enumerate(bad_files()) for seed in range(3)}
    clean, *_ = load_all(write_files(tmp_path, good), vit, batch_size=8, **route)
    write_files(tmp_path, {name: data for name, (data, _) in bad_files().items()} | {"gone.jpg": jpeg()})
    (tmp_path / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    source = patchline.open_source(tmp_path)
    (tmp_path / "gone.jpg").unlink()
    pixels, _, loader = load_all(source, vit, batch_size=5, **route)
    expected = {name: cause for name, (_, cause) in bad_files().items()}
    expected |= {"gone.jpg": "not found", "dangling.jpg": "not found", "pipe.jpg": "unreadable"}
    assert {name: reason.partition(":")[0] for name, reason in reasons(loader).items()} == expected
    assert "HTML" in reasons(loader)["page.jpg"]
    assert list(pixels) == list(clean)
    assert all(torch.equal(pixels[name], clean[name]) for name in clean)


def test_damage_that_shows_only_inside_dali(vit, route, monkeypatch):
    files = [jpeg(seed) for seed in range(40)]
    clean, *_ = load_all(files, vit, batch_size=8, **route)
    files[3] = files[4] = files[23] = files[39] = b"\xff\xd8\xff\xe0" + bytes(100)
    files[9] = jpeg(9, (130, 90))  # DALI decodes it to another size than the probe says, and Pillow steps in.

    def take_all_for_ordinary(self, chunk):
        chunk.headers["route"], chunk.headers["size"], chunk.headers["orientation"] = Route.SUBSAMPLED, (90, 120), 1

    monkeypatch.setattr(Prober, "_read_headers", take_all_for_ordinary)
    pixels, _, loader = load_all(files, vit, batch_size=8, **route)
    assert list(reasons(loader)) == ["3", "4", "23", "39"]
    assert [name for name in pixels if not torch.equal(pixels[name], clean[name])] == ["9"]
    assert torch.equal(pixels["9"], load_all(files[9:10], vit, backend="pillow")[0]["0"])


def test_strict_stops_at_the_first(vit, route):
    with pytest.raises(PatchlineError, match=r"^1: empty"):
        load_all([jpeg(), b"", b"<html>"], vit, strict=True, **route)


def test_a_pass_in_which_nothing_decodes_fails(vit):
    with pytest.raises(PatchlineError, match=r"all 2 were rejected, such as 0 \(empty"):
        load_all([b"", b"<html>"], vit)


def test_limits_apply_before_decoding(tmp_path, vit, route, monkeypatch):
    write_files(
        tmp_path, {"ok.jpg": jpeg(), "wide.jpg": jpeg(size=(121, 90)), "wide.png": encode(picture(0, (121, 90)), "PNG")}
    )
    with (tmp_path / "sparse.jpg").open("wb") as file:
        file.truncate(2**40)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_prepare", lambda self: pytest.fail("it was decoded"))
    rejects = reasons(load_all(tmp_path, vit, max_image_pixels=120 * 90, **route)[2])
    assert list(rejects) == ["sparse.jpg", "wide.jpg", "wide.png"]
    assert "max_file_bytes" in rejects["sparse.jpg"]
    assert all("121 x 90" in rejects[name] and "max_image_pixels" in rejects[name] for name in ("wide.jpg", "wide.png"))


def test_a_200_megapixel_photo(vit, route):
    small = picture(0, (1020, 765))
    pixels, *_ = load_all(
        [encode(small.resize((16320, 12240), Image.Resampling.NEAREST)), encode(small, "BMP")], vit, **route
    )
    assert (pixels["0"].float() - pixels["1"]).abs().mean() <= 0.5
