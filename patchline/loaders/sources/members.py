"""Encoded images that lie within something larger: an archive, or a buffer of an Arrow table."""

import zlib
from typing import Any, NamedTuple

from patchline.configs.job import MAX_FILE_BYTES
from patchline.errors import BadImageError
from patchline.io.files import Blob, File, check_length, unreadable
from patchline.io.locations import content_of


class Member(Blob):
    """A file within another. The read stage gives many ranges to the extension at once, and `read` does the rest.

    Attributes:
        archive: What each kind of member needs to know about the file that holds it.
        range: What holds it, its offset and its size. The first is a descriptor, a path or a memoryview, and with
            anything else only `read` gives the bytes. A zip member has further values.
    """

    __slots__ = ("archive", "range")

    def __init__(self, archive: Any, range_: tuple[Any, ...]) -> None:
        self.archive = archive
        self.range = range_

    def stamp(self) -> str:
        """Text that changes when the member does. It is empty in a shard, which has one stamp for all its members."""
        return ""

    def head(self, count: int) -> bytes:
        """Read at most the first `count` bytes, or raise BadImageError."""
        raise NotImplementedError


class StampedPath(NamedTuple):
    """A local file's absolute path, and its `stamp` when it was listed."""

    path: str
    stamp: str


class FileRange(Member):
    """A stretch of the local file `archive`. It keeps nothing open, so other processes get their members as these."""

    __slots__ = ()
    archive: StampedPath

    def read(self, limit: int) -> bytes:
        check_length(self.range[2], limit)
        return self.head(limit)

    def head(self, count: int) -> bytes:
        path, offset, size = self.range
        size = min(size, count)
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                data = file.read(size)
        except OSError as error:
            raise BadImageError(unreadable(error)) from error
        if len(data) < size:
            raise BadImageError("truncated: the file ends inside this member")
        return data

    def stamp(self) -> str:
        return f"{self.archive.stamp}@{self.range[1]}"

    def place(self) -> tuple[str, int, int] | None:
        path, offset, size = self.range
        return path, offset, size


class MemoryRange(Member):
    """A stretch of a memoryview. If that is the mapping of a whole file, `archive` is the file."""

    __slots__ = ()
    archive: StampedPath | None

    def read(self, limit: int) -> bytes:
        check_length(len(self._view()), limit)
        return bytes(self._view())

    def head(self, count: int) -> bytes:
        return bytes(self._view()[:count])

    def stamp(self) -> str:
        if self.archive is None:
            return f"{len(self._view())}:{zlib.crc32(self._view())}"
        return f"{self.archive.stamp}@{self.range[1]}"

    def place(self) -> tuple[str, int, int] | None:
        _, offset, size = self.range
        return self.archive and (self.archive.path, offset, size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send another process this member's place or its bytes, and not all the memory that it lies in."""
        if self.archive is None:
            return bytes, (bytes(self._view()),)
        return FileRange, (self.archive, (self.archive.path, *self.range[1:]))

    def _view(self) -> memoryview:
        memory, offset, size = self.range
        return memory[offset : offset + size]


def head_of(image: Any, count: int) -> bytes:
    """The first bytes of one image or video of a sample, without reading the rest. Raises BadImageError."""
    content = content_of(image)
    if isinstance(content, Member):
        return content.head(count)
    if not isinstance(content, File):
        return (content if isinstance(content, bytes) else content.read(MAX_FILE_BYTES))[:count]
    try:
        return content.head(count)
    except Exception as error:
        raise BadImageError(unreadable(error)) from error
