"""An open tar file, and its members as blobs."""

import bz2
import contextlib
import gzip
import lzma
import os
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from patchline.errors import BadImageError, JobError, first_line
from patchline.io.files import File, check_length, unreadable
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.sources.members import Member
from patchline.text import without_secrets

_BAD_COMPRESSION = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
# Compression is told by the first bytes, since a shard's name often does not say.
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_COPY_BYTES = 2**24
NO_DESCRIPTOR = -1

_kept_open: "weakref.WeakSet[Archive]" = weakref.WeakSet()


def _may_keep_another_open() -> bool:
    """Whether archives hold less than a quarter of the file handles that the process may have."""
    return len(_kept_open) < (os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512) // 4


class Archive:
    """A plain, seekable tar file. A compressed or remote shard is first copied to a temporary file.

    It stays open while any of its members is still to be read. A shuffle buffer can hold members of more shards than
    there are file handles, so the archives beyond a share of those close on `release`, and open again for each read.
    """

    def __init__(self, file: File) -> None:
        self.cut_short_by: str | None = None  # why the copy is incomplete
        self.lost_connection = False
        self.stays_open = _may_keep_another_open()
        if self.stays_open:
            _kept_open.add(self)
        self._remote = file.remote
        self._lock = threading.Lock()
        self._path = file.location
        original = file.stream()
        self.stream: IO[bytes] = original
        weakref.finalize(self, original.close)
        decompress = _COMPRESSIONS.get(original.peek(3)[:3])
        if decompress or file.remote:
            with original:
                try:
                    self._copy(decompress(original).read1 if decompress else original.read1)
                except OSError as error:
                    raise JobError(
                        f"{without_secrets(file.location)} cannot be copied to a temporary file ({first_line(error)}): "
                        "set TMPDIR to a writable folder with room for a few shards, and run again"
                    ) from error
        self.size = self.stream.seek(0, 2)
        self.descriptor = self.stream.fileno()
        self._identity = os.fstat(self.descriptor)

    def _copy(self, read: Callable[[int], bytes]) -> None:
        """Make `stream` a temporary file with all that `read` gives. An OSError is that file's, never the shard's."""
        if self.stays_open:
            self.stream = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            descriptor, self._path = tempfile.mkstemp(".tar", "patchline-")
            weakref.finalize(self, Path(self._path).unlink, missing_ok=True)
            self.stream = open(descriptor, "w+b")  # noqa: SIM115
        weakref.finalize(self, discard, self.stream)
        while True:
            raise_if_stopped()
            try:
                chunk = read(_COPY_BYTES)
            except Exception as error:  # What arrived before the failure is still good.
                self.cut_short_by = unreadable(error)
                self.lost_connection = self._remote and not isinstance(error, _BAD_COMPRESSION)
                return
            if not chunk:
                return
            self.stream.write(chunk)
            self.stream.flush()

    def release(self) -> None:
        """Give the file handle back, unless the archive is one of those that stay open."""
        if not self.stays_open:
            with self._lock:
                self.stream.close()

    def path(self) -> str | None:
        """A path at which other processes can open the plain archive. An open temporary copy has none of its own."""
        if not self.stays_open:
            return self._path
        return f"/proc/{os.getpid()}/fd/{self.descriptor}" if sys.platform == "linux" else None

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if not self.stream.closed:
                self.stream.seek(offset)
                return self.stream.read(size)
        with open(self._path, "rb") as stream:
            if not os.path.samestat(os.fstat(stream.fileno()), self._identity):
                raise OSError("the shard was replaced while it was being read")
            stream.seek(offset)
            return stream.read(size)


def discard(copy: IO[bytes]) -> None:
    """Close a temporary file. Closing repeats a write that has failed, and that failure is already reported."""
    with contextlib.suppress(OSError):
        copy.close()


class TarMember(Member):
    """A file inside a tar archive.

    Its `range` starts with the archive's descriptor, which is open while the member is kept, or else with
    `NO_DESCRIPTOR`. A damaged header can state a size that is negative or reaches past the end of the file.
    """

    __slots__ = ()

    def __init__(self, archive: Archive, offset: int, size: int) -> None:
        super().__init__(archive, (archive.descriptor if archive.stays_open else NO_DESCRIPTOR, offset, size))

    def read(self, limit: int) -> bytes:
        if self._is_whole():
            check_length(self.range[2], limit)
        return self.head(limit)

    def _is_whole(self) -> bool:
        _, offset, size = self.range
        return bool(0 <= size <= self.archive.size - offset)

    def head(self, count: int) -> bytes:
        _, offset, size = self.range
        size = min(size, count)
        if self._is_whole():
            try:
                data = self.archive.read(offset, size)
            except OSError as error:
                raise BadImageError(unreadable(error)) from error
            if len(data) == size:  # The file may have shrunk since it was opened.
                return data
        raise BadImageError("truncated: the shard ends inside this member")

    def place(self) -> tuple[str, int, int] | None:
        _, offset, size = self.range
        path = self.archive.path()
        return (path, offset, size) if path and self._is_whole() else None
