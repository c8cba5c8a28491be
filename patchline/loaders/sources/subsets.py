"""The part of a list, a shard or a stream that `include` and `exclude` leave. Each is a source of the same kind."""

import bisect
import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from patchline.errors import BadImageError
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.sample import Reject, Sample, as_id, images_of
from patchline.loaders.sources.base import Listed, Shard, Source
from patchline.loaders.sources.members import Member
from patchline.loaders.sources.read_ahead import BackgroundRead, Chunk, Chunks, Read, chunks_of
from patchline.loaders.sources.streams import UserStream, add_to_head
from patchline.loaders.window import video_id_of

_CHANGED = "unreadable: the shard has changed since its ids were read, or cannot be reached"
_SPARSE_SHARE = 0.25
_LARGEST_HELD_BYTES = 2**24  # A larger member, such as a video, stays in its shard's copy.


@dataclass(frozen=True)
class Selection:
    """The ids to keep, as an output spells them. Without `include`, that is all but those of `exclude`."""

    include: frozenset[str] | None
    exclude: frozenset[str]
    has_windows: bool = False  # A video's id then stands for all its windows, and a window's for its video's reject.

    def keeps(self, id_: str) -> bool:
        if not self.has_windows:
            return id_ not in self.exclude and (self.include is None or id_ in self.include)
        is_excluded = id_ in self.exclude or video_id_of(id_) in self.exclude
        return not is_excluded and (self.include is None or not self.include.isdisjoint(self._names_of(id_)))

    def met_by(self, ids: Iterable[str]) -> frozenset[str]:
        """The named ids that stand for one of `ids`."""
        return self.named.intersection(
            itertools.chain.from_iterable(map(self._names_of, ids)) if self.has_windows else ids
        )

    def among(self, ids: Iterable[str]) -> "Selection":
        """This selection without what it names beyond `ids`."""
        present = self.met_by(ids)
        include = None if self.include is None else self.include & present
        return Selection(include, self.exclude & present, self.has_windows)

    def _names_of(self, id_: str) -> Sequence[str]:
        video = video_id_of(id_)
        return self._named_by_video.get(video, ()) if id_ == video else (id_, video)

    @functools.cached_property
    def _named_by_video(self) -> dict[str, list[str]]:
        named = defaultdict(list)
        for id_ in self.named:
            named[video_id_of(id_)].append(id_)
        return named

    @functools.cached_property
    def named(self) -> frozenset[str]:
        return self.exclude | (self.include or frozenset())


class ListedSubset(Listed):
    """The items of `whole` at `positions`."""

    def __init__(self, whole: Listed, positions: Sequence[int]) -> None:
        super().__init__(whole.name, [whole.items[at] for at in positions], whole.skipped)
        self.whole = whole
        self.column_types = whole.column_types
        self.folder = whole.folder
        self.id_prefix = whole.id_prefix
        self.broken_links = whole.broken_links


class ShardSubset(Shard):
    """The inputs of a shard that a selection keeps. Their number is known, since the shard's ids have been read."""

    def __init__(self, whole: Shard, ids: Sequence[str], selection: Selection) -> None:
        self.whole = whole
        self.selection = selection.among(ids)  # This is small enough to send to a worker with the shard.
        self.positions = np.flatnonzero(np.fromiter(map(self.selection.keeps, ids), bool, len(ids)))
        super().__init__(whole.name, whole.file, len(self.positions))
        self.set_rules(whole.rules)
        self.prefixes_ids = whole.prefixes_ids
        self.column_types = whole.column_types
        self._whole_count = len(ids)

    def digest(self) -> str:
        """A text that tells this subset from the shard's others. It is empty if the whole shard is kept."""
        if self.count == self._whole_count:
            return ""
        return hashlib.sha256(self.positions.astype("<i8").tobytes()).hexdigest()[:32]

    def kept_within(self, start: int, stop: int | None) -> tuple[int, int]:
        """The range of this subset's inputs that lie within a range of the whole shard's."""
        first, end = self.positions.searchsorted([start, self._whole_count if stop is None else stop]).tolist()
        return first, end

    def __iter__(self) -> Iterator[Sample | Reject]:
        return self.slice(0, None)

    def reads(self, start: int, stop: int | None, filler: Iterable[Reject] = ()) -> Iterator[Read]:
        """One read, from the first wanted input to the last. No filler is needed, since a lost input is a reject."""
        positions = self.positions[start:stop].tolist()
        if positions:
            reads = list(self.whole.reads(positions[0], positions[-1] + 1))
            size = max((read.size for read in reads if isinstance(read, BackgroundRead)), default=0)
            yield BackgroundRead(self._chunks(reads, positions), size)

    def _chunks(self, reads: Iterable[Read], positions: list[int]) -> Chunks:
        kept: Chunk = []
        at = positions[0]
        done = 0
        for chunk in itertools.chain.from_iterable(map(chunks_of, reads)):
            raise_if_stopped()
            end = bisect.bisect_left(positions, at + len(chunk))
            kept += self._checked([chunk[position - at] for position in positions[done:end]], positions[done:end])
            at += len(chunk)
            done = end
            if kept and len(kept) >= len(chunk) and done < len(positions):  # It takes the memory of a whole chunk.
                yield kept
                kept = []
        self.skipped = self.whole.skipped
        self.skipped_videos = self.whole.skipped_videos
        return kept + [self._lost(position) for position in positions[done:]]

    def _checked(self, items: Chunk, positions: Sequence[int]) -> Chunk:
        """The items, with a reject for any that was not at its position when the subset was chosen."""
        items = [
            item if isinstance(item, Reject) or self.selection.keeps(item.id) else self._lost(position)
            for item, position in zip(items, positions, strict=True)
        ]
        # A shuffle buffer holds a few images of very many sparse shards, and each would keep its temporary copy.
        is_sparse = len(self.positions) < _SPARSE_SHARE * self._whole_count
        return list(map(_in_memory, items)) if self.whole.needs_copy and is_sparse else items

    def _lost(self, position: int) -> Reject:
        return Reject(f"{self.name}#{position}", _CHANGED)


def _in_memory(item: Sample | Reject) -> Sample | Reject:
    if isinstance(item, Reject):
        return item
    try:
        images = tuple(x.read(_LARGEST_HELD_BYTES) if isinstance(x, Member) else x for x in images_of(item))
    except BadImageError:  # The read stage tries again, under the loader's own limit, and words the reject.
        return item
    return Sample(item.id, images if type(item.image) is tuple else images[0], item.metadata)


class StreamSubset(UserStream):
    """The entries of a stream that a selection keeps.

    After a whole pass, `check` gets the named ids that it has met, and one id of the stream as an example.
    """

    def __init__(self, whole: Source, selection: Selection, check: Callable[[set[str], str | None], None]) -> None:
        super().__init__(())
        self.name = whole.name
        self.count = None
        self.column_types = whole.column_types
        self.whole = whole
        self.selection = selection
        self._check = check

    def digest(self) -> str:
        """A text that tells this subset from the stream's others."""
        include = None if self.selection.include is None else sorted(self.selection.include)
        return hashlib.sha256(ascii((include, sorted(self.selection.exclude))).encode()).hexdigest()[:32]

    def is_empty(self) -> bool:
        return isinstance(self.whole, UserStream) and self.whole.is_empty()

    def __iter__(self) -> Iterator[Sample | Reject]:
        head: list[Sample | Reject] = []
        self.head = head
        met: set[str] = set()
        id_ = None
        for item in self.whole:
            id_ = as_id(item.id)
            met |= self.selection.met_by([id_])
            if self.selection.keeps(id_):
                add_to_head(head, item)
                yield item
        self._check(met, id_)
