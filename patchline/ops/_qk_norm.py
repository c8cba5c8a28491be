"""RMSNorm per head over `[tokens, heads, head_dim]`, for q and k in one launch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._rms import inverse_rms, rms_norm
from patchline.ops._triton import cdiv, jit, power_of_2, tl

MAX_HEAD_DIM = 512
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_TILE = 2048


def reference(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float, q_out: Tensor, k_out: Tensor
) -> None:
    """All four tensors are `[tokens, heads, head_dim]` with a last stride of 1. An output may be its input."""
    q_out.copy_(rms_norm(q, q_weight, eps))
    k_out.copy_(rms_norm(k, k_weight, eps))


@jit()
def _norm_heads(
    block: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, out_token_stride: tl.tensor, out_head_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first = block.to(tl.int64) * ROWS
    row = (first % HEADS).to(tl.int32) + tl.arange(0, ROWS)[:, None]
    token, head = first // HEADS + row // HEADS, (row % HEADS).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < DIM)
    values = tl.load(x + (token * token_stride + head * head_stride) * UNIT + column, mask=inside, other=0.0)
    values = values.to(tl.float32)
    values *= inverse_rms(values, eps, DIM)
    if weight is not None:
        values *= tl.load(weight + column, mask=column < DIM).to(tl.float32)
    target = out + (token * out_token_stride + head * out_head_stride) * UNIT + column
    tl.store(target, values.to(out.dtype.element_ty), mask=inside)


@jit("q_tokens", "k_tokens", "q_blocks")
def _qk_norm_kernel(
    q: tl.tensor, k: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, q_out: tl.tensor, k_out: tl.tensor,
    q_tokens: tl.tensor, k_tokens: tl.tensor, q_blocks: tl.tensor, eps: tl.tensor, strides: tl.tuple,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    if block < q_blocks:
        _norm_heads(
            block, q, q_weight, q_out, q_tokens, eps, strides[0], strides[1], strides[2], strides[3],
            Q_HEADS, DIM, UNIT, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _norm_heads(
            block - q_blocks, k, k_weight, k_out, k_tokens, eps, strides[4], strides[5], strides[6], strides[7],
            K_HEADS, DIM, UNIT, ROWS, COLUMNS,
        )  # fmt: skip


def launch(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float, q_out: Tensor, k_out: Tensor
) -> None:
    (q_tokens, q_heads, dim), (k_tokens, k_heads, _) = q.shape, k.shape
    columns = power_of_2(dim)
    rows = _TILE // columns
    q_blocks, k_blocks = cdiv(q_tokens * q_heads, rows), cdiv(k_tokens * k_heads, rows)
    # Triton only notices multiples of 16. Strides counted in `unit` keep accesses wide for a head dim such as 72.
    strides = (*q.stride()[:2], *q_out.stride()[:2], *k.stride()[:2], *k_out.stride()[:2])
    unit = math.gcd(8, *strides)
    _qk_norm_kernel[(q_blocks + k_blocks,)](
        q, k, q_weight, k_weight, q_out, k_out, q_tokens, k_tokens, q_blocks, eps, tuple(s // unit for s in strides),
        q_heads, k_heads, dim, unit, rows, columns,
    )  # fmt: skip


_op = Op("qk_norm", reference, launch)


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    head_dim: int | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """RMSNorm over each head of `q` and `k`, which are `[..., heads * head_dim]` or `[..., heads, head_dim]`.

    The norm and the weight are applied in float32 and the result is rounded once. `head_dim` is the weights' width;
    without weights it is the last axis of `[..., heads, head_dim]` input, and flat input must state it.
    """
    dim = _head_dim(q, k, q_weight, k_weight, head_dim)
    _check(q, k, q_weight, k_weight, eps)
    q_weight, k_weight = (None if weight is None else weight.contiguous() for weight in (q_weight, k_weight))
    q_heads, k_heads = _as_heads(q, dim), _as_heads(k, dim)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, q_weight, k_weight)):
        if inplace:
            raise PatchlineError("inplace=True cannot record gradients: drop it, or call under torch.no_grad()")
        _op.last = "reference"  # The kernel has no backward.
        q_out, k_out = rms_norm(q_heads, q_weight, eps).to(q.dtype), rms_norm(k_heads, k_weight, eps).to(k.dtype)
        return q_out.reshape(q.shape), k_out.reshape(k.shape)

    q_out, k_out = (x if inplace else x.new_empty(x.shape) for x in (q_heads, k_heads))
    if q.numel() or k.numel():
        _op(q.device, q_heads, k_heads, q_weight, k_weight, float(eps), q_out, k_out)
    if not inplace:
        return q_out.view(q.shape), k_out.view(k.shape)
    for x, result in ((q, q_out), (k, k_out)):
        if result.data_ptr() != x.data_ptr():
            x.copy_(result.reshape(x.shape))
    return q, k


def _as_heads(x: Tensor, dim: int) -> Tensor:
    """`x` as `[tokens, heads, dim]`: a view, unless no single stride steps through its tokens."""
    if x.shape[-1] == dim and x.ndim > 1:
        heads = x.reshape(math.prod(x.shape[:-2]), x.shape[-2], dim)
    else:
        heads = x.reshape(math.prod(x.shape[:-1]), x.shape[-1] // dim, dim)
    return heads if heads.stride(2) == 1 else heads.contiguous()


def _head_dim(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, stated: int | None) -> int:
    weights = [weight for weight in (q_weight, k_weight) if weight is not None]
    if q.ndim == 0 or k.ndim == 0 or any(weight.ndim != 1 for weight in weights):
        raise PatchlineError(f"{_shapes(q, k, weights)}: each weight must be [head_dim], shared by all the heads")
    if stated is not None:
        dim = stated
    elif weights:
        dim = weights[0].shape[0]
    elif q.ndim >= 3 and q.shape[-1] == k.shape[-1]:
        dim = q.shape[-1]
    else:
        raise PatchlineError(f"{_shapes(q, k, weights)}: without weights, pass head_dim=")

    if 0 < dim <= MAX_HEAD_DIM and q.shape[-1] % dim == k.shape[-1] % dim == 0:  # noqa: SIM102
        if all(weight.shape[0] == dim for weight in weights):
            return dim
    for x, weight in ((q, q_weight), (k, k_weight)):
        if weight is not None and weight.shape[0] in (x.shape[-1], math.prod(x.shape[-2:])):
            spans_heads = weight.shape[0] > min(MAX_HEAD_DIM, stated or MAX_HEAD_DIM, q.shape[-1], k.shape[-1])
            if spans_heads:
                raise PatchlineError(
                    f"{_shapes(q, k, weights)}: a weight as wide as all the heads together (OLMo 2's kind) means one "
                    "norm across the heads, which is other arithmetic than a norm per head. Use F.rms_norm for it"
                )
    raise PatchlineError(
        f"{_shapes(q, k, weights)}: head_dim {dim} must be from 1 to {MAX_HEAD_DIM}, "
        "equal the width of both weights and divide the last axis of q and k"
    )


def _shapes(q: Tensor, k: Tensor, weights: list[Tensor]) -> str:
    return f"q is {list(q.shape)}, k is {list(k.shape)} and the weights are {[list(w.shape) for w in weights]}"


def _check(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float) -> None:
    if q.dtype not in _DTYPES or k.dtype not in _DTYPES:
        raise PatchlineError(f"q is {q.dtype} and k is {k.dtype}: use float16, bfloat16 or float32")
    for name, tensor in (("k", k), ("q_weight", q_weight), ("k_weight", k_weight)):
        if tensor is not None and tensor.device != q.device:
            raise PatchlineError(f"{name} is on {tensor.device}, but q is on {q.device}: move them to one device")
    if not eps >= 0:
        raise PatchlineError(f"eps is {eps}: it must be zero or more")
