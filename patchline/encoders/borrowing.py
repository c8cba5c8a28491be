"""Changes that a job makes to a module while it runs, and takes back afterwards."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from patchline.encoders.base import Encoder


@contextlib.contextmanager
def borrowed(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Put a module on `device` and in eval mode, and in `dtype` if one is given. It gets its own tensors back after.

    A copy would be simpler, but its forward hooks would still write to the original.
    """
    modes = [(part, part.training) for part in module.modules()]
    weights = [(weight, weight.data, weight.grad) for weight in module.parameters()]
    buffers = [(part, *named) for part in module.modules() for named in part.named_buffers(recurse=False)]
    try:
        for weight, _, _ in weights:
            weight.grad = None
        for part, name, buffer in buffers:
            setattr(part, name, buffer.clone())  # A forward may update its statistics even in eval mode.
        nn.Module.to(module, device, dtype)
        module.eval()
        yield
    finally:
        for weight, data, grad in weights:
            weight.data = data
            weight.grad = grad
        for part, name, buffer in buffers:
            setattr(part, name, buffer)
        for part, mode in modes:
            part.training = mode


@contextlib.contextmanager
def compiled_layers(encoder: Encoder) -> Iterator[None]:
    """Compile each layer of the model that an encoder wraps. A packed encoder wraps none, and keeps its own kernels."""
    wrapped = [part for part in encoder.children() if not type(part).__module__.startswith(("patchline.", "torch."))]
    layers = {layer for model in wrapped for layer in _layers(model) if "forward" not in vars(layer)}
    try:
        for layer in layers:
            layer.forward = torch.compile(layer.forward)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of a model's outermost lists of modules."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList | nn.Sequential) else _layers(child)
