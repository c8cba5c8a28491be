"""Columns whose cells are lists of images, each of which gives a sample of several images or of none."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import pick_column
from patchline.loaders.sources.media import IMAGE_COLUMNS, Kinds

_NAMES = ("images", "imgs", "imagepaths", "imageurls", *IMAGE_COLUMNS)


def pick_list_column(columns: Iterable[str], found: Sequence[str], kinds: Kinds) -> str | None:
    """For a table with no column of single images: the one that is named as several, or else the only one `found`."""
    if not kinds.takes_images:
        return None
    return pick_column("", columns, None, _NAMES, "image_column") or (found[0] if len(found) == 1 else None)


def warn_of_unread_lists(found: Sequence[str], chosen: str | None) -> None:
    """Warn if a column was chosen for its name, such as `url`, although another holds lists of images."""
    if found and chosen is not None and chosen not in found:
        warnings.warn(
            f"the source's images are read from the column {chosen!r}, and not from the lists in {found[0]!r}: "
            "set source.image_column to the one that you mean",
            stacklevel=1,
        )


def is_list_type(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def convert_lists(array: Any, convert: Callable[[Any], list[Any]]) -> list[list[Any] | None]:
    """The rows of an Arrow array of lists. `convert` gets the elements of all rows at once, as one array."""
    elements = convert(array.flatten())
    rows: list[list[Any] | None] = []
    at = 0
    for length in array.value_lengths().to_pylist():
        rows.append(None if length is None else elements[at : at + length])
        at += length or 0
    return rows


def sample_of_several(id_: str, images: Sequence[Any], metadata: Mapping[str, Any]) -> Sample | Reject:
    """The sample of a row's images. None among them stands for an element with neither bytes nor a path."""
    for place, image in enumerate(images):
        if image is None:
            return Reject(id_, f"empty: there is neither an image nor a path (image {place + 1} of {len(images)})")
    return Sample(id_, tuple(images), metadata)
