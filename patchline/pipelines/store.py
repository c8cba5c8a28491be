"""Output format 1: Parquet parts, rejects and a manifest, each file committed by an atomic rename."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.errors import PatchlineError, first_line
from patchline.loaders.sample import Reject
from patchline.loaders.storage import is_url
from patchline.pipelines.columns import carried_columns, common_schema, conform

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
_REJECTS = "_rejects"
_PART_BYTES = 2**28  # Patch tokens reach this long before the row limit.


def check_output(output: str | os.PathLike[str]) -> Path:
    """The output folder, if it is new or empty."""
    if not os.fspath(output) or is_url(os.fspath(output)):
        raise PatchlineError(f"output {os.fspath(output)!r} is not a local path: write to a folder, then upload it")
    folder = Path(output).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise PatchlineError(f"output {output}: {existing} is not a folder. Choose another path")
    if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        raise PatchlineError(f"output {output}: {existing} is not writable. Choose another folder")
    if existing == folder and any(folder.iterdir()):
        holds = "an earlier run's features" if (folder / MANIFEST).exists() else "other files"
        raise PatchlineError(f"output {output} already holds {holds}: choose a new or empty folder")
    return folder


class Store:
    """Creates nothing until there is a row to keep. For one thread at a time."""

    def __init__(
        self, folder: Path, description: Mapping[str, Any], rows_per_part: int, column_types: Mapping[str, Any]
    ) -> None:
        self._folder, self._description = folder, description
        self._rows_per_part, self._column_types = rows_per_part, column_types
        self._schemas: list[Any] = []
        self._rows: list[Any] = []
        self._metadata: list[Mapping[str, Any]] = []
        self._bytes = 0
        self._claimed = False
        self.written = 0

    def add(self, rows: Any, metadata: Sequence[Mapping[str, Any]]) -> None:
        """`rows` is a table from `feature_rows`."""
        self._rows.append(rows)
        self._metadata += metadata
        self._bytes += rows.nbytes
        while len(self._metadata) >= self._rows_per_part or self._bytes >= _PART_BYTES:
            self._write_part()

    def close(self, rejects: Sequence[Reject], skipped: int, *, finished: bool) -> None:
        """Keep every row so far, also of a run that failed."""
        while self._metadata:
            self._write_part()
        if not self._claimed:
            return
        schema = common_schema(self._schemas)
        for index, stored in enumerate(self._schemas):
            if stored != schema:
                with self._part(index).open("rb") as file:
                    table = conform(pq.read_table(file), schema)
                self._commit_table(self._part(index), table)
        reasons = {"id": [reject.id for reject in rejects], "reason": [reject.reason for reject in rejects]}
        table = pa.table({name: pa.array(values, pa.string()) for name, values in reasons.items()})
        self._commit_table(self._folder / _REJECTS / "part-00000.parquet", table)
        counts = {"inputs": self.written + len(rejects), "embedded": self.written, "rejected": len(rejects)}
        self._write_manifest(finished, counts | {"skipped": skipped})

    def _part(self, index: int) -> Path:
        return self._folder / f"part-{index:05d}.parquet"

    def _write_part(self) -> None:
        self._claim()
        count, waiting = self._rows_per_part, pa.concat_tables(self._rows)
        table, rest = waiting[:count], waiting[count:]
        for name, column in carried_columns(self._metadata[:count], self._column_types).items():
            table = table.append_column(name, column)
        self._commit_table(self._part(len(self._schemas)), table)
        self._schemas.append(table.schema)
        self._rows, self._metadata = [rest] if len(rest) else [], self._metadata[count:]
        self._bytes = rest.nbytes if len(rest) else 0
        self.written += len(table)

    def _claim(self) -> None:
        """Making the rejects folder is atomic, so of two runs on one output only the first writes."""
        if self._claimed:
            return
        try:
            (self._folder / _REJECTS).mkdir(parents=True)
        except FileExistsError:
            raise PatchlineError(f"output {self._folder} was taken by another run: choose another folder") from None
        except OSError as error:
            raise PatchlineError(f"output {self._folder} cannot be made ({first_line(error)})") from error
        self._claimed = True
        self._write_manifest(False, None)

    def _write_manifest(self, finished: bool, counts: Mapping[str, int] | None) -> None:
        manifest = {"format_version": FORMAT_VERSION, **self._description, "finished": finished, "counts": counts}
        text = json.dumps(manifest, indent=2, default=str) + "\n"
        _commit(self._folder / MANIFEST, lambda file: file.write(text.encode()))

    @staticmethod
    def _commit_table(path: Path, table: Any) -> None:
        # Features neither repeat nor compress, and trying costs more than the rest of the write.
        others = [name for name in table.column_names if name != "embedding"]
        _commit(path, lambda file: pq.write_table(table, file, use_dictionary=others, write_statistics=others))


def _commit(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    temporary = path.with_name(f".{path.name}.tmp")  # Parquet readers pass over names that start with a dot.
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise PatchlineError(
            f"{path} cannot be written ({first_line(error)}): free some space or choose another folder. "
            "The parts already written are intact"
        ) from error
