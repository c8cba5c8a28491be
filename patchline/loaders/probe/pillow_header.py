"""Opening a file with Pillow, which reads only its header. Worker processes import this, so it needs no torch."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageFile

from patchline.errors import BadImageError, first_line
from patchline.loaders.probe.formats import sniff, why_not_an_image
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS, is_video

# Pillow hands EPS to Ghostscript, WMF to Windows, and what is inside IPTC to any plugin. The rest have no decoder.
_NEVER_OPENED = {"EPS", "WMF", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG"}


@contextlib.contextmanager
def blame_the_file(format_name: str | None) -> Iterator[None]:
    """Turn Pillow's errors into BadImageError. Its plugins meet bad data with errors of almost every type."""
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadImageError(f"too large: Pillow refuses this {format_name} (PIL.Image.MAX_IMAGE_PIXELS)") from error
    except Exception as error:
        cause = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise BadImageError(f"{cause}: this {format_name} does not decode ({first_line(error)})") from error


def orientation_of(tags: Image.Exif) -> int:
    """EXIF's orientation, from 1 to 8."""
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def is_deep_grey(file: Image.Image) -> bool:
    return file.mode.startswith("I;16") or (file.mode, file.format) == ("I", "PPM")


class _StrictStream(io.BytesIO):
    """Raises at its end. Under Pillow's `LOAD_TRUNCATED_IMAGES`, half a JPEG would otherwise be filled with grey."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and not data:
            raise OSError("the file is truncated")
        return data


def open_image(data: bytes) -> ImageFile.ImageFile:
    """The file with its size known and its pixels not yet decoded. Raises BadImageError.

    The common formats bypass `Image.open`, whose global limit refuses 200 MP photos. The loader has a limit of its own.
    """
    name = sniff(data)
    if name is None:
        return _open_rare_format(data)
    if name == "HEIF":
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise BadImageError("unsupported: HEIC needs patchline's `heic` extra: pip install pillow-heif") from None
        with blame_the_file(name):
            return HeifImageFile(io.BytesIO(data))
    if name not in Image.OPEN:
        Image.init()
    if name not in Image.OPEN:
        raise BadImageError(f"unsupported: this Pillow has no {name} decoder. Convert the file to JPEG or PNG")
    with blame_the_file(name):
        return Image.OPEN[name][0](_StrictStream(data) if name == "JPEG" else io.BytesIO(data), "")


def _open_rare_format(data: bytes) -> ImageFile.ImageFile:
    """Any other format that one of Pillow's own plugins recognises, such as TGA, ICO or DDS."""
    Image.init()
    names = [name for name in Image.ID if Image.OPEN[name][0].__module__.startswith("PIL.")]
    with blame_the_file("image"), contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(io.BytesIO(data), formats=[name for name in names if name not in _NEVER_OPENED])
    if is_video(data):
        raise BadImageError(
            f"not an image: it is a video. {HOW_TO_INCLUDE_VIDEOS}. Under all, a video must not have an image's name"
        )
    raise BadImageError(why_not_an_image(data))
