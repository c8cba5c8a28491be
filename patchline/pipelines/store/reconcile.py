"""Bringing everything in an output that follows from its plans and parts up to date.

Each step can be repeated, and they are repeated until there is nothing to do. That also repairs what a killed run left
half done, and what another run has just overwritten with an older view.
"""

import contextlib
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from patchline.errors import PatchlineError
from patchline.loaders.sample import as_id
from patchline.pipelines.store.columns import common_schema, conform
from patchline.pipelines.store.ledger import Ledger, Unit
from patchline.pipelines.store.manifest import require_manifest, write_manifest
from patchline.pipelines.store.parts import Part, encode_part, part_name, read_parquet, to_parquet

REJECTS = "_rejects"
_REJECTS_FILE = "part-00000.parquet"
_MAX_ROUNDS = 8  # If another run keeps adding parts, this one gives up: that run reconciles when it ends.


def reconcile(ledger: Ledger) -> None:
    """Rewrite stale parts, the list of rejects and the manifest's counts, until all agree with the ledger."""
    for _ in range(_MAX_ROUNDS):
        ledger.reload()
        if _rewrite_stale_parts(ledger):
            continue
        wrote_rejects = _write_rejects(ledger)
        wrote_counts = _write_counts(ledger)
        if not (wrote_rejects or wrote_counts):
            return
    ledger.reload()


def counts(ledger: Ledger) -> dict[str, int]:
    embedded, rejected = ledger.rows, len(ledger.rejects)
    return {"inputs": embedded + rejected, "embedded": embedded, "rejected": rejected}


def _rewrite_stale_parts(ledger: Ledger) -> bool:
    """Drop the rows that later plans took away, and give all parts one schema. Returns whether a part changed."""
    schemas = dict.fromkeys(part.schema for unit, part in ledger.parts() if part.rows and not unit.is_dropped)
    schema = common_schema(list(schemas)) if schemas else None
    changed = False
    for unit in ledger.units.values():
        for piece, part in enumerate(unit.parts):
            if _has_dead_rows(unit, part) or (schema is not None and part.schema != schema):
                table = _live_rows(unit, part.table())
                table = table if schema is None else conform(table, schema)
                data = encode_part(table, part.rejects, is_last=part.is_last, skipped=part.skipped)
                changed |= ledger.folder.write(part_name(unit.number, piece), data, replace=True)
    return changed


def _has_dead_rows(unit: Unit, part: Part) -> bool:
    return bool(part.rows) and (unit.is_dropped or (bool(unit.lost) and not unit.lost.isdisjoint(part.ids())))


def _live_rows(unit: Unit, table: Any) -> Any:
    if unit.is_dropped:
        return table.schema.empty_table()
    return table.filter(pc.invert(pc.is_in(table["id"], pa.array(list(unit.lost), pa.string()))))


def _write_rejects(ledger: Ledger) -> bool:
    rejects = ledger.rejects
    ids = pa.array([reject.id for reject in rejects], pa.string())
    reasons = pa.array([as_id(reject.reason) for reject in rejects], pa.string())  # A reason may quote any file name.
    table = pa.table({"id": ids, "reason": reasons})
    if (file := ledger.folder.files(REJECTS).get(_REJECTS_FILE)) is not None:
        with contextlib.suppress(PatchlineError):  # A damaged file is rewritten from the parts' footers.
            if read_parquet(file, lambda parquet: parquet.read()).equals(table):
                return False
    return ledger.folder.write(f"{REJECTS}/{_REJECTS_FILE}", to_parquet(table), replace=True)


def _write_counts(ledger: Ledger) -> bool:
    stored = require_manifest(ledger.folder)
    current = stored | {"finished": ledger.is_finished, "counts": stored["counts"] | counts(ledger)}
    return current != stored and write_manifest(ledger.folder, current, replace=True)
