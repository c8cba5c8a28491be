"""A number for each input that changes when the input does. Plans store it, so its recipe is part of the format."""

import hashlib
import os

from patchline.io.files import Blob, File, LocalFile
from patchline.io.remote_files import RemoteFile
from patchline.loaders.pixels import Pixels
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Shard, Source
from patchline.loaders.sources.members import Member
from patchline.loaders.sources.parquet import ParquetShard
from patchline.loaders.sources.subsets import ShardSubset
from patchline.text import is_url, without_secrets


def image_stamp(item: Sample | Reject) -> int:
    """Hash what shows a change in an image. A listed URL counts by its text, since checking it costs a request."""
    if isinstance(item, Reject):
        return _hash(item.reason)
    image = item.image
    if isinstance(image, bytes):
        mark = hashlib.blake2b(image).hexdigest()
    elif isinstance(image, Pixels):
        mark = hashlib.blake2b(image.read(0)).hexdigest()
    elif isinstance(image, RemoteFile) and not image.is_listed:
        mark = without_secrets(image.location)
    elif isinstance(image, str) and is_url(image):
        mark = without_secrets(image)
    elif isinstance(image, Blob):
        mark = image.stamp() if isinstance(image, File | Member) else ""
    else:
        mark = LocalFile(os.fspath(image)).stamp()
    columns = {name: str(value) for name, value in item.metadata.items()}  # One new row can change a CSV column's type.
    return _hash(f"{mark} {columns}" if columns else mark)


def shard_stamp(part: Source) -> int:
    """Hash what shows a change in a shard, in its ids, or in which of its inputs are kept. A user's stream gets 0."""
    if not isinstance(part, Shard):
        return 0
    whole, kept = (part.whole, part.digest()) if isinstance(part, ShardSubset) else (part, "")
    return _hash(part.file.stamp() + kept + (whole.own_id_prefix if isinstance(whole, ParquetShard) else ""))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest(), signed=True)
