"""Bounding boxes: from a column's value to corners, and through the rows of a table of views."""

import contextlib
import json
from typing import Any

import numpy as np
from torch import Tensor

from patchline.configs.job import BoxFormat
from patchline.errors import BadImageError
from patchline.ops._views import REVERSED, TRANSPOSED, upright_sizes


def parse_boxes(value: Any, box_format: BoxFormat) -> np.ndarray:
    """One box or a list of boxes as `[boxes, 2, 2]`: the y and x of each one's first and last corner.

    Raises BadImageError.
    """
    numbers = np.array(None)
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        plain = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
        numbers = np.array(json.loads(plain) if isinstance(plain, str | bytes) else plain)
    is_shaped = numbers.shape in ((0,), (4,)) or numbers.shape[1:] == (4,)
    if not (is_shaped and numbers.dtype.kind in "uif" and np.isfinite(numbers).all()):
        raise BadImageError(f"each must be four numbers, but they are {value!r:.80}")
    if numbers.max(initial=0) <= 1 and (numbers % 1).any():  # All of them would lie within the image's first pixel.
        raise BadImageError(
            f"they must be in pixels, but {value!r:.80} are shares of the image: multiply them by its width and height"
        )
    first, second = numbers.astype(np.float64).reshape(-1, 2, 2)[..., ::-1].swapaxes(0, 1)
    if box_format == "cxcywh":
        first = first - second / 2
    last = second if box_format == "xyxy" else first + second
    if (is_reversed := (last < first).any(1)).any():
        box = numbers.reshape(-1, 4)[is_reversed.argmax()].tolist()
        raise BadImageError(f"{box} has a negative width or height as {box_format}. Check box_format")
    return np.stack([first, last], 1)


def through_chains(boxes: np.ndarray, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Move each box of a stored image to the view in its row of `table`, by way of that view's sources."""
    steps_back = table["source"][rows]
    if (has_source := steps_back > 0).any():
        boxes = boxes.copy()
        boxes[has_source] = through_chains(boxes[has_source], table, (rows - steps_back)[has_source])
    return _through_views(boxes, table[rows, None])


def _through_views(boxes: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Turn, crop, resize, pad and flip as `resize_views` does. `views` has the shape `[boxes, 1]`."""
    orientations = views["orientation"]
    sizes = upright_sizes(views["stored"][:, 0], orientations[:, 0])[:, None]
    boxes = np.where(TRANSPOSED[orientations, None], boxes[..., ::-1], boxes)
    boxes = np.where(REVERSED[orientations], sizes - boxes[:, ::-1], boxes)
    boxes = (boxes - views["corner"]).clip(0, views["size"]) * views["resized"] / views["size"]
    boxes = (boxes - views["start"]).clip(0, views["length"]) + views["offset"]
    return np.where(views["flip"][..., None] * [0, 1], views["canvas"] - boxes[:, ::-1], boxes)
