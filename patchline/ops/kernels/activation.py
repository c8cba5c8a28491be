"""An MLP's activation in one pass, with its gate and the rounding to FP8 if they are wanted."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import cdiv, is_ampere_or_later, jit, tl, two_blocks
from patchline.ops.kernels.float8 import Matrix, Quantized, empty_matrix, quantize, store_two_blocks, values_and_scales

_TILE = 2048

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": F.gelu,
    "tanh_gelu": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


def reference(x: Tensor, function: str, run: int | None, out: Matrix) -> None:
    if run is None:
        exact = FUNCTIONS[function](x.float())
    else:
        gated, linear = x.float().unflatten(1, (-1, 2, run)).unbind(2)
        exact = (FUNCTIONS[function](gated.flatten(1)).view_as(linear) * linear).flatten(1)
    if isinstance(out, Quantized):
        rounded = quantize(exact, out.dtype)
        out.values.copy_(rounded.values)
        out.scales.copy_(rounded.scales)
    else:
        out.copy_(exact)


def allows_ptx(x: Matrix) -> bool:
    """Return whether a kernel may use NVIDIA's approximate instructions, whose errors bfloat16's rounding hides."""
    return x.dtype == torch.bfloat16 and is_ampere_or_later(x.device)


@jit()
def _times_sigmoid(x: tl.tensor, half_logit: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Compute `x * sigmoid(2 * half_logit)`, the form that every smooth activation here takes."""
    if PTX:  # One instruction, with an error of 2^-11.
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half_logit], tl.float32, True, 1)
        return 0.5 * x * tanh + 0.5 * x
    else:
        return x * tl.sigmoid(2 * half_logit)


@jit()
def activated(x: tl.tensor, FUNCTION: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Apply one of `FUNCTIONS` to float32 values."""
    if FUNCTION == "gelu" and PTX:
        # This polynomial is a minimax fit, within 0.00003 of the exact GELU. Past 7 it would turn down again.
        square = tl.minimum(x * x, 49.0)
        x = _times_sigmoid(x, x * (0.7975078845 + square * (0.0370056459 - 0.0003515168 * square)), PTX)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif FUNCTION == "tanh_gelu":
        x = _times_sigmoid(x, x * (0.7978845608028654 + 0.035677408136300125 * x * x), PTX)
    elif FUNCTION == "quick_gelu":
        x = _times_sigmoid(x, 0.851 * x, PTX)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)  # Unlike a maximum, this keeps a NaN.
    elif FUNCTION == "silu":
        x = _times_sigmoid(x, 0.5 * x, PTX)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@jit()
def _load_activated(
    x: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr,
    FUNCTION: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if RUN is None:
        return activated(tl.load(x + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32), FUNCTION, PTX)
    else:
        at = x + row * (2 * WIDTH) + (column // RUN * (2 * RUN) + column % RUN)
        gate = activated(tl.load(at, mask=inside, other=0.0).to(tl.float32), FUNCTION, PTX)
        return gate * tl.load(at + RUN, mask=inside, other=0.0).to(tl.float32)


@jit("rows")
def _activation_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr,
    FUNCTION: tl.constexpr, PTX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    # A row is held in two blocks, since one block for a width such as 4,304 would be nearly half empty.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, rest_column = tl.arange(0, COLUMNS)[None, :], COLUMNS + tl.arange(0, REST)[None, :]
    inside, rest_inside = (row < rows) & (column < WIDTH), (row < rows) & (rest_column < WIDTH)
    values = _load_activated(x, row, column, inside, WIDTH, RUN, FUNCTION, PTX)
    rest = _load_activated(x, row, rest_column, rest_inside, WIDTH, RUN, FUNCTION, PTX)
    store_two_blocks(out, scales, row, rows, values, column, inside, rest, rest_column, rest_inside, WIDTH)


def launch(x: Tensor, function: str, run: int | None, out: Matrix) -> None:
    rows, width = out.shape
    columns, rest = two_blocks(width)
    block = max(1, _TILE // (2 * columns))
    _activation_kernel[(cdiv(rows, block),)](
        x, *values_and_scales(out), rows, width, run, function, allows_ptx(x), block, columns, rest,
        num_warps=4 if width <= 6144 else 8,
    )  # fmt: skip


_op = Op("activation", reference, launch)


def activate_into(out: Matrix, x: Tensor, function: str, run: int | None = None) -> None:
    """Write one of `FUNCTIONS` of `x`, `[tokens, width]`, to `out`, which may be FP8.

    With `run`, the activation is gated and `x` is twice as wide as `out`. Its columns alternate between `run` gates
    and the `run` values that the gates' activations multiply.
    """
    rows, width = out.shape
    fits = x.shape == (rows, width if run is None else 2 * width) and width % (run or 1) == 0
    if not (fits and x.is_contiguous() and out.is_contiguous()):
        raise PatchlineError(f"x {list(x.shape)} and out {list(out.shape)} must be dense and fit each other")
    _op(x.device, x, function, run, out)


def activate(x: Tensor, function: str, *, gated: bool = False, float8: bool = False) -> Matrix:
    """Apply one of `FUNCTIONS` to `x`. If it is `gated`, the first half's result multiplies the second half."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = empty_matrix(x, width, float8)
    activate_into(out, x, function, width if gated else None)
    return out


def in_float8(x: Tensor) -> Matrix:
    """Round `x` to FP8 in a pass of its own, where the kernel that made it did not hold whole rows."""
    return activate(x, "identity", float8=True)
