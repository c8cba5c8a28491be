"""LayerNorm of a residual stream whose biases are kept apart, so that GEMMs can add to the stream in place."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._rms import inverse_rms
from patchline.ops._triton import cdiv, jit, power_of_2, tl
from patchline.ops.kernels.float8 import Matrix, empty_matrix, quantize, store_quantized, values_and_scales

_TILE = 2048


def reference(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, float8: bool) -> Matrix:
    exact = F.layer_norm(x.float() + shift, x.shape[-1:], weight.float(), bias.float(), eps)
    return quantize(exact, x.dtype) if float8 else exact.to(x.dtype)


@jit("rows")
def _layer_norm_kernel(
    x: tl.tensor, shift: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, present = row * WIDTH + column, column < WIDTH
    values = tl.load(x + at, mask=present & (row < rows), other=0.0).to(tl.float32)
    values += tl.load(shift + column, mask=present, other=0.0)
    values = tl.where(present, values - (tl.sum(values, 1) / WIDTH)[:, None], 0.0)
    values *= inverse_rms(values, eps, WIDTH) * tl.load(weight + column, mask=present).to(tl.float32)
    values += tl.load(bias + column, mask=present).to(tl.float32)
    if scales is None:
        tl.store(out + at, values.to(out.dtype.element_ty), mask=present & (row < rows))
    else:
        store_quantized(out + at, scales + row, values, present & (row < rows), row < rows)


def launch(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float, float8: bool) -> Matrix:
    rows, width = x.shape
    out = empty_matrix(x, width, float8)
    columns = power_of_2(width)
    block = max(1, _TILE // columns)
    _layer_norm_kernel[(cdiv(rows, block),)](
        x, shift, weight, bias, *values_and_scales(out), rows, eps, width, block, columns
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
