"""RMSNorm per head over `[tokens, heads, head_dim]`, for q and k in one launch: the checked entry point."""

import math

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._qk_norm_autograd import kernel_ready, normalise, records_gradients
from patchline.ops._qk_norm_kernels import Arithmetic, forward_op

MAX_HEAD_DIM = 512
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    head_dim: int | None = None,
    inplace: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """Apply RMSNorm to each head of the queries and the keys, in one launch.

    The result is `norm(x) * (weight + weight_offset)`, computed in float32 and rounded once to the input's dtype.

    Args:
        q: The queries, as `[..., heads * head_dim]` or `[..., heads, head_dim]`.
        k: The keys, likewise. They may have another number of heads.
        q_weight: The queries' weight, `[head_dim]`, or None.
        k_weight: The keys' weight, `[head_dim]`, or None.
        eps: What is added to the mean square.
        head_dim: By default the weights' width, or else the last axis. Flat input without weights must state it.
        inplace: Whether to overwrite `q` and `k`, which is not possible while gradients are recorded.
        weight_offset: Added to the weights. It is 1 for zero-centred ones, as in Gemma 3.
        round_before_weight: Computes `norm(x).to(x.dtype) * weight`, as Qwen3 does, in that product's dtype.

    Returns:
        The normalised queries and keys, in their shapes.

    Raises:
        PatchlineError: If the shapes, dtypes or devices do not fit together, or a head is wider than 512.

    Example:
        >>> q, k = patchline.ops.qk_norm(q, k, attention.q_norm.weight, attention.k_norm.weight, eps=1e-6)
    """
    dim = _head_dim(q, k, q_weight, k_weight, head_dim)
    _check(q, k, q_weight, k_weight, eps)
    arithmetic = Arithmetic(float(eps), float(weight_offset), bool(round_before_weight))
    weights = [None if weight is None else weight.contiguous() for weight in (q_weight, k_weight)]
    heads = [kernel_ready(x if x.shape[-1] == dim else x.unflatten(-1, (x.shape[-1] // dim, dim))) for x in (q, k)]
    if inplace and records_gradients(q, k, q_weight, k_weight):
        raise PatchlineError("inplace=True cannot record gradients: drop it, or call under torch.no_grad()")
    if inplace and not torch.compiler.is_compiling() and [x.data_ptr() for x in heads] == [q.data_ptr(), k.data_ptr()]:
        forward_op(q.device, heads, weights, heads, arithmetic)
        torch.autograd.graph.increment_version([q, k])  # A backward that needs the old values then says so.
        return q, k
    q_out, k_out = normalise(heads[0], heads[1], weights[0], weights[1], arithmetic)
    q_out, k_out = q_out.reshape(q.shape), k_out.reshape(k.shape)
    return (q.copy_(q_out), k.copy_(k_out)) if inplace else (q_out, k_out)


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

    divides = 0 < dim <= MAX_HEAD_DIM and q.shape[-1] % dim == k.shape[-1] % dim == 0
    if divides and all(weight.shape[0] == dim for weight in weights):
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
    if q.dtype not in DTYPES or k.dtype not in DTYPES:
        raise PatchlineError(f"q is {q.dtype} and k is {k.dtype}: use float16, bfloat16 or float32")
    for name, tensor in (("k", k), ("q_weight", q_weight), ("k_weight", k_weight)):
        if tensor is not None and tensor.device != q.device:
            raise PatchlineError(f"{name} is on {tensor.device}, but q is on {q.device}: move them to one device")
    if not eps >= 0:
        raise PatchlineError(f"eps is {eps}: it must be zero or more")
