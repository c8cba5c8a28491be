"""The captions that `features.match` compares the images with."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.loaders.labels import nested_value
from patchline.loaders.sample import Sample
from patchline.loaders.sources.base import Listed, Shard, Source

_INSPECTED = 256  # inputs of a shard whose columns are not known in advance


def caption_of(metadata: Mapping[str, Any], column: str) -> str | None:
    """Read an image's caption, which may be under a key within a column. Returns None if it is absent or blank."""
    value = nested_value(metadata, column)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str | int | float):
        raise PatchlineError(
            f"features.match is {column!r}, which holds {value!r:.80}: name a column with one text for each image"
        )
    return str(value).encode(errors="replace").decode().strip() or None  # Tokenizers refuse a lone surrogate.


def check_captions(column: str, source: Source) -> None:
    """Refuse a column that the source seems not to have. A user's stream cannot be looked into."""
    if column in source.column_types and not isinstance(source, Listed):
        return
    items = [item for part in source.parts if isinstance(part, Listed) for item in part.items]
    shard = next((part for part in source.parts if isinstance(part, Shard)), None)
    if shard is not None:
        items += copy.copy(shard).slice(0, _INSPECTED)
    rows = [item.metadata for item in items if isinstance(item, Sample)]
    if rows and not any(caption_of(row, column) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        raise PatchlineError(
            f"features.match is {column!r}, but the first {len(rows):,} images of {source.name} have no text there: "
            + (f"use one of {names}" if names else "give a source with captions, such as a CSV file or tar shards")
        )
