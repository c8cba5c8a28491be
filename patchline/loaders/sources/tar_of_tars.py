"""Random access to a tar of tars. Each inner tar is often one class, so shuffling it as a shard would not mix them."""

import contextlib
import io
import os
import tarfile

from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Listed, Source, shared_folder
from patchline.loaders.sources.bulk import build_objects, build_samples
from patchline.loaders.sources.members import FileRange, StampedPath
from patchline.loaders.sources.tar import TarShard

_PEEKED_BYTES = 2**16


def with_random_access(shard: TarShard) -> Source:
    """A plain local tar of tars as a list of its images, whose class folders are the inner tars. Any other as it is."""
    if not (shard.is_read_in_place and _starts_with_a_tar(shard)):
        return shard
    file = StampedPath(os.path.abspath(shard.file.location), shard.file.stamp())
    items = list(shard)
    if not shard.inner_folders:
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


def _starts_with_a_tar(shard: TarShard) -> bool:
    """Whether one of the first few members is a tar. Reading the shard reports whatever goes wrong here."""
    with contextlib.suppress(Exception):
        head = io.BytesIO(shard.file.head(_PEEKED_BYTES))
        return any(member.name.lower().endswith(".tar") for member in tarfile.TarFile(fileobj=head))
    return False
