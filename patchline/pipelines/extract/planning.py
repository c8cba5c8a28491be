"""Comparing a source with an output: what is new, changed or gone, and the units of work that follow."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchline.io.files import UNAVAILABLE
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Listed, Shard, Source, check_unique, unique
from patchline.loaders.sources.streams import with_storable_id
from patchline.loaders.sources.subsets import ShardSubset
from patchline.loaders.window import video_id_of
from patchline.pipelines.extract.stamps import image_stamps, shard_stamp
from patchline.pipelines.store.columns import ColumnTypes, column_types, common_types
from patchline.pipelines.store.ledger import Assignment, Ledger, Unit
from patchline.pipelines.store.writer import Target

STREAM = "<stream>"
_UNITS = 32  # A smaller job is cut into about this many, so that several GPUs can share it.
_UNIT_SIZES = (1024, 8192)


@dataclass(frozen=True)
class Task:
    """The inputs that a unit still lacks. It holds only paths and ids, so it can be sent to another process."""

    target: Target
    source: Source
    start: int = 0
    stop: int | None = None
    skip: frozenset[str] = frozenset()  # ids that are already stored
    is_finished: bool = False  # It was done before, but it is a user's stream and may have grown since.
    limit: int | None = None  # If it has this many inputs or more, only so many are done, and the unit stays pending.

    @property
    def count(self) -> int | None:
        if self.limit is not None:
            return self.limit
        stop = self.source.count if self.stop is None else self.stop
        return None if stop is None else max(stop - self.start - len(self.skip), 0)

    def items(self) -> Iterator[Sample | Reject]:
        items = unique(self.source.name, map(with_storable_id, self.source.slice(self.start, self.stop)))
        return itertools.islice((item for item in items if item.id not in self.skip), self.limit)

    def __str__(self) -> str:
        inputs = self.source.name
        if isinstance(self.source, Listed) and self.source.items:
            inputs = f"{self.source.items[0].id} to {self.source.items[-1].id}"
        return f"unit {self.target.unit} ({inputs})"


def embeddable(item: Sample | Reject, as_tokens: bool) -> Sample | Reject:
    """The item, or a reject if it is a sample that no row can hold."""
    if isinstance(item, Reject) or type(item.image) is not tuple:
        return item
    if not item.image:
        return Reject(item.id, "empty: the sample has no image")
    if as_tokens and len(item.image) > 1:
        reason = f"unsupported: a row holds the tokens of one image, and this sample has {len(item.image)}"
        return Reject(item.id, f"{reason}. Choose another pooling, or give each image a row")
    return item


@dataclass
class SourceDiff:
    """How a source differs from an output, and the plan that closes the gap."""

    plan: list[Assignment] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # ids, or the names of shards
    removed: list[str] = field(default_factory=list)
    only_retries: bool = True  # The plan holds nothing but rejects to try again.


class SourceInputs:
    """A source as single images and as shards, each with a stamp that changes when it does."""

    def __init__(self, source: Source, classes: Sequence[str] = ()) -> None:
        self.classes = classes
        listed = [with_storable_id(item) for part in source.parts if isinstance(part, Listed) for item in part.items]
        self.images = {item.id: item for item in listed}
        if len(self.images) < len(listed):
            check_unique(source.name, [item.id for item in listed])
        streams = [part for part in source.parts if not isinstance(part, Listed)]
        check_unique(source.name, [part.name for part in streams])
        self.shards = {part.name if isinstance(part, Shard) else STREAM: part for part in streams}
        self.is_stream = STREAM in self.shards
        self._stamps = list(image_stamps(listed))
        self._shard_stamps = {name: shard_stamp(part) for name, part in self.shards.items()}
        rows = [item.metadata for item in listed if isinstance(item, Sample)]
        self._image_types = column_types(rows, source.column_types if isinstance(source, Listed) else {})
        self._shared_types = common_types([self._image_types, *(part.column_types for part in streams)])
        # Inputs within a folder or shard that could not be opened may still exist, so they never count as removed.
        self._unopened = {item.id.removeprefix("./") for item in listed if isinstance(item, Reject)}
        self._unopened |= {f"{link}/" for link in source.broken_links}
        # Nor do the windows of a video whose server did not answer.
        self._unprobed = {item.id for item in listed if isinstance(item, Reject) and _may_pass(item)}

    def compare(self, ledger: Ledger, rows_per_part: int | None, *, refresh: bool) -> SourceDiff:
        """Find the new, changed and removed inputs, and assign those that are due to new units."""
        difference = SourceDiff()
        due = self._compare_images(ledger, difference, refresh)
        shards = self._compare_shards(ledger, difference, refresh)
        total = len(due) + sum(self.shards[name].count or 0 for name in shards)
        size = rows_per_part or min(max(total // _UNITS, _UNIT_SIZES[0]), _UNIT_SIZES[1])
        first = max(ledger.units, default=-1) + 1
        difference.plan += (Assignment(id_, stamp, first + at // size) for at, (id_, stamp) in enumerate(due))
        numbers = itertools.count(first - len(due) // -size)
        for name in shards:
            for start, stop in _ranges(self.shards[name], size):
                difference.plan.append(Assignment(name, self._shard_stamps[name], next(numbers), True, start, stop))
        for name in sorted(self.shards.keys() - shards):
            for unit in ledger.shards[name]:
                rejects = (reject for part in unit.parts for reject in unit.live_rejects(part))
                is_due = any(refresh or _may_pass(reject) for reject in rejects) and self._is_current(unit)
                if unit.shard and not unit.is_pending and is_due:
                    difference.plan.append(unit.shard._replace(unit=next(numbers), retries=unit.number))
        return difference

    def _compare_images(self, ledger: Ledger, difference: SourceDiff, refresh: bool) -> list[tuple[str, int]]:
        """Record changed and removed images in `difference`. Returns the id and stamp of each image that is due."""
        unstored = {id_ for unit in ledger.units.values() if unit.is_pending for id_ in _unstored(unit)}
        # An input whose server was unavailable counts as not yet done.
        unavailable = {reject.id for reject in ledger.rejects if _may_pass(reject)}
        unstored |= unavailable
        rejected = {reject.id for reject in ledger.rejects} if refresh else unavailable
        due = []
        for id_, stamp in zip(self.images, self._stamps, strict=True):
            owner = ledger.owners.get(id_)
            if owner is not None and owner.images[id_] == stamp:
                if id_ in rejected:
                    due.append((id_, stamp))
                continue
            is_stored = owner is not None and id_ not in unstored
            if is_stored:
                difference.changed.append(id_)
            if refresh or not is_stored:
                due.append((id_, stamp))
                difference.only_retries = False
        for id_ in (id_ for id_ in ledger.owners if id_ not in self.images):
            is_removed = id_ not in unstored and not self._is_unopened(id_)
            if is_removed:
                difference.removed.append(id_)
            if id_ in unstored or (refresh and is_removed):
                difference.plan.append(Assignment(id_, 0, None))
        return due

    def _compare_shards(self, ledger: Ledger, difference: SourceDiff, refresh: bool) -> list[str]:
        """Record changed and removed shards in `difference`. Returns the names of the shards that are due."""
        dropped = set()
        for name, units in ledger.shards.items():
            is_stored = any(unit.parts for unit in units)
            is_removed = name not in self.shards
            if not (self._is_current(units[0]) and not (refresh and name == STREAM)) and not self._is_unopened(name):
                if is_stored and (is_removed or name != STREAM):
                    (difference.removed if is_removed else difference.changed).append(name)
                if refresh or not is_stored:
                    dropped.add(name)
                    difference.plan.append(Assignment(name, 0, None, True))
        due = [name for name in self.shards if name in dropped or name not in ledger.shards]
        difference.only_retries &= not due
        return due

    def renewed_stamps(self, ledger: Ledger) -> list[Assignment]:
        """Make the rows of a plan that takes each input that seems changed for the one that the output knows."""
        rows = []
        for id_, stamp in zip(self.images, self._stamps, strict=True):
            owner = ledger.owners.get(id_)
            if owner is not None and owner.images[id_] != stamp and isinstance(self.images[id_], Sample):
                rows.append(Assignment(id_, stamp, owner.number))
        for name, stamp in self._shard_stamps.items():
            planned = (unit.shard for unit in ledger.shards.get(name, ()) if unit.shard)
            rows += (row._replace(stamp=stamp) for row in planned if row.stamp != stamp)
        return rows

    def _is_current(self, unit: Unit) -> bool:
        """Return whether a unit's shard is unchanged since it was planned."""
        return unit.shard is not None and self._shard_stamps.get(unit.shard.name) == unit.shard.stamp

    def _is_unopened(self, name: str) -> bool:
        """Return whether an input is, or lies within, something that could not be opened."""
        folders = (name[: at + 1] for at, char in enumerate(name) if char == "/")
        return not self._unopened.isdisjoint(("", name, *folders)) or video_id_of(name) in self._unprobed

    def are_planned(self, ledger: Ledger) -> bool:
        return self.images.keys() <= ledger.owners.keys() and self.shards.keys() <= ledger.shards.keys()

    def tasks(self, ledger: Ledger, units: Iterable[Unit], *, stream_again: bool) -> Iterator[Task]:
        """Yield a task for each of `units` that is pending and whose inputs this source has."""
        for unit in units:
            if unit.shard is None:
                ids = _unstored(unit) if unit.is_pending else None
                if ids is not None and all(id_ in self.images for id_ in ids):
                    images = Listed("the source", [self.images[id_] for id_ in ids])
                    yield Task(self._target(unit, self._image_types), images)
                continue
            is_due = stream_again and not unit.is_retried if unit.shard.name == STREAM else unit.is_pending
            if is_due and not unit.is_dropped and self._is_current(unit):
                shard = unit.shard
                # A retry covers the same range as the units before it.
                others = [
                    u for u in ledger.shards[shard.name] if u is not unit and u.shard and u.shard.start == shard.start
                ]
                if not any(other.is_pending and other.number < unit.number for other in others):
                    skip = frozenset(unit.done_ids()).union(*(other.live_ids() for other in others))
                    source = self.shards[shard.name]
                    target = self._target(unit, source.column_types)
                    start, stop = shard.start or 0, shard.stop
                    if isinstance(source, ShardSubset):
                        start, stop = source.kept_within(start, stop)
                    yield Task(target, source, start, stop, skip, not unit.is_pending)

    def _target(self, unit: Unit, own_types: Mapping[str, Any]) -> Target:
        return Target(unit.number, len(unit.parts), ColumnTypes(own_types, self._shared_types), self.classes)


def _ranges(source: Source, size: int) -> list[tuple[int, int | None]]:
    """Cut a shard into ranges of `size` inputs, if it knows its length.

    A subset's ranges count the inputs of the whole shard, so that a plan means the same without the subset's ids.
    """
    whole = source.whole if isinstance(source, ShardSubset) else source
    if not isinstance(whole, Shard) or whole.count is None:
        return [(0, None)]
    positions = source.positions.tolist() if isinstance(source, ShardSubset) else range(whole.count)
    return list(itertools.pairwise([0, *positions[size::size], whole.count]))


def _may_pass(reject: Reject) -> bool:
    return reject.reason.startswith(UNAVAILABLE)


def _unstored(unit: Unit) -> list[str]:
    """List the images of a unit that have neither a row nor a reject."""
    done = unit.done_ids() if unit.images else set()
    return [id_ for id_ in unit.images if id_ not in done]
