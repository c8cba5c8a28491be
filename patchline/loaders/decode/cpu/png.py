"""PNG's checksums, which Pillow skips for the pixels, and a faster decoder than Pillow's for plain RGB files."""

import contextlib
import re
import struct
import zlib

import numpy as np
from PIL import Image

from patchline.errors import BadImageError

try:
    import pyspng
except ImportError:  # It has no wheels for some platforms.
    pyspng = None

_CHUNK_START = struct.Struct(">I4s")
_SIGNATURE_BYTES, _CHECKSUM_BYTES, _BIT_DEPTH_AT = 8, 4, 24
_MAY_CHANGE_PIXELS = re.compile(rb"(?i)exif|xmp|tRNS|fcTL")  # in what follows the pixel data


def check_and_decode_plain(data: bytes, file: Image.Image) -> np.ndarray | None:
    """The RGB pixels of an 8-bit RGB or RGBA still, or None for Pillow to decode the file. Raises BadImageError."""
    end = _check_pixel_data(data)
    is_plain = file.mode in ("RGB", "RGBA") and data[_BIT_DEPTH_AT] == 8 and "transparency" not in file.info
    if pyspng is not None and is_plain and "bbox" not in file.info and not _MAY_CHANGE_PIXELS.search(data, end):
        with contextlib.suppress(RuntimeError):  # It is stricter than Pillow, which has the last word.
            pixels: np.ndarray = pyspng.load(data, "RGB")
            return pixels
    return None


def _check_pixel_data(data: bytes) -> int:
    """Verify the IDAT chunks, and return where they end. Damage in a later chunk costs no pixel, so it is let pass."""
    at, has_begun = _SIGNATURE_BYTES, False
    while at + _CHUNK_START.size <= len(data):
        length, kind = _CHUNK_START.unpack_from(data, at)
        end = at + _CHUNK_START.size + length
        if kind == b"IDAT":
            has_begun = True
            if end > len(data) + _CHECKSUM_BYTES:  # zlib's own checksum comes last, and holds no pixels.
                raise BadImageError("truncated: the PNG ends inside its pixel data")
            stated = data[end : end + _CHECKSUM_BYTES]
            if len(stated) == _CHECKSUM_BYTES and zlib.crc32(memoryview(data)[at + 4 : end]) != int.from_bytes(stated):
                raise BadImageError(f"damaged: the PNG's pixel data at byte {at} does not match its checksum")
        elif has_begun:
            break
        at = end + _CHECKSUM_BYTES
    return at
