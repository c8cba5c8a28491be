"""Cut a source's videos into windows of `source.clip_seconds`. Each kind of source stays of its kind."""

import contextlib
import copy
import itertools
import json
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError
from patchline.io.files import UNAVAILABLE, File
from patchline.loaders.sample import Reject, Sample, as_id, with_field
from patchline.loaders.sources.base import Chained, Listed, Shard, Source, check_unique, combine
from patchline.loaders.sources.counts import cache_file, store
from patchline.loaders.sources.durations import Duration, Prober
from patchline.loaders.sources.read_ahead import BackgroundRead, Chunk, Chunks, Read, chunks_of
from patchline.loaders.sources.streams import UserStream, add_to_head
from patchline.loaders.window import Window, window_id

MAX_WINDOWS = 100_000  # of one video. A damaged timestamp can make it seem years long.
_TIME_TYPES = {"start": pa.float64(), "end": pa.float64()}
_PROBED_AT_ONCE = 64  # videos of a shard


def cut_into_windows(source: Source, options: SourceConfig, is_wanted: Callable[[str], bool]) -> Source:
    """The source with each video's windows in its place. A listed video is probed only if its id `is_wanted`."""
    return _cut(source, options, is_wanted, Prober.shared())


def _cut(source: Source, options: SourceConfig, is_wanted: Callable[[str], bool], prober: Prober) -> Source:
    if "clip_seconds" in source.rules:
        return source
    if isinstance(source, Shard):
        return ClippedShard(source, options)
    if isinstance(source, Chained) or source.members:
        return _rejoined(source, [_cut(part, options, is_wanted, prober) for part in source.members or source.parts])
    if isinstance(source, Listed):
        return _cut_list(source, options, prober, is_wanted)
    return ClippedStream(source, options)


def window_times(duration: float, seconds: float) -> list[tuple[float, float]]:
    """Each window's start and end, in whole milliseconds. A rest of less than half a window joins the last one."""
    end = max(math.ceil(round(duration * 1000, 3)), 1) / 1000
    count = max(math.floor(round(end / seconds, 6) + 0.5), 1)
    return list(itertools.pairwise([*(round(number * seconds, 3) for number in range(count)), end]))


def check_all_probed(source: Source) -> None:
    """Refuse a source in which a video's server did not answer. Another rank may have found that video's windows."""
    for each in (*source.members, source):
        if "clip_seconds" in each.rules:
            _raise_if_unavailable(item for part in each.parts if isinstance(part, Listed) for item in part.items)


def _raise_if_unavailable(items: Iterable[Sample | Reject]) -> None:
    for item in items:
        if isinstance(item, Reject) and item.reason.startswith(UNAVAILABLE):
            raise PatchlineError(
                f"{item.id} cannot be cut into windows ({item.reason}), and every run and rank must find the same: "
                "try again, or take it out of the source"
            )


def _windows(items: Sequence[Sample | Reject], durations: Sequence[Duration], seconds: float) -> Chunk:
    """The items, with its windows or its reject in place of each video."""
    cut: Chunk = []
    for item, duration in zip(items, durations, strict=True):
        if isinstance(item, Sample) and not (
            isinstance(item.image, Window) or _TIME_TYPES.keys().isdisjoint(item.metadata)
        ):
            item = with_field(item, "metadata", _with_times_renamed(item.metadata))
        if isinstance(duration, Reject):
            cut.append(duration)
        elif duration is None or isinstance(item, Reject):
            cut.append(item)
        elif duration > MAX_WINDOWS * seconds:
            reason = f"too large: its {duration:,.0f} s give over {MAX_WINDOWS:,} windows. Raise source.clip_seconds"
            cut.append(Reject(item.id, reason))
        else:
            key = object()
            cut += (_sample_of(item, Window(item.image, *times, key)) for times in window_times(duration, seconds))
    return cut


def _sample_of(video: Sample, window: Window) -> Sample:
    times: dict[str, Any] = {"start": window.start, "end": window.end}
    # A table's row may leave its heavy columns unread, and a copy would read them.
    metadata: Any = video.metadata
    metadata = times | metadata if isinstance(metadata, dict) else ChainMap(metadata, times)
    sample = with_field(video, "id", window_id(video.id, window.start, window.end))
    sample = with_field(sample, "image", window)
    return with_field(sample, "metadata", metadata)


def _with_times_renamed(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A source's own `start` and `end` get `source_` before them, as its other names do that an output takes."""
    renamed = {}
    for name, value in columns.items():
        new_name = name
        while new_name in _TIME_TYPES or (new_name != name and new_name in columns):
            new_name = f"source_{new_name}"
        renamed[new_name] = value
    return renamed


def _types_with_times(types: Mapping[str, Any]) -> dict[str, Any]:
    """Without any types, a source's columns count as unknown, and so they must stay."""
    return _TIME_TYPES | _with_times_renamed(types) if types else {}


def _cut_list(listed: Listed, options: SourceConfig, prober: Prober, is_wanted: Callable[[str], bool]) -> Listed:
    wanted = [is_wanted(as_id(item.id)) for item in listed.items]
    found = iter(prober.durations(list(itertools.compress(listed.items, wanted)), options.media))
    cut = copy.copy(listed)
    cut.items = _windows(listed.items, [next(found) if is_due else None for is_due in wanted], _seconds(options))
    cut.count = len(cut.items)
    cut.column_types = _types_with_times(listed.column_types)
    check_unique(cut.name, [item.id for item in cut.items])
    return cut


def _rejoined(source: Source, parts: Sequence[Source]) -> Source:
    """A source that joins others, with `parts` in their place."""
    whole = combine(source.name, parts, source.skipped - sum(part.skipped for part in parts))
    whole.members = parts if source.members else ()
    for name in ("media", "has_own_ids", "folder", "id_prefix", "broken_links"):
        setattr(whole, name, getattr(source, name))
    return whole


def _seconds(options: SourceConfig) -> float:
    assert options.clip_seconds is not None
    return options.clip_seconds


class ClippedShard(Shard):
    """The windows of a shard's videos. Their durations are kept on disk, so that each is probed only once."""

    def __init__(self, whole: Shard, options: SourceConfig) -> None:
        super().__init__(whole.name, whole.file)
        self.whole = whole
        self.set_rules(options.rules | options.model_dump(include={"image_column", "id_column"}, exclude_none=True))
        self.prefixes_ids = whole.prefixes_ids
        self.caches_ids = whole.caches_ids
        self.has_own_ids = whole.has_own_ids
        self.column_types = _types_with_times(whole.column_types)
        self._seconds = _seconds(options)
        self._inputs_read = 0  # those of `whole`, in the latest read that reached its end

    @property
    def needs_copy(self) -> bool:
        return self.whole.needs_copy

    def measure(self) -> int:
        ids = self.ids()
        # A lost connection looks like damage, and only a second read tells them apart.
        has_damage = self.whole.count is None and not all(id_.startswith(f"{self.name}/") for id_ in ids)
        if has_damage and (self.whole.measure() != self._inputs_read or ids == [self.name]):
            raise PatchlineError(f"{self.name} gave other members on a second read: check your connection")
        return len(ids)

    def ids(self) -> list[str]:
        ids = []
        for chunk in self._window_chunks(self.whole.reads(0, None)):
            _raise_if_unavailable(chunk)
            ids += [item.id for item in chunk]
        return ids

    def __iter__(self) -> Iterator[Sample | Reject]:
        return self.slice(0, None)

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        """One read, since only the videos before a window tell where it is."""
        reads = list(self.whole.reads(0, None))
        size = max((read.size for read in reads if isinstance(read, BackgroundRead)), default=0)
        yield BackgroundRead(self._chunks(reads, start, stop, filler), size)

    def _chunks(self, reads: Iterable[Read], start: int, stop: int | None, filler: Iterable[Reject]) -> Chunks:
        at = 0
        for chunk in self._window_chunks(reads):
            wanted = chunk[max(start - at, 0) : None if stop is None else stop - at]
            at += len(chunk)
            if stop is not None and at >= stop:
                return wanted
            if wanted:
                yield wanted
        return [] if stop is None else list(itertools.islice(filler, max(stop - max(at, start), 0)))

    def _window_chunks(self, reads: Iterable[Read]) -> Iterator[Chunk]:
        """All the shard's windows, a few videos at a time."""
        prober = Prober.shared()
        cache = cache_file("shard-durations", self)
        known: dict[str, float] = {}  # by each video's position in the shard
        with contextlib.suppress(OSError, ValueError):
            known = json.loads(cache.read_bytes())
        stored = len(known)
        positions = map(str, itertools.count())
        try:
            for chunk in itertools.chain.from_iterable(map(chunks_of, reads)):
                self.skipped = self.whole.skipped
                for first in range(0, len(chunk), _PROBED_AT_ONCE):
                    items = chunk[first : first + _PROBED_AT_ONCE]
                    durations = self._durations(
                        dict(zip(itertools.islice(positions, len(items)), items, strict=True)), known, prober
                    )
                    yield _windows(items, durations, self._seconds)
            self._inputs_read = int(next(positions))
        finally:
            if len(known) > stored:
                store(cache, json.dumps(known).encode())

    def _durations(self, items: dict[str, Sample | Reject], known: dict[str, float], prober: Prober) -> list[Duration]:
        """The durations of items by their positions. Those that last as long as the shard does are added to `known`."""
        due = {position: item for position, item in items.items() if position not in known}
        found = dict(zip(due, prober.durations(list(due.values()), self.media), strict=True))
        for position, duration in found.items():
            if isinstance(getattr(due[position], "image", None), File | str):
                self.is_self_contained = False
            elif isinstance(duration, float):
                known[position] = duration
        return [found[position] if position in found else known[position] for position in items]


class ClippedStream(UserStream):
    """The windows of a user's stream. It may pause at any entry, so its videos are probed one by one."""

    def __init__(self, whole: Source, options: SourceConfig) -> None:
        super().__init__(())
        self.name = whole.name
        self.count = None
        self._whole = whole
        self._seconds = _seconds(options)
        self.set_rules(options.rules)

    def is_empty(self) -> bool:
        return isinstance(self._whole, UserStream) and self._whole.is_empty()

    def __iter__(self) -> Iterator[Sample | Reject]:
        prober = Prober.shared()
        head: list[Sample | Reject] = []
        self.head = head
        for item in self._whole:
            for window in _windows([item], prober.durations([item], self.media), self._seconds):
                add_to_head(head, window)
                yield window
