"""WebDataset tar shards, with no index file. Members may come in any order, and damage costs only what it covers."""

import bz2
import gzip
import lzma
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Any

from patchline.errors import BadImageError, PatchlineError
from patchline.loaders.formats import HEAD_BYTES, is_named_as_image, sniff
from patchline.loaders.sample import Blob, Reject, Sample, as_id, check_length
from patchline.loaders.sources.base import Shard
from patchline.loaders.storage import File, unreadable

_SIDECARS = ("cls", "txt", "json")
_MAX_SIDECAR_BYTES = 2**24
_BLOCK = tarfile.BLOCKSIZE
_BAD_COMPRESSION = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}


class _Archive:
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
        self.size = self.stream.seek(0, 2)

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


class _Member(Blob):
    def __init__(self, archive: _Archive, offset: int, size: int) -> None:
        self.archive, self.offset, self.size = archive, offset, size

    def read(self, limit: int) -> bytes:
        if self.offset + self.size > self.archive.size:
            raise BadImageError("truncated: the shard ends inside this member")
        check_length(self.size, limit)
        try:
            return self.archive.read(self.offset, self.size)
        except OSError as error:
            raise BadImageError(unreadable(error)) from error


class TarShard(Shard):
    """An image's id is `shard name/member name`."""

    def measure(self) -> int:
        """How many inputs it has. Every rank must find the same number, so what may be a passing failure is raised."""
        try:
            archive = _Archive(self.file)
            members, damage = _index(archive)
        except Exception as error:
            raise PatchlineError(f"{self.name} cannot be counted ({unreadable(error)}): check your access") from error
        if archive.lost_connection:
            raise PatchlineError(f"{self.name} cannot be counted ({archive.cut_short_by}): try again")
        return sum(_is_image(name, member) for name, member in members) + len(damage)

    def __iter__(self) -> Iterator[Sample | Reject]:
        try:
            archive = _Archive(self.file)
            members, damage = _index(archive)
        except Exception as error:
            yield Reject(self.name, unreadable(error))
            return
        sidecars: dict[str, dict[str, _Member]] = defaultdict(dict)
        images = []
        for name, member in members:
            key, _, extension = name.rpartition(".")
            if extension.lower() in _SIDECARS:
                sidecars[key][extension.lower()] = member
            elif _is_image(name, member):
                images.append((name, member))
        self.skipped = len(members) - len(images) - sum(map(len, sidecars.values()))
        for name, member in images:
            try:
                yield Sample(f"{self.name}/{as_id(name)}", member, _columns(name, sidecars))
            except BadImageError as error:
                yield Reject(f"{self.name}/{as_id(name)}", str(error))
        for offset, reason in damage:
            yield Reject(f"{self.name}@{offset}", reason)


def _is_image(name: str, member: _Member) -> bool:
    if name.rpartition(".")[2].lower() in _SIDECARS:
        return False
    return is_named_as_image(name) or bool(sniff(member.archive.read(member.offset, min(member.size, HEAD_BYTES))))


def _index(archive: _Archive) -> tuple[list[tuple[str, _Member]], list[tuple[int, str]]]:
    """The regular members, and where the damage is. After a bad header, the search goes on at the next block."""
    members: dict[str, _Member] = {}
    found, damage, at, in_damage, closed = [], [], 0, False, False
    for info, next_at in _headers(archive.stream, archive.size):
        if info is None:
            blank = not any(archive.read(at, _BLOCK))
            if not blank and not in_damage:
                damage.append((at, f"damaged: the shard has no valid header at byte {at}, and members there are lost"))
            in_damage, closed = in_damage or not blank, blank
        else:
            in_damage = closed = False
            name = info.name.removeprefix("./")
            # tar stores a second name of the same file as a link to the first.
            member = members.get(info.linkname.removeprefix("./")) if info.islnk() else None
            if member or info.isreg():
                members[name] = member or _Member(archive, info.offset_data, info.size)
                found.append((name, members[name]))
        at = next_at
    if archive.cut_short_by or not (closed or in_damage):
        reason = archive.cut_short_by or "truncated: the shard has no end marker"
        damage.append((archive.size, f"{reason}, so any members after byte {archive.size} are lost"))
    return found, damage


def _headers(stream: IO[bytes], size: int) -> Iterator[tuple[tarfile.TarInfo | None, int]]:
    """Each header, or None for a block that is not one, with the offset at which the next is due."""
    at = 0
    while at < size:
        stream.seek(at)
        try:
            # Opening reads just the header at the current position, with the extensions that hold long names.
            reader = tarfile.TarFile(fileobj=stream, encoding="utf-8")
            info = reader.next() if reader.offset > at else None
        except (tarfile.TarError, ValueError):
            info = None
        at = reader.offset if info else at + _BLOCK
        yield info, at


def _columns(name: str, sidecars: dict[str, dict[str, _Member]]) -> dict[str, Any]:
    """`a.left.jpg` takes `a.left.jpg.txt`, or else `a.left.txt`, or else `a.txt`."""
    columns: dict[str, Any] = {}
    folder, slash, key = name.rpartition("/")
    while key:
        for extension, member in sidecars.get(folder + slash + key, {}).items():
            if extension not in columns:
                columns[extension] = _sidecar(extension, member)
        key = key.rpartition(".")[0]
    return columns


def _sidecar(extension: str, member: _Member) -> int | str:
    if member.size > _MAX_SIDECAR_BYTES:
        raise BadImageError(f"too large: its .{extension} sidecar has over {_MAX_SIDECAR_BYTES:,} bytes")
    text = member.read(_MAX_SIDECAR_BYTES).decode("utf-8-sig", "backslashreplace")
    if extension != "cls":
        return text
    text = text.strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else text
