"""Matrices in FP8 with a scale for each row: how kernels write them, how references round them, and their product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.ops._triton import INTERPRETED, constant, jit, tl

FLOAT8 = torch.float8_e4m3fn
ALIGNMENT = 16  # Both sides of an FP8 weight must be multiples of this.
LARGEST = 448.0
_SMALLEST_PEAK = 1e-20  # It gives a row of zeros a scale to divide by.
_KERNEL_LARGEST = constant(LARGEST)
_KERNEL_SMALLEST_PEAK = constant(_SMALLEST_PEAK)
_KERNEL_INTERPRETED = constant(INTERPRETED)


@dataclass(frozen=True)
class Quantized:
    """The matrix `values * scales`. A row's scale comes from that row alone, so no image affects another."""

    values: Tensor  # FP8 [rows, width]
    scales: Tensor  # float32 [rows, 1]
    dtype: torch.dtype  # what it was rounded from, and what a linear layer returns for it

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def is_contiguous(self) -> bool:
        return self.values.is_contiguous() and self.scales.is_contiguous()

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Quantized:
        return Quantized(self.values[rows], self.scales[rows], self.dtype)


Matrix: TypeAlias = Tensor | Quantized


def quantize(exact: Tensor, dtype: torch.dtype) -> Quantized:
    """Round a matrix to FP8 in PyTorch, as the kernels do: each row's largest value becomes FP8's largest."""
    exact = exact.float()
    scales = (exact.abs().amax(1, keepdim=True) + _SMALLEST_PEAK) / LARGEST
    return Quantized((exact * (1 / scales)).to(FLOAT8), scales, dtype)


def empty_matrix(like: Matrix, width: int, float8: bool) -> Matrix:
    """Allocate `width` columns for each row of `like`, in its dtype or in FP8."""
    values = torch.empty(len(like), width, dtype=FLOAT8 if float8 else like.dtype, device=like.device)
    return Quantized(values, values.new_empty(len(like), 1, dtype=torch.float32), like.dtype) if float8 else values


def values_and_scales(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Split a matrix into a kernel's arguments."""
    return (matrix.values, matrix.scales) if isinstance(matrix, Quantized) else (matrix, None)


def linear(x: Matrix, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` with the device's own GEMM. Either both matrices are FP8, or neither is."""
    if isinstance(x, Tensor) and isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    assert isinstance(x, Quantized)
    assert isinstance(weight, Quantized)
    if x.values.is_cuda:
        return scaled_linear(x, weight, bias)
    return F.linear(x.dequantize(), weight.dequantize(), None if bias is None else bias.float()).to(x.dtype)


def scaled_linear(x: Quantized, weight: Quantized, bias: Tensor | None) -> Tensor:
    """Compute `linear` on FP8 tensor cores. cuBLAS needs the values and the scales to be aligned to 16 bytes."""
    by_row = F.ScalingType.RowWise
    return F.scaled_mm(
        x.values, weight.values.T, x.scales, by_row, weight.scales.view(1, -1), by_row,
        bias=bias, output_dtype=x.dtype, use_fast_accum=True,
    )  # fmt: skip


@jit()
def row_peaks(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Return each row's largest absolute value, as the int32 `[rows, 1]` that has its float32 bits.

    The bits are ordered as the values are. A maximum of the floats themselves would lose a NaN.
    """
    return tl.max(tl.where(inside, tl.abs(values).to(tl.int32, bitcast=True), 0), 1)[:, None]


@jit()
def store_scales(scales: tl.tensor, peaks: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Store the scales of rows with these `row_peaks`, and return the factors that bring them into FP8's range."""
    scale = (peaks.to(tl.float32, bitcast=True) + _KERNEL_SMALLEST_PEAK) / _KERNEL_LARGEST
    tl.store(scales, scale, mask=inside)
    return 1 / scale


@jit()
def to_float8(values: tl.tensor) -> tl.tensor:
    """Round float32 values to the nearest ones that FP8 has."""
    if _KERNEL_INTERPRETED or not tl.target_info.cuda_capability_geq(9, 0):
        # Triton's cast is wrong in two places. On Ada it truncates to float16 first, and in the interpreter it loses
        # the carry when it rounds up to a power of two. Adding and subtracting a large number rounds to FP8's three
        # bits in float32, after which the cast is exact.
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
        values = (values + large) - large
    return values.to(tl.float8e4nv)


@jit()
def store_quantized(
    target: tl.tensor, scales: tl.tensor, values: tl.tensor, inside: tl.tensor, row_inside: tl.tensor
) -> None:
    """Store whole float32 rows as FP8, with their scales."""
    factors = store_scales(scales, row_peaks(values, inside), row_inside)
    tl.store(target, to_float8(values * factors), mask=inside)


@jit()
def store_two_blocks(
    out: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor, values: tl.tensor, column: tl.tensor,
    inside: tl.tensor, rest: tl.tensor, rest_column: tl.tensor, rest_inside: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store float32 rows that are held as the `two_blocks` of their width. With `scales`, they are stored as FP8."""
    if scales is not None:
        peaks = tl.maximum(row_peaks(values, inside), row_peaks(rest, rest_inside))
        factors = store_scales(scales + row, peaks, row < rows)
        values, rest = to_float8(values * factors), to_float8(rest * factors)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=inside)
    tl.store(out + row * WIDTH + rest_column, rest.to(out.dtype.element_ty), mask=rest_inside)
