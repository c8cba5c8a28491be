"""What the kinds that cut images into tiles share: choosing a grid, making its views, and counting a batch's tiles.

The arithmetic keeps transformers' order and precision, because those decide which grid a borderline size gets.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.processors.geometry import Geometry, Span, View
from patchline.processors.plan import Packed, Patches
from patchline.processors.settings import Settings

Grid = tuple[int, int]  # rows and columns of tiles
Region = tuple[int, int, int, int]  # top, left, height and width
Pinpoints = tuple[tuple[int, int], ...]  # the heights and widths of the canvases that an image may be put on


@dataclass(frozen=True)
class RowColInfo:
    """The options of a plan whose settings ask `to_hf` for each image's rows and columns of tiles."""

    @classmethod
    def of(cls, settings: Settings) -> "RowColInfo | None":
        return cls() if settings.flag("return_row_col_info") else None

    def to_dict(self) -> dict[str, Any]:
        return {"row_col_info": True}


def tiles_of(side: int) -> Patches:
    """Return the layout in which each row of `Batch.pixels` is one `[3, side, side]` tile."""
    return Patches(side, channels_first=True)


def square_side(settings: Settings, key: str) -> int:
    """Read the size of a tile, which must be a square."""
    size = settings.size(key)
    if size.keys() != {"height", "width"} or size["height"] != size["width"]:
        raise settings.not_native(key, "but only tiles with an equal height and width are implemented")
    return size["height"]


def read_pinpoints(settings: Settings, key: str) -> Pinpoints:
    """Read a list of canvases, each a height and a width."""
    value = settings.values.get(key)
    pairs = value if isinstance(value, list | tuple) else ()
    are_pairs = pairs and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)
    if not are_pairs or not all(isinstance(side, int) and side > 0 for pair in pairs for side in pair):
        raise settings.error(key, "but must be a list of heights and widths, such as [[336, 672], [672, 336]]")
    return tuple((height, width) for height, width in pairs)


def read_tile_range(settings: Settings, least_key: str, most_key: str) -> tuple[int, int]:
    """Read the smallest and the largest number of tiles in a grid."""
    least, most = settings.count(least_key), settings.count(most_key)
    if least > most:
        raise settings.error(least_key, f"but must not be more than {most_key}, which is {most}")
    return least, most


@functools.cache
def grids_between(least: int, most: int) -> tuple[Grid, ...]:
    """Return every grid of `least` to `most` tiles: the smaller first, and among equals the narrower."""
    counts = range(least, most + 1)
    return tuple((n // columns, columns) for n in counts for columns in range(1, n + 1) if n % columns == 0)


@functools.cache
def grids_in_set_order(least: int, most: int) -> tuple[Grid, ...]:
    """Return the same grids, with those of equal size in the order of a Python set.

    Some classes collect their grids in a set, whose order then decides a tie. That order depends on the insertions.
    """
    inserted = sorted((grid[::-1] for grid in grids_between(least, most)), key=lambda pair: (max(*pair, least), pair))
    return tuple(pair[::-1] for pair in sorted(set(inserted), key=math.prod))


def closest_ratio(height: int, width: int, tile: int, grids: Iterable[Grid]) -> Grid:
    """Choose the grid nearest to the image's aspect ratio. A later one wins a tie if the image has half its area."""
    best, least_gap = (1, 1), math.inf
    for rows, columns in grids:
        gap = abs(width / height - columns / rows)
        if gap < least_gap or (gap == least_gap and 2 * height * width > rows * columns * tile**2):
            best, least_gap = (rows, columns), gap
    return best


def smallest_holding(
    height: int, width: int, tile: int, most: int, *, dtype: type = np.float64, enlarges: bool = False
) -> Grid:
    """Choose the smallest grid that holds the image, or else the smallest among those that shrink it least.

    With `enlarges`, choose the smallest among those that enlarge it most.
    """
    grids = grids_between(1, most)
    scales = (_grid_table(most).astype(dtype) * tile / np.array([height, width], dtype)).min(1)
    if enlarges or scales.max() < 1:
        return grids[scales.argmax()]
    return grids[np.where(scales < 1, np.inf, scales).argmin()]


@functools.cache
def _grid_table(most: int) -> np.ndarray:
    return np.array(grids_between(1, most))


def on_best_pinpoint(height: int, width: int, pinpoints: Pinpoints) -> Geometry:
    """Fit and centre the image on the canvas that keeps most of its pixels, and among those on the smallest."""

    def merit(canvas: tuple[int, int]) -> tuple[int, int]:
        scale = min(canvas[0] / height, canvas[1] / width)
        return min(int(height * scale) * int(width * scale), height * width), -canvas[0] * canvas[1]

    canvas_height, canvas_width = max(pinpoints, key=merit)
    down, across = canvas_height / height, canvas_width / width
    if across < down:
        return centred(min(math.ceil(height * across), canvas_height), canvas_width, canvas_height, canvas_width)
    return centred(canvas_height, min(math.ceil(width * down), canvas_width), canvas_height, canvas_width)


def short_side(height: int, width: int, long: int) -> int:
    """Return the short side of a picture of this shape whose long side is `long`."""
    ratio = width / height
    return int(long / ratio) if width >= height else int(long * ratio)


def centred(height: int, width: int, canvas_height: int, canvas_width: int) -> Geometry:
    """Return a resize to `height` and `width`, with padding on all sides."""
    rows = Span.whole(height).padded(canvas_height, (canvas_height - height) // 2)
    return Geometry(rows, Span.whole(width).padded(canvas_width, (canvas_width - width) // 2))


def in_corner(height: int, width: int, canvas_height: int, canvas_width: int) -> Geometry:
    """Return a resize to `height` and `width`, with padding below and on the right."""
    return Geometry(Span.whole(height).padded(canvas_height), Span.whole(width).padded(canvas_width))


def stretched(height: int, width: int, source: View | None = None) -> View:
    """Return the view that resizes all of `source`, or of the image, to this size."""
    return View(Geometry.whole(height, width), source)


def regions(height: int, width: int, part_height: int, part_width: int) -> list[Region]:
    """Cut a picture into parts, row by row. Those at the bottom and on the right are what is left over."""
    corners = itertools.product(range(0, height, part_height), range(0, width, part_width))
    return [(top, left, min(part_height, height - top), min(part_width, width - left)) for top, left in corners]


def sliced(grid: Grid, height: int, width: int) -> tuple[View, ...]:
    """Resize the image to a grid of slices of this size, and return each as a view, to be cut into patches."""
    canvas = stretched(grid[0] * height, grid[1] * width)
    parts = regions(*canvas.geometry.canvas, height, width)
    return tuple(View(Geometry.whole(height, width), canvas, region) for region in parts)


def group_sums(values: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Sum each run of `values`. `counts` has the runs' lengths, which may be zero."""
    return np.diff(np.concatenate([[0], values.cumsum()])[np.cumsum([0, *counts])])


def tiles_per_image(batch: Packed) -> np.ndarray:
    """Count each image's tiles, with its thumbnail."""
    return group_sums(np.array(batch.grids, np.int64).prod(1), batch.grid_counts)


def grid_per_image(batch: Packed, *, last: bool = False) -> np.ndarray:
    """Return the rows and columns of each image's first view, or of its last, as int64 `[images, 2]`."""
    ends = np.cumsum(batch.grid_counts)
    return np.array(batch.grids, np.int64)[ends - 1 if last else ends - batch.grid_counts]


def real_places(counts: np.ndarray, length: int | None = None) -> np.ndarray:
    """Mark the first `counts` of `length` places, along a new last axis. The default length is the largest count."""
    return np.arange(length or counts.max()) < counts[..., None]
