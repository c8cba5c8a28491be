"""One file to its pixels. The shortcuts for plain PNG and WebP give exactly what Pillow gives."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from patchline.errors import BadImageError
from patchline.loaders.decode.cpu import pillow, png, webp
from patchline.loaders.probe.pillow_header import open_image
from tests.helpers import encode, picture
from tests.loaders.chunks import png_chunk

RGB = picture(size=(21, 13))
RGBA = Image.fromarray(np.dstack([RGB, np.random.default_rng(0).choice(np.uint8([0, 90, 255]), (13, 21))]))
END = png_chunk(b"IEND", b"")
TURNED = Image.Exif()
TURNED[0x0112] = 6
XMP = b'<rdf:Description tiff:Orientation="6"/>'
# For each pass of an interlaced PNG: its first row and column, and its steps between rows and between columns.
ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def png_of(image, before=b"", after=END, interlaced=False):
    """A PNG whose pixels are in two chunks, with these bytes around them."""
    pixels, passes = np.asarray(image), ADAM7 if interlaced else [(0, 0, 1, 1)]
    rows = [row for top, left, down, across in passes for row in pixels[top::down, left::across]]
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    header = struct.pack(">IIBB2xB", *image.size, 8, 2 if image.mode == "RGB" else 6, interlaced)
    start = b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + before
    return start + png_chunk(b"IDAT", data[:99]) + png_chunk(b"IDAT", data[99:]) + after


def assert_as_pillow(data, orientation=1):
    file = Image.open(io.BytesIO(data))
    decoded = pillow.decode(data, False)
    np.testing.assert_array_equal(decoded.pixels, file.convert("RGB"))
    assert decoded.orientation == file.getexif().get(0x0112, 1) == orientation


@pytest.mark.parametrize("image", [RGB, RGBA], ids=["rgb", "rgba"])
@pytest.mark.parametrize("interlaced", [False, True])
def test_a_plain_png_equals_pillows_whatever_it_says_of_its_colours(image, interlaced):
    pytest.importorskip("pyspng")
    notes = {b"gAMA": struct.pack(">I", 20_000), b"sRGB": b"\0", b"bKGD": b"\0\xff" * 3, b"cHRM": b"\0\0\x40\0" * 8}
    notes[b"sBIT"] = b"\3" * len(image.mode)
    for before in (b"", *(png_chunk(*note) for note in notes.items())):
        data = png_of(image, before, interlaced=interlaced)
        assert png.check_and_decode_plain(data, open_image(data)) is not None
        assert_as_pillow(data)


@pytest.mark.parametrize(
    "metadata",
    [
        png_chunk(b"eXIf", TURNED.tobytes()[6:]),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        png_chunk(
            b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n0\n" + TURNED.tobytes().hex().encode())
        ),
    ],
    ids=["exif", "xmp", "text"],
)
def test_a_pngs_orientation_counts_before_and_after_its_pixels(metadata):
    assert_as_pillow(png_of(RGB, before=metadata), 6)
    assert_as_pillow(png_of(RGB, after=metadata + END), 6)


@pytest.mark.parametrize("has_shortcut", [True, False])
def test_what_follows_a_pngs_pixels_may_be_missing_or_damaged(monkeypatch, has_shortcut):
    if not has_shortcut:
        monkeypatch.setattr(png, "pyspng", None)
    bad_checksum = png_chunk(b"tEXt", b"Comment\0hello")[:-4] + bytes(4)
    for after in (
        b"",
        END[:5],
        END[:-1],
        END[:-4] + bytes(4),
        bad_checksum + END,
        bad_checksum,
        END + b"more",
        bytes(40),
    ):
        assert_as_pillow(png_of(RGB, after=after))


def test_a_png_that_is_cut_anywhere_is_refused_or_has_all_its_pixels():
    data, accepted = png_of(RGB), []
    for length in range(8, len(data)):
        try:
            np.testing.assert_array_equal(pillow.decode(data[:length], False).pixels, RGB)
            accepted.append(length)
        except BadImageError:
            pass
    assert set(range(len(data) - len(END) - 4, len(data))) <= set(accepted)


def test_any_changed_byte_of_a_pngs_pixel_data_is_noticed():
    data = png_of(RGB)
    for at in range(data.rindex(b"IDAT") + 4, len(data) - len(END)):
        with pytest.raises(BadImageError, match=r"damaged.*checksum"):
            pillow.decode(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], False)


@pytest.mark.parametrize("image", [RGB, RGBA], ids=["rgb", "rgba"])
@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"lossless": True, "exact": True}, {"icc_profile": b"x"}])
def test_a_plain_webp_equals_pillows(image, options):
    pytest.importorskip("webp")
    data = encode(image, "WEBP", **options)
    assert webp.decode_plain(data) is not None
    assert_as_pillow(data)
    assert_as_pillow(data + b"more")
    for length in range(12, len(data), 7):
        with pytest.raises(BadImageError):
            pillow.decode(data[:length], False)


def test_a_webp_with_an_orientation_or_frames_is_left_to_pillow():
    assert_as_pillow(encode(RGB, "WEBP", exif=TURNED), 6)
    assert_as_pillow(encode(RGB, "WEBP", xmp=XMP), 6)
    assert_as_pillow(encode(RGBA, "WEBP", save_all=True, append_images=[RGB]))
