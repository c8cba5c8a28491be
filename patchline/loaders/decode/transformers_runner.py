"""Where transformers processes a batch: in the calling thread at first, and then in worker processes."""

import os
import time
from concurrent.futures import BrokenExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchline.batch import Batch
from patchline.errors import PatchlineError, first_line
from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.cpu.processes import WorkerProcesses
from patchline.loaders.side_stream import SideStream
from patchline.processors import fallback
from patchline.processors.fallback import Outcome
from patchline.processors.plan import Grids, by_sample
from patchline.processors.transformers_classes import image_processor_of

_FEWEST_PROCESSES = 3  # With fewer cores, the cores set the pace and not the interpreter lock.
_SECONDS_BEFORE_PROCESSES = 5.0  # for each thread. A worker takes about so long to import torch and transformers.
# loky replaces a worker that has grown by 300 MB, as one does just by importing torch.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**33)}


class _Stored(NamedTuple):
    """Where a worker has written a tensor in the block of shared memory."""

    at: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class TransformersRunner:
    """Any thread may use it. Its processes are not the decoder's, which stay small by never importing torch."""

    def __init__(self, stream: SideStream, threads: int) -> None:
        self._stream = stream
        self._threads = threads
        self._processes = WorkerProcesses(threads, _ENVIRONMENT)
        self._seconds = 0.0  # that all threads together have spent

    def process(self, batch: Batch) -> Outcome:
        """Process a batch of whole images. The outcome's tensors are on the host."""
        image_processor = image_processor_of(batch.processor.origin)
        is_worth_it = self._threads >= _FEWEST_PROCESSES and self._seconds >= _SECONDS_BEFORE_PROCESSES * self._threads
        if is_worth_it and self._processes.start():
            return self._in_worker(image_processor, batch)
        started = time.perf_counter()
        with self._stream.completed():
            samples = fallback.samples_of(batch)
        outcome = fallback.process(image_processor, samples)
        self._seconds += time.perf_counter() - started
        return outcome

    def close(self) -> None:
        self._processes.close()

    def _in_worker(self, image_processor: Any, batch: Batch) -> Outcome:
        size = batch.pixels.numel()
        with self._processes.block(size) as block:
            with self._stream.completed():
                torch.from_numpy(block.memory[:size]).copy_(batch.pixels.reshape(-1))
            try:
                task = image_processor, block.shared, size, batch.grids, batch.image_counts
                outcome = self._processes.run(_process_shared, *task)
            except BrokenExecutor as error:
                raise PatchlineError(
                    f"a worker process died in {type(image_processor).__name__} ({first_line(error)}): "
                    "if memory is short, lower batch_size or threads"
                ) from error
            with open(block.shared.path, "rb") as file, self._stream.completed():
                inputs = fallback.mapped(lambda stored: self._read(file, stored), outcome.inputs, _Stored)
        return outcome._replace(inputs=inputs)

    def _read(self, file: Any, stored: _Stored) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, pin_memory=self._stream.cuda is not None)
        file.seek(stored.at)
        file.readinto(_bytes_of(tensor))
        return tensor


def _process_shared(
    image_processor: Any, shared: SharedDescriptor, size: int, grids: Grids, counts: list[int]
) -> Outcome:
    """In a worker process, process the pixels in the shared block, and write the tensors over them."""
    torch.set_num_threads(1)
    with open(shared.open(os.O_RDWR), "r+b") as block:
        images = fallback.pil_images(np.fromfile(block, np.uint8, size), grids)
        outcome = fallback.process(image_processor, by_sample(images, counts))
        block.seek(0)
        return outcome._replace(inputs=fallback.mapped(lambda tensor: _write(block, tensor), outcome.inputs))


def _write(block: BinaryIO, tensor: Tensor) -> _Stored:
    stored = _Stored(block.tell(), tuple(tensor.shape), tensor.dtype)
    block.write(_bytes_of(tensor.detach().contiguous()))
    return stored


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
