"""Keep apart the ids of several tables, each of which numbers its rows in an id column of its own."""

import dataclasses
from collections.abc import Sequence

from patchline.loaders.sample import Sample
from patchline.loaders.sources.base import Listed, Source
from patchline.loaders.sources.counts import for_each_shard
from patchline.loaders.sources.parquet import ParquetShard


def keep_own_ids_apart(entries: Sequence[tuple[str, Source]]) -> None:
    """If two of a list's sources state the same id, start all stated ids with their file's path.

    Ids that are unique anyway, such as article numbers, stay as they are, so that users can join on them.

    Args:
        entries: Each source of the list, after its path as ids spell it.
    """
    stating = [(path, source) for path, source in entries if any(part.has_own_ids for part in source.parts)]
    if len(stating) < 2 or not _share_an_id([source for _, source in stating]):
        return
    for path, source in stating:
        for part in source.parts:
            if isinstance(part, ParquetShard) and part.has_own_ids:
                part.own_id_prefix = f"{part.name}/"
            elif isinstance(part, Listed) and part.has_own_ids:
                part.items = [
                    dataclasses.replace(item, id=f"{path}/{item.id}") if isinstance(item, Sample) else item
                    for item in part.items
                ]


def _share_an_id(sources: Sequence[Source]) -> bool:
    owners: dict[str, int] = {}  # the first source that states each id
    shared: list[int] = []

    def add(index: int, ids: Sequence[str]) -> None:
        if any(owners.setdefault(id_, index) != index for id_ in ids):
            shared.append(index)

    shards = {}
    for index, source in enumerate(sources):
        for part in source.parts:
            if isinstance(part, ParquetShard) and part.has_own_ids:
                shards[part] = index
            elif isinstance(part, Listed) and part.has_own_ids:
                add(index, [item.id for item in part.items])
    for_each_shard(lambda shard: None if shared else add(shards[shard], shard.ids()), shards)
    return bool(shared)
