"""QK-norm's references and Triton kernels, forward and backward.

Tensors have at most four axes, the last being one head with a stride of 1. The other strides are free.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from patchline.ops._dispatch import Op
from patchline.ops._rms import inverse_rms, rms_norm
from patchline.ops._triton import cdiv, jit, power_of_2, tl

_TILE = 2048
_PADDED_TILE = 4096
_SMALL_HEAD_TILE = 1024  # for heads of up to 64
_BACKWARD_PROGRAMS = 1024  # Each leaves one partial sum of the weight's gradient.


class Arithmetic(NamedTuple):
    eps: float
    weight_offset: float  # added to the weight, in float32
    round_before_weight: bool  # to the input's dtype


def _unweighted(x: Tensor, arithmetic: Arithmetic) -> Tensor:
    normed = rms_norm(x, None, arithmetic.eps)
    return normed.to(x.dtype).float() if arithmetic.round_before_weight else normed


def reference(
    inputs: list[Tensor], weights: list[Tensor | None], outputs: list[Tensor], arithmetic: Arithmetic
) -> None:
    """Each list holds q's entry, then k's if there is one. An output may be its input."""
    for x, weight, out in zip(inputs, weights, outputs, strict=True):
        normed = _unweighted(x, arithmetic)
        out.copy_(normed if weight is None else normed * (weight.float() + arithmetic.weight_offset))


def reference_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, x_grad: Tensor, arithmetic: Arithmetic
) -> Tensor | None:
    """Fills `x_grad`, and returns the weight's gradient in float32."""
    factor = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + arithmetic.eps)
    normed = x * factor
    pulled = grad.float() if weight is None else grad * (weight.float() + arithmetic.weight_offset)
    x_grad.copy_(factor * (pulled - normed * (pulled * normed).mean(-1, keepdim=True)))
    return None if weight is None else (grad * _unweighted(x, arithmetic)).reshape(-1, x.shape[-1]).sum(0)


@jit()
def _offsets(row: tl.tensor, middle: tl.tensor, inner: tl.tensor, strides: tl.tuple, UNIT: tl.constexpr) -> tl.tensor:
    """Where each head starts, as `[rows, 1]`. Triton only notices multiples of 16, so UNIT tells it about 72's 8."""
    row, inner = row.to(tl.uint32), inner.to(tl.uint32)
    if middle is None:  # With lanes idle, as at 72, a second division would cost more time than the memory does.
        at = (row // inner).to(tl.int64) * strides[1]
    else:
        middle = middle.to(tl.uint32)
        at = (row // inner // middle).to(tl.int64) * strides[0] + (row // inner % middle).to(tl.int64) * strides[1]
    return tl.multiple_of(at + (row % inner).to(tl.int64) * strides[2], UNIT)[:, None]


@jit()
def _norm_heads(
    block: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor, middle: tl.tensor,
    inner: tl.tensor, x_strides: tl.tuple, out_strides: tl.tuple, eps: tl.tensor, OFFSET: tl.constexpr,
    ROUND: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = block * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < DIM)
    values = tl.load(x + _offsets(row, middle, inner, x_strides, UNIT) + column, mask=inside, other=0.0).to(tl.float32)
    values *= inverse_rms(values, eps, DIM)
    if ROUND:
        values = values.to(x.dtype.element_ty).to(tl.float32)
    if weight is not None:
        values *= tl.load(weight + column, mask=column < DIM).to(tl.float32) + OFFSET
    target = out + _offsets(row, middle, inner, out_strides, UNIT) + column
    tl.store(target, values.to(out.dtype.element_ty), mask=inside)


@jit("q_rows", "q_middle", "q_inner", "k_rows", "k_middle", "k_inner")
def _qk_norm_kernel(
    q: tl.tensor, q_weight: tl.tensor, q_out: tl.tensor, q_rows: tl.tensor, q_middle: tl.tensor, q_inner: tl.tensor,
    q_strides: tl.tuple, q_out_strides: tl.tuple,
    k: tl.tensor, k_weight: tl.tensor, k_out: tl.tensor, k_rows: tl.tensor, k_middle: tl.tensor, k_inner: tl.tensor,
    k_strides: tl.tuple, k_out_strides: tl.tuple,
    eps: tl.tensor, OFFSET: tl.constexpr, ROUND: tl.constexpr,
    DIM: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block, q_blocks = tl.program_id(0), tl.cdiv(q_rows, ROWS)
    if block < q_blocks:
        _norm_heads(
            block, q, q_weight, q_out, q_rows, q_middle, q_inner, q_strides, q_out_strides,
            eps, OFFSET, ROUND, DIM, UNIT, ROWS, COLUMNS,
        )  # fmt: skip
    elif k is not None:
        _norm_heads(
            block - q_blocks, k, k_weight, k_out, k_rows, k_middle, k_inner, k_strides, k_out_strides,
            eps, OFFSET, ROUND, DIM, UNIT, ROWS, COLUMNS,
        )  # fmt: skip


@jit("rows", "middle", "inner")
def _qk_norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, x_grad: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, middle: tl.tensor, inner: tl.tensor,
    grad_strides: tl.tuple, x_strides: tl.tuple, x_grad_strides: tl.tuple, eps: tl.tensor, OFFSET: tl.constexpr,
    ROUND: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    scale = tl.full([1, COLUMNS], 1.0, tl.float32)
    if weight is not None:
        scale = tl.load(weight + column, mask=column < DIM, other=0.0).to(tl.float32) + OFFSET
    weight_grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)
        inside = (row[:, None] < rows) & (column < DIM)
        values = tl.load(x + _offsets(row, middle, inner, x_strides, UNIT) + column, mask=inside, other=0.0)
        incoming = tl.load(grad + _offsets(row, middle, inner, grad_strides, UNIT) + column, mask=inside, other=0.0)
        factor = inverse_rms(values.to(tl.float32), eps, DIM)
        normed, pulled = values.to(tl.float32) * factor, incoming.to(tl.float32) * scale
        result = factor * (pulled - normed * (tl.sum(pulled * normed, 1) / DIM)[:, None])
        target = x_grad + _offsets(row, middle, inner, x_grad_strides, UNIT) + column
        tl.store(target, result.to(x_grad.dtype.element_ty), mask=inside)
        if ROUND:
            normed = normed.to(x.dtype.element_ty).to(tl.float32)
        weight_grad += tl.where(inside, incoming.to(tl.float32) * normed, 0.0)
    if weight is not None:
        tl.store(partial_sums + tl.program_id(0) * DIM + column, tl.sum(weight_grad, 0)[None, :], mask=column < DIM)


def _sizes(x: Tensor) -> tuple[int, int | None, int]:
    """The number of heads in all, and the two inner of the three axes that count them, where there are three."""
    outer, middle, inner = (1, 1, 1, *x.shape)[-4:-1]
    return outer * middle * inner, middle if x.ndim > 3 else None, inner


def _strides(x: Tensor) -> tuple[int, ...]:
    return (0, 0, 0, *x.stride())[-4:-1]


_NO_K = (None, None, None, 0, 1, 1, (0,), (0,))


def launch(inputs: list[Tensor], weights: list[Tensor | None], outputs: list[Tensor], arithmetic: Arithmetic) -> None:
    dim = inputs[0].shape[-1]
    columns = power_of_2(dim)
    tile = _PADDED_TILE if dim != columns else _TILE if dim > 64 else _SMALL_HEAD_TILE
    rows, blocks, unit = tile // columns, 0, 16
    arguments: list[object] = []
    for x, weight, out in zip(inputs, weights, outputs, strict=True):
        sizes, strides, out_strides = _sizes(x), _strides(x), _strides(out)
        arguments += (x, weight, out, *sizes, strides, out_strides)
        blocks, unit = blocks + cdiv(sizes[0], rows), math.gcd(unit, *strides, *out_strides)
    if blocks:
        _qk_norm_kernel[(blocks,)](
            *arguments, *(_NO_K if len(inputs) == 1 else ()), *arithmetic, dim, unit, rows, columns
        )


def launch_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, x_grad: Tensor, arithmetic: Arithmetic
) -> Tensor | None:
    dim, sizes, strides = x.shape[-1], _sizes(x), (_strides(grad), _strides(x), _strides(x_grad))
    columns = power_of_2(dim)
    rows = _TILE // columns
    programs = min(cdiv(sizes[0], rows), _BACKWARD_PROGRAMS)
    partial_sums = None if weight is None else x.new_empty(programs, dim, dtype=torch.float32)
    if programs:
        _qk_norm_backward_kernel[(programs,)](
            grad, x, weight, x_grad, partial_sums, *sizes, *strides, *arithmetic,
            dim, math.gcd(16, *strides[0], *strides[1], *strides[2]), rows, columns,
        )  # fmt: skip
    return None if partial_sums is None else partial_sums.sum(0)


forward_op = Op("qk_norm", reference, launch)
backward_op = Op("qk_norm_backward", reference_backward, launch_backward)
