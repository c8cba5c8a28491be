"""A plain MLP's first half, `activation(x @ weight.T + bias)`, with the activation in the GEMM's epilogue."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.ops._dispatch import Op
from patchline.ops._triton import jit, tl
from patchline.ops.kernels.activation import FUNCTIONS, activate, activate_into, activated, allows_ptx
from patchline.ops.kernels.float8 import FLOAT8, LARGEST, Matrix, Quantized, linear, to_float8
from patchline.ops.kernels.gemm import check_operands, launch_tiles, rounded_for, store_tile, tile_product, tiling_for


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute the tanh GELU of `F.linear(x, weight, bias)`. On a GPU, it runs in the epilogue of cuBLAS's GEMM."""
    # PyTorch has no public name for that epilogue. On the CPU its private one computes the exact GELU instead.
    if x.is_cuda and hasattr(torch, "_addmm_activation"):
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def reference(x: Matrix, weight: Matrix, bias: Tensor, function: str, limit: float) -> Matrix:
    if function == "tanh_gelu" and isinstance(x, Tensor) and isinstance(weight, Tensor):
        return linear_gelu(x, weight, bias)
    hidden = linear(x, weight, bias)
    if isinstance(x, Quantized):
        return activate(hidden, function, float8=True)
    if function != "quick_gelu":  # PyTorch has one kernel for each of the others, and would need three for this one.
        return FUNCTIONS[function](hidden)
    activate_into(hidden, hidden, function)
    return hidden


@jit("tiles", "tokens")
def _linear_activation_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, tiles: tl.tensor,
    WEIGHT_ROWS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr, tokens: tl.tensor, bias: tl.tensor, factor: tl.tensor, FUNCTION: tl.constexpr,
    PTX: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        row, column = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS
        hidden = tile_product(
            x, weight, x_scales, weight_scales, tokens, row, column, WEIGHT_ROWS, DEPTH, ROWS, COLUMNS, STEP, TMA
        )
        unit = column + tl.arange(0, COLUMNS)
        hidden += tl.load(bias + unit, mask=unit < WEIGHT_ROWS, other=0.0).to(tl.float32)[None, :]
        hidden = activated(hidden, FUNCTION, PTX)
        result = rounded_for(out, hidden, TMA) if factor is None else to_float8(hidden * factor)
        store_tile(out, result, tokens, row, column, WEIGHT_ROWS, TMA)


def launch(x: Matrix, weight: Matrix, bias: Tensor, function: str, limit: float) -> Matrix:
    tiling = tiling_for(x)
    is_float8 = isinstance(x, Quantized)
    is_aligned = len(weight) % (16 if is_float8 else 8) == 0  # TMA stores rows that start at multiples of 16 bytes.
    if tiling is None or not is_aligned or (is_float8 and not 0 < limit < math.inf):
        _op.last = "reference"
        return reference(x, weight, bias, function, limit)
    factor = LARGEST / limit if is_float8 else None
    out = launch_tiles(
        _linear_activation_kernel, tiling, x, weight, len(weight), FLOAT8 if is_float8 else None, bias=bias,
        factor=factor, FUNCTION=function, PTX=allows_ptx(x),
    )  # fmt: skip
    if factor is None:
        return out
    return Quantized(out, out.new_full((len(x), 1), 1 / factor, dtype=torch.float32), x.dtype)


_op = Op("linear_activation", reference, launch)


def linear_activation(x: Matrix, weight: Matrix, bias: Tensor, function: str, limit: float = math.inf) -> Matrix:
    """Compute one of `activation.FUNCTIONS` of a linear layer's output, for `x` of `[tokens, depth]`.

    The result is FP8 if the operands are. A tile sees only part of each row, and so cannot find the row's scale.
    `limit` is a promise that no result is larger in size, and gives the kernel one scale for all rows.
    """
    check_operands(x, weight)
    return _op(x.device, x, weight, bias, function, limit)
