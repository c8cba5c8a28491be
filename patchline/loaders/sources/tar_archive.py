"""A tar file's members, found with no index file. Damage costs only what it covers."""

import bz2
import gzip
import lzma
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from patchline.errors import BadImageError
from patchline.io.files import Blob, File, check_length, unreadable
from patchline.loaders import native

_BLOCK = tarfile.BLOCKSIZE
_BAD_COMPRESSION = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}


class Archive:
    """A plain, seekable tar file, which stays open while any of its members is still to be read."""

    def __init__(self, file: File) -> None:
        self.cut_short_by: str | None = None
        self.lost_connection = False
        self._remote = file.remote
        self._lock = threading.Lock()
        self.stream = file.open()
        weakref.finalize(self, self.stream.close)
        decompress = _COMPRESSIONS.get(file.head(3))
        if decompress or file.remote:
            with self.stream as original:
                self.stream = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.stream.close)
                self._copy(decompress(original).read1 if decompress else original.read)
            self.stream.flush()
        self.size, self.descriptor = self.stream.seek(0, 2), self.stream.fileno()

    def _copy(self, read: Callable[[int], bytes]) -> None:
        while True:
            try:
                chunk = read(2**24)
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
    def __init__(self, archive: Archive, offset: int, size: int) -> None:
        self.archive, self.offset, self.size = archive, offset, size

    @property
    def range(self) -> native.Range:
        """It holds only while this member is kept."""
        return self.archive.descriptor, self.offset, self.size

    def read(self, limit: int) -> bytes:
        if 0 <= self.size <= self.archive.size - self.offset:
            check_length(self.size, limit)
            try:
                data = self.archive.read(self.offset, self.size)
            except OSError as error:
                raise BadImageError(unreadable(error)) from error
            if len(data) == self.size:  # The file may have shrunk since it was opened.
                return data
        raise BadImageError("truncated: the shard ends inside this member")


# A name and its content. tar stores a second name of the same file as a link, whose content is the first name.
_Entry = tuple[str, Member | str | None]


def index(archive: Archive) -> tuple[list[tuple[str, Member]], list[tuple[int, str]]]:
    """The regular members, and where the damage is. After a bad header, the search goes on at the next block."""
    members: dict[str, Member] = {}
    found, damage, in_damage, closed = [], [], False, False
    for at, entry in _entries(archive):
        if entry is None:
            blank = not any(archive.read(at, _BLOCK))
            if not blank and not in_damage:
                damage.append((at, f"damaged: the shard has no valid header at byte {at}, and members there are lost"))
            in_damage, closed = in_damage or not blank, blank
            continue
        in_damage = closed = False
        name, content = entry[0].removeprefix("./"), entry[1]
        if member := members.get(content.removeprefix("./")) if isinstance(content, str) else content:
            members[name] = member
            found.append((name, member))
    if archive.cut_short_by or not (closed or in_damage):
        reason = archive.cut_short_by or "truncated: the shard has no end marker"
        damage.append((archive.size, f"{reason}, so any members after byte {archive.size} are lost"))
    return found, damage


def _entries(archive: Archive) -> Iterator[tuple[int, _Entry | None]]:
    """Each offset at which a header is due, with None if there is none. The C code gets those that follow a header."""
    at, searching = 0, False
    while at < archive.size:
        if not searching and (plain := native.list_members(archive.descriptor, at)):
            for name, offset, size in plain:
                yield at, (name, Member(archive, offset, size))
                at = offset + size + -size % _BLOCK
            continue
        entry, next_at = _header(archive, at)
        yield at, entry
        at, searching = next_at, entry is None


def _header(archive: Archive, at: int) -> tuple[_Entry | None, int]:
    """None for a block that is not one, with the offset at which the next is due."""
    archive.stream.seek(at)
    try:
        # Opening reads just the header at the current position, with the extensions that hold long names.
        reader = tarfile.TarFile(fileobj=archive.stream, encoding="utf-8")
        info = reader.next() if reader.offset > at else None
    except (tarfile.TarError, ValueError, OverflowError, MemoryError):  # It reads extensions of any stated size.
        info = None
    if info is None:
        return None, at + _BLOCK
    member = Member(archive, info.offset_data, info.size) if info.isreg() else None
    return (info.name, info.linkname if info.islnk() else member), reader.offset
