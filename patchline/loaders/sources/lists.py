"""Lists of image paths. Relative paths start at the list's folder, and the other columns are carried along."""

import posixpath
import re
import unicodedata
from typing import Any

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError
from patchline.io.files import File, unreadable
from patchline.io.locations import has_unknown_scheme, sibling
from patchline.io.remote_files import UnreachableError
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources import tables
from patchline.loaders.sources.base import Listed, hint_at_videos, pick_column, plain_name
from patchline.loaders.sources.media import KINDS
from patchline.loaders.sources.several import pick_list_column, sample_of_several
from patchline.text import decode_text, is_url


def listed_file(owner: File, written: str) -> File | str:
    """Find the file that the list `owner` names. A backslash is a separator, unless a file has it in its name."""
    if has_unknown_scheme(written):
        return written  # Reading it gives the reject.
    if "\\" in written and not owner.remote and sibling(owner, written).exists():
        return sibling(owner, written)
    file = sibling(owner, _tidy(written))
    if written.isascii() or file.remote or file.exists():
        return file
    # macOS writes an accent as a character of its own, and takes both spellings for one name. Linux does not.
    respelled = (sibling(owner, unicodedata.normalize(form, _tidy(written))) for form in ("NFC", "NFD"))
    return next((other for other in respelled if other.exists()), file)


def listed_mask(owner: File, cell: Any) -> Any:
    """A cell of a column of masks, with its path made to start at the list `owner`, as an image's does."""
    written = cell.get("path") if isinstance(cell, dict) and cell.get("bytes") is None else cell
    if not (isinstance(written, str) and written):
        return cell
    file = listed_file(owner, written)
    return file.location if isinstance(file, File) else file


def _tidy(written: str) -> str:
    return written if is_url(written) else written.replace("\\", "/").removeprefix("./")


def open_list(name: str, file: File, options: SourceConfig, id_prefix: str) -> Listed:
    """Read a list file. An image's id is its row's `id`, or else its path as written, with `/`.

    A row with a list of paths is one sample. Without an `id`, it is known by the list's name and its line.
    """
    rows, skipped = _read(name, file, options)
    columns = dict.fromkeys(column for _, row in rows for column in row)
    if not rows:
        raise PatchlineError(f"{file.location} lists no images: it needs a path on each row")
    kinds = KINDS[options.media]
    path_column = pick_column(file.location, columns, options.image_column, kinds.path_columns, "image_column")
    path_column = path_column or pick_list_column(columns, (), kinds)
    if path_column is None:
        raise PatchlineError(
            f"{file.location}: which of {list(columns)} holds the paths? Set source.image_column"
            + hint_at_videos(columns, kinds)
        )
    id_column = pick_column(file.location, columns, options.id_column, ("id",), "id_column")

    items: list[Sample | Reject] = []
    for line, row in rows:
        path = row.get(path_column)
        path = str(path) if type(path) is int else path
        if not (isinstance(path, list) or (isinstance(path, str) and path)):
            items.append(Reject(f"{name}:{line}", f"empty: line {line} has no path under {path_column!r}"))
        elif id_column is not None and row.get(id_column) in (None, ""):
            items.append(Reject(f"{name}:{line}", f"empty: line {line} ({as_id(str(path))}) has no {id_column!r}"))
        else:
            carried = {column: row.get(column) for column in columns if column not in (id_column, path_column)}
            if options.mask_column in carried:
                carried[options.mask_column] = listed_mask(file, carried[options.mask_column])
            if isinstance(path, list):
                id_ = as_id(str(row[id_column])) if id_column else f"{name}:{line}"
                files = [listed_file(file, x) if isinstance(x, str) and x else None for x in path]
                items.append(sample_of_several(id_, files, carried | {path_column: path}))
                continue
            tidy = _tidy(path)
            id_ = str(row[id_column]) if id_column else tidy if is_url(tidy) else posixpath.join(id_prefix, tidy)
            items.append(
                Sample(as_id(id_), listed_file(file, path), carried | ({path_column: tidy} if id_column else {}))
            )
    listed = Listed(file.location, items, skipped)
    listed.has_own_ids = id_column is not None
    return listed


def _read(name: str, file: File, options: SourceConfig) -> tuple[tables.Rows, int]:
    """The list's rows, and the number of its lines that are titles or comments."""
    try:
        with file.stream() as stream:
            data = stream.read()
    except Exception as error:
        raise PatchlineError(f"{file.location}: {unreadable(error)}. Check the path and your access") from error
    text = decode_text(file.location, data)
    extension = name.rpartition(".")[2].lower()
    if extension in ("jsonl", "ndjson"):
        return tables.read_json_lines(file.location, text), 0

    kinds = KINDS[options.media]

    def names_paths(cell: str) -> bool:
        if options.image_column:
            return cell == options.image_column
        # A cell such as `path;` comes of splitting at the wrong delimiter.
        return plain_name(cell) in kinds.path_columns and not cell.endswith(tuple(",;|"))

    def exists(written: str) -> bool:
        listed = listed_file(file, written)
        if not isinstance(listed, File) or (listed.remote and written.startswith("#")):
            return False
        try:
            return listed.exists()
        except UnreachableError:  # The line is kept, and reading it tells the user why.
            return True

    def exists_locally(cell: str) -> bool:
        return not file.remote and exists(cell)

    delimiter = "," if extension == "csv" else "\t"
    rows = tables.read_delimited(file.location, text, names_paths, exists_locally, delimiter, kinds)
    is_table = extension in ("csv", "tsv")
    if rows is not None and (is_table or (rows and len(rows[0][1]) > 1)):
        return rows, 0
    first = text.strip().partition("\n")[0]
    if is_table and first and (not kinds.has_extension(first.strip('" ')) or any(mark in first for mark in ",;\t")):
        wanted = options.image_column or "path"
        raise PatchlineError(
            f"{file.location} has no header row with a column {wanted!r}; it starts with {first[:120]!r}. "
            "Add one, or name the column of paths in source.image_column"
            + hint_at_videos(re.split("[,;\t|]", first), kinds)
        )
    return tables.read_plain(text, exists, kinds)
