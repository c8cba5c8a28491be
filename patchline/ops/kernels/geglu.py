"""A gated MLP's first half as one GEMM: `activation(x @ gate.T) * (x @ up.T)`, with the gate in the epilogue."""

from __future__ import annotations

from typing import TypeVar, cast

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import jit, tl
from patchline.ops.kernels.activation import activate_into, activated, allows_ptx, in_float8
from patchline.ops.kernels.float8 import Matrix, Quantized, empty_matrix, linear
from patchline.ops.kernels.gemm import check_operands, launch_tiles, rounded_for, store_tile, tile_product, tiling_for

Like = TypeVar("Like", bound=Matrix)

_RUN = 8  # A thread's accumulators repeat every 8 columns, so it holds both factors of each of its products.
# The unfused product is twice as wide as the result, so only about this many of its values exist at a time.
_MAX_PRODUCT = 2**26
_ROW_MULTIPLE = 128  # Each run of rows then starts on a whole tile, and its FP8 scales stay aligned for cuBLAS.


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Merge two `[width, depth]` matrices into the one that `geglu` takes, in alternating runs of rows."""
    if gate.shape != up.shape or gate.shape[0] % _RUN:
        raise PatchlineError(f"gate {list(gate.shape)} and up {list(up.shape)} need equal rows, a multiple of {_RUN}")
    return torch.stack([gate.unflatten(0, (-1, _RUN)), up.unflatten(0, (-1, _RUN))], 1).flatten(0, 2)


def reference(x: Matrix, weight: Matrix, function: str) -> Matrix:
    out = empty_matrix(x, len(weight) // 2, isinstance(x, Quantized))
    count = max(1, _MAX_PRODUCT // len(weight) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    for first in range(0, len(x), count):
        rows = slice(first, first + count)
        activate_into(out[rows], linear(x[rows], weight), function, _RUN)
    return out


@jit("tiles", "tokens")
def _geglu_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, tiles: tl.tensor,
    WEIGHT_ROWS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr, tokens: tl.tensor, FUNCTION: tl.constexpr, PTX: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WEIGHT_ROWS + COLUMNS - 1) // COLUMNS
    HALF: tl.constexpr = COLUMNS // 2
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        row, column = tile // ACROSS * ROWS, tile % ACROSS * HALF
        both = tile_product(
            x, weight, x_scales, weight_scales, tokens, row, 2 * column, WEIGHT_ROWS, DEPTH, ROWS, COLUMNS, STEP, TMA
        )
        gates, values = both.reshape(ROWS, HALF // RUN, 2, RUN).permute(0, 1, 3, 2).split()
        result = rounded_for(out, activated(gates, FUNCTION, PTX) * values, TMA)
        store_tile(out, result.reshape(ROWS, HALF), tokens, row, column, WEIGHT_ROWS // 2, TMA)


def launch(x: Matrix, weight: Matrix, function: str) -> Matrix:
    tiling = tiling_for(x)
    if tiling is None:
        _op.last = "reference"
        return reference(x, weight, function)
    out = launch_tiles(
        _geglu_kernel, tiling, x, weight, len(weight) // 2, FUNCTION=function, PTX=allows_ptx(x), RUN=_RUN
    )
    return in_float8(out) if isinstance(x, Quantized) else out


_op = Op("geglu", reference, launch)


def geglu(x: Like, weight: Matrix, *, silu: bool = False) -> Like:
    """Compute the gated activations of `x`, `[tokens, depth]`, with a `weight` from `interleave`.

    The gate is the tanh GELU, or with `silu` that of SwiGLU. The result is FP8 if the operands are.
    """
    check_operands(x, weight)
    return cast(Like, _op(x.device, x, weight, "silu" if silu else "tanh_gelu"))
