"""Taking a DALI batch into memory that torch owns."""

import ctypes
from typing import Any

import numpy as np
import torch

from patchline.loaders.side_stream import SideStream


def to_torch(images: Any, length: int, stream: SideStream) -> torch.Tensor:
    """A flat copy of a uint8 batch of `length` bytes. Its pipeline must have been run for `stream`, the current one."""
    if stream.cuda is None:
        return torch.from_numpy(np.concatenate([np.asarray(image).ravel() for image in images]))
    out = torch.empty(length, dtype=torch.uint8, device=stream.device)
    target, handle = ctypes.c_void_p(out.data_ptr()), ctypes.c_void_p(stream.cuda.cuda_stream)
    images.copy_to_external(target, handle, non_blocking=True, use_copy_kernel=True)
    return out
