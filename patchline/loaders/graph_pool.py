"""DALI graphs to borrow. One takes about a second to start, so there is a second only if the consumer needs it."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence

import torch

from patchline.loaders.prepare import Ready

Graph = Callable[[Sequence[Ready]], torch.Tensor]
MOST_GRAPHS = 2  # One decodes while the other is fed, or resizes.
_PATIENCE_SECONDS = 0.5


class GraphPool:
    """`borrow` is safe to call from many threads."""

    _allowed: int
    _waited: float

    def __init__(self, new_graph: Callable[[], Graph]) -> None:
        self._new_graph, self._was_used = new_graph, False
        self.release()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Graph]:
        """A graph that an error has passed through is replaced."""
        idle, self._was_used = self._idle, True
        graph, returned = idle.get(), None
        try:
            graph = graph or self._new_graph()
            yield graph
            returned = graph
        finally:
            idle.put(returned)

    def kept_waiting(self, seconds: float) -> None:
        """The consumer has waited so long for a batch."""
        self._waited += seconds
        if self._waited > _PATIENCE_SECONDS and self._allowed < MOST_GRAPHS:
            self._allowed += 1
            self._idle.put(None)

    def release(self) -> bool:
        """Drop the graphs, with their threads and memory. False if there were none."""
        was_used, self._was_used, self._allowed, self._waited = self._was_used, False, 1, 0.0
        self._idle: queue.SimpleQueue[Graph | None] = queue.SimpleQueue()  # None is the right to start one.
        self._idle.put(None)
        return was_used
