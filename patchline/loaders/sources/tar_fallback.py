"""Index a tar shard with the standard library's `tarfile`, where the compiled extension is missing."""

import tarfile
from collections import Counter
from typing import IO, Any

from patchline.io.waiting import raise_if_stopped
from patchline.loaders.probe.formats import is_named_as_image
from patchline.loaders.sample import as_id
from patchline.loaders.sources import sidecars
from patchline.loaders.sources.tar_archive import Archive
from patchline.loaders.sources.tar_index import ImageColumns, ShardIndex, Wanted

# These limits are those of extension/tar.c.
_MAX_HEADER_BYTES = 2**20
_MAX_HEADER_PIECES = 128
_LARGEST_SIZE = 2**54

_CHUNK_IMAGES = 64
_Extent = tuple[int, int]  # an offset and a size


def index_with_tarfile(archive: Archive, start: int, end: int, wanted: Wanted) -> ShardIndex:
    extensions, sniff, head_bytes = wanted
    members, damage, ends_in_members = _list_members(archive, start, end)
    last_sidecars = sidecars.group(members, keep_first=False)
    first_sidecars = sidecars.group(members, keep_first=True)
    images = [
        (name, (archive.descriptor, offset, size))
        for name, (offset, size) in members
        if not sidecars.is_sidecar(name)
        and (is_named_as_image(name, extensions) or (size > 0 and sniff(archive.read(offset, min(size, head_bytes)))))
    ]
    # A later sidecar replaces an earlier one, unless the image comes again too, and the later one is the repeat's.
    times = Counter(name for name, _ in images)

    def read_images(first: int, id_prefix: str) -> ImageColumns:
        names, ranges = zip(*images[first : first + _CHUNK_IMAGES], strict=True)
        ids = [id_prefix + as_id(name) for name in names]
        metadata = [sidecars.of_image(name, first_sidecars if times[name] > 1 else last_sidecars) for name in names]
        return ImageColumns(ids, list(ranges), metadata, unread=list(range(len(ids))))

    def list_sidecars(id_prefix: str) -> list[tuple[str, int, int]]:
        return [(id_prefix + as_id(name), *extent) for name, extent in members if sidecars.is_sidecar(name)]

    skipped = len(members) - len(images) - sum(map(len, last_sidecars.values()))
    return ShardIndex(len(images), skipped, damage, ends_in_members, read_images, list_sidecars)


def _list_members(archive: Archive, start: int, end: int) -> tuple[list[tuple[str, _Extent]], list[int], bool]:
    """List the regular members and hard links. After an invalid header, search on block by block."""
    members: list[tuple[str, _Extent]] = []
    by_name: dict[str, _Extent] = {}
    damage = []
    in_damage = False
    ends_in_members = True
    at = start
    while at < end:
        raise_if_stopped()
        info, next_at = _read_header(archive, at)
        ends_in_members = info is not None
        if info is not None:
            in_damage = False
            extent = by_name.get(info.linkname.removeprefix("./")) if info.islnk() else None
            if info.isreg():
                extent = (info.offset_data, max(-_LARGEST_SIZE, min(info.size, _LARGEST_SIZE)))
            if extent is not None:
                name = info.name.removeprefix("./")
                by_name[name] = extent
                members.append((name, extent))
        elif not in_damage and any(archive.read(at, tarfile.BLOCKSIZE)):
            in_damage = True
            damage.append(at)
        at = next_at
    return members, damage, ends_in_members


def _read_header(archive: Archive, at: int) -> tuple[tarfile.TarInfo | None, int]:
    """The member that starts at `at`, or None if no valid one does, and the offset at which the next is due."""
    archive.stream.seek(at)
    stream: Any = _LimitedStream(archive.stream)
    try:
        # Opening reads just the header at the current position, with the extension headers before it.
        reader = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        info = reader.next() if reader.offset > at else None
    except (tarfile.TarError, ValueError, OverflowError, IndexError):
        info = None
    return info, at + tarfile.BLOCKSIZE if info is None else reader.offset


class _LimitedStream:
    """A stream for one member's headers. Left alone, `tarfile` reads extension headers of any stated size."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._bytes = 0
        self._pieces = 0
        self.tell = stream.tell
        self.seek = stream.seek

    def read(self, size: int) -> bytes:
        self._bytes += size
        self._pieces += 1
        if size < 0 or self._bytes > _MAX_HEADER_BYTES or self._pieces > _MAX_HEADER_PIECES:
            raise ValueError("the member's headers are too long")
        return self._stream.read(size)
