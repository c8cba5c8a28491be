"""A range of the inputs of several shards."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from threading import Event

from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Source, read_whole
from patchline.loaders.sources.read_ahead import Read, read_ahead
from patchline.loaders.sources.streams import UserStream

_LOST = "unreadable: the shard has changed since it was counted, or cannot be reached"


def read_range(
    parts: Sequence[Source], start: int, stop: int | None, cancel: Event
) -> Generator[Sample | Reject, None, None]:
    """Yield inputs `start` to `stop` of the parts, reading ahead in the background.

    With a `stop`, all parts must have been counted, and the range may go round past their end. If they are counted, a
    shard outside the range is not opened, and each shard gives exactly as many inputs as were counted.
    """
    if any(part.count is None or isinstance(part, UserStream) for part in parts):
        with closing(read_whole(parts, cancel)) as items:
            yield from itertools.islice(items, start, stop)
    else:
        yield from read_ahead(_counted_reads(parts, start, stop), cancel)


def _counted_reads(parts: Sequence[Source], start: int, stop: int | None) -> Iterator[Read]:
    at = 0
    for part in parts if stop is None else (*parts, *parts):
        count = part.count or 0
        first = max(start - at, 0)
        end = count if stop is None else min(stop - at, count)
        if first < end:
            yield from part.reads(first, end, _lost_inputs(part, first))
        at += count


def _lost_inputs(shard: Source, first: int) -> Iterator[Reject]:
    return (Reject(f"{shard.name}#{index}", _LOST) for index in itertools.count(first))
