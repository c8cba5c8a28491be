"""What the matrix products with a fused epilogue share: when they run, their tiles, and their launch."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._triton import INTERPRETED, TensorDescriptor, cdiv, has_large_tiles, is_ampere_or_later, jit, tl
from patchline.ops.kernels.float8 import Matrix, Quantized, values_and_scales

GEMM = "PATCHLINE_GEMM"
CHOICES = ("auto", "cublas", "no-tma")


class Tiling(NamedTuple):
    """A tile of the product covers `rows` tokens and `columns` rows of the weight."""

    rows: int
    columns: int
    step: int  # the channels that are summed at a time
    warps: int
    stages: int
    tma: bool


# The keys say whether the operands are FP8. Tiles without TMA fit into Ada's 99 kB of shared memory.
_WITH_TMA = {False: Tiling(128, 256, 64, 8, 3, tma=True), True: Tiling(128, 256, 128, 8, 3, tma=True)}
_WITHOUT_TMA = {False: Tiling(128, 128, 32, 4, 4, tma=False), True: Tiling(128, 128, 128, 8, 3, tma=False)}


def tiling_for(x: Matrix) -> Tiling | None:
    """Return the tiles of a fused GEMM on `x`, or None where cuBLAS is to run."""
    choice = os.environ.get(GEMM) or "auto"
    if choice not in CHOICES:
        raise PatchlineError(f"{GEMM} is {choice!r}: unset it, or use one of {', '.join(CHOICES)}")
    is_float8 = isinstance(x, Quantized)
    is_aligned = x.shape[1] % (16 if is_float8 else 8) == 0  # to 16 bytes
    if not (is_aligned and (INTERPRETED or (is_ampere_or_later(x.device) and x.dtype == torch.bfloat16))):
        return None
    if choice == "no-tma":
        return _WITHOUT_TMA[is_float8]
    return _WITH_TMA[is_float8] if choice != "cublas" and (INTERPRETED or has_large_tiles(x.device)) else None


@jit()
def tile_product(
    x: tl.tensor, weight: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, tokens: tl.tensor, row: tl.tensor,
    column: tl.tensor, WEIGHT_ROWS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One float32 tile of `x @ weight.T`. The matrices are tensor descriptors with TMA, and otherwise pointers."""
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    if TMA:
        for depth in range(0, DEPTH, STEP):
            product = tl.dot(x.load([row, depth]), weight.load([column, depth]).T, product)
    else:
        # Rows past a matrix's end repeat its last one, which needs no mask. Their results are never stored.
        step = tl.arange(0, STEP)
        x_rows = x + tl.minimum(row + tl.arange(0, ROWS), tokens - 1).to(tl.int64)[:, None] * DEPTH
        weight_rows = weight + tl.minimum(column + tl.arange(0, COLUMNS), WEIGHT_ROWS - 1)[None, :] * DEPTH
        for depth in range(0, DEPTH, STEP):
            channel = depth + step
            present = (channel < DEPTH) | (DEPTH % STEP == 0)
            left = tl.load(x_rows + channel[None, :], mask=present[None, :], other=0.0)
            right = tl.load(weight_rows + channel[:, None], mask=present[:, None], other=0.0)
            product = tl.dot(left, right, product)
    if x_scales is not None:
        token, unit = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
        product *= tl.load(x_scales + token, mask=token < tokens, other=0.0)[:, None]
        product *= tl.load(weight_scales + unit, mask=unit < WEIGHT_ROWS, other=0.0)[None, :]
    return product


@jit()
def rounded_for(out: tl.tensor, values: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    """Cast `values` to the dtype that `out` stores."""
    if TMA:
        return values.to(out.dtype)
    else:
        return values.to(out.dtype.element_ty)


@jit()
def store_tile(
    out: tl.tensor, tile: tl.tensor, tokens: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:  # fmt: skip
    if TMA:
        out.store([row, column], tile)
    else:
        token, unit = row + tl.arange(0, tile.shape[0])[:, None], column + tl.arange(0, tile.shape[1])[None, :]
        tl.store(out + token.to(tl.int64) * WIDTH + unit, tile, mask=(token < tokens) & (unit < WIDTH))


def launch_tiles(
    kernel: Any,
    tiling: Tiling,
    x: Matrix,
    weight: Matrix,
    width: int,
    dtype: torch.dtype | None = None,
    **arguments: object,
) -> Tensor:
    """Launch a GEMM kernel with the arguments of `tile_product`, `out`, `tiles` and `arguments`, and return `out`.

    `out` has `width` columns, and the dtype of `x` unless `dtype` gives another.

    With TMA the kernel is persistent. It should loop over its tiles with `flatten=TMA`, which lets the next tile's
    loads overlap this tile's epilogue. Without TMA, each tile has a program of its own.
    """
    (left, x_scales), (right, weight_scales) = values_and_scales(x), values_and_scales(weight)
    out = left.new_empty(len(x), width, dtype=dtype or x.dtype)
    rows, columns, step = tiling.rows, tiling.columns, tiling.step
    programs = tiles = cdiv(len(x), rows) * cdiv(len(weight), columns)
    matrices: list[Any] = [left, right, out]
    if tiling.tma:
        blocks = ([rows, step], [columns, step], [rows, columns * width // len(weight)])
        matrices = list(map(TensorDescriptor.from_tensor, matrices, blocks))
        programs = min(tiles, torch.cuda.get_device_properties(x.device).multi_processor_count if out.is_cuda else 2)
    # Only pointers and scales need the number of tokens, since a descriptor knows where its matrix ends.
    arguments.setdefault("tokens", None if tiling.tma and x_scales is None else len(x))
    kernel[(programs,)](
        *matrices, x_scales, weight_scales, tiles, len(weight), x.shape[1], rows, columns, step, tiling.tma,
        **arguments, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def check_operands(x: Matrix, weight: Matrix) -> None:
    dense = len(x.shape) == 2 and x.is_contiguous() and weight.is_contiguous()
    if not dense or weight.shape[1] != x.shape[1] or isinstance(x, Quantized) != isinstance(weight, Quantized):
        raise PatchlineError(
            f"x {list(x.shape)} and weight {list(weight.shape)} must be dense, equally deep, and both FP8 or neither"
        )
