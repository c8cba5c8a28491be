"""The QKV projection with `qkv_norm_rope_` in the GEMM's epilogue, so that q, k and v are written only once."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import INTERPRETED, jit, tl
from patchline.ops.kernels.gemm import COLUMNS, is_tuned, launch_tiles, tile_product
from patchline.ops.kernels.qkv_norm_rope import Rope, qkv_norm_rope_


def reference(x: Tensor, weight: Tensor, q_norm: Tensor, k_norm: Tensor, rope: Rope, heads: int, eps: float) -> Tensor:
    qkv = F.linear(x, weight).view(len(x), -1, rope.head_dim)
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
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, tiles: tl.tensor,
    TILES_ACROSS: tl.constexpr, DEPTH: tl.constexpr, q_norm: tl.tensor, k_norm: tl.tensor, positions: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, LOG2_THETA: tl.constexpr, K_START: tl.constexpr, V_START: tl.constexpr,
    DIM: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = out.block_shape[0]
    HALF: tl.constexpr = out.block_shape[1] // 2
    PAIRS: tl.constexpr = DIM // 4  # of each of the two axes
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // TILES_ACROSS * ROWS, tile % TILES_ACROSS * 2 * HALF
        heads = tile_product(x, weight, row, column, DEPTH).reshape(ROWS, 2 * HALF // DIM, DIM)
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
        both = tl.join((low * cos - high * sin).to(out.dtype), (high * cos + low * sin).to(out.dtype))
        both = both.reshape(ROWS, HALF // PAIRS, PAIRS, 2).permute(0, 1, 3, 2)
        out.store([row, column], both.reshape(ROWS, 2 * HALF))


def launch(x: Tensor, weight: Tensor, q_norm: Tensor, k_norm: Tensor, rope: Rope, heads: int, eps: float) -> Tensor:
    dim, width = rope.head_dim, len(weight)
    starts = heads * dim, (width + heads * dim) // 2
    # A tile must hold whole heads, and only q, only k or only v.
    if not is_tuned(x) or rope.positions.shape[1] != 2 or dim != 64 or any(start % COLUMNS for start in starts):
        _op.last = "reference"
        return reference(x, weight, q_norm, k_norm, rope, heads, eps)
    arguments = (q_norm, k_norm, rope.positions, len(x), eps, math.log2(rope.theta), *starts, dim, not INTERPRETED)
    return launch_tiles(_qkv_projection_kernel, x, weight, width, *arguments).view(len(x), -1, dim)


_op = Op("qkv_projection", reference, launch)


def qkv_projection(
    x: Tensor, weight: Tensor, q_norm: Tensor, k_norm: Tensor, rope: Rope, q_heads: int, eps: float
) -> Tensor:
    """Project `[tokens, depth]` to `[tokens, q_heads + 2 * kv_heads, head_dim]`, normed and rotated."""
    dense = all(tensor.is_contiguous() for tensor in (x, weight, rope.positions))
    if not dense or x.shape != (len(rope.positions), weight.shape[1]):
        raise PatchlineError(
            f"x {list(x.shape)}, weight {list(weight.shape)} and positions {list(rope.positions.shape)} must be dense "
            "and fit each other"
        )
    return _op(x.device, x, weight, q_norm, k_norm, rope, q_heads, eps)
