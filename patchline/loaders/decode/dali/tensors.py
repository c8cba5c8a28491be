"""Running a DALI pipeline in step with torch's current stream, and taking its output into torch's memory."""

import ctypes
from typing import Any

import numpy as np
import torch


def run_pipeline(pipeline: Any, device: torch.device) -> tuple[Any, ...]:
    """The outputs for the inputs that have been fed. On a GPU, they are ready for work on the current stream."""
    outputs: tuple[Any, ...] = pipeline.run(torch.cuda.current_stream(device) if device.type == "cuda" else None)
    return outputs


def to_torch(images: Any, length: int, device: torch.device) -> torch.Tensor:
    """A copy of a DALI batch of uint8 that is `length` bytes in all, flat and one sample after the other."""
    if device.type == "cpu":
        return torch.from_numpy(np.concatenate([np.asarray(image).ravel() for image in images]))
    out = torch.empty(length, dtype=torch.uint8, device=device)
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
    images.copy_to_external(ctypes.c_void_p(out.data_ptr()), stream, non_blocking=True, use_copy_kernel=True)
    return out
