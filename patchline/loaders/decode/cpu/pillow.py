"""A file of any format to the RGB pixels that `transformers.image_utils.load_image` and a processor would see."""

import contextlib
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from patchline.loaders.decode.cpu import png, webp
from patchline.loaders.probe.pillow_header import blame_the_file, is_deep_grey, open_image, orientation_of


class StoredImage(NamedTuple):
    """A file's first frame, not yet turned upright."""

    pixels: np.ndarray  # uint8 `[height, width, 3]`
    orientation: int  # EXIF's, from 1 to 8


def decode(data: bytes, whiten: bool) -> StoredImage:
    """Raises BadImageError. With `whiten`, a colour that the file declares transparent becomes white."""
    if (pixels := webp.decode_plain(data)) is not None:
        return StoredImage(pixels, 1)
    with contextlib.closing(open_image(data)) as file, blame_the_file(file.format):
        pixels = png.check_and_decode_plain(data, file) if file.format == "PNG" else None
        if pixels is None:
            pixels = np.asarray(to_rgb(file, whiten))
        # PNG's own `getexif` would decode the file again, in case metadata follows the pixels.
        tags = Image.Image.getexif(file) if file.format == "PNG" else file.getexif()
        return StoredImage(pixels, orientation_of(tags))


def to_rgb(file: Image.Image, whiten: bool = False) -> Image.Image:
    """Decode an opened file to RGB. An alpha channel is dropped, as `load_image` drops it."""
    file.load()
    if is_deep_grey(file):
        return _scaled_to_8_bits(file).convert("RGB")
    if isinstance(file.info.get("transparency"), bytes):
        file = file.copy()  # It may be a user's image.
        del file.info["transparency"]  # Converting would drop a palette's alpha values too, but with a warning.
    image = file if file.mode == "RGB" else file.convert("RGB")
    if whiten and image.info.get("transparency") is not None:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image


def _scaled_to_8_bits(file: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly every 16-bit image white."""
    bits = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    white = (1 << bits) - 1
    scaled = Image.fromarray(((np.asarray(file).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8))
    scaled.info["exif"] = file.info.get("exif", b"")
    return scaled
