"""Decoded images to the processor's uint8 pixels: turn upright, crop, resize, pad, flip and cut into patches."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from patchline.ops._dispatch import Op
from patchline.ops._linear_filters import LINEAR_FILTERS, kept_weights
from patchline.ops._resize_views_kernels import launch
from patchline.ops._views import REVERSED, TRANSPOSED, Resample, ViewLayout

_MAX_WASTE = 16  # An image that is this many times larger than its crop is resized only where the crop keeps it.


def reference(
    buffers: Sequence[Tensor], views: np.ndarray, resample: Resample, in_float: bool, layout: ViewLayout
) -> Tensor:
    on_host = [buffer.cpu().numpy() for buffer in buffers]
    out = np.empty(3 * views["canvas"].prod(1).sum(), np.uint8)
    at = 0
    for view in views:
        canvas = _on_canvas(_resized(_region(on_host[view["buffer"]], view), view, resample, in_float), view)
        arranged = _arranged(canvas[:, ::-1] if view["flip"] else canvas, layout)
        out[at : at + arranged.size].reshape(arranged.shape)[...] = arranged
        at += arranged.size
    return torch.from_numpy(out).to(buffers[0].device)


def _region(buffer: np.ndarray, view: np.void) -> np.ndarray:
    """The part of the upright image that the view shows."""
    (height, width), orientation = view["stored"], view["orientation"]
    image = buffer[view["at"] :][: 3 * height * width].reshape(height, width, 3)
    if TRANSPOSED[orientation]:
        image = image.swapaxes(0, 1)
    down, across = np.where(REVERSED[orientation], -1, 1)
    return _window(image[::down, ::across], view["corner"], view["size"])


def _window(image: np.ndarray, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
    return image[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]


def _resized(region: np.ndarray, view: np.void, resample: Resample, in_float: bool) -> np.ndarray:
    """The part of the resized region that the view keeps."""
    size, resized, start, length = (view[field] for field in ("size", "resized", "start", "length"))
    if (size == resized).all():
        return _window(region, start, length)
    if resample == "nearest":
        rows, columns = map(_nearest, size, resized, start, length)
        return region[rows][:, columns]
    if resample in LINEAR_FILTERS:
        return _linearly_resized(region, view, resample == "gaussian")
    if resample == "lanczos" or resized.prod() > _MAX_WASTE * length.prod():
        (top, left), (bottom, right) = start * size / resized, (start + length) * size / resized
        how = Image.Resampling[resample.upper()]
        # Given both axes at once, Pillow may resize the height first.
        narrowed = Image.fromarray(region).resize((length[1], size[0]), how, (left, 0, right, size[0]))
        return np.asarray(narrowed.resize((length[1], length[0]), how, (0, top, length[1], bottom)))
    # transformers ends up in this same kernel of torch's. The axes are moved with NumPy, because each call of torch
    # gives up the interpreter lock, which is slow to get back.
    pixels = np.array(region, np.float32 if in_float else np.uint8, order="C")
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    whole = F.interpolate(batch, resized.tolist(), mode=resample, antialias=True).numpy()[0].transpose(1, 2, 0)
    kept = _window(whole, start, length)
    return kept.round().clip(0, 255).astype(np.uint8) if in_float else kept


def _linearly_resized(region: np.ndarray, view: np.void, blurs: bool) -> np.ndarray:
    """Resize the height and then the width, in float32."""
    for axis in (0, 1):
        first, weights = kept_weights(view, axis, blurs)
        total = np.zeros((len(first), *region.shape[1:]), np.float32)
        for tap, weight in enumerate(weights):
            total += region[first + tap] * weight[:, None, None]
        region = np.ascontiguousarray(total.swapaxes(0, 1))
    return region.round().astype(np.uint8)


def _nearest(size: int, resized: int, start: int, length: int) -> np.ndarray:
    """torch's `nearest-exact` indices. Its float32 rounding decides where a sample falls between two pixels."""
    centres = np.arange(start, start + length, dtype=np.float32) + np.float32(0.5)
    return np.minimum((centres * (np.float32(size) / np.float32(resized))).astype(np.intp), size - 1)


def _on_canvas(kept: np.ndarray, view: np.void) -> np.ndarray:
    if (view["length"] == view["canvas"]).all():
        return kept
    canvas = np.full((*view["canvas"], 3), (view["fill"] >> [0, 8, 16]) & 255, np.uint8)
    _window(canvas, view["offset"], view["length"])[...] = kept
    return canvas


def _arranged(canvas: np.ndarray, layout: ViewLayout) -> np.ndarray:
    """The canvas with its axes in the output's order."""
    if not layout.patch:
        return canvas.transpose(2, 0, 1) if layout.channels_first else canvas
    within_window = (layout.merge, layout.patch)
    rows, columns = (side // (layout.merge * layout.patch) for side in canvas.shape[:2])
    split = canvas.reshape(rows, *within_window, columns, *within_window, 3)
    return split.transpose((0, 3, 1, 4, 6, 2, 5) if layout.channels_first else (0, 3, 1, 4, 2, 5, 6))


_op = Op("resize_views", reference, launch)


def resize_views(
    buffers: Sequence[Tensor], views: np.ndarray, resample: Resample, in_float: bool, layout: ViewLayout
) -> Tensor:
    """The bytes of each view, one view after the other, as flat uint8 on the device of `buffers`.

    `views` is a table of `VIEW` rows, any number of which may show the same image. As in transformers, the width is
    resized first, and the result is rounded to uint8 before the height is resized, unless `in_float` is set.
    The filters `linear` and `gaussian` always work in float.
    """
    return _op(buffers[0].device, buffers, views, resample, in_float, layout)
