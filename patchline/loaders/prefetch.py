"""The threads of one pass: reading, CPU decoding and batch assembly, all ahead of the consumer."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from patchline.batch import Batch
from patchline.loaders.fill import Filler
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.steps import Step
from patchline.loaders.storage import is_remote

STAGES = ("reading", "cpu_decoding", "batching")
_Chunk = Future[list[Ready | Reject | Future[Ready | Reject]]]
_Queued = tuple[Step, Future[tuple[Batch | None, list[Reject]]], float]  # with the share of its time spent decoding

_ASSEMBLERS = 2
_LOCAL_READERS = 2  # Local reads are short, so more threads would only queue for the interpreter lock.
_REMOTE_READERS = 32
_LOCAL_CHUNK = 32
_AHEAD_BYTES = 256 * 2**20
_AHEAD_SAMPLES = 1024
_PATIENCE_SECONDS = 3  # A feeder that is stuck inside its source ends by itself when the source returns.


class Prefetcher:
    """Steps come out in the order they went in, and an error in any thread is raised at its place in that order."""

    def __init__(
        self, steps: Iterable[Step], preparer: Preparer, filler: Filler, threads: int, stop: threading.Event
    ) -> None:
        self._steps, self._preparer, self._filler = steps, preparer, filler
        self.waited = dict.fromkeys(STAGES, 0.0)  # the seconds for which each stage kept the consumer waiting
        self._local, self._remote, self._decoders, self._assemblers = (
            ThreadPoolExecutor(count, "patchline") for count in (_LOCAL_READERS, _REMOTE_READERS, threads, _ASSEMBLERS)
        )
        self._queue: queue.Queue[_Queued | BaseException | None] = queue.Queue(_ASSEMBLERS)
        self._stop = stop
        self._feeder = threading.Thread(target=self._feed, name="patchline-feeder", daemon=True)
        self._feeder.start()

    def __iter__(self) -> Iterator[tuple[Step, Batch | None, list[Reject]]]:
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
            with contextlib.closing(self._prepared()) as prepared:
                for step, items, decoding in prepared:
                    self._queue.put((step, self._assemblers.submit(self._filler, step, items), decoding))
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _started(self) -> Iterator[tuple[_Chunk | Step | Exception, int]]:
        """Each step's chunks as their reading starts, with their lengths, and then the step itself."""
        try:
            for step in self._steps:
                remote = any(isinstance(item, Sample) and is_remote(item.image) for item in step.items)
                pool, size = (self._remote, 1) if remote else (self._local, _LOCAL_CHUNK)
                for start in range(0, len(step.items), size):
                    chunk = step.items[start : start + size]
                    yield pool.submit(self._probe, chunk), len(chunk)
                yield step, 0 if step.items else 1
        except Exception as error:
            yield error, 0

    def _prepared(self) -> Generator[tuple[Step, list[Ready | Reject], float], None, None]:
        """Read ahead by as many samples as, at the size of the latest ones, fit into `_AHEAD_BYTES`."""
        started = self._started()
        pending: deque[tuple[_Chunk | Step | Exception, int]] = deque()
        items: list[Ready | Reject] = []
        ahead, allowed, typical_bytes = 0, _LOCAL_CHUNK, _AHEAD_BYTES / _LOCAL_CHUNK
        since, decoding = time.perf_counter(), 0.0
        while True:
            while ahead < allowed and (new := next(started, None)):
                pending.append(new)
                ahead += new[1]
            if not pending:
                return
            head, length = pending.popleft()
            ahead -= length
            if isinstance(head, Exception):
                raise head
            if isinstance(head, Step):
                yield head, items, decoding / (time.perf_counter() - since + 1e-9)
                items, since, decoding = [], time.perf_counter(), 0.0
                continue
            for item in head.result():
                if isinstance(item, Future):
                    asked, item = time.perf_counter(), item.result()
                    decoding += time.perf_counter() - asked
                if isinstance(item, Ready):
                    size = len(item.content) if isinstance(item.content, bytes) else item.content.nbytes
                    typical_bytes += (size - typical_bytes) / 8
                items.append(item)
            allowed = min(max(int(_AHEAD_BYTES / typical_bytes), _LOCAL_CHUNK), _AHEAD_SAMPLES)

    def _probe(self, chunk: Sequence[Sample | Reject]) -> list[Ready | Reject | Future[Ready | Reject]]:
        items = self._preparer.probe(self._filler.labelled(chunk))
        return [self._decoders.submit(self._preparer.decode, x) if isinstance(x, Encoded) else x for x in items]
