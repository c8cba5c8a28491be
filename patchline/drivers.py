"""Whether PyTorch and DALI suit the NVIDIA driver, and the command that installs builds that do.

A build for one major version of CUDA runs on drivers for that version and later ones. pip cannot choose a package by
the driver, so patchline's requirements give the builds for CUDA 13.
"""

import ctypes
import functools
import importlib
import importlib.util
import sys

import torch

from patchline.errors import first_line

_OLDEST_CUDA = 12
_NEWEST_DALI_CUDA = 13
_TORCH = "torch>=2.11,<2.17"  # as in pyproject.toml
_SUCCESS = 0
_UPDATE_DRIVER = f"install an NVIDIA driver for CUDA {_OLDEST_CUDA} or newer"


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_cuda() -> tuple[int, int] | None:
    """Return the newest version of CUDA that the driver supports, or None without a driver. This does not start it."""
    driver = _driver()
    version = ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)) != _SUCCESS or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _driver_sees_a_gpu() -> bool:
    driver = _driver()
    count = ctypes.c_int()
    if driver is None or driver.cuInit(0) != _SUCCESS:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(count)) == _SUCCESS and count.value > 0


def dali_cuda_for_driver() -> int:
    """Return the major version of CUDA whose build of DALI suits the driver."""
    cuda = driver_cuda()
    return _NEWEST_DALI_CUDA if cuda is None else min(cuda[0], _NEWEST_DALI_CUDA)


def torch_problem() -> str | None:
    """Say why PyTorch cannot use a GPU that the driver sees, and how to mend that. None if there is no such GPU."""
    cuda = driver_cuda()
    built_for = torch.version.cuda
    if cuda is None or (built_for and int(built_for.partition(".")[0]) <= cuda[0]) or not _driver_sees_a_gpu():
        return None
    # A torchvision that is left from the other build would no longer import.
    packages = f"'{_TORCH}'" + (" torchvision" if importlib.util.find_spec("torchvision") else "")
    if _dali_exists():
        packages += f" {_dali_package()}"
    command = f"pip install uv && python -m uv pip install --reinstall --torch-backend=auto {packages}"
    way_out = _UPDATE_DRIVER if cuda[0] < _OLDEST_CUDA else f"run `{command}`"
    build = f"CUDA {built_for}" if built_for else "the CPU"
    return f"PyTorch is built for {build}, and the GPU's driver for CUDA {cuda[0]}.{cuda[1]}: {way_out}"


def dali_problem(device: torch.device) -> str | None:
    """Import DALI, and say why it cannot decode on `device` and how to mend that. None if it can."""
    # DALI's builds share their files, so the one that is installed last counts.
    way_out = f"run `pip install --force-reinstall {_dali_package()}`"
    if not _dali_exists():
        way_out = "it needs Linux, and Python 3.14 or older"
    try:
        dali = importlib.import_module("nvidia.dali")
    except ImportError as error:
        return f"DALI cannot be imported ({first_line(error)}): {way_out}"
    cuda = driver_cuda() if device.type == "cuda" else None
    built_for = int(str(dali.__cuda_version__)[:2])  # CUDA 13.4.92 is the number 13492.
    if cuda is not None and cuda[0] < built_for:
        return f"DALI is built for CUDA {built_for}, and the GPU's driver for CUDA {cuda[0]}.{cuda[1]}: {way_out}"
    return None


def _dali_exists() -> bool:
    """Whether DALI can be installed here. pyproject.toml has the same condition."""
    return sys.platform == "linux" and sys.version_info < (3, 15)


def _dali_package() -> str:
    return f"nvidia-dali-cuda{max(dali_cuda_for_driver(), _OLDEST_CUDA)}0"
