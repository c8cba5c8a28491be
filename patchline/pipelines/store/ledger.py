"""What an output holds and what it lacks, read from its plans and parts alone.

Plans are numbered files that assign inputs to units; parts are named by their unit. Both are created only if absent,
so runs need no lock: of two that race for a name, one wins and the other reads what the winner wrote.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from patchline.errors import PatchlineError
from patchline.io.files import File
from patchline.loaders.sample import Reject
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.parts import Part, part_name, part_numbers, read_parquet, to_parquet

PLANS = "_plans"
_READERS = 16
_NAMED_PARTS = 5
_PLAN_SCHEMA = pa.schema(
    {"name": pa.string(), "stamp": pa.int64(), "unit": pa.int64(), "is_shard": pa.bool_()}
    | {"start": pa.int64(), "stop": pa.int64(), "retries": pa.int64()}
)

PartKey = tuple[int, int]  # a part's unit and piece


class Assignment(NamedTuple):
    """A row of a plan, which gives an input to a unit. For an image, the latest row counts."""

    name: str  # an image's id, or a shard's name
    stamp: int
    unit: int | None  # None drops the image, or the whole shard.
    is_shard: bool = False
    start: int | None = None  # the range of the shard's inputs
    stop: int | None = None
    retries: int | None = None  # the earlier unit whose rejects this one tries again


@dataclass
class Unit:
    """A unit of work: some single images, or a range of one shard, with the parts written for it so far."""

    number: int
    shard: Assignment | None = None  # None for a unit of single images
    images: dict[str, int] = field(default_factory=dict)  # the stamps of the images that are still its own
    lost: set[str] = field(default_factory=set)  # images that a later plan took away
    is_dropped: bool = False
    is_retried: bool = False
    parts: list[Part] = field(default_factory=list)

    @property
    def is_pending(self) -> bool:
        has_work = bool(self.images) if self.shard is None else not self.is_dropped
        return has_work and not (self.parts and self.parts[-1].is_last)

    def live_rejects(self, part: Part) -> list[Reject]:
        """List a part's rejects, without those that a later plan has dropped or is trying again."""
        return [] if self.is_dropped or self.is_retried else [r for r in part.rejects if r.id not in self.lost]

    def live_ids(self) -> set[str]:
        """Collect the ids of the unit's rows and of the rejects that still count."""
        return {id_ for part in self.parts for id_ in (*part.ids(), *(reject.id for reject in self.live_rejects(part)))}

    def done_ids(self) -> set[str]:
        """Collect the ids of all rows and rejects in the unit's parts."""
        return {id_ for part in self.parts for id_ in (*part.ids(), *(reject.id for reject in part.rejects))}


class Ledger:
    """An output's units and parts, as of the last `reload`."""

    def __init__(self, folder: Folder, *, plans_only: bool = False) -> None:
        self.folder = folder
        self.units: dict[int, Unit] = {}
        self.owners: dict[str, Unit] = {}  # the unit of each single image
        self.shards: dict[str, list[Unit]] = {}
        self._plans = 0
        self._parts: dict[PartKey, Part] = {}
        if plans_only:
            self._read_plans()
        else:
            self.reload()

    @property
    def is_finished(self) -> bool:
        return bool(self.units) and not any(unit.is_pending for unit in self.units.values())

    @property
    def rows(self) -> int:
        return sum(part.rows for _, part in self.parts())

    @property
    def rejects(self) -> list[Reject]:
        return [reject for unit, part in self.parts() for reject in unit.live_rejects(part)]

    def parts(self) -> Iterator[tuple[Unit, Part]]:
        return ((unit, part) for unit in self.units.values() for part in unit.parts)

    def reload(self) -> None:
        """Read the plans and the parts' footers that are new or have changed."""
        files, gaps = list_parts(self.folder)  # Parts are listed first, so that each one's plan is read below.
        if gaps:
            raise missing_error(self.folder, gaps)
        self._read_plans()

        def current(key: PartKey) -> Part:
            known = self._parts.get(key)
            return known if known and known.stamp == files[key].stamp() else Part.read(files[key])

        with ThreadPoolExecutor(_READERS if any(file.remote for file in files.values()) else 1) as pool:
            self._parts = dict(zip(sorted(files), pool.map(current, sorted(files)), strict=True))
        by_unit = defaultdict(list)
        for (number, _), part in self._parts.items():
            if number not in self.units:
                raise PatchlineError(f"{part.file.location} is in no plan: restore {PLANS}/, or choose another output")
            by_unit[number].append(part)
        for number, unit in self.units.items():
            unit.parts = by_unit[number]

    def add_plan(self, rows: Sequence[Assignment]) -> bool:
        """Store the next plan. Returns False if another run has stored it since the last reload."""
        columns = [pa.array([row[index] for row in rows], f.type) for index, f in enumerate(_PLAN_SCHEMA)]
        data = to_parquet(pa.table(columns, schema=_PLAN_SCHEMA))
        return self.folder.write(f"{PLANS}/{_plan_name(self._plans)}", data, replace=False)

    def _read_plans(self) -> None:
        plans = self.folder.files(PLANS)
        while (file := plans.get(_plan_name(self._plans))) is not None:
            for rows in read_parquet(file, lambda parquet: parquet.read(), "restore it from a copy").to_batches(65536):
                self._apply(zip(*(column.to_pylist() for column in rows.columns), strict=True))
            self._plans += 1

    def _apply(self, rows: Iterator[tuple]) -> None:
        """Update the units with a plan's rows. One that leaves an input in its unit only renews the input's stamp."""
        for row in itertools.starmap(Assignment, rows):
            if row.is_shard and row.unit in self.units:
                self.units[row.unit].shard = row
                continue
            if row.unit is not None and row.unit not in self.units:
                self.units[row.unit] = Unit(row.unit, row if row.is_shard else None)
            if not row.is_shard:
                if (earlier := self.owners.pop(row.name, None)) is not None and earlier.number != row.unit:
                    earlier.lost.add(row.name)
                    del earlier.images[row.name]
                if row.unit is not None:
                    self.owners[row.name] = unit = self.units[row.unit]
                    unit.images[row.name] = row.stamp
            elif row.unit is None:
                for unit in self.shards.pop(row.name, ()):
                    unit.is_dropped = True
            else:
                self.shards.setdefault(row.name, []).append(self.units[row.unit])
                if row.retries is not None:
                    self.units[row.retries].is_retried = True


def list_parts(folder: Folder) -> tuple[dict[PartKey, File], list[PartKey]]:
    """List an output's parts, and the pieces that are missing before a later piece of their unit."""
    for _ in range(3):  # A listing can miss a file that appears during it.
        files = {key: file for name, file in folder.files().items() if (key := part_numbers(name))}
        last_pieces = dict(sorted(files))
        gaps = [(unit, n) for unit, last in last_pieces.items() for n in range(last) if (unit, n) not in files]
        if not gaps:
            break
    return files, gaps


def missing_error(folder: Folder, keys: Sequence[PartKey]) -> PatchlineError:
    names = ", ".join(part_name(*key) for key in keys[:_NAMED_PARTS])
    more = f" and {len(keys) - _NAMED_PARTS:,} more" if len(keys) > _NAMED_PARTS else ""
    return PatchlineError(f"{folder.name} lacks {names}{more}: restore a copy, or run its job again with --refresh")


def _plan_name(number: int) -> str:
    return f"plan-{number:06d}.parquet"
