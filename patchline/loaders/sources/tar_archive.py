"""An open tar file, and its members as blobs."""

import bz2
import gzip
import lzma
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from patchline.errors import BadImageError
from patchline.io.files import Blob, File, check_length, unreadable
from patchline.loaders.sources.read_ahead import raise_if_stopped

_BAD_COMPRESSION = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
# Compression is told by the first bytes, since a shard's name often does not say.
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_COPY_BYTES = 2**24


class Archive:
    """A plain, seekable tar file, which stays open while any of its members is still to be read.

    A compressed or remote shard is first copied to a temporary file.
    """

    def __init__(self, file: File) -> None:
        self.cut_short_by: str | None = None  # why the copy is incomplete
        self.lost_connection = False
        self._remote = file.remote
        self._lock = threading.Lock()
        self.stream = file.open()
        weakref.finalize(self, self.stream.close)
        decompress = _COMPRESSIONS.get(file.head(3) if file.remote else self.read(0, 3))
        if decompress or file.remote:
            with self.stream as original:
                original.seek(0)
                self.stream = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.stream.close)
                self._copy(decompress(original).read1 if decompress else original.read)
            self.stream.flush()
        self.size = self.stream.seek(0, 2)
        self.descriptor = self.stream.fileno()

    def _copy(self, read: Callable[[int], bytes]) -> None:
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

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self.stream.seek(offset)
            return self.stream.read(size)


class Member(Blob):
    """A file inside a tar archive.

    Attributes:
        range: The archive's descriptor, and the member's offset and size. The descriptor is open while the member is
            kept. A damaged header can state a size that is negative or reaches past the end of the file.
    """

    __slots__ = ("archive", "range")

    def __init__(self, archive: Archive, offset: int, size: int) -> None:
        self.archive = archive
        self.range = (archive.descriptor, offset, size)

    def read(self, limit: int) -> bytes:
        _, offset, size = self.range
        if 0 <= size <= self.archive.size - offset:
            check_length(size, limit)
            try:
                data = self.archive.read(offset, size)
            except OSError as error:
                raise BadImageError(unreadable(error)) from error
            if len(data) == size:  # The file may have shrunk since it was opened.
                return data
        raise BadImageError("truncated: the shard ends inside this member")
