"""A source's other columns as Arrow arrays, with one type for each column across all parts."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from patchline.loaders.sample import as_id
from patchline.loaders.sources.parquet_rows import carried_values
from patchline.pipelines.store.rows import OWN_COLUMNS

_UNTYPABLE = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)
_ROWS_AT_ONCE = 65536


class ColumnTypes(NamedTuple):
    """The Arrow types of carried columns, as far as they are known before the inputs are read."""

    own: Mapping[str, Any]  # those of one shard or list, which its values are sure to fit
    shared: Mapping[str, Any]  # those that hold the whole source, so that every part has them from the start


def column_types(rows: Sequence[Mapping[str, Any]], known: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Find a type for each column that holds all of `rows`. The values of a column in `known` are not read."""
    known = known or {}
    found = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        chunk = rows[start : start + _ROWS_AT_ONCE]
        names = dict.fromkeys(name for row in chunk for name in row if isinstance(name, str))
        found.append({x: known[x] if x in known else _array([row.get(x) for row in chunk], None).type for x in names})
    return common_types(found)


def carried_columns(rows: Sequence[Mapping[str, Any]], types: ColumnTypes, own: Iterable[str] = ()) -> dict[str, Any]:
    """Convert metadata to arrays. A name that clashes with the output's `own`, in any case, gets `source_` in front."""
    names = dict.fromkeys(name for row in (types.shared, *rows) for name in row)
    taken = {*OWN_COLUMNS, *map(str.lower, own)}
    columns = {}
    for name in names:
        stored = as_id(str(name))
        while stored.lower() in taken or (stored != name and stored in names):
            stored = f"source_{stored}"
        array = _array([row.get(name) for row in rows], types.own.get(name))
        columns[stored] = _widened(array, _common_type(array.type, types.shared.get(name, array.type)))
    return columns


def _array(values: list[Any], kind: Any) -> Any:
    """Convert values to their type `kind`, if it is known. Those that share no type that Parquet stores become text."""
    if kind == pa.string() or (kind is None and _are_mixed(values)):
        return _as_text(values)
    try:
        array = pa.array(values)
    except _UNTYPABLE:
        array = None
    if kind is not None:
        try:
            needs_kind = pa.types.is_nested(kind) or pa.types.is_temporal(kind)  # Inference drops nanoseconds.
            return pa.array(values, kind) if array is None or needs_kind else array.cast(kind)
        except _UNTYPABLE:
            pass
    return _as_text(values) if array is None or "struct<>" in str(array.type) else array


def _are_mixed(values: list[Any]) -> bool:
    """Return whether only text holds all of the values. Arrow would make 1.0 of a True among floats, for example."""
    examples = dict(zip(map(type, values), values, strict=True)).values()
    try:
        kinds = [pa.array([example]).type for example in examples]
    except _UNTYPABLE:
        return True
    return functools.reduce(_common_type, kinds, pa.null()) == pa.string()


def _as_text(values: list[Any]) -> Any:
    as_json = functools.partial(json.dumps, ensure_ascii=False, default=_spelled)
    texts = [value if value is None or isinstance(value, str) else as_json(value) for value in values]
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())


def _spelled(value: Any) -> str:
    """The text for a value that JSON has no type for. An Arrow scalar here is a time that Python cannot hold."""
    return f"{value.value} {value.type}" if isinstance(value, pa.Scalar) and hasattr(value, "value") else str(value)


def _common_type(first: Any, second: Any) -> Any:
    """Find the type that holds the values of both: the wider of two of one family, or else text."""
    both = [pa.schema({"column": first}), pa.schema({"column": second})]
    try:
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except _UNTYPABLE:
        return pa.string()


def common_types(sources: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the column types of several sources or parts, in the order in which the columns first occur."""
    common: dict[str, Any] = {}
    for types in sources:
        for name, kind in types.items():
            common[name] = _common_type(common.get(name, kind), kind)
    return common


def common_schema(schemas: Iterable[Any]) -> Any:
    """Merge the parts' schemas. Readers apply the first part's schema to all, so every part needs every column."""
    return pa.schema(common_types({field.name: field.type for field in schema} for schema in schemas))


def _widened(array: Any, kind: Any) -> Any:
    """Convert an array to a common type of its own and others. If a value does not fit that, all become text."""
    if array.type == kind:
        return array
    values = carried_values(array)
    with contextlib.suppress(*_UNTYPABLE):
        if kind != pa.string():
            return pa.array(values, kind)
    return _as_text(values)


def conform(table: Any, schema: Any) -> Any:
    """Convert a table to `schema`. A column that does not fit becomes text, which is then the common type."""
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = [_widened(present.get(field.name, pa.nulls(len(table))), field.type) for field in schema]
    return pa.table(columns, names=schema.names)
