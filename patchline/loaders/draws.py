"""Augmentation's random numbers. They come from a hash, so neither threads nor timing nor batches change them."""

import hashlib
from collections.abc import Iterable

import numpy as np

from patchline.configs.job import Augmentation

# Each image gets a row of whole numbers below ONE. Saved states rely on what each column is used for.
ONE = 65536
_FLIP = 0
JITTER = slice(1, 5)
CHOICES = slice(5, 29)  # two for each of RandAugment's operations, and eight for the user's own
_CROP_PLACE = slice(29, 31)
_CROP_AREAS, _CROP_RATIOS = slice(31, 51, 2), slice(32, 51, 2)  # one of each for each of ten tries
# A longer digest starts with the shorter one, so columns may be added at the end.
JITTERED, GRAYSCALE, BLURRED, BLUR_SIGMA, SOLARIZED = range(51, 56)
WINDOW = slice(56, 58)  # where a random window of a video starts
_COLUMNS = 58


def draw_numbers(seed: int, epoch: int, ids: Iterable[str], view: int = 0) -> np.ndarray:
    """A row of numbers for each id. `view` is a place in `Batch.views`."""
    prefix = f"{seed}/{epoch}.{view}/" if view else f"{seed}/{epoch}/"
    length = 2 * _COLUMNS
    digests = [hashlib.shake_128((prefix + id_).encode("utf-8", "backslashreplace")).digest(length) for id_ in ids]
    return np.frombuffer(b"".join(digests), "<u2").reshape(-1, _COLUMNS)


def flips(numbers: np.ndarray) -> np.ndarray:
    """Which images are mirrored."""
    return numbers[:, _FLIP] < ONE // 2


def crops(
    config: Augmentation, numbers: np.ndarray, sizes: np.ndarray, canvases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each crop's top left corner and its size, for upright images of `sizes` that are resized to `canvases`.

    The distribution is torchvision's: the first of ten tries that fits, or else the centre at the nearest ratio.
    """
    heights, widths = sizes[:, :1], sizes[:, 1:]
    smallest, largest = config.crop_scale
    narrowest, widest = (canvases[:, 1:] / canvases[:, :1] * bound for bound in config.crop_ratio)
    areas = heights * widths * (smallest + numbers[:, _CROP_AREAS] / ONE * (largest - smallest))
    ratios = narrowest * (widest / narrowest) ** (numbers[:, _CROP_RATIOS] / ONE)
    tries = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], -1))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(-1)
    first_fit = tries[np.arange(len(tries)), fits.argmax(1)]
    central = np.rint(np.hstack([widths / narrowest, heights * widest])).clip(1, sizes).astype(np.int64)
    has_fit = fits.any(1, keepdims=True)
    corners = np.where(has_fit, numbers[:, _CROP_PLACE] * (sizes - first_fit + 1) // ONE, (sizes - central) // 2)
    return corners, np.where(has_fit, first_fit, central)
