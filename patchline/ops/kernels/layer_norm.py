"""LayerNorm of a residual stream whose biases are kept apart, so that GEMMs can add to the stream in place."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import INTERPRETED, cdiv, jit, power_of_2, tl, two_blocks
from patchline.ops.kernels.float8 import Matrix, empty_matrix, quantize, store_two_blocks, values_and_scales

_ROWS = 32 if INTERPRETED else 2  # The interpreter runs one program after the other.
_WIDTH_PER_WARP = 1536  # A row that one warp holds is summed without shared memory.


def reference(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, float8: bool) -> Matrix:
    exact = F.layer_norm(x.float() + shift, x.shape[-1:], weight.float(), bias.float(), eps)
    return quantize(exact, x.dtype) if float8 else exact.to(x.dtype)


@jit()
def _load_shifted(
    x: tl.tensor, shift: tl.tensor, column: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    values = tl.load(x + column, mask=is_row & (column < WIDTH), other=0.0).to(tl.float32)
    return values + tl.load(shift + column, mask=column < WIDTH, other=0.0)


@jit()
def _affine(values: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    values *= tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    return values + tl.load(bias + column, mask=column < WIDTH, other=0.0).to(tl.float32)


@jit("rows")
def _layer_norm_kernel(
    x: tl.tensor, shift: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    # A row is held in two blocks, since one block for a width such as 1,152 would be nearly half empty.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, rest_column = tl.arange(0, COLUMNS)[None, :], COLUMNS + tl.arange(0, REST)[None, :]
    inside, rest_inside = (row < rows) & (column < WIDTH), (row < rows) & (rest_column < WIDTH)
    values = _load_shifted(x + row * WIDTH, shift, column, row < rows, WIDTH)
    rest = _load_shifted(x + row * WIDTH, shift, rest_column, row < rows, WIDTH)
    mean = (tl.sum(values, 1) + tl.sum(rest, 1))[:, None] / WIDTH
    values, rest = tl.where(column < WIDTH, values - mean, 0.0), tl.where(rest_column < WIDTH, rest - mean, 0.0)
    factor = tl.rsqrt((tl.sum(values * values, 1) + tl.sum(rest * rest, 1)) / WIDTH + eps)[:, None]
    values = _affine(values * factor, weight, bias, column, WIDTH)
    rest = _affine(rest * factor, weight, bias, rest_column, WIDTH)
    store_two_blocks(out, scales, row, rows, values, column, inside, rest, rest_column, rest_inside, WIDTH)


def launch(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, float8: bool) -> Matrix:
    rows, width = x.shape
    out = empty_matrix(x, width, float8)
    columns, rest = two_blocks(width)
    warps = power_of_2(cdiv(width, _WIDTH_PER_WARP))
    _layer_norm_kernel[(cdiv(rows, _ROWS),)](
        x, shift, weight, bias, *values_and_scales(out), rows, eps, width, _ROWS, columns, rest, num_warps=warps
    )
    return out


_op = Op("layer_norm", reference, launch)


def layer_norm(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, *, float8: bool = False) -> Matrix:
    """Compute the LayerNorm of `x + shift`, where `x` is `[tokens, width]` and `shift` is float32 `[width]`.

    With `float8`, the result is rounded to FP8 and not to the dtype of `x`.
    """
    if x.ndim != 2 or not x.is_contiguous() or not x.shape[1:] == shift.shape == weight.shape == bias.shape:
        raise PatchlineError(f"x {list(x.shape)} must be dense and as wide as its weight {list(weight.shape)}")
    return _op(x.device, x, shift, weight, bias, eps, float8)
