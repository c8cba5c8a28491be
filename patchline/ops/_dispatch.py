"""Which implementation of an op runs on which device."""

import os
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from patchline.errors import PatchlineError
from patchline.ops import _triton

P = ParamSpec("P")
R = TypeVar("R")

FORCE_REFERENCE = "PATCHLINE_FORCE_REFERENCE"
_OPS: dict[str, "Op[..., Any]"] = {}


class Op(Generic[P, R]):
    """An op's implementations. They share one signature and may assume that the entry point checked the input."""

    def __init__(self, name: str, reference: Callable[P, R], triton: Callable[P, R]) -> None:
        self.reference = reference
        self.backends: dict[str, tuple[str, Callable[P, R]]] = {}
        self.last: str | None = None
        if _triton.AVAILABLE:
            device_types = ("cuda", "xpu", "cpu") if _triton.INTERPRETED else ("cuda", "xpu")
            self.backends = dict.fromkeys(device_types, ("triton", triton))
        _OPS[name] = self

    def __call__(self, device: torch.device, /, *args: P.args, **kwargs: P.kwargs) -> R:
        backend = self.backends.get(device.type)
        if backend is None or not _may_run(backend[0]):
            self.last = "reference"
            return self.reference(*args, **kwargs)
        self.last, function = backend
        if device.type in ("cuda", "xpu"):
            # Triton launches on the current device, wherever the tensors are.
            accelerator = getattr(torch, device.type)
            if device.index != accelerator.current_device():
                with accelerator.device(device):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)


def is_reference_forced() -> bool:
    return os.environ.get(FORCE_REFERENCE, "0") not in ("", "0")


def _may_run(backend: str) -> bool:
    if is_reference_forced():
        return False
    # torch.compile cannot trace the check, and needs a working Triton itself.
    return backend != "triton" or torch.compiler.is_compiling() or _triton.can_launch()


def _find(op: str) -> Op[..., Any]:
    if op not in _OPS:
        raise PatchlineError(f"there is no op {op!r}: the ops are {', '.join(sorted(_OPS))}")
    return _OPS[op]


def register_backend(op: str, device_type: str, function: Callable[..., Any], *, name: str) -> None:
    """Make your own function the implementation of an op on one type of device.

    Args:
        op: `input_norm`, `qk_norm` or `qk_norm_backward`.
        device_type: Such as `cuda` or `mps`.
        function: It gets checked input, with the signature that docs/ops.md gives for the op.
        name: What `last_backend` calls it.

    Raises:
        PatchlineError: If there is no such op.

    Example:
        >>> patchline.ops.register_backend("input_norm", "mps", my_input_norm, name="metal")
    """
    _find(op).backends[device_type] = (name, function)


def last_backend(op: str) -> str | None:
    """Say what ran the latest call of an op in this process.

    Args:
        op: The op's name, such as `input_norm` or `qk_norm`.

    Returns:
        `triton`, `reference` or a registered backend's name. None if the op has not run.

    Raises:
        PatchlineError: If there is no such op.

    Example:
        >>> print(patchline.ops.last_backend("input_norm"))
    """
    return _find(op).last
