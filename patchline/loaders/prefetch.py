"""The threads of one pass: reading, CPU decoding and batch assembly, all ahead of the consumer."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from patchline.batch import Batch
from patchline.io.files import is_remote
from patchline.loaders.fill import Filler
from patchline.loaders.graph_pool import MOST_GRAPHS
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step

STAGES = ("reading", "cpu_decoding", "batching")
_Chunk = Future[list[Ready | Reject | Future[Ready | Reject]]]
_Queued = tuple[Step, Future[tuple[Batch | None, list[Reject]]], float]  # with the share of its time spent decoding

_LOCAL_READERS = 4  # Local reads are short, so more threads would only queue for the interpreter lock.
_REMOTE_READERS = 32
_ASSEMBLERS = MOST_GRAPHS + 2  # as many batches as are under way
_LOCAL_CHUNK = 64
_LARGEST_CHUNK = 256  # of small files. A reader waits for the interpreter lock three times for each chunk.
_AHEAD_BYTES = 256 * 2**20
_AHEAD_SAMPLES = 2048
_PATIENCE_SECONDS = 3  # A feeder that is stuck inside its source ends by itself when the source returns.


class Prefetcher:
    """Steps come out in the order they went in, and an error in any thread is raised at its place in that order."""

    def __init__(
        self,
        steps: Iterable[Step],
        preparer: Preparer,
        filler: Filler,
        threads: int,
        on_wait: Callable[[float], None],
        max_pixels: int,
        stop: threading.Event,
    ) -> None:
        """`on_wait` gets the consumer's wait for the assembly of each batch but the first."""
        self._steps, self._preparer, self._filler, self._on_wait = steps, preparer, filler, on_wait
        self._max_pixels, self._decoding_seconds, self._chunk = max_pixels, 0.0, _LOCAL_CHUNK
        self.waited = dict.fromkeys(STAGES, 0.0)  # the seconds for which each stage kept the consumer waiting
        self._local, self._remote, self._decoders, self._assemblers = (
            ThreadPoolExecutor(count, "patchline") for count in (_LOCAL_READERS, _REMOTE_READERS, threads, _ASSEMBLERS)
        )
        self._queue: queue.Queue[_Queued | BaseException | None] = queue.Queue(MOST_GRAPHS)
        self._stop = stop
        self._feeder = threading.Thread(target=self._feed, name="patchline-feeder", daemon=True)
        self._feeder.start()

    def __iter__(self) -> Iterator[tuple[Step, Batch | None, list[Reject]]]:
        has_begun = False
        while not self._stop.is_set():
            asked, entry, dequeued = time.perf_counter(), self._queue.get(), time.perf_counter()
            if entry is None:
                return
            if isinstance(entry, BaseException):
                raise entry
            step, assembly, decoding = entry
            batch, rejects = assembly.result()
            waits = ((1 - decoding) * (dequeued - asked), decoding * (dequeued - asked), time.perf_counter() - dequeued)
            for stage, seconds in zip(STAGES, waits, strict=True):
                self.waited[stage] += seconds
            self._on_wait(waits[-1] * has_begun)
            has_begun |= batch is not None
            yield step, batch, rejects

    def close(self) -> None:
        self._stop.set()
        pools = (self._local, self._remote, self._decoders, self._assemblers)
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        # The garbage collector can get here in one of our own threads, which cannot wait for itself.
        if threading.current_thread().name.startswith(("patchline_", self._feeder.name)):
            self._drain()
            return
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._feeder.is_alive() and time.monotonic() < deadline:
            self._drain()
            self._feeder.join(0.01)
        for pool in pools:
            pool.shutdown()
        self._drain()
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)

    def _drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait()

    def _feed(self) -> None:
        try:
            with contextlib.closing(self._batches()) as batches:
                since = time.perf_counter()
                for step, items in batches:
                    decoding = self._decoding_seconds / (time.perf_counter() - since + 1e-9)
                    self._queue.put((step, self._assemblers.submit(self._filler, step, items), decoding))
                    since, self._decoding_seconds = time.perf_counter(), 0.0
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _started(self) -> Iterator[tuple[Step, _Chunk | None, int] | Exception]:
        """Each step's chunks as their reading starts, with their lengths, and then None for its end."""
        try:
            for step in self._steps:
                remote = any(isinstance(item, Sample) and is_remote(item.image) for item in step.items)
                pool, size = (self._remote, 1) if remote else (self._local, self._chunk)
                for start in range(0, len(step.items), size):
                    chunk = step.items[start : start + size]
                    yield step, pool.submit(self._probe, chunk), len(chunk)
                yield step, None, 0 if step.items else 1
        except Exception as error:
            yield error

    def _prepared(self) -> Iterator[tuple[Step, Ready | Reject | None]]:
        """Each input, then None for its step's end.

        Reads ahead by as many samples as, at the size of the latest ones, fit into `_AHEAD_BYTES`.
        """
        started = self._started()
        pending: deque[tuple[Step, _Chunk | None, int] | Exception] = deque()
        ahead, allowed, typical_bytes = 0, _LOCAL_CHUNK, _AHEAD_BYTES / _LOCAL_CHUNK
        while True:
            while ahead < allowed and (new := next(started, None)):
                pending.append(new)
                ahead += 0 if isinstance(new, Exception) else new[2]
            if not pending:
                return
            if isinstance(head := pending.popleft(), Exception):
                raise head
            step, chunk, length = head
            ahead -= length
            for item in [None] if chunk is None else chunk.result():
                if isinstance(item, Future):
                    asked, item = time.perf_counter(), item.result()
                    self._decoding_seconds += time.perf_counter() - asked
                if isinstance(item, Ready):
                    size = len(item.content) if isinstance(item.content, bytes) else item.content.nbytes
                    typical_bytes += (size - typical_bytes) / 8
                yield step, item
            allowed = min(max(int(_AHEAD_BYTES / typical_bytes), _LOCAL_CHUNK), _AHEAD_SAMPLES)
            self._chunk = min(max(allowed // _LOCAL_READERS, _LOCAL_CHUNK), _LARGEST_CHUNK)

    def _batches(self) -> Generator[tuple[Step, list[Ready | Reject]], None, None]:
        """A step that may be cut short becomes several if its resized images are too many pixels together."""
        items: list[Ready | Reject] = []
        done = pixels = 0
        for step, item in self._prepared():
            if item is None:
                yield dataclasses.replace(step, items=step.items[done:]), items
                items, done, pixels = [], 0, 0
                continue
            own = item.geometry.area if isinstance(item, Ready) else 0
            if step.tag_within and own and pixels and pixels + own > self._max_pixels:
                start, done = done, done + len(items)
                yield Step(step.items[start:done], step.tag_within(done)), items
                items, pixels = [], 0
            items.append(item)
            pixels += own

    def _probe(self, chunk: Sequence[Sample | Reject]) -> list[Ready | Reject | Future[Ready | Reject]]:
        items = self._preparer.probe(self._filler.labelled(chunk))
        return [self._decoders.submit(self._preparer.decode, x) if isinstance(x, Encoded) else x for x in items]
