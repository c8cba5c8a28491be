"""The DALI pipelines of one route, and the batches that wait for them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

# A pipeline that already has its next batch works on while the threads that serve it wait for the interpreter lock.
_QUEUE_DEPTH = 2


class Pipeline(Protocol):
    def schedule(self, batch: Any) -> None:
        """Start on a batch, after those that are already scheduled."""

    def collect(self) -> Any:
        """Wait for the oldest scheduled batch, and return its output."""


@dataclass(eq=False)
class _Request:
    batch: Any
    output: Future[Any] = field(default_factory=Future)


@dataclass(eq=False)
class _Lane:
    """A pipeline, which is None until it has started, and the requests in it."""

    pipeline: Pipeline | None = None
    scheduled: deque[_Request] = field(default_factory=deque)


class PipelinePool:
    """Runs the batches of many threads. It has no thread of its own: those that wait take turns to serve a pipeline.

    Starting a pipeline holds the interpreter lock for half a second, so none starts without need. The first starts on
    first use. One more starts, up to `limit`, whenever the time with waiting batches has exceeded the time without
    them by `patience` seconds.
    """

    def __init__(self, start: Callable[[], Pipeline], limit: int, patience: float) -> None:
        self._start = start
        self._limit = limit
        self._patience = patience
        self.started = 0
        self._changed = threading.Condition()
        self._unattended: list[_Lane] = []
        self._waiting: deque[_Request] = deque()
        self._backlog_seconds = 0.0
        self._counted_until = time.monotonic()
        self._is_starting = False

    def run(self, batch: Any) -> Any:
        """A pipeline's output for `batch`. If a pipeline raises, it is dropped, and all its batches get the error."""
        request = _Request(batch)
        with self._changed:
            self._count_backlog()
            self._waiting.append(request)
        while (lane := self._lane_to_serve(request)) is not None:
            self._serve(lane)
        return request.output.result()

    def _lane_to_serve(self, request: _Request) -> _Lane | None:
        """Wait for a lane that has work and no thread. None once `request` has its output."""
        with self._changed:
            while not request.output.done():
                lane = next((x for x in self._unattended if x.scheduled or self._waiting), None)
                if lane is not None:
                    self._unattended.remove(lane)
                    return lane
                if self._needs_another():
                    self._is_starting = True
                    return _Lane(scheduled=deque([self._waiting.popleft()]))
                self._changed.wait()
        return None

    def _needs_another(self) -> bool:
        self._count_backlog()
        is_overdue = self._backlog_seconds > self._patience and self.started < self._limit
        return bool(self._waiting) and not self._is_starting and (is_overdue or not self.started)

    def _serve(self, lane: _Lane) -> None:
        """Fill a lane's pipeline, and deliver one output."""
        try:
            pipeline = lane.pipeline or self._start_in(lane)
            while len(lane.scheduled) < _QUEUE_DEPTH and (request := self._next_waiting()) is not None:
                lane.scheduled.append(request)
                pipeline.schedule(request.batch)
            if lane.scheduled:
                output = pipeline.collect()
                lane.scheduled.popleft().output.set_result(output)
        except BaseException as error:
            for request in lane.scheduled:
                request.output.set_exception(error)
            with self._changed:
                self.started -= lane.pipeline is not None
                self._changed.notify_all()
        else:
            with self._changed:
                self._unattended.append(lane)
                self._changed.notify_all()

    def _start_in(self, lane: _Lane) -> Pipeline:
        try:
            lane.pipeline = self._start()
        finally:
            with self._changed:
                self.started += lane.pipeline is not None
                self._is_starting = False
                self._backlog_seconds = 0.0
                self._counted_until = time.monotonic()
        lane.pipeline.schedule(lane.scheduled[0].batch)
        return lane.pipeline

    def _next_waiting(self) -> _Request | None:
        with self._changed:
            self._count_backlog()
            return self._waiting.popleft() if self._waiting else None

    def _count_backlog(self) -> None:
        """Bring the count up to now. This must come before each change to the waiting requests."""
        now = time.monotonic()
        elapsed = now - self._counted_until
        self._backlog_seconds = max(self._backlog_seconds + (elapsed if self._waiting else -elapsed), 0.0)
        self._counted_until = now
