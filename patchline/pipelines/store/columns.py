"""A source's other columns as Arrow arrays, with one type for each column across all parts."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from patchline.pipelines.store.rows import OWN_COLUMNS

_UNTYPABLE = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)
_ROWS_AT_ONCE = 65536


def column_types(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Find a type for each column that holds all of `rows`, so that every part has it from the start."""
    schemas = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        chunk = rows[start : start + _ROWS_AT_ONCE]
        names = dict.fromkeys(name for row in chunk for name in row if isinstance(name, str))
        schemas.append(pa.schema({name: _array([row.get(name) for row in chunk], None).type for name in names}))
    return {field.name: field.type for field in common_schema(schemas)}


def carried_columns(rows: Sequence[Mapping[str, Any]], types: Mapping[str, Any]) -> dict[str, Any]:
    """Convert metadata to arrays. A name that clashes with an output column, in any case, gets `source_` in front."""
    names = dict.fromkeys(name for row in (types, *rows) for name in row)
    columns = {}
    for name in names:
        stored = str(name)
        while stored.lower() in OWN_COLUMNS or (stored != name and stored in names):
            stored = f"source_{stored}"
        columns[stored] = _array([row.get(name) for row in rows], types.get(name))
    return columns


def _array(values: list[Any], kind: Any) -> Any:
    """Convert values to the type `kind` if they fit. Those that share no type that Parquet can store become text."""
    if kind == pa.string():
        return _as_text(values)
    try:
        array = pa.array(values)
    except _UNTYPABLE:
        array = None
    if kind is not None:
        try:
            return pa.array(values, kind) if array is None or pa.types.is_nested(kind) else array.cast(kind)
        except _UNTYPABLE:
            pass
    return _as_text(values) if array is None or "struct<>" in str(array.type) else array


def _as_text(values: list[Any]) -> Any:
    texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str) for v in values]
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())


def common_schema(schemas: Sequence[Any]) -> Any:
    """Merge the parts' schemas. Readers apply the first part's schema to all, so every part needs every column."""
    fields: dict[str, Any] = {}
    for schema in schemas:
        for field in schema:
            both = [pa.schema([fields.get(field.name, field)]), pa.schema([field])]
            try:
                fields[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
            except _UNTYPABLE:
                fields[field.name] = pa.field(field.name, pa.string())
    return pa.schema(fields.values())


def conform(table: Any, schema: Any) -> Any:
    """Convert a table to `schema`. A column that does not fit becomes text, which is then the common type."""

    def column(field: Any) -> Any:
        if field.name not in table.column_names:
            return pa.nulls(len(table), field.type)
        if table[field.name].type == field.type:
            return table[field.name]
        values = table[field.name].to_pylist()
        with contextlib.suppress(*_UNTYPABLE):
            if field.type != pa.string():
                return pa.array(values, field.type)
        return _as_text(values)

    return pa.table([column(field) for field in schema], names=schema.names)
