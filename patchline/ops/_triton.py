"""Triton where it is installed, and what a device offers it.

Where Triton is missing, the op files still import, and their kernels are never called.
"""

import functools
import subprocess
import warnings
from collections.abc import Callable
from typing import Any

import torch

from patchline.errors import first_line

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:
    triton = tl = TensorDescriptor = None

__all__ = ["TensorDescriptor", "tl"]

AVAILABLE: bool = triton is not None
INTERPRETED: bool = AVAILABLE and bool(triton.knobs.runtime.interpret)

_EMPTY_MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "patchline_probe"};
PyMODINIT_FUNC PyInit_patchline_probe(void) { return PyModule_Create(&definition); }
"""


@functools.cache
def why_triton_cannot_run() -> str | None:
    """Say what keeps Triton from launching kernels on this machine, and the way out. Returns None if nothing does.

    Triton builds a Python extension before its first launch, so this has it build an empty one, which it caches.
    """
    if not AVAILABLE:
        return "Triton is not installed. On Linux, install it with `pip install triton`"
    if INTERPRETED:
        return None
    from triton.runtime.build import compile_module_from_src

    try:
        compile_module_from_src(_EMPTY_MODULE, "patchline_probe")
    except (RuntimeError, subprocess.CalledProcessError, FileNotFoundError):
        return (
            "Triton needs a C compiler and Python.h, and could not build with them here. On Debian or Ubuntu, "
            "install them with `apt-get install gcc libc6-dev python3-dev`, or name another compiler in CC"
        )
    except (OSError, ImportError) as error:
        return (
            f"Triton cannot use its cache ({first_line(error)}). "
            "Set TRITON_CACHE_DIR to a folder where files can be written and run"
        )
    return None


@functools.cache
def can_launch() -> bool:
    """Return whether Triton can launch kernels. The first call warns if it cannot."""
    reason = why_triton_cannot_run()
    if reason is not None:
        warnings.warn(f"PyTorch's slower ops run in place of patchline's kernels: {reason}", stacklevel=1)
    return reason is None


def jit(*runtime_sizes: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named in `runtime_sizes` never cause a recompilation, whatever their value."""

    def decorate(function: Callable[..., Any]) -> Any:
        if not AVAILABLE:
            return function
        kernel = triton.jit(function, do_not_specialize=list(runtime_sizes))
        # Fused multiply-adds change a kernel's speed and its rounding, so they are not left to Triton's default.
        kernel.run = functools.partial(kernel.run, enable_fp_fusion=True)
        return kernel

    return decorate


def constant(value: object) -> Any:
    """Wrap a module's constant so that kernels may read it."""
    return tl.constexpr(value) if AVAILABLE else value


def cdiv(count: int, block: int) -> int:
    return (count + block - 1) // block


def power_of_2(count: int) -> int:
    """The smallest power of two that is not below `count`."""
    return 1 << (count - 1).bit_length()


def two_blocks(width: int) -> tuple[int, int]:
    """Two powers of two that together cover `width` with little to spare."""
    first = max(16, power_of_2(width) // 2)
    return first, power_of_2(max(16, width - first))


@functools.cache
def capability(device: torch.device) -> int:
    """A CUDA device's compute capability, such as 86 for 8.6. Other devices have 0."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def has_large_tiles(device: torch.device) -> bool:
    """Whether the device has the tensor copy engine and the 227 kB of shared memory that the tuned tiles need."""
    return capability(device) // 10 in (9, 10)


def has_float8(device: torch.device) -> bool:
    """Whether the device has FP8 tensor cores, as GPUs do from Ada on."""
    return capability(device) >= 89


def is_ampere_or_later(device: torch.device) -> bool:
    return capability(device) >= 80


def is_before_ampere(device: torch.device) -> bool:
    """Whether the device is a GPU such as the T4, whose tensor cores Triton's matrix products do not use."""
    return 0 < capability(device) < 80
