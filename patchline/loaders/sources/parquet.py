"""Parquet files that hold encoded images, as plain bytes or in Hugging Face's `{bytes, path}` struct, or paths."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError, first_line
from patchline.io.files import File
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Listed, Shard, Source, pick_column
from patchline.loaders.sources.lists import PATH_COLUMNS, listed_file

_ROWS_AT_ONCE = 64


def open_parquet(name: str, file: File, options: SourceConfig) -> Source:
    try:
        with file.open() as stream:
            footer = pq.ParquetFile(stream)
            schema, rows = footer.schema_arrow, footer.metadata.num_rows
    except Exception as error:
        return Listed(name, [Reject(name, f"damaged: the Parquet footer is unreadable ({first_line(error)})")])
    return _ParquetImages(name, file, schema, rows, options)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


class _ParquetImages(Shard):
    """Without an id column, an image's id is `file name/row number`."""

    def __init__(self, name: str, file: File, schema: Any, rows: int, options: SourceConfig) -> None:
        super().__init__(name, file, rows)
        binary = [column.name for column in schema if _holds_bytes(column.type)]
        usual = (*binary, "image") if len(binary) == 1 else ("image", "img") if binary else PATH_COLUMNS
        stated = options.image_column or (binary[0] if len(binary) == 1 else None)
        image = pick_column(name, schema.names, stated, usual, "image_column")
        if image is None:
            raise PatchlineError(f"{name}: which of {binary or schema.names} holds the images? Set source.image_column")
        self._image, self._id = image, pick_column(name, schema.names, options.id_column, ("id",), "id_column")
        self.column_types = {column.name: column.type for column in schema if column.name not in (image, self._id)}

    def __iter__(self) -> Iterator[Sample | Reject]:
        return self.slice(0, None)

    def slice(self, start: int, stop: int | None) -> Iterator[Sample | Reject]:
        for number, row in enumerate(itertools.islice(self._rows(start), start, stop), start):
            id_ = f"{self.name}/{number}"
            if isinstance(row, Exception):
                yield Reject(id_, f"damaged: this part of the Parquet file is unreadable ({first_line(row)})")
            elif self._id is not None and row[self._id] in (None, ""):
                yield Reject(id_, f"empty: the row has no {self._id}")
            else:
                yield self._sample(id_ if self._id is None else str(row[self._id]), row)

    def _sample(self, id_: str, row: dict[str, Any]) -> Sample | Reject:
        image, metadata = row[self._image], {column: row[column] for column in self.column_types}
        if isinstance(image, dict):
            if "path" in image:
                metadata[f"{self._image}_path" if "path" in metadata else "path"] = image["path"]
            image = image.get("path") if image.get("bytes") is None else image["bytes"]
        if isinstance(image, str) and image:
            return Sample(id_, listed_file(self.file, image), metadata)
        if isinstance(image, bytes):
            return Sample(id_, image, metadata)
        return Reject(id_, f"empty: the row's {self._image} holds neither bytes nor a path")

    def _rows(self, start: int) -> Iterator[dict[str, Any] | Exception]:
        """Exactly `count` entries: each row, or the error that cost it. Row groups before `start` are not read."""
        done = 0
        try:
            with self.file.open() as stream:
                table = pq.ParquetFile(stream, page_checksum_verification=True)
                for group in range(table.num_row_groups):
                    end = done + table.metadata.row_group(group).num_rows
                    failure: Exception = EOFError("the row group has fewer rows than the footer states")
                    try:
                        for rows in (
                            table.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False) if end > start else ()
                        ):
                            yield from rows.to_pylist()
                            done += len(rows)
                    except Exception as error:
                        failure = error
                    yield from [failure] * (end - done)
                    done = end
        except Exception as error:
            yield from [error] * ((self.count or 0) - done)
