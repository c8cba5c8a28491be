"""The plan on the CPU: resize, crop and cut."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from patchline.loaders.draws import Box
from patchline.processors.geometry import Geometry, Span
from patchline.processors.plan import Patches, Processor

Picture = Image.Image | np.ndarray  # RGB

_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
_MAX_WASTE = 16  # A very long image is resized only where the crop keeps it.


def size_of(image: Picture) -> tuple[int, int]:
    return (image.shape[0], image.shape[1]) if isinstance(image, np.ndarray) else (image.height, image.width)


def crop(image: Picture, box: Box) -> Picture:
    top, left, height, width = box
    if isinstance(image, np.ndarray):
        return image[top : top + height, left : left + width].copy()
    return image.crop((left, top, left + width, top + height))


def resize(image: Picture, processor: Processor, geometry: Geometry) -> np.ndarray:
    """The processor's uint8 `[height, width, 3]` picture."""
    (rows, columns), (height, width) = geometry, size_of(image)
    mostly_cropped = rows.resized * columns.resized > _MAX_WASTE * rows.length * columns.length
    if processor.resample == "nearest":
        kept = np.asarray(image)[_nearest(rows, height)][:, _nearest(columns, width)]
    elif processor.resample == "lanczos" or mostly_cropped:
        (top, bottom), (left, right) = rows.in_source(height), columns.in_source(width)
        image, box = Image.fromarray(image) if isinstance(image, np.ndarray) else image, (left, top, right, bottom)
        kept = np.asarray(image.resize((columns.length, rows.length), _FILTERS[processor.resample], box))
    else:
        pixels = np.require(np.asarray(image), np.float32 if processor.resizes_in_float else None, "W")
        resized = _interpolate(pixels, (rows.resized, columns.resized), processor.resample)
        kept = resized[rows.start :, columns.start :][: rows.length, : columns.length]
        kept = kept.round().clip(0, 255).astype(np.uint8) if processor.resizes_in_float else np.ascontiguousarray(kept)
    return _on_canvas(kept, geometry)


def _interpolate(pixels: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    """The kernel that transformers itself ends up in, so these pixels are the reference's exactly.

    The views are NumPy's: making or dropping one of torch's gives up the interpreter lock, which is slow to get back.
    """
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized: np.ndarray = F.interpolate(batch, size, mode=mode, antialias=True).numpy()
    return resized[0].transpose(1, 2, 0)


def _nearest(span: Span, size: int) -> np.ndarray:
    """torch's `nearest-exact` indices. Its float32 rounding decides where a sample falls between two pixels."""
    centres = np.arange(span.start, span.start + span.length, dtype=np.float32) + np.float32(0.5)
    return np.minimum((centres * (np.float32(size) / np.float32(span.resized))).astype(np.intp), size - 1)


def _on_canvas(kept: np.ndarray, geometry: Geometry) -> np.ndarray:
    if kept.shape[:2] == geometry.canvas:
        return kept
    return np.pad(kept, [*((span.offset, span.canvas - span.offset - span.length) for span in geometry), (0, 0)])


def cut(picture: np.ndarray, patches: Patches | None) -> np.ndarray:
    """A picture as its rows of `Batch.pixels`."""
    if patches is None:
        return picture.transpose(2, 0, 1)[None]
    return picture.reshape(patches.split(*picture.shape[:2])).transpose(patches.order).reshape(-1, patches.width)
