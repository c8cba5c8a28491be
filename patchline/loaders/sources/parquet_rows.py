"""Read ranges of a Parquet file's rows from several threads, with little time under the interpreter lock."""

import bisect
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.io.files import File, local_path
from patchline.loaders.probe import compiled

_BATCH_ROWS = 64
_SHORT_GROUP_ROWS = 128
# Small row groups are joined into stretches of at least this many bytes or rows, to share the cost of opening the file.
_STRETCH_BYTES, _STRETCH_ROWS = 2**22, 1024
_CHUNK_BYTES = 2**24
_LARGEST_WHOLE_STRETCH = 2**26  # A larger one is streamed in chunks of _CHUNK_BYTES.
# With a buffer, Arrow reads a column page by page and not whole. Each refill of a remote file's is a request.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**16, 2**24
_OFFSET_WIDTHS = {pa.binary(): 4, pa.large_binary(): 8}
_TOO_FEW_ROWS = "the row group has fewer rows than the footer states"


class Stretch(NamedTuple):
    """The rows of one or more whole row groups, which one thread reads."""

    start: int
    stop: int
    chunk_bytes: int  # how much of it may be read ahead


def plan_stretches(footer: Any) -> list[Stretch]:
    """Divide all of a file's rows into stretches."""
    stretches = []
    start = stop = size = 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        stop = min(stop + max(group.num_rows, 0), footer.num_rows)
        size += group.total_byte_size
        if size >= _STRETCH_BYTES or stop - start >= _STRETCH_ROWS:
            is_whole = size <= _LARGEST_WHOLE_STRETCH
            # Arrow's buffers are somewhat larger than the stored columns.
            stretches.append(Stretch(start, stop, max(size * 5 // 4, _CHUNK_BYTES) if is_whole else _CHUNK_BYTES))
            start = stop
            size = 0
    if start < footer.num_rows:
        stretches.append(Stretch(start, footer.num_rows, _CHUNK_BYTES))
    return stretches


class _Cursor(NamedTuple):
    """A place inside a row group, from which reading can go on."""

    at: int  # the next row of `held`, or else of `batches`
    batches: Iterator[Any]
    held: tuple[Any, ...] = ()


# Arrow can only read a row group from its start, so the latest read that stopped inside one is kept for the next range.
# It belongs to the process and not to a shard, since a Ray worker gets a new copy of the shard with each task.
_paused: dict[tuple[int, str, str], _Cursor] = {}


class RowReader:
    """One pass over a Parquet file. Its threads share the footer, and each opens the file for itself.

    If it `is_one_of_many` ranges, it goes on where the range before it stopped, and leaves its own place for the next.
    """

    def __init__(self, file: File, *, is_one_of_many: bool = False) -> None:
        self._key = (os.getpid(), file.location, file.stamp()) if is_one_of_many else None
        self._resumed = _paused.pop(self._key, None) if self._key else None
        self._file = file
        self._lock = threading.Lock()
        self._footer: Any = None
        self._group_starts: list[int] = []  # ends with the number of rows

    def end_of_group(self, row: int) -> int:
        """The row after the last of the row group that holds `row`."""
        group = self._group_of(row)
        return self._group_starts[group + 1]

    def batches(self, start: int, stop: int, *, small: bool) -> Iterator[Any]:
        """Yield rows `start` to `stop`, which are in one row group, as record batches.

        Unless `small` is set, a short row group is a single batch, which saves calls into Arrow.
        """
        group = self._group_of(start)
        first, last = self._group_starts[group : group + 2]
        is_short = last - first <= _SHORT_GROUP_ROWS and self._footer.row_group(group).total_byte_size <= _CHUNK_BYTES
        with self._lock:
            cursor = self._resumed
            if cursor is not None and first <= cursor.at <= start and not small:
                self._resumed = None
            else:
                batch_rows = _SHORT_GROUP_ROWS if is_short and not small else _BATCH_ROWS
                cursor = _Cursor(first, _read_group(self._file, self._footer, group, batch_rows))
        at = cursor.at
        for rows in itertools.chain(cursor.held, cursor.batches):
            end = at + len(rows)
            if start <= at and end <= stop:
                yield rows
            elif start < end:
                yield rows[max(start - at, 0) : stop - at]
            if end >= stop:
                if self._key is not None and stop < last:
                    _paused.clear()
                    _paused[self._key] = _Cursor(at, cursor.batches, (rows,))
                return
            at = end
        raise EOFError(_TOO_FEW_ROWS)

    def _group_of(self, row: int) -> int:
        with self._lock:
            if self._footer is None:
                with _open(self._file) as stream:
                    footer = pq.read_metadata(stream)
                sizes = (max(footer.row_group(group).num_rows, 0) for group in range(footer.num_row_groups))
                self._group_starts = list(itertools.accumulate(sizes, initial=0))
                self._footer = footer
        if row >= self._group_starts[-1]:
            raise EOFError(_TOO_FEW_ROWS)
        return bisect.bisect_right(self._group_starts, row) - 1


def _open(file: File) -> Any:
    """Arrow reads its own kind of file without the interpreter lock, and a Python file with it."""
    path = local_path(file)
    return file.open() if path is None else pa.OSFile(os.fsencode(path))


def _read_group(file: File, footer: Any, group: int, batch_rows: int) -> Iterator[Any]:
    with _open(file) as stream:
        table = pq.ParquetFile(
            stream,
            metadata=footer,
            buffer_size=_REMOTE_BUFFER_BYTES if file.remote else _LOCAL_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        yield from table.iter_batches(batch_rows, [group], use_threads=False)


def carried_values(array: Any) -> list[Any]:
    """`array.to_pylist()`, but a date or time that Python's own types cannot hold stays an Arrow scalar."""
    kind = str(array.type)
    if not any(word in kind for word in ("time", "date", "duration")):
        return array.to_pylist()
    if "time64[ns]" not in kind:  # Arrow cuts a time of day without an error.
        with contextlib.suppress(ValueError, OverflowError):
            return array.to_pylist()
    return list(map(_exact_value, array))


def _exact_value(scalar: Any) -> Any:
    with contextlib.suppress(ValueError, OverflowError):
        if pa.scalar(value := scalar.as_py(), scalar.type).equals(scalar):
            return value
    return scalar


def python_values(array: Any) -> list[Any]:
    """`array.to_pylist()`, with binary values copied outside the interpreter lock."""
    width = _OFFSET_WIDTHS.get(array.type) if type(array.type) is pa.DataType else None
    if width is None or compiled.extension is None or not len(array):
        return array.to_pylist()
    _, offsets, data = array.buffers()
    own_offsets = memoryview(offsets)[array.offset * width : (array.offset + len(array) + 1) * width]
    values = compiled.extension.split_bytes(data or b"", own_offsets, width)
    if array.null_count:
        return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values
