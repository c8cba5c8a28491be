"""Decoding some rows of a chunk with Pillow: in threads while there have been few, and then in worker processes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

import numpy as np
import torch
from PIL import ImageFile

from patchline.loaders.chunk import Chunk, Content, Flaw, pick
from patchline.loaders.decode.cpu.processes import WorkerProcesses
from patchline.loaders.decode.cpu.worker import Outcome, SharedFile, decode_file
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.probe.prober import flaw_reason
from patchline.ops._views import starts_of

_FILES_BEFORE_PROCESSES = 32
_FEWEST_PROCESSES = 3  # With fewer cores, the cores set the pace and not the interpreter lock.
_TASK_BYTES = 3 * 2**20  # of pixels. Each task costs the interpreter lock as much as a few dozen JPEGs do.
_READ_AHEAD_BYTES = 16  # how far libjpeg reads past a scan's end

_Waits = list[Callable[[], list[Outcome]]]


class PillowDecoder:
    """Any thread may use it."""

    def __init__(self, device: torch.device, threads: int, whiten: bool) -> None:
        self._device = device
        self._threads = threads
        self._whiten = whiten
        self._processes = WorkerProcesses(threads)
        self._files_so_far = 0

    @contextlib.contextmanager
    def decoding(self, chunk: Chunk, rows: np.ndarray, threads: Executor) -> Iterator[Callable[[], list[Decoded]]]:
        """Start decoding `rows`. The function that this gives waits for them, and rejects those that failed."""
        if not len(rows):
            yield lambda: []
            return
        contents = list(
            map(_trusted_part, pick(chunk.contents, rows), chunk.headers[["flaw", "flaw_at"]][rows].tolist())
        )
        lengths = 3 * chunk.headers["size"][rows].prod(1)
        self._files_so_far += len(rows)
        wants_processes = self._threads >= _FEWEST_PROCESSES and self._files_so_far > _FILES_BEFORE_PROCESSES
        # With this setting, which libraries turn on, Pillow passes bad files as half-blank. Workers do not have it.
        wants_processes = wants_processes or ImageFile.LOAD_TRUNCATED_IMAGES
        start = self._in_processes if wants_processes and self._processes.start() else self._in_threads
        with start(contents, lengths, threads) as (pixels, waits):
            yield functools.partial(self._finish, chunk, rows, starts_of(lengths), pixels, waits)

    def close(self) -> None:
        self._processes.close()

    @contextlib.contextmanager
    def _in_threads(
        self, contents: Sequence[Content], lengths: np.ndarray, threads: Executor
    ) -> Iterator[tuple[np.ndarray, _Waits]]:
        def decode_into(content: Content, target: np.ndarray) -> list[Outcome]:
            return [decode_file(bytes(content), self._whiten, len(target), functools.partial(np.copyto, target))]

        pixels = np.empty(lengths.sum(), np.uint8)
        targets = np.split(pixels, lengths.cumsum()[:-1])
        yield pixels, [threads.submit(decode_into, *pair).result for pair in zip(contents, targets, strict=True)]

    @contextlib.contextmanager
    def _in_processes(
        self, contents: Sequence[Content], lengths: np.ndarray, threads: Executor
    ) -> Iterator[tuple[np.ndarray, _Waits]]:
        """The block holds the pixels of all the files, and after them the files."""
        pixel_bytes, file_lengths = int(lengths.sum()), np.array([*map(len, contents)])
        table = np.stack([pixel_bytes + starts_of(file_lengths), file_lengths, starts_of(lengths), lengths], 1)
        task_count = min(max(pixel_bytes // _TASK_BYTES, 1), self._threads, len(table))
        with self._processes.block(pixel_bytes + int(file_lengths.sum())) as block:
            block.write(contents, pixel_bytes)
            tasks = ([*map(SharedFile._make, task.tolist())] for task in np.array_split(table, task_count))
            yield block.memory[:pixel_bytes], [self._processes.submit(block, task, self._whiten) for task in tasks]

    def _finish(
        self, chunk: Chunk, rows: np.ndarray, starts: np.ndarray, pixels: np.ndarray, waits: _Waits
    ) -> list[Decoded]:
        outcomes = [outcome for wait in waits for outcome in wait()]
        chunk.headers["size"][rows] = [(outcome.height, outcome.width) for outcome in outcomes]
        chunk.headers["orientation"][rows] = [outcome.orientation for outcome in outcomes]
        is_shared = not pixels.flags.owndata
        decoded = [Decoded(rows, starts, torch.from_numpy(pixels).to(self._device, copy=is_shared))]
        for row, outcome in zip(rows.tolist(), outcomes, strict=True):
            if outcome.reason is not None:
                chunk.reject(row, flaw_reason(chunk.headers[row]) if chunk.headers["flaw"][row] else outcome.reason)
            elif outcome.misfit is not None:
                # It decoded to another size than its header stated. Of two `Decoded` with a row, the later one counts.
                decoded.append(
                    Decoded(np.array([row]), np.array([0]), torch.from_numpy(outcome.misfit).to(self._device))
                )
        return decoded


def _trusted_part(content: Content, flaw: tuple[int, int]) -> Content:
    """A JPEG up to its flaw. Pillow decodes that only if the picture is complete there, and the flaw lies beyond it."""
    kind, at = flaw
    if not kind:
        return content
    # A marker ends a scan, so libjpeg needs nothing after it. A file that just stops gets no more bytes than it has.
    padding = _READ_AHEAD_BYTES if kind == Flaw.STRAY_MARKER else min(len(content) - at, _READ_AHEAD_BYTES)
    return bytes(content[:at]) + bytes(padding)
