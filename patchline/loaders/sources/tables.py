"""Parse CSV, TSV, JSON Lines and plain text, as people save them, into numbered rows."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from patchline.errors import PatchlineError
from patchline.loaders.probe.formats import has_image_extension

Rows = list[tuple[int, dict[str, Any]]]  # with their line numbers

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 20
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_SPACES = " \t\u00a0\u200b\ufeff"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    numbered = ((number, line.strip(_SPACES)) for number, line in enumerate(text.split("\n"), 1))
    return ((number, line) for number, line in numbered if line)


def read_plain(text: str, exists: Callable[[str], bool]) -> tuple[Rows, int]:
    """Read one path from each line, and count the lines left out as a title or as comments."""
    lines = [(number, line[1:-1] if line[0] == line[-1] == '"' else line) for number, line in _lines(text)]
    first = next((number for number, line in lines if has_image_extension(line)), 0)
    rows = [
        (number, {"path": line})
        for number, line in lines
        if has_image_extension(line) or not (number < first or line.startswith("#")) or exists(line)
    ]
    return rows, len(lines) - len(rows)


def read_json_lines(name: str, text: str) -> Rows:
    rows = []
    for number, line in _lines(text):
        try:
            row = json.loads(line)
        except ValueError as error:
            raise PatchlineError(f"{name}, line {number}: not JSON ({error}). Put one object on each line") from None
        if not isinstance(row, dict | str):
            raise PatchlineError(f'{name}, line {number}: each line must be an object such as {{"path": "a.jpg"}}')
        rows.append((number, row if isinstance(row, dict) else {"path": row}))
    return rows


def _records(name: str, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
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


def read_delimited(name: str, text: str, names_paths: Callable[[str], bool]) -> Rows | None:
    """The rows under the header, or None if there is no header: an early row that names the column of paths."""
    candidates = [
        (-sum(map(bool, cells)), line, order, cells)
        for order, delimiter in enumerate(_DELIMITERS)
        for line, cells in itertools.islice(_records(name, text[: 2**20], delimiter, strict=False), _HEADER_SEARCH)
        if any(map(names_paths, cells))
    ]
    if not candidates:
        return None
    _, header_line, order, header = min(candidates)
    columns = [cell or f"column_{index + 1}" for index, cell in enumerate(header)]
    if repeated := sorted({column for column in columns if columns.count(column) > 1}):
        raise PatchlineError(f"{name}, line {header_line}: the columns {repeated} appear twice. Rename one of each")
    rows: Rows = []
    for line, cells in _records(name, text, _DELIMITERS[order], strict=True):
        if line <= header_line or cells == header:
            continue
        if len(cells) > len(columns):
            raise PatchlineError(
                f"{name}, line {line}: {len(cells)} cells under {len(columns)} column names. "
                f"Put quotes around a value that contains {_DELIMITERS[order]!r}"
            )
        rows.append((line, {column: cell or None for column, cell in itertools.zip_longest(columns, cells)}))
    # Only whole numbers can be converted without a guess: 007, 1.234 and 01/02/2024 stay as they were typed.
    for column in columns:
        filled = [row for _, row in rows if row[column] is not None]
        if all(_WHOLE_NUMBER.fullmatch(row[column]) for row in filled):
            for row in filled:
                row[column] = int(row[column])
    return rows
