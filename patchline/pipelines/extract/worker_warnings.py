"""Carry warnings from Ray's workers, whose output nobody sees, to the process that started the job."""

import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple


class WorkerWarning(NamedTuple):
    """The arguments of `warnings.warn_explicit`."""

    text: str
    category: type[Warning]
    filename: str
    line: int


class WarningCollector:
    """In a worker, collects every warning that its process would print, from any thread and for good."""

    def __init__(self) -> None:
        self._waiting: deque[WorkerWarning] = deque()
        warnings.showwarning = self._collect

    def _collect(
        self, message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        self._waiting.append(WorkerWarning(str(message), category, filename, lineno))

    def take(self) -> list[WorkerWarning]:
        """Return the warnings that have come since the last call."""
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


class WarningRepeater:
    """In the driver, gives each warning once, however many workers gave it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def repeat(self, collected: Iterable[WorkerWarning]) -> None:
        for warning in collected:
            if warning.text not in self._given:
                self._given.add(warning.text)
                warnings.warn_explicit(*warning)
