"""Where this process runs: its device, its rank and its cores."""

import functools
import math
import os
import re
import warnings

import loky
import numpy as np
import torch

from patchline.drivers import torch_problem
from patchline.errors import PatchlineError

DEVICE_NAME = re.compile(r"auto|cpu|cuda(:(0|[1-9]\d?))?")
_MAX_THREADS = 32
_PINNED_PIECE_BYTES = 2**24


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists, with its index filled in."""
    name = str(device)
    if not DEVICE_NAME.fullmatch(name):
        raise PatchlineError(f"device {name!r} is not known: use auto, cpu, cuda or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto" and (torch_misses_the_gpu() or not torch.cuda.is_available()):
        return torch.device("cpu")
    if name != "auto" and (problem := torch_problem()):
        raise PatchlineError(f"device {name!r}: {problem}, or use the device cpu")
    if not torch.cuda.is_available():
        raise PatchlineError(
            f"device {name!r}: PyTorch {torch.__version__} finds no CUDA GPU. Check nvidia-smi, or use the device cpu"
        )
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise PatchlineError(f"device {name!r} does not exist: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


@functools.cache
def torch_misses_the_gpu() -> bool:
    """Return whether there is a GPU that this build of PyTorch cannot use, and warn of that once in a process."""
    if (problem := torch_problem()) is None:
        return False
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.is_available()  # Its first call gives a warning of PyTorch's, which ours replaces.
    warnings.warn(f"everything runs on the CPU, because {problem}", stacklevel=1)
    return True


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Check the given rank and world size or, if neither is given, take torch.distributed's current ones."""
    if rank is None and world_size is None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    rank = 0 if rank is None and world_size == 1 else rank
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise PatchlineError(
            f"rank is {rank!r} and world_size is {world_size!r}: give both, with rank from 0 to world_size - 1, "
            "or neither for torch.distributed's"
        )
    return rank, world_size


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device` without waiting for the work that is queued there."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_bytes(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Bring a large flat uint8 array to `device`. On a GPU, it may be overwritten as soon as this returns.

    The driver's own staging would hold up other threads' launches, so this goes through pinned memory, piece by piece.
    """
    if device.type != "cuda":
        return torch.from_numpy(values).to(device)
    result = torch.empty(len(values), dtype=torch.uint8, device=device)
    for start in range(0, len(values), _PINNED_PIECE_BYTES):
        piece = values[start : start + _PINNED_PIECE_BYTES]
        pinned = torch.empty(len(piece), dtype=torch.uint8, pin_memory=True)
        np.copyto(pinned.numpy(), piece)  # torch's copy would start a team of threads for each of the loader's.
        result[start : start + len(piece)].copy_(pinned, non_blocking=True)
    return result


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return loky.cpu_count()


def default_threads(processes: int | None = None) -> int:
    """This process's share of the cores, among `processes` on the machine, or else among torchrun's."""
    launched = os.environ.get("LOCAL_WORLD_SIZE", "")
    processes = processes or (launched.isdecimal() and int(launched)) or 1
    return min(math.ceil(usable_cores() / processes), _MAX_THREADS)
