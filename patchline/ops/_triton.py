"""Triton where it is installed. Elsewhere the op files still import, and their kernels are never called."""

import functools
from collections.abc import Callable
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    triton = tl = TensorDescriptor = None

__all__ = ["AVAILABLE", "INTERPRETED", "TensorDescriptor", "cdiv", "has_large_tiles", "jit", "power_of_2", "tl"]

AVAILABLE: bool = triton is not None
INTERPRETED: bool = AVAILABLE and bool(triton.knobs.runtime.interpret)


def jit(*runtime_sizes: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named in `runtime_sizes` never cause a recompilation, whatever their value."""
    return triton.jit(do_not_specialize=list(runtime_sizes)) if AVAILABLE else lambda function: function


def cdiv(count: int, block: int) -> int:
    return (count + block - 1) // block


def power_of_2(count: int) -> int:
    """The smallest power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()


@functools.cache
def has_large_tiles(device: torch.device) -> bool:
    """Whether the device has the tensor copy engine and the 227 kB of shared memory that the tuned tiles need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
