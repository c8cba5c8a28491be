"""The read stage: a step's samples to chunks of encoded bytes."""

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from patchline.errors import BadImageError
from patchline.io.files import is_remote, local_path
from patchline.loaders.chunk import HEADER, Chunk, Content, Route
from patchline.loaders.labels import Labels
from patchline.loaders.probe import compiled
from patchline.loaders.sample import Reject, Sample, read_bytes
from patchline.loaders.schedule.steps import Step
from patchline.loaders.sources.tar_archive import Member

REMOTE_READS = 32  # at a time
_BLOCK_BYTES_PER_SAMPLE, _SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 2**23, 88 * 2**20
_FILLED_SHARE = 0.85  # of a block, which leaves room for files that are larger than the latest ones


class BlockPool:
    """Memory for chunks of files. It is used again, because fresh pages cost more than the reading does."""

    def __init__(self, max_samples: int) -> None:
        self.block_bytes = min(max(max_samples * _BLOCK_BYTES_PER_SAMPLE, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._spare: deque[np.ndarray] = deque()

    def take(self) -> np.ndarray:
        """A block, which comes back by itself once no slice of it is left."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(self.block_bytes, np.uint8)
        block = np.frombuffer(memory.data, np.uint8)  # Slices of a plain view would refer to `memory` instead.
        weakref.finalize(block, self._spare.append, memory).atexit = False
        return block


class StepSlice(NamedTuple):
    """Consecutive samples of a step, which one thread reads."""

    step: Step
    samples: list[Sample | Reject]
    ends_step: bool


class Reader:
    """Reads slices of steps, from any thread. A chunk has at most `max_samples`, and about a block's worth of bytes."""

    def __init__(self, max_samples: int, max_file_bytes: int, labels: Labels | None, remote_threads: Executor) -> None:
        self._max_samples = max_samples
        self._max_file_bytes = max_file_bytes
        self._labels = labels
        self._remote_threads = remote_threads
        self._blocks = BlockPool(max_samples)
        self._slice_samples = max_samples

    def slices(self, steps: Iterable[Step]) -> Iterator[StepSlice]:
        """Cut steps so that, going by the latest files, each slice fits a block. Threads then share a heavy step."""
        for step in steps:
            total = len(step.samples)
            count = math.ceil(total / self._slice_samples) or 1
            for index in range(count):
                yield StepSlice(
                    step, step.samples[index * total // count : (index + 1) * total // count], index + 1 == count
                )

    def __call__(self, piece: StepSlice) -> Iterator[Chunk]:
        """The slice as one chunk, or as several if its files are larger than expected."""
        samples, labels = (piece.samples, []) if self._labels is None else self._labels.look_up(piece.samples)
        while True:
            contents, unread = self._read_without_lock(samples)
            count = len(contents)
            chunk = Chunk(
                piece.step,
                piece.ends_step and count == len(samples),
                samples[:count],
                contents,
                np.zeros(count, HEADER),
                labels[:count],
            )
            chunk = chunk.part(0, count := self._read_in_python(chunk, unread))
            if chunk_bytes := sum(map(len, chunk.contents)):
                fitting = int(_FILLED_SHARE * self._blocks.block_bytes * count / chunk_bytes)
                self._slice_samples = min(max(fitting, 1), self._max_samples)
            yield chunk
            if count == len(samples):
                return
            samples, labels = samples[count:], labels[count:]

    def _read_without_lock(self, samples: list[Sample | Reject]) -> tuple[list[Any], list[int]]:
        """The contents of as many samples as fit a block, and the rows among them that are still to be read."""
        contents: list[Any] = [getattr(sample, "image", None) for sample in samples]
        locations = [None if type(x) is bytes else x.range if type(x) is Member else local_path(x) for x in contents]
        limit = self._max_file_bytes
        if compiled.extension is None or not any(locations):
            return contents, [row for row, x in enumerate(contents) if type(x) is not bytes or len(x) > limit]
        block = self._blocks.take()
        sizes = np.frombuffer(compiled.extension.read_files(locations, block, min(limit, len(block))), np.int64)
        ends = sizes.clip(0).cumsum().tolist()
        return list(map(block.__getitem__, map(slice, [0, *ends], ends))), np.flatnonzero(sizes < 0).tolist()

    def _read_in_python(self, chunk: Chunk, rows: list[int]) -> int:
        """Read or reject `rows`, until they too fill a block. Returns how many of the chunk's rows are then done."""
        read_so_far = 0
        at_once = REMOTE_READS if any(is_remote(getattr(chunk.samples[row], "image", None)) for row in rows) else 1
        read_all = self._remote_threads.map if at_once > 1 else map
        for first in range(0, len(rows), at_once):
            if read_so_far > self._blocks.block_bytes:
                return rows[first]
            group = rows[first : first + at_once]
            for row, content in zip(group, read_all(self._read_one, [chunk.samples[x] for x in group]), strict=True):
                if isinstance(content, Reject):
                    chunk.samples[row] = content
                    chunk.headers["route"][row] = Route.REJECTED
                    content = b""
                chunk.contents[row] = content
                read_so_far += len(content)
        return len(chunk.samples)

    def _read_one(self, sample: Sample | Reject) -> Content | Reject:
        try:
            return read_bytes(sample, self._max_file_bytes) if isinstance(sample, Sample) else sample
        except BadImageError as error:
            return Reject(sample.id, str(error))
