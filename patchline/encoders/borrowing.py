"""Changes that a job makes to a module while it runs, and takes back afterwards."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from patchline.encoders.base import Encoder
from patchline.errors import PatchlineError, first_line


@contextlib.contextmanager
def borrowed(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Put a module on `device` and in eval mode, and in `dtype` if one is given. It gets its own tensors back after.

    A copy would be simpler, but its forward hooks would still write to the original.
    """
    weights = [(weight, weight.data, weight.grad) for weight in module.parameters()]
    buffers = [(part, *named) for part in module.modules() for named in part.named_buffers(recurse=False)]
    try:
        for weight, _, _ in weights:
            weight.grad = None
        for part, name, buffer in buffers:
            setattr(part, name, buffer.clone())  # A forward may update its statistics even in eval mode.
        nn.Module.to(module, device, dtype)
        with _in_eval_mode(module):
            yield
    finally:
        for weight, data, grad in weights:
            weight.data = data
            weight.grad = grad
        for part, name, buffer in buffers:
            setattr(part, name, buffer)


@contextlib.contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Modes are given back through `train`, in which a module may undo more: some LoRA layers merge in eval mode."""
    modes: list[tuple[nn.Module, bool]] = []
    try:
        try:
            modes = [(part, part.training) for part in module.modules()]
            module.eval()
        except (AttributeError, NotImplementedError) as error:
            raise PatchlineError(
                f"{type(module).__name__} has no eval mode ({first_line(error)}): "
                "pass the module as it was before torch.jit.freeze or torch.export"
            ) from error
        yield
    finally:
        for part, mode in modes:
            if part.training != mode:
                with contextlib.suppress(NotImplementedError):  # An exported part refuses this too.
                    part.train(mode)
        for part, mode in modes:  # A part with two parents has the mode of the later one by now.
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
