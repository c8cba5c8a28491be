"""How many inputs each shard has, and their ids. Finding out reads the shard, so the answers are kept on disk."""

import contextlib
import copy
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from threading import Event
from typing import TypeVar

import platformdirs

from patchline.errors import PatchlineError
from patchline.loaders.sources.base import Shard, Source
from patchline.loaders.sources.read_ahead import BUDGET_BYTES, BackgroundRead, Chunks, read_ahead

S = TypeVar("S", bound=Shard)

_RULES = 2  # Raise this when the rules for what is an input change.


def count_shards(parts: Sequence[Source], rank: int = 0, world_size: int = 1, stop: Event | None = None) -> None:
    """Fill in the shards' `count`, several at once.

    Each rank starts at another place, so ranks that share the cache share the work.
    """
    first = rank * len(parts) // world_size
    shards = [part for part in (*parts[first:], *parts[:first]) if isinstance(part, Shard) and part.count is None]
    for_each_shard(_fill_count, shards, stop)


def for_each_shard(function: Callable[[S], None], shards: Iterable[S], stop: Event | None = None) -> None:
    """Call a function that reads a shard for each of them, in several threads."""

    def read(shard: S) -> Chunks:
        function(shard)
        yield from ()
        return []

    def size(shard: S) -> int:
        """A shard that needs a temporary copy takes half of the budget, which bounds the disk space as well."""
        return BUDGET_BYTES // 2 if shard.needs_copy else 0

    list(read_ahead((BackgroundRead(read(shard), size(shard)) for shard in shards), stop))


def _fill_count(shard: Shard) -> None:
    cache = cache_file("shard-counts", shard)
    with contextlib.suppress(OSError, ValueError):
        text = cache.read_text()
        if text.endswith("\n"):  # Otherwise it is still being written.
            shard.count = int(text)
            return
    shard.count = shard.measure()
    if shard.is_self_contained:
        store(cache, f"{shard.count}\n".encode())


def shard_ids(shard: Shard) -> list[str]:
    """The ids of a shard's inputs, in order. Every rank must find the same, so a failure that may pass is raised."""
    if not shard.caches_ids:
        return shard.ids()
    cache = cache_file("shard-ids", shard)
    # The shard's name is left out of the cache, since it depends on how the source is given.
    with contextlib.suppress(OSError, ValueError, zlib.error):
        return [shard.name + rest for rest in json.loads(zlib.decompress(cache.read_bytes()))]
    ids = copy.copy(shard).ids()  # Reading a shard sets its `skipped`, which is for a pass to do.
    has_damage = not all(id_.startswith(f"{shard.name}/") for id_ in ids)
    if has_damage and (shard.measure() != len(ids) or ids == [shard.name]):
        raise PatchlineError(f"{shard.name} gave other members on a second read: check your connection, and try again")
    store(cache, zlib.compress(json.dumps([id_.removeprefix(shard.name) for id_ in ids]).encode()))
    return ids


def cache_file(kind: str, shard: Shard) -> Path:
    """Where facts of one kind are kept about this version of a shard, under its rules."""
    location = shard.file.location if shard.file.remote else os.path.abspath(shard.file.location)
    key = hashlib.sha256(ascii((_RULES, location, shard.file.stamp(), *shard.rules.items())).encode()).hexdigest()
    return platformdirs.user_cache_path("patchline") / kind / key


def store(cache: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_bytes(content)
