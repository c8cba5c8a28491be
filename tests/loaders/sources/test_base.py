"""The rule that ids are unique, which holds only one shard's ids in memory where that is enough."""

import weakref

import pytest

from patchline import PatchlineError, Sample
from patchline.loaders.sources.base import Shard, Source, unique

SHARDS = [Shard(name, None) for name in ("a.tar", "deep/a.tar", "deep/b.tar")]


class OwnIds(Shard):
    prefixes_ids = False


class Id(str):
    """Unlike a plain text, it can have a weak reference."""


def passed(ids, parts):
    return [item.id for item in unique("source", (Sample(id_, b"") for id_ in ids), parts)]


@pytest.mark.parametrize("shard", SHARDS, ids=lambda shard: shard.name)
def test_a_duplicate_inside_a_shard_is_found(shard):
    ids = [f"{part.name}/{key}" for part in SHARDS for key in ("x", "folder/x", "z")]
    assert passed(ids, SHARDS) == ids
    ids.insert(ids.index(f"{shard.name}/z"), f"{shard.name}/x")
    with pytest.raises(PatchlineError, match=f"duplicate ids: '{shard.name}/x'"):
        passed(ids, SHARDS)


@pytest.mark.parametrize("parts", [[], [*SHARDS, SHARDS[0]], [*SHARDS, Source("list")], [*SHARDS, OwnIds("c", None)]])
def test_a_duplicate_across_parts_is_found_where_there_can_be_one(parts):
    with pytest.raises(PatchlineError, match=r"duplicate ids: 'a\.tar/x'"):
        passed(["a.tar/x", "deep/b.tar/x", "a.tar/x"], parts)


def test_memory_holds_one_shards_ids():
    alive = weakref.WeakSet()
    items = unique("source", (Sample(Id(f"{part.name}/{n}"), b"") for part in SHARDS for n in range(50)), SHARDS)
    assert max(alive.add(item.id) or len(alive) for item in items) == 50
