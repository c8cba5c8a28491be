"""Apply `include` and `exclude` to a source, and report the ids that match nothing."""

import bisect
import functools
import heapq
import random
import warnings
from collections.abc import Sequence

from patchline.errors import PatchlineError
from patchline.loaders.sample import Reject, as_id
from patchline.loaders.sources.base import Listed, Shard, Source, combine
from patchline.loaders.sources.counts import for_each_shard, shard_ids
from patchline.loaders.sources.id_lists import IdSpec, read_ids
from patchline.loaders.sources.subsets import ListedSubset, Selection, ShardSubset, StreamSubset

_SHOWN_IDS = 3


def read_selection(include: IdSpec | None, exclude: IdSpec | None, id_column: str | None) -> Selection | None:
    """Read the ids of both settings. Returns None if neither is set."""
    if include is None and exclude is None:
        return None
    included = None if include is None else read_ids(include, "include", id_column)
    if included is not None and not included:
        raise PatchlineError("include names no ids, so no image would be left: check the filter that made it")
    return Selection(included, frozenset() if exclude is None else read_ids(exclude, "exclude", id_column))


def select(source: Source, selection: Selection) -> Source:
    """The inputs of `source` that `selection` keeps, in the source's order."""
    selector = _Selector(source.name, selection)
    if not all(isinstance(part, Listed | Shard) for part in source.parts):
        return _like(source, combine(source.name, [StreamSubset(source.parts[0], selection, selector.check)]))
    selector.read_shards([part for part in source.parts if isinstance(part, Shard)])
    if source.members:
        members = [_like(member, selector.subset(member)) for member in source.members]
        subset = combine(source.name, members)
        subset.members = members
    else:
        subset = selector.subset(source)
    selector.check(selector.met, selector.example)
    if subset.count == 0:
        raise PatchlineError(f"exclude leaves no image of {source.name}: check the filter that made it")
    return _like(source, subset)


def _like(source: Source, subset: Source) -> Source:
    subset.set_rules(source.rules)
    return subset


class _Selector:
    """Makes the subsets of one source's parts, and remembers which of the named ids they have."""

    def __init__(self, name: str, selection: Selection) -> None:
        self._name = name
        self._selection = selection
        self._shards: dict[Shard, Source | None] = {}  # None for a shard of which nothing is kept
        self.met: set[str] = set()
        self.example: str | None = None

    def read_shards(self, shards: Sequence[Shard]) -> None:
        """Read the ids of the shards that may hold a named one. No other shard is opened."""
        due = []
        for shard in shards:
            if not shard.prefixes_ids or self._names_one_within(f"{shard.name}/"):
                due.append(shard)
            else:
                self._shards[shard] = shard if self._selection.include is None else None
                self.example = f"{shard.name}/..."
        random.Random().shuffle(due)  # Ranks that share the cache of ids then share the work.
        for_each_shard(self._read_shard, due)

    def _read_shard(self, shard: Shard) -> None:
        ids = shard_ids(shard)
        self._shards[shard] = subset = ShardSubset(shard, ids, self._selection)
        self.met.update(subset.selection.named)
        self.example = ids[0] if ids else self.example

    def subset(self, source: Source) -> Source:
        if isinstance(source, Listed):
            return self._listed_subset(source)
        chosen = [self._shards[part] if isinstance(part, Shard) else self.subset(part) for part in source.parts]
        skipped = source.skipped - sum(part.skipped for part in source.parts)
        subset = combine(source.name, [part for part in chosen if part is not None], skipped)
        subset.broken_links = source.broken_links
        return subset

    def _listed_subset(self, source: Listed) -> Listed:
        ids = [as_id(item.id) for item in source.items]
        self.met.update(self._selection.met_by(ids))
        self.example = ids[0] if ids else self.example
        positions = [
            at for at, id_ in enumerate(ids) if self._selection.keeps(id_) or self._hides_named_id(source, at, id_)
        ]
        return ListedSubset(source, positions)

    def _hides_named_id(self, source: Listed, at: int, id_: str) -> bool:
        """Whether this is the reject of a folder or shard that could not be opened, and in which an id is named."""
        may_hold_images = id_.endswith("/") or id_.lower().endswith(".parquet")
        if not may_hold_images or id_ in self._selection.exclude or not isinstance(source.items[at], Reject):
            return False
        return self._names_one_within(f"{id_.rstrip('/')}/".removeprefix("./"))

    def _names_one_within(self, prefix: str) -> bool:
        at = bisect.bisect_left(self._sorted_ids, prefix)
        return at < len(self._sorted_ids) and self._sorted_ids[at].startswith(prefix)

    @functools.cached_property
    def _sorted_ids(self) -> list[str]:
        return sorted(self._selection.named)

    def check(self, met: set[str], example: str | None) -> None:
        """Warn of named ids that are not among `met`. If that is all of `include`, raise."""
        for key, ids in (("include", self._selection.include), ("exclude", self._selection.exclude)):
            if not ids or not (missing := ids - met):
                continue
            shown = ", ".join(map(repr, heapq.nsmallest(_SHOWN_IDS, missing)))
            spelling = "" if example is None else f", which is like {example!r} here"
            problem = (
                f"{len(missing):,} of the {len(ids):,} ids of {key} match nothing in {self._name}, such as {shown}. "
                f"An id must be spelled as in an output of the source given in the same way{spelling}"
            )
            if key == "include" and len(missing) == len(ids):
                raise PatchlineError(problem)
            warnings.warn(problem, stacklevel=1)
