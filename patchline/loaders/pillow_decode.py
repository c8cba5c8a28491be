"""Any format to a picture, as `transformers.image_utils.load_image` does it. Helpers import this, so no torch."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageFile

from patchline.errors import BadImageError, first_line
from patchline.loaders.probe.formats import sniff, why_not_an_image

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextlib.contextmanager
def _blame_the_file(format_name: str | None) -> Iterator[None]:
    """Pillow's plugins meet bad data with errors of almost every type."""
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadImageError(f"too large: Pillow refuses this {format_name} (PIL.Image.MAX_IMAGE_PIXELS)") from error
    except Exception as error:
        cause = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise BadImageError(f"{cause}: this {format_name} does not decode ({first_line(error)})") from error


def open_image(data: bytes, *, verify: bool = True) -> ImageFile.ImageFile:
    """Read the header only. `Image.open` is bypassed: its global limit refuses 200 MP photos, and we have our own."""
    name = sniff(data)
    if name is None:
        raise BadImageError(why_not_an_image(data))
    if name == "HEIF":
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise BadImageError("unsupported: HEIC needs patchline's `heic` extra: pip install pillow-heif") from None
        with _blame_the_file(name):
            return HeifImageFile(io.BytesIO(data))
    if name not in Image.OPEN:
        Image.init()
    if name not in Image.OPEN:
        raise BadImageError(f"unsupported: this Pillow has no {name} decoder. Convert the file to JPEG or PNG")
    with _blame_the_file(name):
        if name == "PNG" and verify:  # Loading alone skips the checksums of the pixel data.
            Image.OPEN[name][0](io.BytesIO(data), "").verify()
        return Image.OPEN[name][0](io.BytesIO(data), "")


def decode(file: ImageFile.ImageFile) -> Image.Image:
    """The first frame, upright and RGB."""
    with _blame_the_file(file.format):
        file.load()
        turn = _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
        image = _deep_grey_to_8_bits(file)
        image.info.pop("transparency", None)  # Alpha is dropped either way, and this spares a warning.
        image = image if image.mode == "RGB" else image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def is_deep_grey(file: Image.Image) -> bool:
    return file.mode.startswith("I;16") or (file.mode, file.format) == ("I", "PPM")


def _deep_grey_to_8_bits(file: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly every 16-bit image white."""
    if not is_deep_grey(file):
        return file
    bits = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    white = (1 << bits) - 1
    return Image.fromarray(((np.asarray(file).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8))
