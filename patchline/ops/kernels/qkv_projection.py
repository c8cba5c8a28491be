"""The QKV projection with `qkv_norm_rope_` in the GEMM's epilogue, so that q, k and v are written only once."""

from __future__ import annotations

import math

from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import INTERPRETED, jit, tl
from patchline.ops.kernels.float8 import Matrix, linear
from patchline.ops.kernels.gemm import check_operands, launch_tiles, rounded_for, store_tile, tile_product, tiling_for
from patchline.ops.kernels.qkv_norm_rope import Rope, qkv_norm_rope_


def reference(x: Matrix, weight: Matrix, q_norm: Tensor, k_norm: Tensor, rope: Rope, heads: int, eps: float) -> Tensor:
    qkv = linear(x, weight).view(len(x), -1, rope.head_dim)
    qkv_norm_rope_(qkv, q_norm, k_norm, rope.table, heads, eps)
    return qkv


@jit()
def _cos_sin(angle: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if PTX:  # One instruction each, with an error below bfloat16's rounding.
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        return cos, tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        return tl.cos(angle), tl.sin(angle)


@jit("tiles", "tokens")
def _qkv_projection_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_scales: tl.tensor, weight_scales: tl.tensor, tiles: tl.tensor,
    WEIGHT_ROWS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    TMA: tl.constexpr, q_norm: tl.tensor, k_norm: tl.tensor, positions: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    LOG2_THETA: tl.constexpr, K_START: tl.constexpr, V_START: tl.constexpr, DIM: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = WEIGHT_ROWS // COLUMNS
    HALF: tl.constexpr = COLUMNS // 2
    PAIRS: tl.constexpr = DIM // 4  # of each of the two axes
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        row, column = tile // ACROSS * ROWS, tile % ACROSS * 2 * HALF
        heads = tile_product(
            x, weight, x_scales, weight_scales, tokens, row, column, WEIGHT_ROWS, DEPTH, ROWS, COLUMNS, STEP, TMA
        ).reshape(ROWS, 2 * HALF // DIM, DIM)
        heads *= tl.rsqrt(tl.sum(heads * heads, 2) / DIM + eps)[:, :, None]
        norm = tl.where(column < K_START, q_norm, k_norm) + tl.arange(0, 2 * HALF)[None, :] % DIM
        values = heads.reshape(ROWS, 2 * HALF) * tl.load(norm, mask=column < V_START, other=1.0).to(tl.float32)

        token, pair = row + tl.arange(0, ROWS)[:, None], tl.arange(0, HALF)[None, :]
        rotated = (token < tokens) & (column < V_START)
        first = tl.load(positions + 2 * token, mask=rotated, other=0).to(tl.float32)
        second = tl.load(positions + 2 * token + 1, mask=rotated, other=0).to(tl.float32)
        frequency = tl.exp2((pair % PAIRS).to(tl.float32) * (-LOG2_THETA / PAIRS))
        cos, sin = _cos_sin(tl.where(pair // PAIRS % 2 == 0, first, second) * frequency, PTX)
        low, high = values.reshape(ROWS, HALF // PAIRS, 2, PAIRS).permute(0, 1, 3, 2).split()
        low, high = low.reshape(ROWS, HALF), high.reshape(ROWS, HALF)
        both = tl.join(rounded_for(out, low * cos - high * sin, TMA), rounded_for(out, high * cos + low * sin, TMA))
        both = both.reshape(ROWS, HALF // PAIRS, PAIRS, 2).permute(0, 1, 3, 2)
        store_tile(out, both.reshape(ROWS, 2 * HALF), tokens, row, column, WEIGHT_ROWS, TMA)


def launch(x: Matrix, weight: Matrix, q_norm: Tensor, k_norm: Tensor, rope: Rope, heads: int, eps: float) -> Tensor:
    dim, width = rope.head_dim, len(weight)
    k_start, v_start = heads * dim, (width + heads * dim) // 2
    tiling = tiling_for(x) if rope.positions.shape[1] == 2 and dim == 64 else None
    # A tile must hold whole heads, and only q, only k or only v.
    if tiling is None or k_start % tiling.columns or v_start % tiling.columns:
        _op.last = "reference"
        return reference(x, weight, q_norm, k_norm, rope, heads, eps)
    qkv = launch_tiles(
        _qkv_projection_kernel, tiling, x, weight, width, q_norm=q_norm, k_norm=k_norm, positions=rope.positions,
        tokens=len(x), eps=eps, LOG2_THETA=math.log2(rope.theta), K_START=k_start, V_START=v_start, DIM=dim,
        PTX=not INTERPRETED,
    )  # fmt: skip
    return qkv.view(len(x), -1, dim)


_op = Op("qkv_projection", reference, launch)


def qkv_projection(
    x: Matrix, weight: Matrix, q_norm: Tensor, k_norm: Tensor, rope: Rope, q_heads: int, eps: float
) -> Tensor:
    """Project `[tokens, depth]` to `[tokens, q_heads + 2 * kv_heads, head_dim]`, normed and rotated."""
    check_operands(x, weight)
    if len(x) != len(rope.positions) or not rope.positions.is_contiguous():
        raise PatchlineError(f"positions {list(rope.positions.shape)} must be dense and fit x {list(x.shape)}")
    return _op(x.device, x, weight, q_norm, k_norm, rope, q_heads, eps)
