"""The objects in which a program holds one image, as what the read stage takes: encoded bytes, or `Pixels`."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile

from patchline.errors import BadImageError, first_line
from patchline.io.files import unreadable
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.pillow_header import blame_the_file, is_deep_grey, orientation_of

_CHANNELS = (1, 3, 4)


def is_in_memory(value: Any) -> bool:
    """Whether a value is of a kind that `from_memory` takes."""
    kinds = bytes | bytearray | memoryview | Image.Image | np.ndarray | torch.Tensor
    return isinstance(value, kinds) or callable(getattr(value, "read", None))


def is_stack(value: Any) -> bool:
    """Whether a value is one array of several images. With three axes, it might be a single one."""
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 4


def is_single_image(value: Any) -> bool:
    """Whether an iterable would give the bytes, lines or rows of one image, and not images."""
    is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim != 1
    return is_array or isinstance(value, bytes | bytearray | io.RawIOBase | io.BufferedIOBase)


def is_dict_of_images(value: Any) -> bool:
    """Whether a value is a dict with PIL images or columns of them, such as a slice of a `datasets.Dataset`."""
    cells = value.values() if isinstance(value, dict) else ()
    return any(isinstance(cell[0] if isinstance(cell, list) and cell else cell, Image.Image) for cell in cells)


def from_memory(value: Any, *, copy: bool) -> bytes | Pixels:
    """An image's encoded bytes or its pixels. With `copy`, its owner may then overwrite the image.

    Raises BadImageError if the image is unusable or ambiguous.
    """
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _from_pillow(value, copy)
    if isinstance(value, np.ndarray | torch.Tensor):
        return _from_array(value, copy)
    return _read_whole(value)


def _read_whole(file: Any) -> bytes:
    """Read from the start, as Pillow does, since a buffer that was just written stands at its end."""
    try:
        if hasattr(file, "seekable") and file.seekable():
            position = file.tell()
            file.seek(0)
            data = file.read()
            file.seek(position)
        else:
            data = file.read()
    except UnicodeDecodeError:
        data = None
    except (OSError, ValueError) as error:
        raise BadImageError(unreadable(error)) from error
    if not isinstance(data, bytes | bytearray):
        raise BadImageError("unreadable: the file object gives no bytes. Open it with the mode 'rb'")
    return bytes(data)


def _from_pillow(image: Image.Image, copy: bool) -> bytes | Pixels:
    if isinstance(image, ImageFile.ImageFile) and image.tile:  # It is opened and not yet loaded.
        if image.fp is None:
            raise BadImageError("unreadable: the PIL image's file was closed before the image was loaded")
        if _is_its_file(image):
            return _read_whole(image.fp)
    with blame_the_file(image.format or "PIL image"):
        image.load()
        orientation = orientation_of(image.getexif())
    if image.mode in ("F", "I") and not is_deep_grey(image):
        raise BadImageError(f"unsupported: a PIL image of mode {image.mode} has no known range. Scale it to uint8")
    _check_not_empty(image.size)
    if not copy:
        return Pixels(image, orientation)
    duplicate: Any = image.copy()
    duplicate.format = image.format  # This and the TIFF tags tell the range of deep grey.
    duplicate.tag_v2 = dict(getattr(image, "tag_v2", {}))
    return Pixels(duplicate, orientation)


def _is_its_file(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is not yet loaded will be just what its file holds: no draft, later frame or new turn."""
    if image.format not in ("JPEG", "MPO", "PNG") or image.decoderconfig or image.tell():
        return False
    if image.format == "PNG" and "exif" not in image.info:  # Asking for its EXIF tags, as to change one, loads it.
        return True
    with contextlib.suppress(Exception):  # If the tags do not parse, nobody has changed them.
        stored = Image.Exif()
        stored.load(image.info.get("exif", b""))
        return orientation_of(image.getexif()) == orientation_of(stored)
    return True


def _from_array(array: Any, copy: bool) -> bytes | Pixels:
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype != "uint8":
        raise BadImageError(f"unsupported: an array of {dtype} has no known range. Scale it to uint8, from 0 to 255")
    is_on_gpu = isinstance(array, torch.Tensor) and array.is_cuda and array.ndim > 1
    if not is_on_gpu:
        try:
            array = array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)
        except (TypeError, RuntimeError) as error:
            raise BadImageError(f"unsupported: this tensor has no plain values ({first_line(error)})") from error
    if array.ndim == 1:  # as from torchvision's `read_file`
        return array.tobytes()
    values = _channels_last(array)[:, :, :3]
    _check_not_empty(values.shape)
    if not is_on_gpu:
        return Pixels(values.copy("K") if copy else values)
    pixels = Pixels(values.clone() if copy else values, ready=torch.cuda.Event(blocking=True))
    pixels.ready.record(torch.cuda.current_stream(values.device))
    return pixels


def _channels_last(array: Any) -> Any:
    """A view as `[height, width, channels]`. Only the shape tells where the channels are, so it must leave no doubt."""
    shape = tuple(array.shape)
    if len(shape) == 2:
        return array[:, :, None]
    may_be_first, may_be_last = (len(shape) == 3 and shape[axis] in _CHANNELS for axis in (0, -1))
    if may_be_first and may_be_last:
        raise BadImageError(
            f"unsupported: the channels of an array of {shape} could be first or last. Give a PIL image"
        )
    if not (may_be_first or may_be_last):
        raise BadImageError(
            f"unsupported: an array of {shape} is not one image, which is [height, width], "
            "or has 1, 3 or 4 channels before or after those"
        )
    return array if may_be_last else array.swapaxes(0, 1).swapaxes(1, 2)


def _check_not_empty(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise BadImageError("empty: the image has no pixels")
