"""Checks against runs that would lose or duplicate an output's rows, which is more likely a mistake than meant."""

import pyarrow as pa
import pyarrow.compute as pc

from patchline.configs.job import RunConfig
from patchline.errors import PatchlineError
from patchline.io.files import LocalFile, local_path
from patchline.loaders.sources import UserStream
from patchline.loaders.sources.base import check_unique
from patchline.loaders.sources.subsets import ShardSubset
from patchline.loaders.window import files_of
from patchline.pipelines.extract.planning import STREAM, SourceDiff, SourceInputs
from patchline.pipelines.store.ledger import Ledger


def check_difference(inputs: SourceInputs, ledger: Ledger, difference: SourceDiff, run: RunConfig) -> None:
    """Refuse a refresh that drops too many rows, and a source whose inputs are stored under other ids."""
    if not ledger.rows:
        return
    name = ledger.folder.name
    stream = inputs.shards.get(STREAM)
    if run.refresh:
        is_empty = isinstance(stream, UserStream) and stream.is_empty()
        lost = ledger.rows if is_empty else _rows_without_input(inputs, ledger, difference)
        if lost > run.max_drop * ledger.rows:
            raise PatchlineError(
                f"a refresh would drop {lost:,} of the {ledger.rows:,} rows of {name}, whose inputs are not there. "
                "Check the source and its disks, or allow it with run.max_drop=1"
            )
    elif difference.removed and (stream is not None or STREAM in difference.removed):
        raise PatchlineError(
            f"{name} was made from another kind of source: keep to a stream, or keep to paths and lists"
        )
    elif len(difference.removed) == len(ledger.owners) + len(ledger.shards) and (pair := _renamed(ledger, difference)):
        raise PatchlineError(
            f"{name} has {pair[0]}, which this source calls {pair[1]}, so everything would be there twice. Ids depend "
            "on how the source is given: give it as before, or start afresh with --refresh --set run.max_drop=1"
        )


def check_ids(ledger: Ledger, source_name: str) -> None:
    """Refuse an id that occurs in two shards, which shows only once both are in the output."""
    if ledger.shards:
        columns = [part.columns(["id"])["id"] for _, part in ledger.parts() if part.rows]
        chunks = [chunk.cast(pa.large_string()) for column in columns for chunk in column.chunks]
        rejected = pa.array([reject.id for reject in ledger.rejects], pa.large_string())
        found = pc.value_counts(pa.chunked_array([*chunks, rejected]))
        check_unique(source_name, 2 * found.filter(pc.greater(found.field("counts"), 1)).field("values").to_pylist())


def _rows_without_input(inputs: SourceInputs, ledger: Ledger, difference: SourceDiff) -> int:
    """Count the rows whose input is gone, including listed files that no longer exist, as on an unmounted disk."""

    def is_missing(id_: str) -> bool:
        paths = map(local_path, files_of(inputs.images[id_])) if id_ in inputs.images else ()
        return any(path is not None and not LocalFile(path).exists() for path in paths)

    gone = {*difference.removed, *filter(is_missing, difference.changed)} - {reject.id for reject in ledger.rejects}
    in_shards = sum(part.rows for name in gone for unit in ledger.shards.get(name, ()) for part in unit.parts)
    for name in difference.changed:
        if isinstance(subset := inputs.shards.get(name), ShardSubset):
            in_shards += max(
                sum(part.rows for unit in ledger.shards[name] for part in unit.parts) - (subset.count or 0), 0
            )
    return in_shards + sum(id_ in ledger.owners for id_ in gone)


def _renamed(ledger: Ledger, difference: SourceDiff) -> tuple[str, str] | None:
    """Find a stored input and a new one that are the same file under different ids."""
    stamps = {id_: stamp for unit in ledger.units.values() for id_, stamp in unit.images.items()}
    stamps |= {name: units[0].shard.stamp for name, units in ledger.shards.items() if units[0].shard}
    stored = {(name.rpartition("/")[2], stamp): name for name, stamp in stamps.items()}
    pairs = ((stored.get((row.name.rpartition("/")[2], row.stamp)), row.name) for row in difference.plan)
    return next(((old, new) for old, new in pairs if old is not None), None)
