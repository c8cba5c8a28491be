"""Random access to a tar of tars. Each inner tar is often one class, so shuffling it as a shard would not mix them."""

import contextlib
import io
import os
import posixpath
import tarfile
import warnings

from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Listed, Source, shared_folder
from patchline.loaders.sources.bulk import build_objects, build_samples
from patchline.loaders.sources.members import FileRange, StampedPath
from patchline.loaders.sources.shard_names import unread_shards_message
from patchline.loaders.sources.tar import TarShard

# The search for an inner tar goes on until it has passed both of these.
_PEEKED_BYTES = 2**16
_PEEKED_MEMBERS = 4


def with_random_access(shard: TarShard) -> Source:
    """A plain local tar of tars as a list of its images, whose class folders are the inner tars. Any other as it is."""
    first_tar = None if shard.needs_copy else _first_tar(shard)
    if first_tar is None:
        return shard
    file = StampedPath(os.path.abspath(shard.file.location), shard.file.stamp())
    items = list(shard)
    if not shard.inner_folders:  # It has no more tars than images.
        _warn_unless_sidecar(shard, first_tar, items)
        return shard
    samples = [item for item in items if isinstance(item, Sample)]
    ids = [sample.id for sample in samples]
    ranges = [(file.path, *sample.image.range[1:]) for sample in samples]
    members = build_objects(FileRange, len(ids), archive=[file] * len(ids), range=ranges)
    in_place = iter(build_samples(ids, members, [sample.metadata for sample in samples]))
    source = Listed(shard.name, [x if isinstance(x, Reject) else next(in_place) for x in items], shard.skipped)
    source.folder = shard.file
    source.id_prefix = shared_folder(shard.inner_folders)
    source.subfolders = {folder.removeprefix(source.id_prefix).partition("/")[0] for folder in shard.inner_folders}
    return source


def _warn_unless_sidecar(shard: TarShard, tar: str, items: list[Sample | Reject]) -> None:
    """Warn that an inner tar is not read, unless it belongs to an image, as `1.tar` does to `1.jpg`."""
    key = posixpath.basename(tar)[: -len("tar")]
    if not any(posixpath.basename(item.id).startswith(key) for item in items):
        way_out = "unpack it and give its tars as the source"
        warnings.warn(unread_shards_message(shard.name, [tar], way_out), stacklevel=1)


class _ShortReads(io.BufferedReader):
    """A file whose reads are cut short, since `tarfile` reads a long name whole, however large a header says it is."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size if size in range(_PEEKED_BYTES) else _PEEKED_BYTES)


def _first_tar(shard: TarShard) -> str | None:
    """The name of a tar among the first few members. Reading the shard reports whatever goes wrong here."""
    with contextlib.suppress(Exception), _ShortReads(io.FileIO(shard.file.location)) as file:
        for number, member in enumerate(tarfile.TarFile(fileobj=file), 1):
            if member.name.lower().endswith(".tar") and not posixpath.basename(member.name).startswith("."):
                return member.name
            if number >= _PEEKED_MEMBERS and member.offset_data + member.size > _PEEKED_BYTES:
                break
    return None
