"""Work that the consecutive windows of one video would each repeat, such as downloading it or indexing it."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from patchline.errors import BadImageError
from patchline.loaders.window import Window

T = TypeVar("T")

REMEMBERED_INDEXES = 256


class _Entry(Generic[T]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.results: list[T] = []
        self.reason: str | None = None  # why the video is a reject


class RecentResults(Generic[T]):
    """Remembers a result for the windows of each of the latest `size` videos. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._entries: dict[object, _Entry[T]] = {}

    def get(self, image: object, compute: Callable[[], T]) -> T:
        """Return the result for a sample's image. One window of a video computes it while the others wait.

        A BadImageError is remembered too, since it may have taken as long as a silent server or a hanging decoder does.
        """
        if not isinstance(image, Window):
            return compute()
        with self._lock:
            entry = self._entries.pop(image.key, None) or _Entry()
            self._entries[image.key] = entry
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        with entry.lock:
            if not entry.results and entry.reason is None:
                try:
                    entry.results.append(compute())
                except BadImageError as error:
                    entry.reason = str(error)
        if entry.reason is not None:
            raise BadImageError(entry.reason)
        return entry.results[0]
