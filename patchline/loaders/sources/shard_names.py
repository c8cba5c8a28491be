"""The names of files that hold many images, and the warning about those that a source passes over."""

import posixpath
from collections.abc import Iterable, Sequence

from patchline.loaders.sample import as_id

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
PARQUET = (".parquet",)
ZIPS = (".zip",)
SHARDS = TARS + PARQUET + ZIPS

_SHOWN_NAMES = 3


def shards_among(names: Iterable[str]) -> list[str]:
    """The names that are those of shards. By convention, `metadata.parquet` only describes the images beside it."""
    return [x for x in names if x.lower().endswith(SHARDS) and posixpath.basename(x) != "metadata.parquet"]


def unread_shards_message(holder: str, shards: Sequence[str], way_out: str) -> str:
    """The warning that the folder or archive `holder` is read as its loose images, without its shards."""
    shown = ", ".join(map(as_id, shards[:_SHOWN_NAMES]))
    more = f" and {len(shards) - _SHOWN_NAMES:,} more" if len(shards) > _SHOWN_NAMES else ""
    return f"{holder} has loose images, so its shards are not read: {shown}{more}. To read them, {way_out}"
