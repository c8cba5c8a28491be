"""Parquet files that hold encoded images, as plain bytes or in Hugging Face's `{bytes, path}` struct, or paths."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError, first_line, scrubbed
from patchline.io.files import File, raise_if_machine_fault, unreadable
from patchline.io.retries import UnavailableError
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import (
    Listed,
    Shard,
    Source,
    hint_at_videos,
    pick_column,
    warn_of_another_image_column,
)
from patchline.loaders.sources.bulk import build_metadata, build_samples
from patchline.loaders.sources.lists import listed_file, listed_mask
from patchline.loaders.sources.media import KINDS, Kinds
from patchline.loaders.sources.parquet_rows import RowReader, carried_values, plan_stretches, python_values
from patchline.loaders.sources.read_ahead import BackgroundRead, Chunk, Chunks, Read, read_ahead
from patchline.loaders.sources.several import (
    convert_lists,
    is_list_type,
    pick_list_column,
    sample_of_several,
    warn_of_unread_lists,
)

_MAX_CHUNK_ROWS = 4096
_SMALL_VALUE_BYTES = 4096
_PEEKED_ROWS = 16


def open_parquet(name: str, file: File, options: SourceConfig) -> Source:
    """Read a Parquet file's footer. A file without a readable one is a single reject."""
    try:
        with file.open() as stream:
            table = pq.ParquetFile(stream)
            schema = table.schema_arrow
            footer = table.metadata
    except UnavailableError as error:
        return Listed(name, [Reject(name, unreadable(error))])
    except Exception as error:
        raise_if_machine_fault(error)
        return Listed(
            name, [Reject(name, f"damaged: the Parquet footer is unreadable ({scrubbed(first_line(error))})")]
        )
    return ParquetShard(name, file, schema, footer, options)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def _holds_no_images(file: File, footer: Any, column: str, kinds: Kinds) -> bool:
    """Whether a binary column's values are small and mostly start as no image does, as hashes are."""
    try:
        group = footer.row_group(0)
        stored = next(x for x in map(group.column, range(group.num_columns)) if x.path_in_schema == column)
        if column.lower() in kinds.columns or stored.total_uncompressed_size > _SMALL_VALUE_BYTES * group.num_rows:
            return False
        with file.open() as stream:
            table = pq.ParquetFile(stream, metadata=footer, buffer_size=2**16, pre_buffer=False)
            rows = next(table.iter_batches(_PEEKED_ROWS, [0], [column], use_threads=False))
    except (StopIteration, IndexError, pa.ArrowInvalid):  # It is a struct, or has no rows to tell by.
        return False
    except OSError as error:  # Reading the rows reports the damage.
        raise_if_machine_fault(error)
        return False
    values = list(filter(None, rows[0].to_pylist()))
    return 4 * sum(kinds.sniff(value) is not None for value in values) < len(values)


def _pick_images(name: str, file: File, schema: Any, footer: Any, options: SourceConfig) -> str:
    """The column that holds the inputs, or their paths."""
    kinds = KINDS[options.media]
    columns = [column for column in schema if column.name != options.mask_column]
    binary = [column.name for column in columns if _holds_bytes(column.type)]
    texts = [column.name for column in columns if column.type in (pa.string(), pa.large_string())]
    if binary and not options.image_column and pick_column(name, texts, None, kinds.path_columns, "image_column"):
        binary = [] if all(_holds_no_images(file, footer, column, kinds) for column in binary) else binary
    usual = kinds.columns if binary else kinds.path_columns
    stated = options.image_column or (binary[0] if len(binary) == 1 else None)
    image = pick_column(name, schema.names, stated, usual, "image_column")
    lists = [column.name for column in columns if is_list_type(column.type) and _holds_bytes(column.type.value_type)]
    if image is None and not binary:
        image = pick_list_column(schema.names, lists, kinds)
    if image is None:
        raise PatchlineError(
            f"{name}: which of {binary or lists or schema.names} holds the {kinds.noun}? Set source.image_column"
            + hint_at_videos(schema.names, kinds)
        )
    if binary and not options.image_column:
        warn_of_another_image_column(schema.names, image, kinds)
    elif not options.image_column:
        warn_of_unread_lists(lists, image)
    return image


class ParquetShard(Shard):
    """A Parquet file of images. Without an id column, an image's id is `file name/row number`."""

    def __init__(self, name: str, file: File, schema: Any, footer: Any, options: SourceConfig) -> None:
        super().__init__(name, file, footer.num_rows)
        self._image = image = _pick_images(name, file, schema, footer, options)
        self._mask = options.mask_column
        self._id = pick_column(name, schema.names, options.id_column, ("id",), "id_column")
        self.prefixes_ids = self._id is None
        self.has_own_ids = self._id is not None
        self.own_id_prefix = ""  # set if another file states some of the same ids
        self.column_types = {column.name: column.type for column in schema if column.name not in (image, self._id)}
        self._stretches = plan_stretches(footer)

    def __iter__(self) -> Iterator[Sample | Reject]:
        return self.slice(0, None)

    def ids(self) -> list[str]:
        """Read only the column of ids. If that is damaged, the rows are read, which names the lost ones."""
        stated: list[Any] = [None] * (self.count or 0)
        if self._id is not None:
            try:
                with self.file.open() as stream:
                    stated = pq.ParquetFile(stream).read([self._id])[0].to_pylist()
            except (OSError, pa.ArrowException) as error:
                raise_if_machine_fault(error)
                return super().ids()
        prefix = self.own_id_prefix
        return [self._row_id(row) if id_ in (None, "") else f"{prefix}{id_}" for row, id_ in enumerate(stated)]

    def _row_id(self, row: int) -> str:
        """The id of a row that states none. It must differ from every stated id with the file's name before it."""
        return f"{self.name}#{row}" if self.own_id_prefix else f"{self.name}/{row}"

    def slice(self, start: int, stop: int | None) -> Iterator[Sample | Reject]:
        return read_ahead(self._reads(RowReader(self.file, is_one_of_many=stop is not None), start, stop))

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        """One read for each stretch of row groups. No filler is needed, since a missing row is a reject already."""
        return self._reads(RowReader(self.file), start, stop)

    def _reads(self, reader: RowReader, start: int, stop: int | None) -> Iterator[Read]:
        for stretch in self._stretches:
            first = max(start, stretch.start)
            end = stretch.stop if stop is None else min(stop, stretch.stop)
            if first < end:
                yield BackgroundRead(self._chunks(reader, first, end, stretch.chunk_bytes), stretch.chunk_bytes)

    def _chunks(self, reader: RowReader, start: int, stop: int, chunk_bytes: int) -> Chunks:
        chunk: Chunk = []
        size = 0
        for items, batch_bytes in self._batches(reader, start, stop):
            raise_if_stopped()
            chunk += items
            size += batch_bytes
            if size > chunk_bytes or len(chunk) >= _MAX_CHUNK_ROWS:
                yield chunk
                chunk = []
                size = 0
        return chunk

    def _batches(self, reader: RowReader, start: int, stop: int) -> Iterator[tuple[Chunk, int]]:
        """Exactly one item for each row, in batches with their sizes. A failure costs the rest of its row group."""
        done = start
        is_retry = False
        while done < stop:
            end = stop
            try:
                end = min(reader.end_of_group(done), stop)
                for rows in reader.batches(done, end, small=is_retry):
                    yield self._samples(rows, done), rows.get_total_buffer_size()
                    done += len(rows)
            except PatchlineError:  # A row names a URL that cannot be opened, which is no damage.
                raise
            except Exception as error:
                raise_if_machine_fault(error)
                is_unavailable = isinstance(error, UnavailableError)
                if not (is_retry or is_unavailable):  # Small batches may still save the rows before the damage.
                    is_retry = True
                    continue
                reason = f"damaged: this part of the Parquet file is unreadable ({scrubbed(first_line(error))})"
                reason = unreadable(error) if is_unavailable else reason
                yield [Reject(self._row_id(number), reason) for number in range(done, end)], 0
            done = end
            is_retry = False

    def _samples(self, rows: Any, first: int) -> Chunk:
        """Turn a record batch that starts at row `first` into samples, column by column."""
        arrays = dict(zip(rows.schema.names, rows.columns, strict=True))
        columns = {name: carried_values(arrays[name]) for name in self.column_types}
        if self._mask in columns:
            columns[self._mask] = [listed_mask(self.file, cell) for cell in columns[self._mask]]
        images, paths = _images_and_paths(arrays[self._image])
        if paths is not None:
            columns[f"{self._image}_path" if "path" in columns else "path"] = paths
        metadata = build_metadata(len(images), columns.items())

        numbered = map(f"{self.name}/".__add__, map(str, itertools.count(first)))
        stated_ids = list(itertools.islice(numbered, len(rows))) if self._id is None else arrays[self._id].to_pylist()
        ids = list(map(self.own_id_prefix.__add__, map(str, stated_ids)))
        items = build_samples(ids, images, metadata)
        for row, (stated_id, image) in enumerate(zip(stated_ids, images, strict=True)):
            if stated_id is None or stated_id == "":
                items[row] = Reject(self._row_id(first + row), f"empty: the row has no {self._id}")
            elif isinstance(image, bytes):
                continue
            elif isinstance(image, list):
                items[row] = sample_of_several(ids[row], list(map(self._element, image)), metadata[row])
            elif isinstance(image, str) and image:
                items[row] = Sample(ids[row], listed_file(self.file, image), metadata[row])
            else:
                items[row] = Reject(ids[row], f"empty: the row's {self._image} holds neither bytes nor a path")
        return items

    def _element(self, image: Any) -> bytes | File | str | None:
        """One image of a row's list, or None if it is neither bytes nor a path."""
        if isinstance(image, str) and image:
            return listed_file(self.file, image)
        return image if isinstance(image, bytes) else None


def _images_and_paths(column: Any) -> tuple[list[Any], list[Any] | None]:
    """Each row's bytes, its path or a list of those, and the `path` field if the column is a struct that has one."""
    if is_list_type(column.type):
        return convert_lists(column, lambda elements: _images_and_paths(elements)[0]), None
    if isinstance(column, pa.ExtensionArray) and pa.types.is_struct(column.storage.type):
        column = column.storage
    if not pa.types.is_struct(column.type):
        return python_values(column), None
    fields = {field.name: values for field, values in zip(column.type, column.flatten(), strict=True)}
    images = python_values(fields["bytes"]) if "bytes" in fields else [None] * len(column)
    if "path" not in fields:
        return images, None
    paths = fields["path"].to_pylist()
    return [path if image is None else image for image, path in zip(images, paths, strict=True)], paths
