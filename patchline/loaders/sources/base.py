"""The base classes of sources, and the rule that a source's ids are unique."""

import itertools
import posixpath
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from threading import Event
from typing import Any

from patchline.configs.job import Media
from patchline.errors import PatchlineError
from patchline.io.files import File
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.media import IMAGE_COLUMNS, Kinds
from patchline.loaders.sources.read_ahead import Read, read_ahead

_NO_SHARD = "\0"  # a prefix that no id has


class Source:
    """An iterable of samples that also knows what a progress bar, a summary and a Parquet schema need."""

    media: Media = "images"  # which kinds of file it was opened for

    def __init__(self, name: str, count: int | None = None) -> None:
        self.name = name
        self.count = count
        self.rules: Mapping[str, Any] = {}  # as `SourceConfig.rules`: the settings that decide what one input is
        self.request: Any = None  # what `open_source` made it of, with which it can be opened under other rules
        self.skipped = 0
        self.skipped_videos = 0  # how many of the skipped entries are videos, if it takes only images
        self.column_types: dict[str, Any] = {}  # Arrow types, where the source has them
        self.has_own_ids = False  # whether a column of the source states the ids
        self.folder: File | None = None  # set if the source is a whole folder, or an archive that is listed as one
        self.subfolders: set[str] = set()  # those of such an archive, which may have no images
        self.id_prefix = ""  # what its ids have before their paths within that folder
        self.members: Sequence[Source] = ()  # set if it joins a list of sources, which weights may mix instead
        self.broken_links: list[str] = []  # ids of dangling links, which may be folders on an unmounted disk

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"request": None}  # It may hold open files, which cannot be pickled.

    def set_rules(self, rules: Mapping[str, Any]) -> None:
        self.rules = rules
        self.media = rules.get("media", "images")

    @property
    def parts(self) -> Sequence["Source"]:
        """The sources within this one that can be read independently, such as its shards."""
        return [self]

    def __iter__(self) -> Iterator[Sample | Reject]:
        raise NotImplementedError

    def slice(self, start: int, stop: int | None) -> Iterator[Sample | Reject]:
        """Iterate over inputs `start` to `stop`."""
        return itertools.islice(self, start, stop)

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        """Describe inputs `start` to `stop` for `read_ahead`. If the source ends early, `filler` makes up the rest."""

        def items() -> Iterator[Sample | Reject]:
            yield from filled(self.slice(start, stop), start, stop, filler)

        yield items()


class Shard(Source):
    """A file that holds many inputs, which are read in order."""

    prefixes_ids = True  # Its samples' ids start with its name and a slash.
    caches_ids = False  # Its ids take a whole read to find, so they are kept on disk.
    is_self_contained = True  # Its inputs depend on no other file, so its stamp shows whether a stored count holds.

    def __init__(self, name: str, file: File, count: int | None = None) -> None:
        super().__init__(name, count)
        self.file = file

    @property
    def needs_copy(self) -> bool:
        """Whether reading it takes a temporary copy."""
        return False

    def measure(self) -> int:
        """Count the inputs. Every rank must find the same number, so a failure that may pass is raised."""
        return len(self.ids())

    def ids(self) -> list[str]:
        """Read the ids of all its inputs, in order."""
        return [item.id for item in self]

    def slice(self, start: int, stop: int | None) -> Iterator[Sample | Reject]:
        return read_ahead(self.reads(start, stop))

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        raise NotImplementedError


class Listed(Source):
    """A source whose inputs are all known before the first is read, which gives random access."""

    def __init__(self, name: str, items: Sequence[Sample | Reject], skipped: int = 0) -> None:
        super().__init__(name, len(items))
        self.items = items
        self.skipped = skipped
        check_unique(name, [item.id for item in items])

    def __iter__(self) -> Iterator[Sample | Reject]:
        return iter(self.items)


class Chained(Source):
    """Several sources in sequence. A duplicate id is found when it is reached."""

    def __init__(self, name: str, parts: Sequence[Source], skipped: int = 0) -> None:
        super().__init__(name, total_count(part.count for part in parts))
        self._parts = [inner for part in parts for inner in part.parts if inner.count != 0]
        self.skipped = skipped + sum(part.skipped for part in parts)
        self._skipped_outside = self.skipped - sum(part.skipped for part in self._parts)
        for part in parts:
            self.column_types |= part.column_types

    @property
    def parts(self) -> Sequence[Source]:
        return self._parts

    def __iter__(self) -> Iterator[Sample | Reject]:
        with closing(read_whole(self._parts)) as items:
            yield from unique(self.name, items, self._parts)
        self.skipped = self._skipped_outside + sum(part.skipped for part in self._parts)


def read_whole(parts: Iterable[Source], cancel: Event | None = None) -> Generator[Sample | Reject, None, None]:
    """Yield every input of the parts, while the next shards are read in the background."""
    return read_ahead((read for part in parts for read in part.reads(0, None)), cancel)


def filled(
    items: Iterable[Sample | Reject], start: int, stop: int | None, filler: Iterable[Reject]
) -> Iterator[Sample | Reject]:
    """The items, and then as much of `filler` as it takes to fill the range from `start` to `stop`."""
    return iter(items) if stop is None else itertools.islice(itertools.chain(items, filler), max(stop - start, 0))


def total_count(counts: Iterable[int | None]) -> int | None:
    """Add up counts. The total is None if any of them is unknown."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def combine(name: str, parts: Sequence[Source], skipped: int = 0) -> Source:
    """Join sources into one, which keeps random access if all of them have it."""
    listed = [part for part in parts if isinstance(part, Listed)]
    if len(listed) < len(parts):
        whole: Source = Chained(name, parts, skipped)
    else:
        whole = Listed(name, [item for part in listed for item in part.items], skipped + sum(p.skipped for p in listed))
    whole.has_own_ids = len(parts) == 1 and parts[0].has_own_ids
    whole.skipped_videos = sum(part.skipped_videos for part in parts)
    whole.broken_links = [link for part in parts for link in part.broken_links]
    return whole


def shared_folder(paths: Iterable[str]) -> str:
    """The deepest folder that holds all the paths, with its slash. It is empty if there is none."""
    folders = {posixpath.dirname(path) for path in paths}
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "".join(f"{names[0]}/" for names in itertools.takewhile(lambda x: x[0] and len(set(x)) == 1, levels))


def check_unique(name: str, ids: Sequence[str]) -> None:
    if len(set(ids)) < len(ids):
        raise _duplicates(name, [id_ for id_, count in Counter(ids).items() if count > 1])


def unique(name: str, items: Iterable[Sample | Reject], parts: Sequence[Source] = ()) -> Iterator[Sample | Reject]:
    """Pass the items on, and raise at the first id that repeats. They come from `parts`, one part after the other.

    Where each id starts with its shard's name, only the current shard's are kept, so memory does not grow in a pass.
    """
    prefixes = {f"{part.name}/" for part in parts if isinstance(part, Shard) and part.prefixes_ids}
    seen: set[str] = set()
    prefix = _NO_SHARD if 0 < len(prefixes) == len(parts) else ""
    for item in items:
        if not item.id.startswith(prefix):
            folders = (item.id[: at + 1] for at, character in enumerate(item.id) if character == "/")
            prefix = next(filter(prefixes.__contains__, folders), _NO_SHARD)
            seen = set()
        if item.id in seen:
            raise _duplicates(name, [item.id])
        seen.add(item.id)
        yield item


def _duplicates(name: str, ids: list[str]) -> PatchlineError:
    shown = ", ".join(map(repr, ids[:10])) + (f" and {len(ids) - 10} more" if len(ids) > 10 else "")
    return PatchlineError(
        f"{name} has duplicate ids: {shown}. Remove the repeats, or start afresh with another source.id_column "
        "(an empty one, '', gives paths or row numbers)"
    )


def pick_column(name: str, columns: Iterable[str], stated: str | None, usual: Sequence[str], key: str) -> str | None:
    """The column that the user named under `key`, or else the first with a usual name in any letter case."""
    if stated == "" and key == "id_column":  # The ids are to be paths or row numbers, although there is an `id`.
        return None
    names = list(columns)
    if stated is not None and stated not in names:
        raise PatchlineError(f"{name} has no column {stated!r} (source.{key}): its columns are {names}")
    by_spelling = {plain_name(column): column for column in reversed(names)}
    return stated or next((by_spelling[spelling] for spelling in usual if spelling in by_spelling), None)


def warn_of_another_image_column(columns: Iterable[str], chosen: str, kinds: Kinds) -> None:
    """Warn if a column was chosen for its content, although another is named as the images. It may hold masks."""
    named = pick_column("", columns, None, IMAGE_COLUMNS, "image_column")
    if kinds.takes_images and named is not None and plain_name(chosen) not in IMAGE_COLUMNS:
        # Without a file's name, the warning shows once for all the shards of a data set.
        warnings.warn(
            f"the source's images are read from the column {chosen!r}, and not from {named!r}, which holds none "
            "itself: set source.image_column to the one that you mean",
            stacklevel=1,
        )


def hint_at_videos(columns: Iterable[str], kinds: Kinds) -> str:
    """A sentence for the error that no column holds images, if one is named as videos are."""
    has_videos = not kinds.takes_videos and any(plain_name(column).startswith("video") for column in columns)
    return f". {HOW_TO_INCLUDE_VIDEOS}" if has_videos else ""


def plain_name(column: str) -> str:
    """A column's name without letter case and punctuation, in which its usual spellings agree."""
    return "".join(filter(str.isalnum, column.lower()))
