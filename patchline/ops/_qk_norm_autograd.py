"""QK-norm under autograd and `torch.compile`.

A call takes the cheapest of three routes that serves it: the bare launch, an autograd function, or, only while
compiling, a custom op. docs/performance.md has the host cost of each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from patchline.ops._qk_norm_kernels import Arithmetic, backward_op, forward_op


def kernel_ready(x: Tensor) -> Tensor:
    """`x` itself, unless it has over four axes that do not merge or its heads are strided inside."""
    x = x if x.ndim <= 4 else x.flatten(0, -4)
    return x if x.stride(-1) == 1 else x.contiguous()


def output_for(x: Tensor, weight: Tensor | None, round_before_weight: bool) -> Tensor:
    if round_before_weight and weight is not None and weight.dtype != x.dtype:
        return torch.empty_like(x, dtype=torch.promote_types(x.dtype, weight.dtype))
    return torch.empty_like(x)


def _forward(
    q: Tensor, k: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None,
    eps: float, weight_offset: float, round_before_weight: bool,
) -> list[Tensor]:  # fmt: skip
    inputs, weights = ([q], [q_weight]) if k is None else ([q, k], [q_weight, k_weight])
    outputs = [output_for(x, weight, round_before_weight) for x, weight in zip(inputs, weights, strict=True)]
    forward_op(q.device, inputs, weights, outputs, Arithmetic(eps, weight_offset, round_before_weight))
    return outputs


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_before_weight: bool
) -> list[Tensor]:
    x_grad, arithmetic = torch.empty_like(x), Arithmetic(eps, weight_offset, round_before_weight)
    weight_grad = backward_op(x.device, kernel_ready(grad), x, weight, x_grad, arithmetic)
    return [x_grad] if weight is None or weight_grad is None else [x_grad, weight_grad.to(weight.dtype)]


def _save(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.arithmetic = inputs[4:]


def _gradients(ctx: Any, grads: Sequence[Tensor], backward: Callable[..., list[Tensor]]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    results: list[Tensor | None] = [None] * 7
    for index, grad in enumerate(grads):
        results[index], *weight_grad = backward(grad, saved[index], saved[index + 2], *ctx.arithmetic)
        results[index + 2] = weight_grad[0] if weight_grad else None
    return tuple(results)


class EagerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, inputs)
        return tuple(_forward(*inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grads, _backward)


def _fake_forward(q: Tensor, k: Tensor | None, q_weight: Any, k_weight: Any, *arithmetic: Any) -> list[Tensor]:
    return [output_for(x, weight, arithmetic[2]) for x, weight in ((q, q_weight), (k, k_weight)) if x is not None]


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *arithmetic: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (x, weight) if tensor is not None]


compiled_norm = torch.library.custom_op("patchline::qk_norm", _forward, mutates_args=())
_compiled_backward = torch.library.custom_op("patchline::qk_norm_backward", _backward, mutates_args=())
compiled_norm.register_fake(_fake_forward)
_compiled_backward.register_fake(_fake_backward)
compiled_norm.register_autograd(lambda ctx, grads: _gradients(ctx, grads, _compiled_backward), setup_context=_save)


def records_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def normalise(
    q: Tensor, k: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, arithmetic: Arithmetic
) -> Sequence[Tensor]:
    """For checked, `kernel_ready` tensors. Without `k` there is one result."""
    if torch.compiler.is_compiling():
        return compiled_norm(q, k, q_weight, k_weight, *arithmetic)
    if records_gradients(q, k, q_weight, k_weight):
        return EagerNorm.apply(q, k, q_weight, k_weight, *arithmetic)
    return _forward(q, k, q_weight, k_weight, *arithmetic)
