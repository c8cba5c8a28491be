"""The encoders' QK-norm and RoPE in one pass over a fused QKV tensor, with Gemma's unweighted v-norm if wanted."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._rms import rms_norm
from patchline.ops._triton import cdiv, jit, power_of_2, tl

_TILE = 1024


def reference(
    qkv: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, rope: Tensor, q_heads: int, eps: float, norms_v: bool
) -> None:
    kv_heads = (qkv.shape[1] - q_heads) // 2
    q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
    cos, sin = rope[:, None].unbind(2)
    for x, weight in ((q, q_weight), (k, k_weight)):
        normed = x.float() if weight is None else rms_norm(x, weight, eps)
        low, high = normed.unflatten(2, (rope.shape[2], 2, -1)).unbind(3)
        x.copy_(torch.stack([low * cos - high * sin, high * cos + low * sin], 3).flatten(2))
    if norms_v:
        v.copy_(rms_norm(v, None, eps))


@jit("tokens")
def _qkv_norm_rope_kernel(
    qkv: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, rope: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CHANGED_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    AXIS_PAIRS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    # BLOCK_HEADS divides both head counts, so a program holds only q, only k or only v.
    HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    first_head = tl.program_id(0) % (CHANGED_HEADS // BLOCK_HEADS) * BLOCK_HEADS
    first_token = (tl.program_id(0) // (CHANGED_HEADS // BLOCK_HEADS)).to(tl.int64) * BLOCK_TOKENS
    row = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)[:, None]
    token, head = first_token + row // BLOCK_HEADS, first_head + row % BLOCK_HEADS
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    column = pair // AXIS_PAIRS * (2 * AXIS_PAIRS) + pair % AXIS_PAIRS
    inside = (token < tokens) & (pair < PAIRS)
    at = qkv + (token * HEADS + head) * (2 * PAIRS) + column
    low = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(at + AXIS_PAIRS, mask=inside, other=0.0).to(tl.float32)
    rotated = first_head < Q_HEADS + KV_HEADS
    cos = tl.load(rope + token * (2 * PAIRS) + pair, mask=inside & rotated, other=1.0)
    sin = tl.load(rope + token * (2 * PAIRS) + PAIRS + pair, mask=inside & rotated, other=0.0)
    if q_weight is not None:
        weight = q_weight if first_head < Q_HEADS else k_weight
        low_weight = tl.load(weight + column, mask=(pair < PAIRS) & rotated, other=1.0).to(tl.float32)
        high_weight = tl.load(weight + column + AXIS_PAIRS, mask=(pair < PAIRS) & rotated, other=1.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * PAIRS) + eps)[:, None]
        low, high = low * factor * low_weight, high * factor * high_weight
    tl.store(at, (low * cos - high * sin).to(qkv.dtype.element_ty), mask=inside)
    tl.store(at + AXIS_PAIRS, (high * cos + low * sin).to(qkv.dtype.element_ty), mask=inside)


def launch(
    qkv: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, rope: Tensor, q_heads: int, eps: float, norms_v: bool
) -> None:
    tokens, heads, dim = qkv.shape
    kv_heads = (heads - q_heads) // 2
    changed_heads = heads if norms_v else q_heads + kv_heads
    block_pairs = power_of_2(dim // 2)
    block_heads = math.gcd(q_heads, kv_heads, 4)
    block_tokens = max(1, _TILE // (block_pairs * block_heads))
    _qkv_norm_rope_kernel[(cdiv(tokens, block_tokens) * (changed_heads // block_heads),)](
        qkv, q_weight, k_weight, rope, tokens, eps,
        q_heads, kv_heads, changed_heads, dim // 2, rope.shape[3], block_tokens, block_heads, block_pairs,
    )  # fmt: skip


_op = Op("qkv_norm_rope", reference, launch)


def qkv_norm_rope_(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, rope: Tensor, q_heads: int, eps: float, *, norms_v: bool = True
) -> None:
    """Update `qkv`, `[tokens, q_heads + 2 * kv_heads, head_dim]`, in place.

    `rope` is float32 `[tokens, 2, axes, pairs]`: cosines, then sines. Each axis owns `2 * pairs` neighbouring
    columns of a head, and rotates their first half against their second.
    """
    _check(qkv, rope, q_heads)
    if not (q_weight.shape == k_weight.shape == qkv.shape[2:] and q_weight.dtype == k_weight.dtype):
        raise PatchlineError(
            f"qkv {list(qkv.shape)} does not fit the weights {list(q_weight.shape)} and {list(k_weight.shape)}"
        )
    if len(qkv):
        _op(qkv.device, qkv, q_weight, k_weight, rope, q_heads, eps, norms_v)


def rope_(qkv: Tensor, rope: Tensor, q_heads: int) -> None:
    """Rotate q and k in place as `qkv_norm_rope_` does, for a model that has no norm there."""
    _check(qkv, rope, q_heads)
    if len(qkv):
        _op(qkv.device, qkv, None, None, rope, q_heads, 0.0, False)


def _check(qkv: Tensor, rope: Tensor, q_heads: int) -> None:
    tokens, heads, dim = qkv.shape
    if rope.shape[:2] != (tokens, 2) or 2 * rope.shape[2] * rope.shape[3] != dim or (heads - q_heads) % 2:
        raise PatchlineError(f"qkv {list(qkv.shape)} with {q_heads} query heads does not fit rope {list(rope.shape)}")
    if not (qkv.is_contiguous() and rope.is_contiguous()):
        raise PatchlineError(f"qkv and rope must be contiguous, but have strides {qkv.stride()} and {rope.stride()}")


@dataclass(frozen=True)
class Rope:
    """The rotary position embedding of packed tokens, along one or more axes."""

    positions: Tensor  # [tokens, axes]
    head_dim: int
    theta: float

    @functools.cached_property
    def table(self) -> Tensor:
        """The cosines and sines that `qkv_norm_rope_` takes as `rope`."""
        pairs = self.head_dim // (2 * self.positions.shape[1])
        exponents = torch.arange(pairs, dtype=torch.float32, device=self.positions.device) / pairs
        angles = self.positions[..., None].float() * (1.0 / self.theta**exponents)
        return torch.stack([angles.cos(), angles.sin()], 1)
