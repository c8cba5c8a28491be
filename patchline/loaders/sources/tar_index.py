"""The index of a tar shard: its images, their sidecars and its damage, found without an index file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from patchline.io.waiting import raise_if_stopped, stop_flag
from patchline.loaders.probe import compiled
from patchline.loaders.sources.sidecars import MAX_SIDECAR_BYTES
from patchline.loaders.sources.tar_archive import Archive


class Wanted(NamedTuple):
    """Which members are inputs: those with one of `extensions`, and those whose first bytes `sniff` knows."""

    extensions: frozenset[str]
    sniff: Callable[[bytes], str | None]
    head_bytes: int


class ImageColumns(NamedTuple):
    """Consecutive images of a shard."""

    ids: list[str]
    ranges: list[tuple[int, int, int]]  # as in `Member.range`
    metadata: list[dict[str, Any]]  # each sidecar's text, by its extension
    unread: list[int]  # the rows whose metadata has each sidecar's (offset, size) in place of its text


class ShardIndex(NamedTuple):
    images: int
    skipped: int  # members that are neither images nor sidecars
    damage: list[int]  # the offset at which each run of invalid blocks starts
    ends_in_members: bool  # Neither an end marker nor damage follows the last header.
    read_images: Callable[[int, str], ImageColumns]  # takes the first image's number and the prefix of the ids
    list_sidecars: Callable[[str], list[tuple[str, int, int]]]  # takes that prefix, and gives ids, offsets and sizes


def index_with_extension(archive: Archive, start: int, end: int, wanted: Wanted) -> ShardIndex:
    """Index the tar in this range of the archive, with the interpreter lock released."""
    index, images, skipped, damage, ends_in_members = compiled.extension.index_shard(
        archive.descriptor, start, end, " ".join(wanted.extensions), wanted.sniff, wanted.head_bytes, stop_flag()
    )
    raise_if_stopped()

    def read_images(first: int, id_prefix: str) -> ImageColumns:
        return ImageColumns(*compiled.extension.read_images(index, first, id_prefix, MAX_SIDECAR_BYTES))

    def list_sidecars(id_prefix: str) -> list[tuple[str, int, int]]:
        return compiled.extension.list_sidecars(index, id_prefix)

    return ShardIndex(images, skipped, damage, ends_in_members, read_images, list_sidecars)
