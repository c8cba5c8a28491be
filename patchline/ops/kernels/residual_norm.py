"""The step between two sublayers in one pass: post-norm, residual add, layer scale and the next pre-norm."""

from __future__ import annotations

from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._rms import inverse_rms, rms_norm
from patchline.ops._triton import cdiv, jit, power_of_2, tl
from patchline.ops.kernels.float8 import Matrix, empty_matrix, quantize, store_quantized, values_and_scales

_TILE = 1024  # the values that one warp takes. A row within one warp is summed without shared memory.


def reference(
    stream: Tensor, update: Tensor, post_weight: Tensor, pre_weight: Tensor | None, scale: Tensor | None, eps: float,
    float8: bool,
) -> Matrix:  # fmt: skip
    total = stream.float() + rms_norm(update, post_weight, eps)
    if scale is not None:
        total = total * scale.float()
    stream.copy_(total)
    if pre_weight is None:
        return stream
    exact = rms_norm(total, pre_weight, eps)
    return quantize(exact, stream.dtype) if float8 else exact.to(stream.dtype)


@jit("rows")
def _residual_norm_kernel(
    stream: tl.tensor, update: tl.tensor, post_weight: tl.tensor, pre_weight: tl.tensor, scale: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    delta = tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
    total = tl.load(stream + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(post_weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    total += delta * inverse_rms(delta, eps, WIDTH) * weight
    if scale is not None:
        total *= tl.load(scale).to(tl.float32)
    tl.store(stream + at, total.to(stream.dtype.element_ty), mask=inside)
    if pre_weight is not None:
        weight = tl.load(pre_weight + column, mask=column < WIDTH).to(tl.float32)
        target = out + at
        normed = total * inverse_rms(total, eps, WIDTH) * weight
        if out_scales is None:
            tl.store(target, normed.to(out.dtype.element_ty), mask=inside)
        else:
            store_quantized(target, out_scales + row, normed, inside, row < rows)


def launch(
    stream: Tensor, update: Tensor, post_weight: Tensor, pre_weight: Tensor | None, scale: Tensor | None, eps: float,
    float8: bool,
) -> Matrix:  # fmt: skip
    rows, width = stream.shape
    out = stream if pre_weight is None else empty_matrix(stream, width, float8)
    columns = power_of_2(width)
    block = max(1, _TILE // columns)
    _residual_norm_kernel[(cdiv(rows, block),)](
        stream, update, post_weight, pre_weight, scale, *values_and_scales(out), rows, eps, width, block, columns,
        num_warps=cdiv(columns, _TILE),
    )  # fmt: skip
    return out


_op = Op("residual_norm", reference, launch)


def residual_norm_(
    stream: Tensor,
    update: Tensor,
    post_weight: Tensor,
    pre_weight: Tensor | None,
    eps: float,
    scale: Tensor | None = None,
    *,
    float8: bool = False,
) -> Matrix:
    """Set `stream = (stream + norm(update) * post_weight) * scale`, and return `norm(stream) * pre_weight`.

    Without `pre_weight` the result is `stream` itself. With it and `float8`, the result is rounded to FP8.
    """
    if stream.ndim != 2 or stream.shape != update.shape or not (stream.is_contiguous() and update.is_contiguous()):
        raise PatchlineError(f"stream {list(stream.shape)} and update {list(update.shape)} must be equal and dense")
    return _op(stream.device, stream, update, post_weight, pre_weight, scale, eps, float8)
