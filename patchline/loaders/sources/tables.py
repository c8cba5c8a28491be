"""Parse CSV, TSV, JSON Lines and plain text, as people save them, into numbered rows."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from patchline.errors import PatchlineError
from patchline.loaders.sources.media import KINDS, Kinds
from patchline.text import is_url

Rows = list[tuple[int, dict[str, Any]]]  # with their line numbers

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 20  # rows
_MAX_NESTING = 32
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_SPACES = " \t\u00a0\u200b\ufeff"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    numbered = ((number, line.strip(_SPACES)) for number, line in enumerate(text.split("\n"), 1))
    return ((number, line) for number, line in numbered if line)


def looks_like_path(text: str, kinds: Kinds) -> bool:
    """Whether a text is a URL, an image's name or one word with a slash, and so no title or caption."""
    is_word_with_slash = "/" in text and len(text.split()) == 1 and not text.startswith("#")
    return is_url(text) or any(map(kinds.has_extension, (text, text.partition("?")[0]))) or is_word_with_slash


def read_plain(text: str, exists: Callable[[str], bool], kinds: Kinds) -> tuple[Rows, int]:
    """Read one path from each line, and count the lines left out as a title or as comments."""
    lines = [(number, line[1:-1] if line[0] == line[-1] == '"' else line) for number, line in _lines(text)]
    first = next((number for number, line in lines if kinds.has_extension(line)), 0)
    rows = [
        (number, {"path": line})
        for number, line in lines
        if looks_like_path(line, kinds) or not (number < first or line.startswith("#")) or exists(line)
    ]
    return rows, len(lines) - len(rows)


def read_json_lines(name: str, text: str) -> Rows:
    rows = []
    for number, line in _lines(text):
        try:
            row = json.loads(line)
            is_too_deep = isinstance(row, dict) and _nests_too_deeply(row)
        except RecursionError:
            is_too_deep = True
        except ValueError as error:
            raise PatchlineError(f"{name}, line {number}: not JSON ({error}). Put one object on each line") from None
        if is_too_deep:
            raise PatchlineError(
                f"{name}, line {number}: values are nested more than {_MAX_NESTING} deep. Store such a value as text"
            )
        if not isinstance(row, dict | str):
            raise PatchlineError(f'{name}, line {number}: each line must be an object such as {{"path": "a.jpg"}}')
        rows.append((number, row if isinstance(row, dict) else {"path": row}))
    return rows


def _nests_too_deeply(row: Any) -> bool:
    level = [row]
    for _ in range(_MAX_NESTING):
        inner = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
        if not level:
            return False
    return True


def _records(
    name: str, text: str, delimiter: str, *, strict: bool, quotes: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without their trailing empty cells. Without `quotes`, a quote is plain text."""
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip(_SPACES) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise PatchlineError(f"{name}, line {line}: {error}. Check the quotes in this row") from None


class _Header(NamedTuple):
    """A row that may be the header, since it names a column of paths."""

    line: int
    delimiter: str
    cells: list[str]
    path_columns: list[int]
    path_lines: list[int]  # the early lines below it that have a path in such a column


def _has_path(cells: list[str], columns: list[int], is_path: Callable[[str], bool]) -> bool:
    return any(is_path(cells[at]) for at in columns if at < len(cells))


def _find_header(
    name: str,
    text: str,
    names_paths: Callable[[str], bool],
    is_path: Callable[[str], bool],
    usual_delimiter: str,
    kinds: Kinds,
) -> _Header | None:
    """Find the header. A title or a caption can hold a word such as `file` too, but has no paths right below it."""
    candidates = []
    for delimiter in _DELIMITERS:
        records = list(itertools.islice(_records(name, text[: 2**20], delimiter, strict=False), 2 * _HEADER_SEARCH))
        for at, (line, cells) in enumerate(records[:_HEADER_SEARCH]):
            columns = [column for column, cell in enumerate(cells) if names_paths(cell)]
            if columns and not any(map(kinds.has_extension, cells)):
                path_lines = [number for number, row in records[at + 1 :] if _has_path(row, columns, is_path)]
                if path_lines or not any(map(is_url, cells)):
                    candidates.append(_Header(line, delimiter, cells, columns, path_lines))
    candidates.sort(key=lambda header: (header.line, -len(header.cells), header.delimiter != usual_delimiter))

    def has_paths_right_below(header: _Header) -> bool:
        first = min(header.path_lines, default=0)
        return first > 0 and not any(header.line < other.line < first for other in candidates)

    likely = list(filter(has_paths_right_below, candidates)) or candidates
    if not likely:
        return None
    header = likely[0]
    repeats = {other.line for other in candidates if other.cells == header.cells}
    if rival := next((x for x in likely if x.line not in repeats and x.line not in header.path_lines), None):
        raise PatchlineError(
            f"{name}: line {header.line} and line {rival.line} could each be the header. "
            "Remove what is above the header, or name the column of paths in source.image_column"
        )
    return header


def _read_records(name: str, text: str, header: _Header, is_path: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
    """Read the rows. Many programs write tabs between cells and quote nothing, which shows in quotes that misfit."""
    lines = text.split("\n")
    try:
        records = list(_records(name, text, header.delimiter, strict=True))
        for (line, _), (end, _) in itertools.pairwise([*records, (len(lines) + 1, [])]):
            if end - line > 1:
                rows = (part.split(header.delimiter) for part in lines[line - 1 : end - 1] if header.delimiter in part)
                if sum(_has_path(row, header.path_columns, is_path) for row in rows) > 1:
                    raise PatchlineError(
                        f"{name}, line {line}: a quote opens here and encloses further rows. Check the quotes"
                    )
    except PatchlineError:
        if header.delimiter != "\t" or '"' in lines[header.line - 1]:
            raise
        return list(_records(name, text, header.delimiter, strict=True, quotes=False))
    return records


def read_delimited(
    name: str,
    text: str,
    names_paths: Callable[[str], bool],
    exists: Callable[[str], bool],
    usual_delimiter: str = ",",
    kinds: Kinds = KINDS["images"],
) -> Rows | None:
    """The rows under the header, or None if there is no header: an early row that names the column of paths.

    The header shows the delimiter. Where it does not, as with a single column, the `usual_delimiter` counts.
    """

    def is_path(cell: str) -> bool:
        return bool(cell) and (looks_like_path(cell, kinds) or exists(cell))

    found = _find_header(name, text, names_paths, is_path, usual_delimiter, kinds)
    if found is None:
        return None
    header_line, header = found.line, found.cells
    columns = [cell or f"column_{index + 1}" for index, cell in enumerate(header)]
    if repeated := sorted({column for column in columns if columns.count(column) > 1}):
        raise PatchlineError(f"{name}, line {header_line}: the columns {repeated} appear twice. Rename one of each")
    rows: Rows = []
    for line, cells in _read_records(name, text, found, is_path):
        if line <= header_line or cells == header:
            continue
        if len(cells) > len(columns):
            raise PatchlineError(
                f"{name}, line {line}: {len(cells)} cells under {len(columns)} column names. "
                f"Put quotes around a value that contains {found.delimiter!r}"
            )
        rows.append((line, {column: cell or None for column, cell in itertools.zip_longest(columns, cells)}))
    # Only whole numbers can be converted without a guess: 007, 1.234 and 01/02/2024 stay as they were typed.
    for column in columns:
        filled = [row for _, row in rows if row[column] is not None]
        if all(_WHOLE_NUMBER.fullmatch(row[column]) for row in filled):
            for row in filled:
                row[column] = int(row[column])
    return rows
