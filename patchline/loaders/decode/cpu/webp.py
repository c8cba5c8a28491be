"""libwebp straight to RGB for plain WebP stills. Pillow treats every WebP as an animation, and copies it five times."""

import contextlib

import numpy as np

try:
    import webp
except ImportError:  # It has no wheels for some platforms.
    webp = None

_SIMPLE_KINDS, _EXTENDED_KIND = (b"VP8 ", b"VP8L"), b"VP8X"
_ANIMATION_XMP_OR_EXIF = 0b1110  # among the extended kind's flags


def decode_plain(data: bytes) -> np.ndarray | None:
    """The RGB pixels of a whole WebP still that has no orientation, or None for Pillow to judge the file."""
    if webp is None or data[:4] != b"RIFF" or data[8:12] != b"WEBP" or len(data) < 30:
        return None
    is_whole = len(data) >= 8 + int.from_bytes(data[4:8], "little")
    kind, flags = data[12:16], data[20]
    if is_whole and (kind in _SIMPLE_KINDS or (kind == _EXTENDED_KIND and not flags & _ANIMATION_XMP_OR_EXIF)):
        with contextlib.suppress(webp.WebPError):
            pixels: np.ndarray = webp.WebPData.from_buffer(data).decode(webp.WebPColorMode.RGB)
            return pixels
    return None
