"""WebDataset tar shards: images with their sidecars, which may come in any order."""

import itertools
from collections.abc import Iterable, Iterator

from patchline.errors import BadImageError, PatchlineError
from patchline.io.files import unreadable
from patchline.loaders.probe import compiled
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Shard, filled
from patchline.loaders.sources.bulk import build_objects, build_samples
from patchline.loaders.sources.read_ahead import BUDGET_BYTES, BackgroundRead, Chunk, Chunks, Read
from patchline.loaders.sources.tar_archive import NO_DESCRIPTOR, Archive, Member
from patchline.loaders.sources.tar_fallback import index_with_tarfile
from patchline.loaders.sources.tar_index import MAX_SIDECAR_BYTES, ImageColumns, ShardIndex, index_with_extension

_CHUNK_ITEMS = 1024


class TarShard(Shard):
    """A tar file of images. An image's id is `shard name/member name`, and damage costs only what it covers."""

    @property
    def is_read_in_place(self) -> bool:
        """Whether, going by its location, the shard needs no temporary copy."""
        return not self.file.remote and self.name.lower().endswith(".tar")

    def measure(self) -> int:
        """Count the inputs. Every rank must find the same number, so a failure that may pass is raised."""
        try:
            archive, index = self._open()
        except Exception as error:
            raise PatchlineError(f"{self.name} cannot be counted ({unreadable(error)}): check your access") from error
        if archive.lost_connection:
            raise PatchlineError(f"{self.name} cannot be counted ({archive.cut_short_by}): try again")
        return index.images + len(self._damage(archive, index))

    def __iter__(self) -> Iterator[Sample | Reject]:
        """Read the whole shard in the calling thread."""
        return itertools.chain.from_iterable(self._read())

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        shards_at_once = 3 if self.is_read_in_place else 2
        yield BackgroundRead(self._chunks(start, stop, filler), BUDGET_BYTES // shards_at_once)

    def _chunks(self, start: int, stop: int | None, filler: Iterable[Reject]) -> Chunks:
        items = filled(itertools.islice(self, start, stop), start, stop, filler)
        while len(chunk := list(itertools.islice(items, _CHUNK_ITEMS))) == _CHUNK_ITEMS:
            yield chunk
        return chunk

    def _open(self) -> tuple[Archive, ShardIndex]:
        archive = Archive(self.file)
        return archive, index_with_tarfile(archive) if compiled.extension is None else index_with_extension(archive)

    def _read(self) -> Iterator[Chunk]:
        try:
            archive, index = self._open()
        except Exception as error:
            yield [Reject(self.name, unreadable(error))]
            return
        self.skipped = index.skipped
        try:
            yield from self._images(archive, index)
        finally:
            archive.release()
        yield self._damage(archive, index)

    def _images(self, archive: Archive, index: ShardIndex) -> Iterator[Chunk]:
        done = 0
        seen: set[str] = set()
        while done < index.images:
            columns = index.read_images(done, f"{self.name}/")
            items = _samples(archive, columns)
            new = set(columns.ids) - seen
            if len(new) < len(items):
                _reject_repeats(items, new.copy(), done)
            seen |= new
            done += len(items)
            yield items

    def _damage(self, archive: Archive, index: ShardIndex) -> Chunk:
        """A reject for each stretch of the shard whose members are lost."""
        lost = [
            (at, f"damaged: the shard has no valid header at byte {at}, and members there are lost")
            for at in index.damage
        ]
        if archive.cut_short_by or index.ends_in_members:
            cause = archive.cut_short_by or "truncated: the shard has no end marker"
            lost.append((archive.size, f"{cause}, so any members after byte {archive.size} are lost"))
        return [Reject(f"{self.name}@{at}", reason) for at, reason in lost]


def _samples(archive: Archive, columns: ImageColumns) -> Chunk:
    ids, ranges, metadata, unread = columns
    if not archive.stays_open:
        ranges = [(NO_DESCRIPTOR, offset, size) for _, offset, size in ranges]
    members = build_objects(Member, len(ids), archive=[archive] * len(ids), range=ranges)
    items = build_samples(ids, members, metadata)
    for row in unread:
        extents = metadata[row].copy()
        metadata[row].clear()
        try:
            metadata[row].update({extension: _sidecar(archive, extension, *at) for extension, at in extents.items()})
        except BadImageError as error:
            items[row] = Reject(ids[row], str(error))
    for sidecars in metadata:
        if "cls" in sidecars:
            sidecars["cls"] = _class_label(sidecars["cls"])
    return items


def _reject_repeats(items: Chunk, new_ids: set[str], first: int) -> None:
    """Keep one item for each of `new_ids`. Any other repeats a name, and its place in the shard makes its id unique."""
    for row, item in enumerate(items):
        if item.id in new_ids:
            new_ids.remove(item.id)
        else:
            reason = "duplicate: an earlier member of the shard has this name. Rename one of them to read both"
            items[row] = Reject(f"{item.id}#{first + row}", reason)


def _sidecar(archive: Archive, extension: str, offset: int, size: int) -> str:
    if size > MAX_SIDECAR_BYTES:
        raise BadImageError(f"too large: its .{extension} sidecar has over {MAX_SIDECAR_BYTES:,} bytes")
    content = Member(archive, offset, size).read(MAX_SIDECAR_BYTES)
    return content.decode("utf-8", "backslashreplace").removeprefix("\ufeff")


def _class_label(text: str) -> int | str:
    """A `.cls` sidecar holds a class's number, which must fit 64 bits, or its name."""
    text = text.strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else text
