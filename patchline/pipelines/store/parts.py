"""A part: some of a unit's rows, with their rejects in its footer, so that one atomic write commits both."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.errors import PatchlineError, first_line
from patchline.loaders.sample import Reject
from patchline.loaders.storage import File

_NAME = re.compile(r"part-([0-9]{6,})-([0-9]{4,})\.parquet")
_FOOTER_KEY = b"patchline"


def part_name(unit: int, piece: int) -> str:
    return f"part-{unit:06d}-{piece:04d}.parquet"


def part_numbers(name: str) -> tuple[int, int] | None:
    """Its unit, and its place within that."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def to_parquet(table: Any, footer: dict[str, Any] | None = None) -> bytes:
    # Features neither repeat nor compress, and trying costs more than the rest of the write.
    others, sink = [name for name in table.column_names if name != "embedding"], pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, use_dictionary=others, write_statistics=others) as writer:
        if len(table):  # Some readers fail on an empty row group.
            writer.write_table(table)
        if footer is not None:
            writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer)})
    return bytes(sink.getvalue())


def encode_part(table: Any, rejects: Sequence[Reject], *, is_last: bool, skipped: int) -> bytes:
    reasons = [(reject.id, reject.reason) for reject in rejects]
    return to_parquet(table, {"rejects": reasons, "is_last": is_last, "skipped": skipped})


@contextlib.contextmanager
def open_parquet(file: File, way_out: str = "delete it and run the same command again") -> Iterator[Any]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(stream)
    except (OSError, KeyError, json.JSONDecodeError, pa.ArrowException) as error:
        raise PatchlineError(
            f"{file.location} cannot be read ({first_line(error)}): check your access or, if it is damaged, {way_out}"
        ) from error


@dataclass(frozen=True)
class Part:
    file: File
    stamp: str
    rows: int
    schema: Any
    rejects: list[Reject]
    is_last: bool  # of its unit
    skipped: int  # members of its shard that are not images

    @classmethod
    def read(cls, file: File) -> "Part":
        stamp = file.stamp()
        with open_parquet(file) as parquet:
            footer = json.loads((parquet.metadata.metadata or {})[_FOOTER_KEY])
            rejects, schema = [Reject(*pair) for pair in footer["rejects"]], parquet.schema_arrow.remove_metadata()
            return cls(file, stamp, parquet.metadata.num_rows, schema, rejects, footer["is_last"], footer["skipped"])

    def table(self, columns: list[str] | None = None) -> Any:
        with open_parquet(self.file) as parquet:
            return parquet.read(columns).replace_schema_metadata()

    def ids(self) -> list[str]:
        """Of its rows."""
        return self.table(["id"])["id"].to_pylist() if self.rows else []
