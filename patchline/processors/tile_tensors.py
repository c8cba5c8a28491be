"""The torch side of the kinds that cut images into tiles."""

import math

import numpy as np
import torch
from torch import Tensor

from patchline.devices import upload
from patchline.ops import InputNorm


def as_tiles(pixels: Tensor) -> Tensor:
    """View a batch's packed pixels as `[tiles, 3, side, side]`."""
    side = math.isqrt(pixels.shape[1] // 3)
    return pixels.view(-1, 3, side, side)


def beside(pixels: Tensor, table: np.ndarray) -> Tensor:
    """Copy a table to the device of `pixels`."""
    return upload(torch.from_numpy(np.ascontiguousarray(table)), pixels.device)


def pad_tiles(pixels: Tensor, is_real: np.ndarray, norm: InputNorm, dtype: torch.dtype) -> Tensor:
    """Normalise packed tiles into the places that `is_real` marks, in order, and put zeros in the other places.

    The result is `[*is_real.shape, 3, side, side]`.
    """
    if is_real.all():
        return as_tiles(norm(pixels, dtype)).unflatten(0, is_real.shape)
    values = pixels.new_empty(len(pixels) + 1, pixels.shape[1], dtype=dtype)
    values[-1].zero_()  # All padding is gathered from this last row.
    norm(pixels, dtype, out=values[:-1])
    sources = np.where(is_real.ravel(), is_real.cumsum() - 1, len(pixels))
    return as_tiles(values.index_select(0, beside(pixels, sources))).unflatten(0, is_real.shape)
