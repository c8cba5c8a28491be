"""A gated MLP's first half as one GEMM: `activation(x @ gate.T) * (x @ up.T)`, with the gate in the epilogue."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import INTERPRETED, jit, tl
from patchline.ops.kernels.gemm import is_tuned, launch_tiles, tile_product

_RUN = 8  # A thread's accumulators repeat every 8 columns, so it holds both factors of each of its products.


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Merge two `[width, depth]` matrices into the one that `geglu` takes, in alternating runs of rows."""
    if gate.shape != up.shape or gate.shape[0] % _RUN:
        raise PatchlineError(f"gate {list(gate.shape)} and up {list(up.shape)} need equal rows, a multiple of {_RUN}")
    return torch.stack([gate.unflatten(0, (-1, _RUN)), up.unflatten(0, (-1, _RUN))], 1).flatten(0, 2)


def reference(x: Tensor, weight: Tensor, silu: bool) -> Tensor:
    gated, linear = F.linear(x, weight).unflatten(1, (-1, 2, _RUN)).unbind(2)
    gate = F.silu(gated.flatten(1)) if silu else F.gelu(gated.flatten(1), approximate="tanh")
    return gate.view_as(linear).mul_(linear).flatten(1)


@jit()
def _gelu_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    inner = x * (0.7978845608028654 + 0.035677408136300125 * x * x)
    if PTX:  # One instruction, with an error of 2^-11: below bfloat16's rounding.
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
        return 0.5 * x * tanh + 0.5 * x
    else:
        return x * tl.sigmoid(2 * inner)


@jit("tiles")
def _geglu_kernel(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, tiles: tl.tensor,
    TILES_ACROSS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr, RUN: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = out.block_shape[0]
    COLUMNS: tl.constexpr = out.block_shape[1]
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // TILES_ACROSS * ROWS, tile % TILES_ACROSS * COLUMNS
        both = tile_product(x, weight, row, 2 * column, DEPTH)
        gated, linear = both.reshape(ROWS, COLUMNS // RUN, 2, RUN).permute(0, 1, 3, 2).split()
        gate = gated * tl.sigmoid(gated) if SILU else _gelu_tanh(gated, PTX)
        out.store([row, column], (gate * linear).to(out.dtype).reshape(ROWS, COLUMNS))


def launch(x: Tensor, weight: Tensor, silu: bool) -> Tensor:
    if not is_tuned(x):
        _op.last = "reference"
        return reference(x, weight, silu)
    return launch_tiles(_geglu_kernel, x, weight, len(weight) // 2, not INTERPRETED, _RUN, silu)


_op = Op("geglu", reference, launch)


def geglu(x: Tensor, weight: Tensor, *, silu: bool = False) -> Tensor:
    """Compute the gated activations of `x`, `[tokens, depth]`, with a `weight` from `interleave`.

    The gate is the tanh GELU, or with `silu` that of SwiGLU.
    """
    if x.ndim != 2 or weight.shape[1] != x.shape[1] or not (x.is_contiguous() and weight.is_contiguous()):
        raise PatchlineError(f"x {list(x.shape)} and weight {list(weight.shape)} must be dense and equally deep")
    return _op(x.device, x, weight, silu)
