"""The CUDA stream on which the loader works beside the consumer's model."""

import contextlib
import functools
from collections.abc import Iterator

import torch


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """torch's allocator reuses memory only within a stream, so all loaders on a device share one."""
    return torch.cuda.Stream(device, priority=-1)  # Their kernels are short, and the model's next step waits for them.


class SideStream:
    """The stream of all of a loader's threads. On the CPU, it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cuda = _stream_of(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def completed(self) -> Iterator[None]:
        """Queue this thread's GPU work on the stream, and at the end sleep until that work is done."""
        if self.cuda is None:
            yield
            return
        torch.cuda.set_device(self.device)  # A new thread starts on GPU 0, and leaving the stream would open that one.
        with torch.cuda.stream(self.cuda):
            yield
        done = torch.cuda.Event(blocking=True)
        done.record(self.cuda)
        done.synchronize()
