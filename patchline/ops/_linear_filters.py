"""The weights of the two filters that interpolate linearly without antialiasing, worked out on the host.

`linear` is torch's bilinear resize with `antialias=False`. `gaussian` blurs first, as OWLv2 does before it shrinks
an image. The classes that use them resize floats, so the weights are not rounded as those for uint8 are.
"""

import functools
import math

import numpy as np

LINEAR_FILTERS = ("linear", "gaussian")


@functools.lru_cache(maxsize=512)
def linear_weights(size: int, resized: int, blurs: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each resized position, the first source pixel that it reads, and float32 `[taps, resized]` weights.

    No tap lies outside the source. The arrays are shared, and must not be changed.
    """
    step = np.float32(size) / np.float32(resized)  # torch places its samples in float32.
    centres = np.maximum(step * (np.arange(resized, dtype=np.float32) + np.float32(0.5)) - np.float32(0.5), 0)
    before = centres.astype(np.int64)
    after = np.minimum(before + 1, size - 1)
    share = centres - before
    blur = _gaussian((step - 1) / 2) if blurs and step > 1 else np.ones(1)
    radius = len(blur) // 2
    taps = min(len(blur) + 1, size)
    first = (before - radius).clip(0, size - taps)
    reflected = np.pad(np.arange(size), radius, "reflect")  # The blur reflects the image at its edges.
    weights = np.zeros((taps, resized), np.float32)
    for pixel, pixel_weight in ((before, 1 - share), (after, share)):
        read = reflected[pixel + np.arange(len(blur))[:, None]]
        np.add.at(weights, (read - first, np.arange(resized)), blur[:, None] * pixel_weight)
    return first, weights


def _gaussian(sigma: np.float32) -> np.ndarray:
    """A Gaussian that is cut off at three standard deviations, and sums to 1."""
    radius = math.ceil(np.float32(3) * sigma)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / float(sigma)) ** 2)
    return bell / bell.sum()


def kept_weights(view: np.void, axis: int, blurs: bool) -> tuple[np.ndarray, np.ndarray]:
    """`linear_weights` of one axis of a view, for the positions that the view keeps."""
    first, weights = linear_weights(int(view["size"][axis]), int(view["resized"][axis]), blurs)
    kept = slice(view["start"][axis], view["start"][axis] + view["length"][axis])
    return first[kept], weights[:, kept]


def filter_table(view: np.void, axis: int, blurs: bool) -> np.ndarray:
    """One axis of a view as the resize kernel reads it: int32 `[1 + taps, canvas]`, with 22 fractional bits."""
    first, weights = kept_weights(view, axis, blurs)
    table = np.zeros((1 + len(weights), view["canvas"][axis]), np.int32)
    placed = table[:, view["offset"][axis] :][:, : len(first)]
    placed[0] = first
    placed[1:] = np.rint(weights * 2**22)
    return table[:, ::-1] if axis == 1 and view["flip"] else table
