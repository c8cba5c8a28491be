"""A segmentation mask as an image whose three bytes a pixel hold a class id, so that the images' resize moves it."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchline.devices import upload
from patchline.errors import BadImageError
from patchline.io.files import Blob
from patchline.loaders.decode.cpu import png
from patchline.loaders.probe.pillow_header import blame_the_file, open_image, orientation_of
from patchline.loaders.sample import Sample, read_bytes

PADDING = 255  # the class id where the image is padded, which segmentation losses ignore by convention
_ID_LIMIT = 2**24
_PNG_BIT_DEPTH_AT = 24


class Mask(NamedTuple):
    """A decoded mask, which has not been turned with its image."""

    pixels: np.ndarray  # uint8 `[height, width, 3]`: each class id, with its lowest byte first
    orientation: int | None  # the turn that makes it upright, or None if it has no EXIF turn and takes its image's


def content_of_mask(value: Any) -> Any:
    """What a column's value holds or points to. `datasets` stores a file as a struct of `bytes` and `path`."""
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
        return value.get("bytes") or value.get("path") or b""
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def load_mask(content: Any, image_size: tuple[int, int], max_file_bytes: int) -> Mask:
    """Read and decode the mask of an image whose stored height and width are `image_size`. Raises BadImageError."""
    if isinstance(content, bytes | str | os.PathLike | Blob):
        data = read_bytes(Sample("", content), max_file_bytes)
        with contextlib.closing(open_image(data)) as file:
            is_turned_by_pillow = turn_in_decoder(file) != 1
            mask = _decode(file, image_size, data if file.format == "PNG" else None)
        return Mask(mask.pixels, 1) if is_turned_by_pillow else mask
    if isinstance(content, Image.Image):
        return _decode(content, image_size)
    try:
        values = content.detach().cpu().numpy() if isinstance(content, Tensor) else np.asarray(content)
    except (TypeError, ValueError):  # The rows differ in length, or NumPy lacks the type.
        values = np.empty(0)
    if values.ndim == 3 and len(values) == 1 and values.shape[:2] != image_size:  # torchvision's `[1, height, width]`
        values = values[0]
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        raise BadImageError(
            f"it must be an image file, a PIL image or an array [height, width], not {type(content).__name__}"
        )
    _check_sides(values.shape[:2], image_size)
    return Mask(_packed(values), None)


def turn_in_decoder(file: Image.Image) -> int:
    """The EXIF orientation that Pillow applies by itself when it decodes an opened file. It does so only for TIFF."""
    with blame_the_file(file.format):
        return orientation_of(file.getexif()) if file.format == "TIFF" else 1


def _decode(image: Image.Image, image_size: tuple[int, int], png_data: bytes | None = None) -> Mask:
    _check_sides(image.size[::-1], image_size)  # This comes first, so that a huge mask is never decoded.
    with blame_the_file(image.format or "PIL image"):
        if png_data is not None:
            if png_data[_PNG_BIT_DEPTH_AT] == 16 and len(image.getbands()) > 1:  # Pillow would keep only 8 bits.
                raise BadImageError("it has several channels of 16 bits. Save its class ids as a greyscale PNG")
            png.check_and_decode_plain(png_data, image)  # Pillow does not verify the checksums.
        values = np.asarray(image)
        orientation = orientation_of(image.getexif())
    has_unused_alpha = image.mode in ("LA", "PA", "RGBA") and (values[..., -1] == values[0, 0, -1]).all()
    return Mask(_packed(values[..., :-1] if has_unused_alpha else values), None if orientation == 1 else orientation)


def _check_sides(size: tuple[int, ...], image_size: tuple[int, int]) -> None:
    """Refuse a mask that no turn could fit to its image."""
    if sorted(size) != sorted(image_size):
        raise BadImageError(misfit_reason(size, image_size))


def misfit_reason(size: tuple[int, ...], image_size: tuple[int, ...]) -> str:
    """Word that a mask's height and width are not its image's."""
    return f"it is {size[1]} x {size[0]}, but its image is {image_size[1]} x {image_size[0]}"


def _packed(values: np.ndarray) -> np.ndarray:
    """Check a mask's class ids, and spread each over the three bytes of a pixel."""
    if values.ndim == 3:
        if not values.shape[2] or (values != values[..., :1]).any():
            raise BadImageError("it has colours, not class ids. Convert it to a palette or greyscale PNG")
        values = values[..., 0]
    is_whole = values.dtype.kind != "f" or (values == np.rint(values)).all()
    if not (is_whole and values.min().item() >= 0 and values.max().item() < _ID_LIMIT):
        raise BadImageError(f"its class ids must be whole numbers from 0 to {_ID_LIMIT - 1:,}")
    pixels = np.zeros((*values.shape, 3), np.uint8)
    if values.itemsize == 1:
        pixels[..., 0] = values != 0 if values.dtype == bool else values
        return pixels
    ids = values.astype(np.uint32)
    for channel in range(3):
        pixels[..., channel] = ids >> 8 * channel
    return pixels


def class_ids(pixels: Tensor, canvases: np.ndarray, places: np.ndarray, size: tuple[int, ...]) -> Tensor:
    """Unpack masks of `canvases` that lie back to back, to int64 `[masks, *size]`. Each goes to one of `places`."""
    low, middle, high = pixels.view(-1, 3).unbind(1)
    ids = high.long().mul_(256).add_(middle).mul_(256).add_(low)
    if (canvases == size).all():
        return ids.view(len(canvases), *size)
    steps = np.arange(max(size)) - places[..., None]
    is_inside = upload(torch.from_numpy((steps >= 0) & (steps < canvases[..., None])), ids.device)
    padded = ids.new_full((len(canvases), *size), PADDING)
    return padded.masked_scatter_(is_inside[:, 0, : size[0], None] & is_inside[:, 1, None, : size[1]], ids)
