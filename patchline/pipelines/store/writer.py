"""Collecting a unit's rows and rejects, and committing them as parts on a thread of their own."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from patchline.loaders.sample import Reject
from patchline.pipelines.store.columns import ColumnTypes, carried_columns
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.labels import with_labels
from patchline.pipelines.store.parts import encode_part, part_name

_PART_BYTES = 2**28  # A part ends early at this size, which patch tokens reach long before their unit ends.
_PART_SECONDS = 300  # A part ends early at this age, so that a slow run loses little when it is killed.
# A part also ends once it is past both of these limits, so that a long stream does not grow in memory.
_LONG_ROWS = 8192
_LONG_SECONDS = 20
_COMMITS_IN_FLIGHT = 2


class Target(NamedTuple):
    """The unit that rows belong to, and where its next part goes."""

    unit: int
    piece: int  # the number of the unit's first part that does not exist yet
    column_types: ColumnTypes
    classes: Sequence[str]  # the class folders, if rows are to be labelled


class _Entry(NamedTuple):
    target: Target
    rows: Any
    metadata: Sequence[Mapping[str, Any]]
    rejects: Sequence[Reject]


class Writer:
    """Writes the parts of one unit after another. If a unit's next part exists, it leaves the unit to that run."""

    def __init__(self, folder: Folder, no_rows: Any) -> None:
        self._folder = folder
        self._no_rows = no_rows
        self._entries: list[_Entry] = []
        self._bytes = 0
        self._held = 0
        self._since = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "patchline-writer")
        self._commits: deque[Future[None]] = deque()
        self._pieces: dict[int, int] = {}
        self.given_up: set[int] = set()
        self.rows = 0  # how many rows have been committed

    def add(self, target: Target, rows: Any, metadata: Sequence[Mapping[str, Any]], rejects: Sequence[Reject]) -> None:
        """Buffer rows from `feature_rows`, or None, with their rejects. Commit them once they are large or old."""
        rows = self._no_rows if rows is None else rows
        self._entries.append(_Entry(target, rows, metadata, rejects))
        self._bytes += rows.nbytes
        self._held += len(rows)
        max_age = _LONG_SECONDS if self._held > _LONG_ROWS else _PART_SECONDS
        if self._bytes >= _PART_BYTES or time.monotonic() - self._since > max_age:
            self._submit(is_last=False)
        self._wait(_COMMITS_IN_FLIGHT)

    def finish(self, target: Target, skipped: int) -> None:
        """Commit the last part of a unit."""
        self._entries.append(_Entry(target, self._no_rows, [], []))
        self._submit(is_last=True, skipped=skipped)
        self._wait(_COMMITS_IN_FLIGHT)

    def close(self) -> None:
        """Commit the buffered rows and wait for all writes, also after a run has failed."""
        with self._thread:
            if any(len(entry.rows) or entry.rejects for entry in self._entries):
                self._submit(is_last=False)
            self._wait(0)

    def _submit(self, *, is_last: bool, skipped: int = 0) -> None:
        # The buffer is emptied before the commit is queued, so that Ctrl-C cannot have its rows written twice.
        entries, self._entries = self._entries, []
        self._bytes = 0
        self._held = 0
        self._since = time.monotonic()
        self._commits.append(self._thread.submit(self._commit, entries, is_last, skipped))

    def _wait(self, leave: int) -> None:
        """Raise the errors of finished commits, and wait until at most `leave` are in flight."""
        while len(self._commits) > leave or (self._commits and self._commits[0].done()):
            self._commits.popleft().result()

    def _commit(self, entries: list[_Entry], is_last: bool, skipped: int) -> None:
        unit, first_piece, column_types, classes = entries[0].target
        if unit in self.given_up:
            return
        piece = self._pieces.get(unit, first_piece)
        is_written = False
        try:
            table = pa.concat_tables([entry.rows for entry in entries])
            metadata = [row for entry in entries for row in entry.metadata]
            for name, column in carried_columns(metadata, column_types, table.column_names).items():
                table = table.append_column(name, column)
            if classes:
                table = with_labels(table, classes)
            rejects = [reject for entry in entries for reject in entry.rejects]
            data = encode_part(table, rejects, is_last=is_last, skipped=skipped)
            is_written = self._folder.write(part_name(unit, piece), data, replace=False)
        finally:
            if is_written:
                self._pieces[unit] = piece + 1
                self.rows += len(table)
            else:  # The unit is given up, because its later parts would leave a gap.
                self.given_up.add(unit)
