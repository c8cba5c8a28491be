"""Tables that are in memory or mapped into it: Arrow tables, data frames, and the rows of a `datasets.Dataset`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError
from patchline.io.locations import within
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Listed, hint_at_videos, pick_column, warn_of_another_image_column
from patchline.loaders.sources.bulk import build_metadata, build_objects, build_samples
from patchline.loaders.sources.in_memory import is_in_memory
from patchline.loaders.sources.media import KINDS, Kinds
from patchline.loaders.sources.members import MemoryRange, StampedPath
from patchline.loaders.sources.parquet_rows import carried_values
from patchline.loaders.sources.several import (
    convert_lists,
    is_list_type,
    pick_list_column,
    sample_of_several,
    warn_of_unread_lists,
)
from patchline.loaders.sources.streams import as_item

_PEEKED_ROWS = 16
_HEAVY_BYTES = 1024  # A column with more than this in a row is left in the table until a batch needs it.
_OFFSET_TYPES = {pa.binary(): np.int32, pa.large_binary(): np.int64}


class MappedFile(NamedTuple):
    """A file whose memory an Arrow table's buffers may lie in."""

    file: StampedPath
    buffer: Any


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """`isinstance` for a class of an optional package, which is imported already wherever it has an instance."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def is_frame(value: Any) -> bool:
    """Whether it is a table of Arrow's, of pandas' or of another library that exports to Arrow. A column is not."""
    has_arrow_columns = hasattr(type(value), "__arrow_c_stream__") and hasattr(type(value), "columns")
    return has_arrow_columns or is_instance(value, "pandas", "DataFrame")


def open_frame(frame: Any, options: SourceConfig) -> Listed:
    name = f"the {type(frame).__name__}"
    if not is_instance(frame, "pandas", "DataFrame"):
        return open_table(name, pa.table(frame), options)
    series = [(level, frame.index.get_level_values(level)) for level in frame.index.names if level is not None]
    series = [(level, values) for level, values in series if level not in frame.columns] + list(frame.items())
    _check_names(name, [str(column) for column, _ in series])
    return _open_columns(name, {str(column): _from_pandas(values) for column, values in series}, options)


def _from_pandas(series: Any) -> Any:
    """An Arrow column, or a list where the values are Python's objects already. A missing value is None."""
    if series.dtype != object:
        try:
            column = pa.array(series, from_pandas=True)
            return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
        except (pa.ArrowException, TypeError):
            pass
    return [None if is_missing else value for value, is_missing in zip(series, series.isna(), strict=True)]


def open_table(
    name: str,
    table: Any,
    options: SourceConfig,
    *,
    rows: np.ndarray | None = None,
    id_prefix: str = "",
    files: Sequence[MappedFile] = (),
) -> Listed:
    """List an Arrow table, or its `rows`. Without an id column, an image's id is `id_prefix` and its position."""
    _check_names(name, table.column_names)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return _open_columns(name, columns, options, rows, id_prefix, files)


def _check_names(name: str, columns: list[str]) -> None:
    if repeated := sorted({column for column in columns if columns.count(column) > 1}):
        raise PatchlineError(f"{name} has the columns {repeated} twice: rename one of each")


def pick_image_and_id(name: str, first_rows: Mapping[str, list[Any]], options: SourceConfig) -> tuple[str, str | None]:
    """The columns of images and of ids. Arrays may be masks or features, so only a column's name makes them images."""
    kinds = KINDS[options.media]
    others = {column: values for column, values in first_rows.items() if column != options.mask_column}
    found = [column for column, values in others.items() if any(_is_surely_an_input(x, kinds) for x in values)]
    named = pick_column(name, first_rows, None, kinds.columns, "image_column")
    if named is not None and any(map(is_in_memory, first_rows[named])):
        found = [named]
    stated = options.image_column or (found[0] if len(found) == 1 else None)
    usual = kinds.columns if found else (*kinds.columns, *kinds.path_columns)
    image = pick_column(name, first_rows, stated, usual, "image_column")
    if not (found or options.image_column):
        found = [column for column, values in others.items() if any(_holds_inputs(x, kinds) for x in values)]
        image = image or pick_list_column(first_rows, found, kinds)
        warn_of_unread_lists(found, image)
    if image is None:
        raise PatchlineError(
            f"{name}: which of {found or list(first_rows)} holds the {kinds.noun}? Set source.image_column"
            + hint_at_videos(first_rows, kinds)
        )
    if not options.image_column:
        warn_of_another_image_column(first_rows, image, kinds)
    return image, pick_column(name, first_rows, options.id_column, ("id",), "id_column")


def _is_surely_an_input(value: Any, kinds: Kinds) -> bool:
    if isinstance(value, bytes):
        return kinds.sniff(value) is not None
    return (kinds.takes_images and isinstance(value, Image.Image)) or (isinstance(value, dict) and "bytes" in value)


def _holds_inputs(cell: Any, kinds: Kinds) -> bool:
    return _is_list(cell) and any(_is_surely_an_input(element, kinds) for element in cell[:1])


def _is_list(cell: Any) -> bool:
    """pandas holds a list of Arrow's as an array of objects."""
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim == 1)


def rooted_mask(cell: Any, root: str | None) -> Any:
    """A cell of a column of masks, with its path made to start at `root`, as an image's does."""
    written = cell.get("path") if isinstance(cell, dict) and cell.get("bytes") is None else cell
    return within(root, os.path.expanduser(written)) if isinstance(written, str | os.PathLike) and written else cell


def row_as_item(id_: str, cell: Any, metadata: Mapping[str, Any], root: str | None) -> Sample | Reject:
    """The sample of one row, whose cell holds an image or a list of them."""
    if _is_list(cell):
        return sample_of_several(id_, [_image_in(element, root) for element in cell], metadata)
    if (image := _image_in(cell, root)) is None:
        return Reject(id_, "empty: the row has neither an image nor a path")
    return Sample(id_, image, metadata)


def _image_in(cell: Any, root: str | None) -> Any:
    """A cell's image, which is any that a list may have, or Hugging Face's `{bytes, path}`. None if it has none."""
    if isinstance(cell, dict) and not cell.keys().isdisjoint(("bytes", "path")):
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if isinstance(cell, str) and not cell:
        return None
    return within(root, os.path.expanduser(cell)) if isinstance(cell, str | os.PathLike) else cell


def _open_columns(
    name: str,
    columns: dict[str, Any],
    options: SourceConfig,
    rows: np.ndarray | None = None,
    id_prefix: str = "",
    files: Sequence[MappedFile] = (),
) -> Listed:
    """List a table's rows, as `open_table` does. Each of its columns is an Arrow chunked array or a list."""
    if not (len(next(iter(columns.values()), ())) if rows is None else len(rows)):
        raise PatchlineError(f"{name} has no rows: check the filter that made it")
    first_rows = {key: _values(column[:_PEEKED_ROWS], None, carried_values) for key, column in columns.items()}
    image, id_column = pick_image_and_id(name, first_rows, options)
    images = _values(columns[image], rows, lambda array: _images(array, files))
    carried = {key: column for key, column in columns.items() if key not in (image, id_column)}
    kind = getattr(columns[image], "type", pa.null())
    if pa.types.is_struct(kind) and (field := kind.get_field_index("path")) >= 0:
        carried[f"{image}_path" if "path" in carried else "path"] = columns[image].flatten()[field]

    numbered = list(map(id_prefix.__add__, map(str, range(len(images)))))
    stated_ids = numbered if id_column is None else _values(columns[id_column], rows, carried_values)
    ids = list(map(str, stated_ids))
    metadata = _metadata(carried, rows, len(images))
    if (mask := options.mask_column) in carried:
        for light in (row if isinstance(row, dict) else row.light for row in metadata):
            light[mask] = rooted_mask(light[mask], options.root)
    items = build_samples(ids, images, metadata)
    for row, (stated_id, cell) in enumerate(zip(stated_ids, images, strict=True)):
        if stated_id is None or not ids[row]:
            items[row] = Reject(f"{id_prefix or 'row '}{row}", f"empty: the row has no {id_column}")
        elif type(cell) is not MemoryRange:
            items[row] = as_item(row_as_item(ids[row], cell, metadata[row], options.root), row)
    source = Listed(name, items)
    source.has_own_ids = id_column is not None
    source.column_types = {key: _plain_type(x.type) for key, x in carried.items() if not isinstance(x, list)}
    return source


def _plain_type(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _values(column: Any, rows: np.ndarray | None, convert: Callable[[Any], list[Any]]) -> list[Any]:
    """A column's values, or those of `rows`. Arrow's own `take` would copy the images."""
    if isinstance(column, list):
        return column
    if rows is None:
        return [value for array in column.chunks if len(array) for value in convert(array)]
    starts = np.cumsum([0, *map(len, column.chunks)])
    numbers = starts.searchsorted(rows, "right") - 1
    converted = {number: convert(column.chunk(number)) for number in set(numbers.tolist())}
    places = zip(numbers.tolist(), (rows - starts[numbers]).tolist(), strict=True)
    return [converted[number][at] for number, at in places]


def _images(array: Any, files: Sequence[MappedFile]) -> list[Any]:
    """Each row's image. Encoded ones stay where they are, and not a byte of them is read."""
    if is_list_type(array.type):
        return convert_lists(array, lambda elements: _images(elements, files) if len(elements) else [])
    if pa.types.is_struct(array.type) and array.type.get_field_index("bytes") >= 0:
        fields = dict(zip(array.type.names, array.flatten(), strict=True))
        images = _images(fields["bytes"], files)
        if fields["bytes"].null_count and "path" in fields:
            return [path if x is None else x for x, path in zip(images, fields["path"].to_pylist(), strict=True)]
        return images
    if type(array.type) is not pa.DataType or array.type not in _OFFSET_TYPES:
        return array.to_pylist()
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, _OFFSET_TYPES[array.type], array.offset + len(array) + 1)[array.offset :]
    data = data or pa.py_buffer(b"")
    holders = (mapped for mapped in files if 0 <= data.address - mapped.buffer.address < mapped.buffer.size)
    file, buffer = next(holders, (None, data))
    starts = offsets[:-1].astype(np.int64) + (data.address - buffer.address)
    memory = [memoryview(buffer)] * len(array)
    ranges = list(zip(memory, starts.tolist(), np.diff(offsets).tolist(), strict=True))
    members = build_objects(MemoryRange, len(array), archive=[file] * len(array), range=ranges)
    if array.null_count:
        return [x if is_valid else None for x, is_valid in zip(members, array.is_valid().to_pylist(), strict=True)]
    return members


def _metadata(columns: dict[str, Any], rows: np.ndarray | None, count: int) -> list[Any]:
    heavy = {key: x for key, x in columns.items() if not isinstance(x, list) and x.nbytes > _HEAVY_BYTES * len(x)}
    values = ([None] * count if key in heavy else _values(x, rows, carried_values) for key, x in columns.items())
    metadata = build_metadata(count, zip(columns, values, strict=True))
    if not heavy:
        return metadata
    numbers = range(count) if rows is None else rows.tolist()
    return [_LazyRow(light, heavy, number) for light, number in zip(metadata, numbers, strict=True)]


class _LazyRow(Mapping[str, Any]):
    """A row's metadata. Heavy columns, such as masks, may be larger than memory, so they are read on demand."""

    __slots__ = ("_heavy", "_row", "light")

    def __init__(self, light: dict[str, Any], heavy: dict[str, Any], row: int) -> None:
        self.light = light  # It has the heavy columns' keys too.
        self._heavy = heavy
        self._row = row

    def __getitem__(self, key: str) -> Any:
        return carried_values(self._heavy[key].slice(self._row, 1))[0] if key in self._heavy else self.light[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.light)

    def __len__(self) -> int:
        return len(self.light)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
