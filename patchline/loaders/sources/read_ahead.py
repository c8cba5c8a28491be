"""Read shards in background threads, a bounded way ahead of the one thread that consumes their samples."""

import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass

from patchline.devices import usable_cores
from patchline.io.waiting import DaemonThreads
from patchline.loaders.sample import Reject, Sample

Chunk = list[Sample | Reject]
# A generator that yields chunks and returns the last one, so that finding the end takes no further turn in a thread.
Chunks = Generator[Chunk, None, Chunk]

BUDGET_BYTES = 2**28  # for all reads that have started and are not yet consumed
_MAX_READS = 12
_MIN_THREADS, _MAX_THREADS = 3, 8
_CANCEL_POLL_SECONDS = 0.05


@dataclass
class BackgroundRead:
    """A stretch of a shard to read in a background thread, one chunk ahead of the consumer."""

    chunks: Chunks
    size: int  # its share of BUDGET_BYTES
    next_chunk: Future[tuple[Chunk, bool]] | None = None


# A plain iterable is consumed in the caller's thread, when its turn comes.
Read = BackgroundRead | Iterable[Sample | Reject]


def read_ahead(reads: Iterable[Read], cancel: threading.Event | None = None) -> Generator[Sample | Reject, None, None]:
    """Yield the items of `reads` in order. Closing or dropping the generator stops and joins its threads.

    Raises:
        CancelledError: `cancel` was set.
    """
    cancel = cancel or threading.Event()
    pool = _ReadPool(iter(reads), cancel)
    try:
        for items in pool.chunks():
            for item in items:
                if cancel.is_set():
                    raise CancelledError
                yield item
    finally:
        pool.close()


def chunks_of(read: Read) -> Iterator[Chunk]:
    """Do a read in the calling thread."""
    last = (yield from read.chunks) if isinstance(read, BackgroundRead) else list(read)
    yield last


class _ReadPool:
    """The reads in progress and their threads. A thread makes one chunk at a time and never waits for the consumer."""

    def __init__(self, reads: Iterator[Read], cancel: threading.Event) -> None:
        self._waiting = reads
        self._cancel = cancel
        self._started: deque[Read] = deque()
        self._next = next(reads, None)
        self._executor: DaemonThreads | None = None

    def chunks(self) -> Iterator[Iterable[Sample | Reject]]:
        # The depth grows with each finished read, so that a look at the first few samples stays cheap.
        depths = itertools.chain(range(2, _MAX_READS), itertools.repeat(_MAX_READS))
        self._start_reads(next(depths))
        while self._started:
            read = self._started[0]
            items, is_last = self._take_chunk(read) if isinstance(read, BackgroundRead) else (read, True)
            if is_last:
                self._started.popleft()
                self._start_reads(next(depths))
            yield items

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        self._started.clear()

    def _start_reads(self, depth: int) -> None:
        used = sum(read.size for read in self._started if isinstance(read, BackgroundRead))
        while self._next is not None and len(self._started) < depth:
            if isinstance(self._next, BackgroundRead):
                if used and used + self._next.size > BUDGET_BYTES:
                    return
                used += self._next.size
                self._request_chunk(self._next)
            self._started.append(self._next)
            self._next = next(self._waiting, None)

    def _request_chunk(self, read: BackgroundRead) -> None:
        if self._cancel.is_set():
            raise CancelledError
        if self._executor is None:
            threads = min(max(usable_cores(), _MIN_THREADS), _MAX_THREADS)
            self._executor = DaemonThreads(threads, "patchline-source", is_joined=True)
        read.next_chunk = self._executor.submit(_next_chunk, read.chunks)

    def _take_chunk(self, read: BackgroundRead) -> tuple[Chunk, bool]:
        assert read.next_chunk is not None
        while not wait([read.next_chunk], _CANCEL_POLL_SECONDS).done:
            if self._cancel.is_set():
                raise CancelledError
        chunk, is_last = read.next_chunk.result()
        if not is_last:
            self._request_chunk(read)
        return chunk, is_last


def _next_chunk(chunks: Chunks) -> tuple[Chunk, bool]:
    """Make the next chunk in a background thread, and say whether it is the last."""
    try:
        return next(chunks), False
    except StopIteration as end:
        return end.value, True
