"""Work that the consecutive windows of one video would each repeat, such as downloading it or indexing it."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class _Entry(Generic[T]):
    def __init__(self, owner: object) -> None:
        self.owner = owner  # While it is kept, no other object can get its `id`.
        self.lock = threading.Lock()
        self.results: list[T] = []


class RecentResults(Generic[T]):
    """Remembers a result for each of the latest `size` objects, by identity. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._entries: dict[int, _Entry[T]] = {}

    def get(self, owner: object, compute: Callable[[], T]) -> T:
        """Return the result for `owner`. One caller computes it while the others wait, and an error is not kept."""
        with self._lock:
            entry = self._entries.pop(id(owner), None) or _Entry(owner)
            self._entries[id(owner)] = entry
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        with entry.lock:
            if not entry.results:
                entry.results.append(compute())
            return entry.results[0]
