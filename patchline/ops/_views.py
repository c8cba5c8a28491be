"""The table of views that `resize_views` reads, and the layout in which it writes them."""

from typing import Literal, NamedTuple

import numpy as np

Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "linear", "gaussian"]

# One row for each view. A pair is the vertical axis, then the horizontal one. The view is `size` pixels from `corner`
# of the upright image, resized to `resized`. Of that, `length` pixels from `start` land at `offset` in the canvas.
VIEW = np.dtype(
    [
        ("buffer", np.int64),  # which of the buffers holds the image, as `[height, width, 3]` uint8
        ("at", np.int64),  # where the image starts in that buffer
        ("stored", np.int64, 2),  # the image's size in the buffer, before it is turned upright
        ("orientation", np.int64),  # EXIF's, from 1 to 8
        ("corner", np.int64, 2),
        ("size", np.int64, 2),
        ("resized", np.int64, 2),
        ("start", np.int64, 2),
        ("length", np.int64, 2),
        ("offset", np.int64, 2),
        ("canvas", np.int64, 2),
        ("flip", np.int64),  # 1 mirrors the finished canvas
        ("fill", np.int64),  # the colour of the rest of the canvas: red + 256 * green + 65536 * blue
    ]
)

# By EXIF orientation: whether the stored image is transposed, and then which axes of the result are reversed.
TRANSPOSED = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1], bool)
REVERSED = np.array([(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 1), (1, 0)], bool)
MIRRORED = np.array([0, 2, 1, 4, 3, 6, 5, 8, 7])  # the orientation that also mirrors the upright image


class ViewLayout(NamedTuple):
    """The order of a view's bytes in the output. Patches come in row-major windows of `merge` x `merge`."""

    channels_first: bool
    patch: int = 0  # a patch's side, or 0 for the view in one piece
    merge: int = 1


def upright_sizes(stored: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """The `[images, 2]` heights and widths of images once they are turned upright."""
    return np.where(TRANSPOSED[orientations, None], stored[:, ::-1], stored)


def whole_views(sizes: np.ndarray) -> np.ndarray:
    """Views that leave images of these `[images, 2]` sizes as they are, when one buffer holds them back to back."""
    views = np.zeros(len(sizes), VIEW)
    for field in ("stored", "size", "resized", "length", "canvas"):
        views[field] = sizes
    views["at"] = starts_of(3 * sizes.prod(1))
    views["orientation"] = 1
    return views


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of several pieces starts when they lie back to back."""
    return lengths.cumsum() - lengths
