"""How many inputs each tar shard has. Counting reads the shard, so the answer is kept on disk."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from threading import Event

import platformdirs

from patchline.loaders.sources.base import Source
from patchline.loaders.sources.read_ahead import BUDGET_BYTES, BackgroundRead, Chunks, read_ahead
from patchline.loaders.sources.tar import TarShard

_RULES = 1  # Raise this when the rules for what is an input change.


def count_shards(parts: Sequence[Source], rank: int = 0, world_size: int = 1, stop: Event | None = None) -> None:
    """Fill in the shards' `count`, several at once.

    Each rank starts at another place, so ranks that share the cache share the work.
    """
    first = rank * len(parts) // world_size
    shards = [part for part in (*parts[first:], *parts[:first]) if isinstance(part, TarShard) and part.count is None]
    # A shard that needs a temporary copy takes half of the budget, which bounds the disk space as well.
    reads = (BackgroundRead(_fill_count(shard), 0 if shard.is_read_in_place else BUDGET_BYTES // 2) for shard in shards)
    list(read_ahead(reads, stop))


def _fill_count(shard: TarShard) -> Chunks:
    """A background read that gives no items, and leaves the shard counted."""
    shard.count = _count(shard)
    yield from ()
    return []


def _count(shard: TarShard) -> int:
    location = shard.file.location if shard.file.remote else os.path.abspath(shard.file.location)
    key = hashlib.sha256(ascii((_RULES, location, shard.file.stamp())).encode()).hexdigest()
    cache = platformdirs.user_cache_path("patchline") / "shard-counts" / key
    with contextlib.suppress(OSError, ValueError):
        text = cache.read_text()
        if text.endswith("\n"):  # Otherwise it is still being written.
            return int(text)
    count = shard.measure()
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(f"{count}\n")
    return count
