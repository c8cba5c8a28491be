"""The order in which each epoch goes through one source, from any place in it."""

import random
from collections.abc import Iterator
from threading import Event

from patchline.configs.job import LoaderConfig
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.shuffle import permutation, shuffled_stream
from patchline.loaders.sources import UserStream
from patchline.loaders.sources.base import Listed, Source, total_count, unique
from patchline.loaders.sources.ranges import read_range

Item = Sample | Reject


class SourceOrder:
    """A permutation where there is random access. Otherwise shards are shuffled, and then their inputs in a buffer."""

    def __init__(self, source: Source, config: LoaderConfig) -> None:
        self._source = source
        self._config = config
        self.has_random_access = isinstance(source, Listed)
        # A live source is a user's stream, which may pause at any entry, so nothing may wait for its later ones.
        self.is_live = any(isinstance(part, UserStream) for part in source.parts)

    @property
    def total(self) -> int | None:
        """The inputs of an epoch, if all parts have been counted."""
        return total_count(part.count for part in self._source.parts)

    def origin(self, epoch: int) -> int:
        """Where the epoch's first stretch starts. It moves, so that what `drop_last` leaves out of a shard varies."""
        if self.has_random_access or not self._config.shuffle:
            return 0
        return int(random.Random(f"{self._config.seed}/{epoch}").random() * (self.total or 0))

    def stretch(self, epoch: int, first: int, stop: int | None, skip: int, cancel: Event) -> Iterator[Item]:
        """Inputs `first` to `stop` of the epoch, shuffled, without the first `skip` of the result."""
        source, config = self._source, self._config
        if isinstance(source, Listed):
            count = len(source.items)
            order = permutation(count, config.seed, epoch) if config.shuffle else range(count)
            return map(source.items.__getitem__, order[first + skip : stop])
        if not (config.shuffle or first or skip) and stop is None:
            return iter(source)
        parts = source.parts
        if config.shuffle:
            parts = [parts[index] for index in permutation(len(parts), config.seed, epoch)]

        def read_from(offset: int) -> Iterator[Item]:
            return unique(source.name, read_range(parts, first + offset, stop, cancel), parts)

        if not config.shuffle:
            return read_from(skip)
        return shuffled_stream(read_from, config.shuffle_buffer, f"{config.seed}/{epoch}/{first}", skip)

    def spares(self, own: list[Item], key: str, cancel: Event) -> Iterator[Item]:
        """Candidates to stand in for rejects: any input if there is random access, or else what is within reach."""
        source, total, generator = self._source, self.total, random.Random(key)
        if isinstance(source, Listed):
            yield from (source.items[int(generator.random() * len(source.items))] for _ in range(16 + 2 * len(own)))
        yield from own
        if isinstance(source.parts[0], UserStream):
            yield from source.parts[0].head
        else:
            first = int(generator.random() * (total or 0))
            yield from read_range(source.parts, first, total and first + total, cancel)
