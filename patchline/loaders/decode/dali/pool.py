"""DALI pipelines to borrow. Starting one holds the interpreter lock for half a second, so none starts without need."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Pipeline = TypeVar("Pipeline")

# Chunks may queue for a pipeline for this share of the time. Only the waiting beyond it counts towards `patience`.
_FORGIVEN_SHARE = 0.2


class PipelinePool(Generic[Pipeline]):
    """The first pipeline starts on first use, and one more whenever chunks have queued for `patience` seconds."""

    def __init__(self, start: Callable[[], Pipeline], limit: int, patience: float) -> None:
        self._start = start
        self._limit = limit
        self._patience = patience
        self.started = 0
        self._idle: list[Pipeline] = []
        self._returned = threading.Condition()
        self._queue = threading.Lock()  # Its holder is next, so that no later chunk overtakes an earlier one.
        self._queued_seconds = 0.0
        self._counted_until = time.monotonic()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Pipeline]:
        """One pipeline for this thread alone. If an exception passes through, the pipeline is dropped."""
        with self._queue:
            pipeline = self._take()
        try:
            yield pipeline
        except BaseException:
            with self._returned:
                self.started -= 1
                self._returned.notify()
            raise
        with self._returned:
            self._idle.append(pipeline)
            self._returned.notify()

    def _take(self) -> Pipeline:
        asked = time.monotonic()
        with self._returned:
            is_overdue = self._queued_seconds > self._patience and self.started < self._limit
            self._returned.wait_for(lambda: self._idle or not self.started or is_overdue)
            if self._idle:
                now = time.monotonic()
                forgiven = _FORGIVEN_SHARE * (now - self._counted_until)
                self._queued_seconds = max(self._queued_seconds + now - asked - forgiven, 0.0)
                self._counted_until = now
                return self._idle.pop()
        pipeline = self._start()
        with self._returned:
            self.started += 1
            self._queued_seconds = 0.0
        return pipeline
