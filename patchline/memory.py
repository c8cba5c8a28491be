"""A device's memory: how much of it is free, and which errors mean that it has run out."""

import re

import torch

# Only PyTorch's own allocator raises a class of its own. The other libraries raise RuntimeError with these words.
_OUT_OF_MEMORY = re.compile(
    "out.of.memory"  # CUDA's runtime and driver, also as Triton quotes them
    "|ALLOC(ATION)?_FAILED|ALLOCATOR_FAILURE"  # cuBLAS, cuDNN and nvJPEG
    "|bad_alloc|can't allocate",  # DALI
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error of Python, PyTorch, Triton or one of NVIDIA's libraries is a failed allocation."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def free_bytes(device: torch.device) -> int:
    """Count a GPU's free memory, with what PyTorch has cached and does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
