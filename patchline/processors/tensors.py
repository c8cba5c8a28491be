"""What the kinds share in their `to_hf`: the normalise as one op, and the padding of packed patches and tiles."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.devices import upload
from patchline.ops import InputNorm
from patchline.processors.plan import Grids, Patches, Processor


def input_norm(processor: Processor) -> InputNorm:
    return InputNorm(*processor.affine, processor.layout)


def to_device_of(pixels: Tensor, table: np.ndarray) -> Tensor:
    """Copy a table to the device of `pixels`, without waiting for the work that is queued there."""
    return upload(torch.from_numpy(np.ascontiguousarray(table)), pixels.device)


def as_tiles(pixels: Tensor) -> Tensor:
    """View a batch's packed pixels as `[tiles, 3, side, side]`."""
    side = math.isqrt(pixels.shape[1] // 3)
    return pixels.view(-1, 3, side, side)


def _with_padding_row(pixels: Tensor, norm: InputNorm, dtype: torch.dtype) -> Tensor:
    """Normalise packed pixels, and append one row of zeros, from which all padding is then gathered."""
    values = pixels.new_empty(len(pixels) + 1, pixels.shape[1], dtype=dtype)
    values[-1].zero_()
    norm(pixels, dtype, out=values[:-1])
    return values


def pad_tiles(pixels: Tensor, is_real: np.ndarray, norm: InputNorm, dtype: torch.dtype) -> Tensor:
    """Normalise packed tiles into the places that `is_real` marks, in order, and put zeros in the other places.

    The result is `[*is_real.shape, 3, side, side]`.
    """
    if is_real.all():
        return as_tiles(norm(pixels, dtype)).unflatten(0, is_real.shape)
    values = _with_padding_row(pixels, norm, dtype)
    sources = np.where(is_real.ravel(), is_real.cumsum() - 1, len(pixels))
    return as_tiles(values.index_select(0, to_device_of(pixels, sources))).unflatten(0, is_real.shape)


class PaddedPatches(NamedTuple):
    """Normalised patches with each image padded to the same length, and the tables that describe the padding."""

    values: Tensor  # [images, length, patch width], with zeros as padding
    is_real: Tensor  # bool [images, length]
    places: Tensor  # [length]: each patch's place within its image
    columns: Tensor  # [images, 1]: how many patches wide each image is
    tokens: Tensor  # [images, 1]: how many tokens each image has after pooling
    grids: np.ndarray  # int64 [images, 2], on the host


def pad_patches(pixels: Tensor, grids: Grids, patches: Patches, norm: InputNorm, dtype: torch.dtype) -> PaddedPatches:
    """Normalise packed uint8 patches, and pad each image to `patches.limit`."""
    values = _with_padding_row(pixels, norm, dtype)
    # NumPy builds the tables: beside a busy loader, each call of torch waits for the interpreter lock.
    shapes = np.array(grids, np.int64)
    counts = shapes.prod(1)
    table = np.stack([counts, counts.cumsum() - counts, shapes[:, 1], counts // patches.pool**2])
    lengths, starts, columns, tokens = to_device_of(pixels, table[..., None]).unbind()
    places = torch.arange(patches.limit or 0, device=pixels.device)
    is_real = places < lengths
    padded = F.embedding(torch.where(is_real, starts + places, len(pixels)), values)
    return PaddedPatches(padded, is_real, places, columns, tokens, shapes)
