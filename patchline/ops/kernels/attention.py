"""Attention within each of several packed sequences, with grouped queries: bidirectional, in a window, or causal."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import (
    INTERPRETED,
    TensorDescriptor,
    cdiv,
    has_large_tiles,
    is_before_ampere,
    jit,
    power_of_2,
    tl,
)

# For each padded head_dim: the queries and keys in a tile, the warps, and the pipeline stages.
_LARGE_TILES = {
    64: (64, 64, 4, 3), 80: (128, 64, 4, 3), 96: (128, 64, 8, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2),
    512: (64, 32, 8, 2),
}  # fmt: skip
_SMALL_TILES = {
    64: (128, 64, 4, 3), 80: (128, 32, 4, 3), 96: (128, 32, 4, 3), 128: (64, 32, 4, 3), 256: (32, 32, 4, 2),
    512: (16, 16, 4, 2),
}  # fmt: skip
# Where the softmax needs a running maximum, heads of 64 are faster with fewer keys at a time.
_UNBOUNDED_TILE_64 = (64, 32, 4, 4)
# Scores up to this need no running maximum: e^50, times a million keys with values of 10^10, still fits in float32,
# and bfloat16 has the same range.
_SAFE_SCORE = 50
# A vision transformer's 196, 197 or 257 tokens end just past a whole block of keys. Taking the rest in short blocks
# saves a tenth of the time there, and none on EmbeddingGemma's long sequences with their bounded scores. The lengths
# must not make this choice, because it changes the rounding, and an image's features would then depend on its batch.
_TAIL_KEYS = 16


@dataclass(frozen=True)
class Sequences:
    """Where the sequences of a packed tensor start and end, on the host and on the device."""

    lengths: tuple[int, ...]
    bounds: Tensor  # int32 [len(lengths) + 1]

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Sequences:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(tuple(lengths), upload(bounds, device))


def reference(
    qkv: Tensor, q_heads: int, sequences: Sequences, scale: float, radius: int | None, bounded: bool, causal: bool
) -> Tensor:
    kv_heads = (qkv.shape[1] - q_heads) // 2
    # Sequences of one length share a call. With grouped queries they do not, because PyTorch may then store all scores.
    is_one_batch = len(set(sequences.lengths)) == 1 and q_heads == kv_heads
    if is_one_batch:
        batches = [qkv.unflatten(0, (len(sequences.lengths), -1))]
    else:
        batches = [sequence[None] for sequence in qkv.split(list(sequences.lengths))]
    results = []
    for batch in batches:
        q, k, v = batch.transpose(1, 2).split([q_heads, kv_heads, kv_heads], 1)
        mask = None
        if radius is not None:
            index = torch.arange(batch.shape[1], device=qkv.device)
            mask = (index[:, None] - index).abs() <= radius
        heads = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q_heads != kv_heads
        )
        results.append(heads.transpose(1, 2).flatten(0, 1))
    return torch.cat(results)


@jit()
def _accumulate(
    scores: tl.tensor, v: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, SCALE: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the softmax, in base 2. `total` has 8 partial sums in a row, so that no thread waits for another."""
    if BOUNDED:
        weights = tl.exp2(scores * SCALE)
    else:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
        peak, total, mixed = new_peak, total * decay, mixed * decay
    total += tl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 8), 1)
    return peak, total, tl.dot(weights.to(v.dtype), v, mixed)


@jit()
def _load_keys_and_values(
    rows: tl.tensor, k_column: tl.tensor, v_column: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(rows + k_column, mask=present, other=0.0), tl.load(rows + v_column, mask=present, other=0.0)


@jit("blocks")
def _attention_kernel(
    qkv: tl.tensor, tiles: tl.tensor_descriptor, rest_tiles: tl.tensor_descriptor, bounds: tl.tensor, out: tl.tensor,
    blocks: tl.tensor, SCALE: tl.constexpr, BOUNDED: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, RADIUS: tl.constexpr, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    # A head is COLUMNS channels, and then REST more in a block of their own: 72 is 64 + 16, where one block would be
    # 128 wide. The two blocks share their scores, so the compiler computes the softmax only once.
    WIDTH: tl.constexpr = (Q_HEADS + 2 * KV_HEADS) * DIM
    first = tl.program_id(0) % blocks * QUERIES
    head = tl.program_id(0) // blocks % Q_HEADS
    sequence = tl.program_id(0) // blocks // Q_HEADS
    start = tl.load(bounds + sequence)
    length = tl.load(bounds + sequence + 1) - start
    if first >= length:
        return
    qkv += start.to(tl.int64) * WIDTH
    k_column = (Q_HEADS + head // (Q_HEADS // KV_HEADS)) * DIM
    v_column = k_column + KV_HEADS * DIM
    query, column = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (query < length) & (column < DIM)
    q = tl.load(qkv + query * WIDTH + head * DIM + column, mask=inside, other=0.0)

    peak = tl.full([QUERIES], -1e30, tl.float32)  # Finite, since a window can hide a whole block from a query.
    total = tl.zeros([QUERIES, 8], tl.float32)
    mixed = tl.zeros([QUERIES, COLUMNS], tl.float32)
    if REST:
        rest = COLUMNS + tl.arange(0, REST)[None, :]
        rest_inside = (query < length) & (rest < DIM)
        q_rest = tl.load(qkv + query * WIDTH + head * DIM + rest, mask=rest_inside, other=0.0)
        mixed_rest = tl.zeros([QUERIES, REST], tl.float32)
    if RADIUS is None:
        if CAUSAL:  # QUERIES is a multiple of KEYS, so the keys before the first query are whole blocks.
            low, high = first, tl.minimum(first + QUERIES, length)
        else:
            low, high = length // KEYS * KEYS, length
        for at in range(0, low, KEYS):  # Whole blocks need no mask.
            if tiles is not None:
                k, v = tiles.load([start + at, k_column]), tiles.load([start + at, v_column])
            else:
                rows = qkv + (at + tl.arange(0, KEYS)[:, None]) * WIDTH + column
                k, v = _load_keys_and_values(rows, k_column, v_column, column < DIM)
            scores = tl.dot(q, k.T)
            if REST:
                if rest_tiles is not None:  # These reach into the next head, where the queries hold zeros.
                    k_rest = rest_tiles.load([start + at, k_column + COLUMNS])
                    v_rest = rest_tiles.load([start + at, v_column + COLUMNS])
                else:
                    rest_rows = qkv + (at + tl.arange(0, KEYS)[:, None]) * WIDTH + rest
                    k_rest, v_rest = _load_keys_and_values(rest_rows, k_column, v_column, rest < DIM)
                scores = tl.dot(q_rest, k_rest.T, scores)
                mixed_rest = _accumulate(scores, v_rest, peak, total, mixed_rest, SCALE, BOUNDED)[2]
            peak, total, mixed = _accumulate(scores, v, peak, total, mixed, SCALE, BOUNDED)
    else:
        low, high = tl.maximum(first - RADIUS, 0), tl.minimum(first + QUERIES + RADIUS, length)
    # Masked loads: not even a NaN in the next sequence can reach this one.
    for at in tl.range(low, high, MASKED_KEYS, num_stages=1):
        key = at + tl.arange(0, MASKED_KEYS)
        rows, present = qkv + key[:, None] * WIDTH + column, (key[:, None] < high) & (column < DIM)
        k, v = _load_keys_and_values(rows, k_column, v_column, present)
        visible = key[None, :] < high
        if RADIUS is not None:
            visible = visible & (tl.abs(query - key[None, :]) <= RADIUS)
        if CAUSAL:
            visible = visible & (key[None, :] <= query)
        scores = tl.dot(q, k.T)
        if REST:
            rest_rows, rest_present = qkv + key[:, None] * WIDTH + rest, (key[:, None] < high) & (rest < DIM)
            k_rest, v_rest = _load_keys_and_values(rest_rows, k_column, v_column, rest_present)
            scores = tl.dot(q_rest, k_rest.T, scores)
        scores = tl.where(visible, scores, float("-inf"))
        if REST:
            mixed_rest = _accumulate(scores, v_rest, peak, total, mixed_rest, SCALE, BOUNDED)[2]
        peak, total, mixed = _accumulate(scores, v, peak, total, mixed, SCALE, BOUNDED)

    total = tl.where(query < length, tl.sum(total, 1)[:, None], 1.0)
    target = out + ((start.to(tl.int64) + query) * Q_HEADS + head) * DIM + column
    tl.store(target, (mixed / total).to(out.dtype.element_ty), mask=inside)
    if REST:
        rest_target = out + ((start.to(tl.int64) + query) * Q_HEADS + head) * DIM + rest
        tl.store(rest_target, (mixed_rest / total).to(out.dtype.element_ty), mask=rest_inside)


def launch(
    qkv: Tensor, q_heads: int, sequences: Sequences, scale: float, radius: int | None, bounded: bool, causal: bool
) -> Tensor:
    tokens, heads, dim = qkv.shape
    would_round = qkv.dtype == torch.float32 and not INTERPRETED  # Tensor cores round float32 to tf32.
    if dim > 512 or would_round or is_before_ampere(qkv.device):
        _op.last = "reference"
        return reference(qkv, q_heads, sequences, scale, radius, bounded, causal)
    columns, rest = (64, power_of_2(max(16, dim - 64))) if 64 < dim <= 96 else (max(16, power_of_2(dim)), 0)
    large = INTERPRETED or has_large_tiles(qkv.device)
    queries, keys, warps, stages = (_LARGE_TILES if large else _SMALL_TILES)[max(64, columns + rest)]
    if large and dim <= 64 and not bounded:
        queries, keys, warps, stages = _UNBOUNDED_TILE_64
    tiles = rest_tiles = None
    if large and dim % 8 == 0 and columns <= min(dim, 256):  # TMA loads start at multiples of 16 bytes.
        tiles = TensorDescriptor.from_tensor(qkv.view(tokens, -1), [keys, columns])
        rest_tiles = TensorDescriptor.from_tensor(qkv.view(tokens, -1), [keys, rest]) if rest else None
    out = qkv.new_empty(tokens, q_heads, dim)
    blocks = cdiv(max(sequences.lengths), queries)
    masked_keys = _TAIL_KEYS if radius is None and columns <= 64 and not (bounded or causal) else keys
    _attention_kernel[(blocks * q_heads * len(sequences.lengths),)](
        qkv, tiles, rest_tiles, sequences.bounds, out, blocks, scale / math.log(2),
        bounded and qkv.dtype != torch.float16, q_heads, (heads - q_heads) // 2, dim, radius, causal, queries, keys,
        masked_keys, columns, rest, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


_op = Op("attention", reference, launch)


def attention(
    qkv: Tensor,
    q_heads: int,
    sequences: Sequences,
    scale: float,
    radius: int | None = None,
    limit: float = math.inf,
    *,
    causal: bool = False,
) -> Tensor:
    """Attend within each sequence, from `[tokens, q_heads + 2 * kv_heads, head_dim]` to `[tokens, q_heads, head_dim]`.

    With a `radius`, a token sees only those at most that far away. With `causal` instead, it sees itself and those
    before it. `limit` is a promise that no scaled score is larger in size. If it is small, as after a QK-norm, no
    exponential can overflow, and the softmax needs no running maximum.
    """
    kv_heads, odd = divmod(qkv.shape[1] - q_heads, 2)
    if odd or kv_heads < 1 or q_heads % kv_heads or sum(sequences.lengths) != len(qkv) or not qkv.is_contiguous():
        raise PatchlineError(
            f"qkv {list(qkv.shape)} must be contiguous and hold {sum(sequences.lengths)} tokens, "
            f"with {q_heads} query heads and key and value heads that divide them"
        )
    return _op(qkv.device, qkv, q_heads, sequences, scale, radius, limit <= _SAFE_SCORE, causal)
