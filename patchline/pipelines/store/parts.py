"""A part: some of a unit's rows, with their rejects in its footer, so that one atomic write commits both."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.errors import PatchlineError, first_line
from patchline.io.files import File
from patchline.loaders.sample import Reject

T = TypeVar("T")

_NAME = re.compile(r"part-([0-9]{6,})-([0-9]{4,})\.parquet")
_FOOTER_KEY = b"patchline"


def part_name(unit: int, piece: int) -> str:
    return f"part-{unit:06d}-{piece:04d}.parquet"


def part_numbers(name: str) -> tuple[int, int] | None:
    """Parse a part's name into its unit and its piece. Returns None for any other file."""
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def to_parquet(table: Any, footer: dict[str, Any] | None = None) -> bytes:
    # Features neither repeat nor compress, and trying costs more than the rest of the write.
    others = [name for name in table.column_names if name != "embedding"]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, use_dictionary=others, write_statistics=others) as writer:
        if len(table):  # Some readers fail on an empty row group.
            writer.write_table(table)
        if footer is not None:
            writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer)})
    return bytes(sink.getvalue())


def encode_part(table: Any, rejects: Sequence[Reject], *, is_last: bool, skipped: int) -> bytes:
    reasons = [(reject.id, reject.reason) for reject in rejects]
    return to_parquet(table, {"rejects": reasons, "is_last": is_last, "skipped": skipped})


def read_parquet(file: File, read: Callable[[Any], T], way_out: str = "delete it and run the same command again") -> T:
    """Apply `read` to one version of a file. A remote file is read again if a run replaced it between two ranges."""
    while True:
        stamp = file.stamp()
        failure = None
        try:
            with file.open() as stream:
                result = read(pq.ParquetFile(stream))
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            failure = error
        if file.remote and (file := file.anew()).stamp() != stamp:
            continue
        if failure is None:
            return result
        raise PatchlineError(
            f"{file.location} cannot be read ({first_line(failure)}): check your access or, if it is damaged, {way_out}"
        ) from failure


@dataclass(frozen=True)
class Part:
    """What the footer of one part says."""

    file: File
    stamp: str
    rows: int
    schema: Any
    rejects: list[Reject]
    is_last: bool  # It ends its unit.
    skipped: int  # members of its shard that are not images

    @classmethod
    def read(cls, file: File) -> "Part":
        def from_footer(parquet: Any) -> "Part":
            footer = json.loads((parquet.metadata.metadata or {})[_FOOTER_KEY])
            rejects = [Reject(*pair) for pair in footer["rejects"]]
            schema = parquet.schema_arrow.remove_metadata()
            return cls(file, stamp, parquet.metadata.num_rows, schema, rejects, footer["is_last"], footer["skipped"])

        stamp = file.stamp()
        return read_parquet(file, from_footer)

    def table(self, columns: list[str] | None = None) -> Any:
        return read_parquet(self.file, lambda parquet: parquet.read(columns).replace_schema_metadata())

    def ids(self) -> list[str]:
        """Read the ids of the part's rows."""
        return self.table(["id"])["id"].to_pylist() if self.rows else []
