"""DALI graphs to borrow. One takes a second or more to start, so there is only another once batches queue for them."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from patchline.loaders.prepare import Ready

Graph = Callable[[Sequence[Ready]], torch.Tensor]
_QUEUING_SECONDS = 0.3  # of work, in all, with another batch waiting for it to end


class GraphPool:
    """Safe to call from many threads."""

    def __init__(self, new_graph: Callable[[], Graph]) -> None:
        self._new_graph, self._was_used, self._queued = new_graph, False, 0.0
        self._waiting: set[int] = set()
        self.release()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Graph]:
        """A graph that an error has passed through is replaced."""
        idle, self._was_used = self._idle, True
        self._waiting.add(threading.get_ident())
        graph, returned, since = idle.get(), None, time.perf_counter()
        self._waiting.discard(threading.get_ident())
        try:
            yield (used := graph or self._new_graph())
            returned = used
        finally:
            idle.put(returned)
        if graph is not None and self._waiting:  # A first run is slow only once.
            self._queued += time.perf_counter() - since
        if self._queued > _QUEUING_SECONDS:
            self._queued = 0.0
            idle.put(None)

    def release(self) -> bool:
        """Drop the graphs, with their threads and memory. False if there were none."""
        was_used, self._was_used, self._queued = self._was_used, False, 0.0
        self._idle: queue.SimpleQueue[Graph | None] = queue.SimpleQueue()  # None is the right to start one.
        self._idle.put(None)
        return was_used
