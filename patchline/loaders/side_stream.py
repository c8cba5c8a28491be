"""The CUDA stream on which the loader works beside the consumer's model."""

import contextlib
from collections.abc import Iterator

import torch


class SideStream:
    """One stream for all of a loader's threads, so that torch's allocator can reuse their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The loader's kernels are short, and the model's next step waits for them.
        self.cuda = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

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
