"""The torch side of a processor: its rescale and normalise as one op, and the padding of packed patches."""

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
    values = pixels.new_empty(len(pixels) + 1, patches.width, dtype=dtype)
    values[-1].zero_()  # All padding is gathered from this last row.
    norm(pixels, dtype, out=values[:-1])
    # NumPy builds the tables: beside a busy loader, each call of torch waits for the interpreter lock.
    shapes = np.array(grids, np.int64)
    counts = shapes.prod(1)
    table = np.stack([counts, counts.cumsum() - counts, shapes[:, 1], counts // patches.pool**2])
    lengths, starts, columns, tokens = upload(torch.from_numpy(table[..., None]), pixels.device).unbind()
    places = torch.arange(patches.limit or 0, device=pixels.device)
    is_real = places < lengths
    padded = F.embedding(torch.where(is_real, starts + places, len(pixels)), values)
    return PaddedPatches(padded, is_real, places, columns, tokens, shapes)
