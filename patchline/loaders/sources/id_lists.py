"""Read the ids that `include` and `exclude` name: from a collection, a table, a file or an output."""

import json
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow.parquet as pq

from patchline.errors import PatchlineError, first_line, scrubbed
from patchline.io.files import File, raise_if_machine_fault
from patchline.io.locations import locate
from patchline.loaders.sample import as_id
from patchline.loaders.sources import tables
from patchline.loaders.sources.base import plain_name
from patchline.loaders.sources.frames import is_instance
from patchline.loaders.sources.listing import is_pattern, list_folder, list_pattern
from patchline.text import decode_text, without_secrets

IdSpec = str | os.PathLike[str] | Iterable[str | int]

_MANIFEST = "_manifest.json"


def read_ids(spec: IdSpec, key: str, id_column: str | None = None) -> frozenset[str]:
    """The ids that the setting `key` names. A text is a path, and never itself an id."""
    if not isinstance(spec, str | os.PathLike):
        return frozenset(_as_ids(_values(spec, key, id_column), key))
    path = os.path.expanduser(spec)
    subject = f"{key} ({without_secrets(path)})"
    file = locate(path)
    if file.is_folder():
        listed = list_folder(path, file).files
        files = [x for name, x in listed.items() if name.lower().endswith(".parquet") and not _is_hidden(name)]
        if not (files or _MANIFEST in listed):
            raise PatchlineError(f"{subject} holds no Parquet files: give an output of embed, or a file of ids")
        ids = frozenset(id_ for part in files for id_ in _ids_in(part, key, id_column))
        if _MANIFEST in listed:
            _warn_if_incomplete(subject, listed[_MANIFEST], len(ids))
        return ids
    if file.exists():
        return frozenset(_ids_in(file, key, id_column))
    if is_pattern(path):
        return frozenset(id_ for x in list_pattern(path, None).files.values() for id_ in _ids_in(x, key, id_column))
    raise PatchlineError(f"{subject} does not exist: give a file of ids or an output. To give one id, put it in a list")


def _is_hidden(name: str) -> bool:
    """Whether Parquet readers pass over a file, as they do an output's `_rejects/` and `_plans/`."""
    return any(part.startswith(("_", ".")) for part in name.split("/"))


def _warn_if_incomplete(subject: str, file: File, found: int) -> None:
    try:
        manifest = json.loads(file.read(2**30))
        is_complete = manifest["finished"] and manifest["counts"]["embedded"] <= found
    except (ValueError, KeyError, TypeError, RecursionError):  # Another program wrote this manifest.
        return
    if not is_complete:
        warnings.warn(
            f"{subject} is an output that is unfinished or lacks a part, so it names only {found:,} ids: "
            "run its job again",
            stacklevel=1,
        )


def _ids_in(file: File, key: str, id_column: str | None) -> list[str]:
    name = without_secrets(file.location)
    subject = f"{key} ({name})"
    extension = name.rpartition(".")[2].lower()
    try:
        with file.open() as stream:
            if extension == "parquet":
                table = pq.ParquetFile(stream)
                column = _column_of_ids(table.schema_arrow.names, subject, id_column)
                return _as_ids(table.read([column])[0].to_pylist(), subject)
            text = decode_text(name, stream.read())
        return _as_ids(_parse(text, extension, subject, id_column), subject)
    except PatchlineError:
        raise
    except Exception as error:
        raise_if_machine_fault(error)
        raise PatchlineError(
            f"{subject} cannot be read ({scrubbed(first_line(error))}): check your access, or save it again"
        ) from error


def _parse(text: str, extension: str, subject: str, id_column: str | None) -> Iterable[Any]:
    """The values in a text file. Unless its extension names a format, each line is one, without trailing spaces."""
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    if not lines:
        warnings.warn(f"{subject} is an empty file, so it names no ids: check the step that wrote it", stacklevel=1)
        return []
    if extension == "json":
        return _values(json.loads(text), subject, id_column)
    if extension in ("jsonl", "ndjson"):
        rows = tables.read_json_lines(subject, text)
    elif extension in ("csv", "tsv"):
        names = {"id", plain_name(id_column or "id")}
        under_header = tables.read_delimited(subject, text, lambda cell: plain_name(cell) in names, lambda cell: True)
        if under_header is None:
            if any(mark in lines[0] for mark in ",;\t|"):
                raise PatchlineError(f"{subject} starts with {lines[0][:120]!r}: name its column of ids `id`")
            return [line.strip('"') for line in lines]
        rows = under_header
    else:
        return lines
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    column = _column_of_ids(columns or ["id"], subject, id_column)
    return [row.get(column) for _, row in rows]


def _column_of_ids(columns: Sequence[Any], subject: str, id_column: str | None) -> Any:
    """The column `id`, or else the one that holds the source's ids, or else the only one."""
    for wanted in ("id", id_column):
        for column in sorted(columns, key=lambda column: column != wanted):
            if wanted and str(column).lower() == wanted.lower():
                return column
    if len(columns) != 1:
        raise PatchlineError(f"{subject} has the columns {list(columns)}: name the one with the ids `id`")
    return columns[0]


def _values(collection: Any, subject: str, id_column: str | None) -> Iterable[Any]:
    """The values of a collection, of a column, or of a table's column of ids, whichever library made it."""
    if is_instance(collection, "pandas", "DataFrame"):  # Its ids may be its index, as after `set_index("id")`.
        levels = [name for name in collection.index.names if name is not None and name not in collection.columns]
        if any(str(name).lower() in ("id", (id_column or "id").lower()) for name in levels):
            collection = collection.reset_index(levels)
    columns = getattr(collection, "column_names", getattr(collection, "columns", None))
    if columns is not None:
        collection = collection[_column_of_ids(list(columns), subject, id_column)]
    for method in ("to_pylist", "tolist", "fetchall"):  # Arrow; numpy and pandas; DuckDB and database cursors
        if hasattr(collection, method):
            collection = getattr(collection, method)()
            break
    if isinstance(collection, str | bytes | Mapping) or not isinstance(collection, Iterable):
        raise PatchlineError(f"{subject} is a {type(collection).__name__}: give a list of ids, or a file of them")
    return collection


def _as_ids(values: Iterable[Any], subject: str) -> list[str]:
    """Spell each value as an output does. A whole number is its digits, and a query's row of one value is that."""
    ids = []
    for number, entry in enumerate(values, 1):
        value = entry[0] if isinstance(entry, tuple | list) and len(entry) == 1 else entry
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str | numbers.Integral) or isinstance(value, bool):
            raise PatchlineError(
                f"entry {number:,} of {subject} is {entry!r:.80}, but an id is a text or a whole number: "
                "give only the ids, as the column `id` of an output has them"
            )
        ids.append(as_id(str(value)))
    return ids
