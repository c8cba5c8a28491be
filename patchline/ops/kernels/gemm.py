"""What the matrix products with a fused epilogue share: their tiles, and their persistent launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from patchline.ops._triton import INTERPRETED, TensorDescriptor, cdiv, has_large_tiles, jit, tl

# A tile of the product covers ROWS tokens and COLUMNS rows of the weight, and is summed STEP channels at a time.
ROWS, COLUMNS, STEP = 128, 256, 64


def is_tuned(x: Tensor) -> bool:
    """Return whether the fused GEMMs suit `x`: bfloat16 on a GPU with large tiles, and TMA's 16-byte aligned rows."""
    return (INTERPRETED or (has_large_tiles(x.device) and x.dtype == torch.bfloat16)) and x.shape[1] % 8 == 0


@jit()
def tile_product(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    HEIGHT: tl.constexpr = x.block_shape[0]
    WIDTH: tl.constexpr = weight.block_shape[0]
    product = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for depth in range(0, DEPTH, x.block_shape[1]):
        product = tl.dot(x.load([row, depth]), weight.load([column, depth]).T, product)
    return product


def launch_tiles(kernel: Any, x: Tensor, weight: Tensor, width: int, *arguments: object) -> Tensor:
    """Launch a persistent GEMM kernel, and return its `[tokens, width]` output.

    The kernel takes x, weight, out, tiles, TILES_ACROSS, DEPTH and then `arguments`. It should loop over its tiles with
    `flatten=True`, which lets the next tile's loads overlap this tile's epilogue.
    """
    out = x.new_empty(len(x), width)
    across = cdiv(len(weight), COLUMNS)
    tiles = cdiv(len(x), ROWS) * across
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    blocks = ((x, [ROWS, STEP]), (weight, [COLUMNS, STEP]), (out, [ROWS, COLUMNS * width // len(weight)]))
    descriptors = (TensorDescriptor.from_tensor(tensor, block) for tensor, block in blocks)
    kernel[(min(tiles, processors),)](*descriptors, tiles, across, x.shape[1], *arguments, num_warps=8, num_stages=3)
    return out
