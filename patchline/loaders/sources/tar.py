"""WebDataset tar shards: images with their sidecars, which may come in any order."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from patchline.configs.job import SourceConfig
from patchline.errors import BadImageError, PatchlineError
from patchline.io.files import File, unreadable
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.probe import compiled
from patchline.loaders.probe.video_formats import is_video
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources import sidecars
from patchline.loaders.sources.base import Shard, filled
from patchline.loaders.sources.bulk import build_objects, build_samples
from patchline.loaders.sources.listing import look_at_many
from patchline.loaders.sources.masks import mask_key, pair_masks, used_masks, with_mask
from patchline.loaders.sources.media import KINDS, warn_of_videos
from patchline.loaders.sources.read_ahead import BUDGET_BYTES, BackgroundRead, Chunk, Chunks, Read
from patchline.loaders.sources.shard_names import TARS
from patchline.loaders.sources.tar_archive import NO_DESCRIPTOR, Archive, TarMember
from patchline.loaders.sources.tar_fallback import index_with_tarfile
from patchline.loaders.sources.tar_index import ImageColumns, ShardIndex, Wanted, index_with_extension
from patchline.loaders.sources.tar_keys import NamedMember, samples_by_key

_INNER_TARS = Wanted(frozenset(ending.rpartition(".")[2] for ending in TARS), lambda head: None, 1)
_CHUNK_ITEMS = 1024
_CHUNK_MASKS = 64


class _InnerTar(NamedTuple):
    """A member of a tar of tars."""

    id: str
    start: int
    end: int

    @property
    def folder(self) -> str:
        """What its images' ids start with, as if it had been unpacked into a folder of its name."""
        return self.id[: -len(".tar")]


class TarShard(Shard):
    """A tar file of images. An image's id is `shard name/member name`, and damage costs only what it covers.

    If it has more tars than images, as ImageNet's has, the images of those follow its own.
    """

    caches_ids = True
    inner_folders: tuple[str, ...] = ()  # one for each inner tar, once it has been read

    def __init__(self, name: str, file: File, options: SourceConfig | None = None) -> None:
        super().__init__(name, file)
        options = options or SourceConfig()
        # Lists of paths and ids may be long, and each of Ray's tasks gets a copy of the shard.
        self._options = options.model_copy(update={"paths": [], "include": None, "exclude": None})
        self.set_rules({key: value for key, value in options.rules.items() if key != "clip_seconds"})

    @property
    def needs_copy(self) -> bool:
        """Whether, going by its location, the shard needs a temporary copy."""
        return self.file.remote or not self.name.lower().endswith(".tar")

    def measure(self) -> int:
        try:
            archive, index = self._open()
        except Exception as error:
            raise PatchlineError(f"{self.name} cannot be counted ({unreadable(error)}): check your access") from error
        if archive.lost_connection:
            raise PatchlineError(f"{self.name} cannot be counted ({archive.cut_short_by}): try again")
        inner_tars = self._inner_tars(archive, index)
        if inner_tars or self._options.mask_column or self._options.group_by_key:
            return sum(map(len, self._contents(archive, index, inner_tars)))
        return index.images + len(_damage(self.name, index, archive.size, archive.cut_short_by))

    def __iter__(self) -> Iterator[Sample | Reject]:
        """Read the whole shard in the calling thread."""
        return itertools.chain.from_iterable(self._read())

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        shards_at_once = 2 if self.needs_copy else 3
        yield BackgroundRead(self._chunks(start, stop, filler), BUDGET_BYTES // shards_at_once)

    def _chunks(self, start: int, stop: int | None, filler: Iterable[Reject]) -> Chunks:
        items = filled(itertools.islice(self, start, stop), start, stop, filler)
        while len(chunk := list(itertools.islice(items, _CHUNK_ITEMS))) == _CHUNK_ITEMS:
            yield chunk
        return chunk

    def _open(self) -> tuple[Archive, ShardIndex]:
        archive = Archive(self.file)
        self.skipped_videos = 0
        return archive, self._index_inputs(archive, 0, archive.size)

    def _index_inputs(self, archive: Archive, start: int, end: int) -> ShardIndex:
        kinds = KINDS[self.media]

        def sniff(head: bytes) -> str | None:
            found = kinds.sniff(head)
            if found is None and is_video(head):
                self.skipped_videos += 1
            return found

        return _index(archive, start, end, Wanted(kinds.shard_extensions, sniff, kinds.head_bytes))

    def _read(self) -> Iterator[Chunk]:
        try:
            archive, index = self._open()
            inner_tars = self._inner_tars(archive, index)
        except Exception as error:
            yield [Reject(self.name, unreadable(error))]
            return
        self.inner_folders = tuple(inner.folder for inner in inner_tars if inner.id.lower().endswith(".tar"))
        done = 0
        seen: set[str] = set()
        try:
            for items in self._contents(archive, index, inner_tars):
                new = {item.id for item in items} - seen
                if len(new) < len(items):
                    _reject_repeats(items, new.copy(), done)
                seen |= new
                done += len(items)
                yield items
            if self.skipped_videos:
                warn_of_videos(self._options)
        finally:
            archive.release()

    def _inner_tars(self, archive: Archive, index: ShardIndex) -> list[_InnerTar]:
        if index.skipped <= index.images:
            return []
        batches = _columns(_index(archive, 0, archive.size, _INNER_TARS), self.name)
        members = (member for columns in batches for member in zip(columns.ids, columns.ranges, strict=True))
        found = [
            _InnerTar(id_, start, min(start + size, archive.size))
            for id_, (_, start, size) in members
            if id_.lower().endswith(TARS)
        ]
        return found if len(found) > index.images else []

    def _contents(self, archive: Archive, index: ShardIndex, inner_tars: list[_InnerTar]) -> Iterator[Chunk]:
        self.skipped = index.skipped - len(inner_tars)
        if self._options.group_by_key:
            yield from _by_key(archive, index, self.name, archive.size, archive.cut_short_by)
        else:
            yield from self._paired(_samples(archive, columns) for columns in _columns(index, self.name))

        def index_inner(inner: _InnerTar) -> ShardIndex | OSError | None:
            try:
                is_plain = inner.id.lower().endswith(".tar")
                return self._index_inputs(archive, inner.start, inner.end) if is_plain else None
            except OSError as error:
                return error

        # Each header costs a seek of the disk, so threads help. `tarfile` cannot share a file among them.
        each = look_at_many if inner_tars and compiled.extension is not None else map
        for inner, inner_index in zip(inner_tars, each(index_inner, inner_tars), strict=True):
            raise_if_stopped()
            if isinstance(inner_index, ShardIndex):
                self.skipped += inner_index.skipped
                if self._options.group_by_key:
                    yield from _by_key(archive, inner_index, inner.folder, inner.end, None)
                else:
                    yield from self._paired(_inner_contents(archive, inner, inner_index))
                yield _damage(inner.id, inner_index, inner.end, None)
            elif inner_index is None:
                yield [Reject(inner.id, "unsupported: a compressed tar within a tar. Unpack the outer one")]
            else:
                yield [Reject(f"{inner.folder}/", unreadable(inner_index))]
        yield _damage(self.name, index, archive.size, archive.cut_short_by)

    def _paired(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The images of one tar, each with its mask if `mask_column` is set. A mask may come anywhere in the tar."""
        if (column := self._options.mask_column) is None:
            yield from chunks
            return
        members = [item for chunk in chunks for item in chunk]
        masks = pair_masks({item.id: item.image for item in members if isinstance(item, Sample)}, column)
        items = [item for item in members if mask_key(item.id, column) is None]
        self.skipped += len(members) - len(items) - used_masks(masks.values())
        for first in range(0, len(items), _CHUNK_MASKS):
            yield [with_mask(item, column, masks.get(item.id)) for item in items[first : first + _CHUNK_MASKS]]


def _index(archive: Archive, start: int, end: int, wanted: Wanted) -> ShardIndex:
    index = index_with_tarfile if compiled.extension is None else index_with_extension
    return index(archive, start, end, wanted)


def _columns(index: ShardIndex, name: str) -> Iterator[ImageColumns]:
    done = 0
    while done < index.images:
        yield (columns := index.read_images(done, f"{name}/"))
        done += len(columns.ids)


def _inner_contents(archive: Archive, inner: _InnerTar, index: ShardIndex) -> Iterator[Chunk]:
    for columns in _columns(index, inner.folder):
        yield [
            item if 0 <= size <= inner.end - offset else Reject(item.id, "truncated: the tar ends inside this member")
            for item, (_, offset, size) in zip(_samples(archive, columns), columns.ranges, strict=True)
        ]


def _by_key(archive: Archive, index: ShardIndex, name: str, end: int, cut_short_by: str | None) -> Iterator[Chunk]:
    members = list(map(NamedMember._make, index.list_sidecars(f"{name}/")))
    for columns in _columns(index, name):
        members += (NamedMember(id_, *at[1:]) for id_, at in zip(columns.ids, columns.ranges, strict=True))
    damage = [*index.damage, end] if cut_short_by or index.ends_in_members else index.damage
    return samples_by_key(archive, members, damage, end)


def _damage(name: str, index: ShardIndex, end: int, cut_short_by: str | None) -> Chunk:
    """A reject for each stretch of a tar whose members are lost."""
    lost = [
        (at, f"damaged: the shard has no valid header at byte {at}, and members there are lost") for at in index.damage
    ]
    if cut_short_by or index.ends_in_members:
        cause = cut_short_by or "truncated: the shard has no end marker"
        lost.append((end, f"{cause}, so any members after byte {end} are lost"))
    return [Reject(f"{name}@{at}", reason) for at, reason in lost]


def _samples(archive: Archive, columns: ImageColumns) -> Chunk:
    ids, ranges, metadata, unread = columns
    if not archive.stays_open:
        ranges = [(NO_DESCRIPTOR, offset, size) for _, offset, size in ranges]
    members = build_objects(TarMember, len(ids), archive=[archive] * len(ids), range=ranges)
    items = build_samples(ids, members, metadata)
    for row in unread:
        extents = metadata[row].copy()
        metadata[row].clear()
        try:
            metadata[row].update(sidecars.read({key: TarMember(archive, *at) for key, at in extents.items()}))
        except BadImageError as error:
            items[row] = Reject(ids[row], str(error))
    for texts in metadata:
        if isinstance(texts.get("cls"), str):
            texts["cls"] = sidecars.class_label(texts["cls"])
    return items


def _reject_repeats(items: Chunk, new_ids: set[str], first: int) -> None:
    """Keep one item for each of `new_ids`. Any other repeats a name, and its place in the shard makes its id unique."""
    for row, item in enumerate(items):
        if item.id in new_ids:
            new_ids.remove(item.id)
        else:
            reason = "duplicate: an earlier member of the shard has this name. Rename one of them to read both"
            items[row] = Reject(f"{item.id}#{first + row}", reason)
