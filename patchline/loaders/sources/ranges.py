"""A range of the inputs of several shards."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from threading import Event

from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources import UserStream
from patchline.loaders.sources.base import Source

_LOST = "unreadable: the shard has changed since it was counted, or cannot be reached"


def read_range(parts: Sequence[Source], start: int, stop: int | None, cancel: Event) -> Iterator[Sample | Reject]:
    """With a `stop`, all parts must have been counted, and the range may go round past their end."""

    def until_cancelled(items: Iterable[Sample | Reject]) -> Iterator[Sample | Reject]:
        for item in items:
            if cancel.is_set():
                raise CancelledError
            yield item

    if any(part.count is None or isinstance(part, UserStream) for part in parts):
        yield from itertools.islice(until_cancelled(itertools.chain(*parts)), start, stop)
        return
    at = 0
    for part in parts if stop is None else (*parts, *parts):
        count = part.count or 0
        yield from until_cancelled(_exactly(part, max(start - at, 0), count if stop is None else min(stop - at, count)))
        at += count


def _exactly(shard: Source, start: int, stop: int) -> Iterator[Sample | Reject]:
    """As many as were counted. A shard outside the range is not opened."""
    if start < stop:
        lost = (Reject(f"{shard.name}#{index}", _LOST) for index in itertools.count(start))
        yield from itertools.islice(itertools.chain(shard.slice(start, stop), lost), stop - start)
