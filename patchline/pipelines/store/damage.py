"""Find the parts of an output that are damaged or deleted, and make their inputs due again."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from patchline.io.files import File
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import Ledger, PartKey, list_parts
from patchline.pipelines.store.manifest import mark_unfinished, require_manifest
from patchline.pipelines.store.parts import DamagedPartError, Part, encode_part, footer_of, part_name, read_verified

Condition = Literal["verified", "readable", "damaged"]  # A readable part has no checksum, and parses to its end.
_READERS = 4  # Each holds a whole part in memory.


def inspect_parts(files: dict[PartKey, File]) -> dict[PartKey, Condition]:
    """Read every byte of the parts."""
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(files, pool.map(_condition, files.values()), strict=True))


def _condition(file: File) -> Condition:
    def judge(parquet: Any) -> Condition:
        if "crc32" in footer_of(parquet):
            return "verified"
        parquet.read().validate(full=True)
        return "readable"

    try:
        return read_verified(file, judge)
    except DamagedPartError:
        return "damaged"


def missing_parts(folder: Folder, damaged: Collection[PartKey] = ()) -> list[PartKey]:
    """List the deleted parts. In an unfinished output, a unit's last ones cannot be told from work that is left."""
    was_finished = require_manifest(folder)["finished"]
    files, gaps = list_parts(folder)
    if not was_finished:
        return gaps
    last_pieces = dict(sorted(files))
    ends = []
    for number, unit in Ledger(folder, plans_only=True).units.items():
        last = (number, last_pieces.get(number, -1))
        if unit.is_pending and last not in damaged and not (last in files and Part.read(files[last]).is_last):
            ends.append((number, last[1] + 1))
    return sorted(gaps + ends) if require_manifest(folder)["finished"] else gaps  # A run may have started since.


def clear_damage(folder: Folder, no_rows: Any) -> None:
    """Put an empty part in the place of each that is damaged or leaves a gap, and reopen their units.

    Such a unit is then like any that was interrupted: it keeps its other rows, and the next run does what it lacks.
    """
    files, gaps = list_parts(folder)
    damaged = [key for key, condition in inspect_parts(files).items() if condition == "damaged"]
    if not (damaged or gaps):
        return
    mark_unfinished(folder)
    last_pieces = dict(sorted(files))
    # Units are reopened first, because nothing would show the loss if a run were killed after emptying a part.
    for last in {(unit, last_pieces[unit]) for unit, _ in damaged + gaps}.difference(damaged):
        part = Part.read(files[last])
        folder.write(part_name(*last), encode_part(part.table(), part.rejects, is_last=False, skipped=0), replace=True)
    empty = encode_part(no_rows, [], is_last=False, skipped=0)
    for key in damaged + gaps:
        folder.write(part_name(*key), empty, replace=key in files)
