"""A plain MLP's first half, `activation(x @ weight.T + bias)`, for the activations that cuBLAS cannot fuse."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from patchline.ops._dispatch import Op
from patchline.ops._triton import jit, tl
from patchline.ops.kernels.activation import FUNCTIONS, activate_into, activated, allows_ptx
from patchline.ops.kernels.gemm import check_operands, launch_tiles, rounded_for, store_tile, tile_product, tiling_for


def reference(x: Tensor, weight: Tensor, bias: Tensor, function: str) -> Tensor:
    hidden = F.linear(x, weight, bias)
    if function != "quick_gelu":  # PyTorch has one kernel for each of the others, and would need three for this one.
        return FUNCTIONS[function](hidden)
    activate_into(hidden, hidden, function)
    return hidden


@jit("tiles", "tokens")
def _linear_activation_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, tiles: tl.tensor,
    WEIGHT_ROWS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr, tokens: tl.tensor, bias: tl.tensor, FUNCTION: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        row, column = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS
        hidden = tile_product(
            x, weight, x_scales, weight_scales, tokens, row, column, WEIGHT_ROWS, DEPTH, ROWS, COLUMNS, STEP, TMA
        )
        unit = column + tl.arange(0, COLUMNS)
        hidden += tl.load(bias + unit, mask=unit < WEIGHT_ROWS, other=0.0).to(tl.float32)[None, :]
        store_tile(out, rounded_for(out, activated(hidden, FUNCTION, PTX), TMA), tokens, row, column, WEIGHT_ROWS, TMA)


def launch(x: Tensor, weight: Tensor, bias: Tensor, function: str) -> Tensor:
    tiling = tiling_for(x, by_default=False)
    if tiling is None or len(weight) % 8:  # TMA stores rows that start at multiples of 16 bytes.
        _op.last = "reference"
        return reference(x, weight, bias, function)
    return launch_tiles(
        _linear_activation_kernel, tiling, x, weight, len(weight), bias=bias, FUNCTION=function, PTX=allows_ptx(x)
    )


_op = Op("linear_activation", reference, launch)


def linear_activation(x: Tensor, weight: Tensor, bias: Tensor, function: str) -> Tensor:
    """Compute one of `activation.FUNCTIONS` of a linear layer's output, for `x` of `[tokens, depth]`."""
    check_operands(x, weight)
    return _op(x.device, x, weight, bias, function)
