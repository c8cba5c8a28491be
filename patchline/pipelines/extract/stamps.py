"""A number for each input that changes when the input does. Plans store it, so its recipe is part of the format."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from patchline.io.files import Blob, File, LocalFile
from patchline.io.remote_files import RemoteFile
from patchline.loaders.pixels import Pixels
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Shard, Source
from patchline.loaders.sources.clips import ClippedShard
from patchline.loaders.sources.members import Member
from patchline.loaders.sources.parquet import ParquetShard
from patchline.loaders.sources.subsets import ShardSubset
from patchline.loaders.window import files_of
from patchline.text import is_url, without_secrets


def image_stamps(items: Iterable[Sample | Reject]) -> Iterator[int]:
    """Hash what shows a change in each input. A video's windows follow each other, and it is looked at only once."""
    latest: list[Any] = []
    mark = ""
    for item in items:
        if isinstance(item, Reject):
            yield _hash(item.reason)
            continue
        files = files_of(item)
        if list(map(id, files)) != list(map(id, latest)):
            latest = files
            mark = " ".join(map(_mark, files))
        # One new row can change a CSV column's type, so the values count as text.
        columns = {name: str(value) for name, value in item.metadata.items()}
        yield _hash(f"{mark} {columns}" if columns else mark)


def _mark(image: Any) -> str:
    """Text that changes when an image or a video does. A listed URL is its text, since checking it costs a request."""
    if isinstance(image, bytes):
        return hashlib.blake2b(image).hexdigest()
    if isinstance(image, Pixels):
        return hashlib.blake2b(image.read(0)).hexdigest()
    if isinstance(image, RemoteFile) and not image.is_listed:
        return without_secrets(image.location)
    if isinstance(image, str) and is_url(image):
        return without_secrets(image)
    if isinstance(image, Blob):
        return image.stamp() if isinstance(image, File | Member) else ""
    return LocalFile(os.fspath(image)).stamp()


def shard_stamp(part: Source) -> int:
    """Hash what shows a change in a shard, in its ids, or in which of its inputs are kept. A user's stream gets 0."""
    if not isinstance(part, Shard):
        return 0
    whole, kept = (part.whole, part.digest()) if isinstance(part, ShardSubset) else (part, "")
    whole = whole.whole if isinstance(whole, ClippedShard) else whole
    rules = "".join(f" {key}={value}" for key, value in sorted(part.rules.items()))
    return _hash(part.file.stamp() + kept + (whole.own_id_prefix if isinstance(whole, ParquetShard) else "") + rules)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest(), signed=True)
