"""With `source.group_by_key`, a tar's members that share a key are one sample, as in WebDataset."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchline.errors import BadImageError
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources import sidecars
from patchline.loaders.sources.listing import natural_order
from patchline.loaders.sources.read_ahead import Chunk
from patchline.loaders.sources.tar_archive import Archive, TarMember

MEMBERS = "members"  # the column that names a sample's images
_CHUNK_SAMPLES = 256


class NamedMember(NamedTuple):
    id: str
    offset: int
    size: int

    def split(self) -> tuple[str, str]:
        """Its key, which ends before the first dot of its own name, and what follows that dot."""
        folder, slash, name = self.id.rpartition("/")
        key, _, ending = name.partition(".")
        return folder + slash + key, ending


def samples_by_key(archive: Archive, members: list[NamedMember], damage: Sequence[int], end: int) -> Iterator[Chunk]:
    """A sample for each key among a tar's images and sidecars, in the order of the keys' first members.

    Args:
        archive: The file that holds the tar.
        members: Its images and sidecars.
        damage: The offsets at which members may be lost.
        end: The offset at which the tar ends.
    """
    members = sorted((x for x in members if not x.split()[0].endswith("/")), key=lambda member: member.offset)
    by_key: dict[str, list[NamedMember]] = defaultdict(list)
    for member in members:
        by_key[member.split()[0]].append(member)
    doubtful: set[str] = set()
    for offset in damage:
        after = bisect.bisect_right(members, offset, key=lambda member: member.offset)
        doubtful.update(member.split()[0] for member in members[max(after - 1, 0) : after + 1])
    keys = list(by_key)
    for first in range(0, len(keys), _CHUNK_SAMPLES):
        yield [
            Reject(key, "damaged: the shard has lost members next to these, which may belong to this sample")
            if key in doubtful
            else _sample(archive, key, by_key[key], end)
            for key in keys[first : first + _CHUNK_SAMPLES]
        ]


def _sample(archive: Archive, key: str, members: list[NamedMember], end: int) -> Sample | Reject:
    if not all(0 <= member.size <= end - member.offset for member in members):
        return Reject(key, "truncated: the shard ends inside a member of this sample")
    by_ending = {member.split()[1]: TarMember(archive, member.offset, member.size) for member in members}
    if len(by_ending) < len(members):
        return Reject(key, "duplicate: two members of this sample have the same name. Rename one of them")
    texts = {ending.lower(): member for ending, member in by_ending.items() if sidecars.is_sidecar(ending)}
    images = natural_order([ending for ending in by_ending if not sidecars.is_sidecar(ending)])
    try:
        return Sample(key, tuple(by_ending[ending] for ending in images), {**sidecars.read(texts), MEMBERS: images})
    except BadImageError as error:
        return Reject(key, str(error))
