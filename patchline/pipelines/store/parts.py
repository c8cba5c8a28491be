"""A part: some of a unit's rows, with their rejects in its footer, so that one atomic write commits both."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.errors import BadImageError, PatchlineError, first_line
from patchline.io.files import File
from patchline.loaders.sample import Reject

T = TypeVar("T")

_NAME = re.compile(r"part-([0-9]{6,})-([0-9]{4,})\.parquet")
_FOOTER_KEY = b"patchline"
_BEFORE_CHECKSUM = b'"crc32": "'
_CHECKSUM_DIGITS = 8
_MAX_BYTES = 2**40
_UNPARSABLE = (OSError, KeyError, TypeError, ValueError, pa.ArrowException)
_REDO = "run its job again with --refresh, or delete it and run the job again"


class DamagedPartError(PatchlineError):
    """A part's bytes could be read, and are not those that were written."""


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
    footer = {"rejects": reasons, "is_last": is_last, "skipped": skipped, "crc32": "0" * _CHECKSUM_DIGITS}
    before, after = _around_checksum(to_parquet(table, footer))
    return b"".join((before, _checksum(before, after).encode(), after))


def _around_checksum(data: bytes) -> tuple[memoryview, memoryview]:
    """Cut the checksum's digits out of a part. It covers all other bytes, also those that Parquet's own would not."""
    at = data.rindex(_BEFORE_CHECKSUM) + len(_BEFORE_CHECKSUM)
    return memoryview(data)[:at], memoryview(data)[at + _CHECKSUM_DIGITS :]


def _checksum(before: memoryview, after: memoryview) -> str:
    return f"{zlib.crc32(after, zlib.crc32(before)):0{_CHECKSUM_DIGITS}x}"


def footer_of(parquet: Any) -> dict[str, Any]:
    footer: dict[str, Any] = json.loads((parquet.metadata.metadata or {})[_FOOTER_KEY])
    return footer


def read_verified(file: File, read: Callable[[Any], T]) -> T:
    """Fetch a whole part, compare it with its checksum if it has one, and apply `read` to it.

    Fetching comes first and alone, so that a fault of the disk or the network is never taken for damage.
    """
    try:
        data = file.read(_MAX_BYTES)
    except BadImageError as error:
        raise PatchlineError(f"{file.location}: {error}. Check your access") from error
    try:
        parquet = pq.ParquetFile(pa.BufferReader(data))
        stored = footer_of(parquet).get("crc32")
        if stored is not None and stored != _checksum(*_around_checksum(data)):
            raise ValueError("its checksum does not match")
        return read(parquet)
    except MemoryError:
        raise  # Arrow's is an ArrowException too, but says nothing about the file.
    except _UNPARSABLE as error:
        raise DamagedPartError(f"{file.location} is damaged ({first_line(error)}): {_REDO}") from error


def read_parquet(file: File, read: Callable[[Any], T], way_out: str = _REDO) -> T:
    """Apply `read` to one version of a file. A remote file is read again if a run replaced it between two ranges."""
    while True:
        stamp = file.stamp()
        failure = None
        try:
            with file.open() as stream:
                result = read(pq.ParquetFile(stream))
        except _UNPARSABLE as error:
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
            footer = footer_of(parquet)
            rejects = [Reject(*pair) for pair in footer["rejects"]]
            schema = parquet.schema_arrow.remove_metadata()
            return cls(file, stamp, parquet.metadata.num_rows, schema, rejects, footer["is_last"], footer["skipped"])

        stamp = file.stamp()
        return read_parquet(file, from_footer)

    def table(self) -> Any:
        """Read all rows. They are verified, so that rewriting a part never gives damage a good checksum."""
        return read_verified(self.file, lambda parquet: parquet.read().replace_schema_metadata())

    def columns(self, names: list[str]) -> Any:
        """Read some columns, without fetching the rest of the file."""
        return read_parquet(self.file, lambda parquet: parquet.read(names))

    def ids(self) -> list[str]:
        """Read the ids of the part's rows."""
        return self.columns(["id"])["id"].to_pylist() if self.rows else []
