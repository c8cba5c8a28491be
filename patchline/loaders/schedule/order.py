"""Which inputs a rank gets in each step of an epoch, from any position. It reads no pixels."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from threading import Event
from typing import Any, NamedTuple

from patchline.configs.job import LoaderConfig
from patchline.errors import PatchlineError
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.patch_counts import PatchCounts
from patchline.loaders.schedule.shuffle import permutation, shuffled_stream
from patchline.loaders.schedule.steps import BatchSampler, Step
from patchline.loaders.sources import UserStream
from patchline.loaders.sources.base import Listed, Source, total_count, unique
from patchline.loaders.sources.counts import count_shards
from patchline.loaders.sources.ranges import read_range
from patchline.processors.plan import Processor

Item = Sample | Reject
_Share = tuple[int, str | None, list[Item]]  # a step's size over all ranks, its `last_id`, and this rank's inputs


class Position(NamedTuple):
    """How far into an epoch all ranks are together."""

    consumed: int = 0  # the inputs of all the steps so far, over all ranks
    last_id: str | None = None  # the latest of those, in a user's stream, which nothing else identifies
    within: int = 0  # this rank's inputs of the next step that were in a batch cut short
    is_last: bool = False  # whether the epoch is known to end here

    def further(self, count: int) -> "Position":
        """The position after `count` more inputs of the next step."""
        return self._replace(within=self.within + count)


class Order:
    """The steps of each epoch, for any rank."""

    def __init__(self, source: Source, processor: Processor, config: LoaderConfig) -> None:
        self._source = source
        self._config = config
        self.is_live = any(isinstance(part, UserStream) for part in source.parts)  # It may pause at any entry.
        self._patches = PatchCounts(processor, config, is_live=self.is_live)
        self._budgeted_lengths: dict[tuple[int, int, int], int] = {}

    def terms(self, world_size: int) -> dict[str, Any]:
        """The settings without which a position means something else."""
        config = self._config
        terms: dict[str, Any] = {"shuffle": config.shuffle, "seed": config.seed}
        if config.shuffle and not isinstance(self._source, Listed):
            terms["shuffle_buffer"] = config.shuffle_buffer
        if self._splits_shards(world_size):
            terms |= {"world_size": world_size, "batch_size": config.batch_size}
            terms |= {"drop_last": config.drop_last, "even_steps": config.is_even}
        return terms

    def length(self, epoch: int, rank: int, world_size: int) -> int | None:
        """This rank's steps in a whole epoch, where that can be known."""
        config = self._config
        if config.max_patches:
            if not isinstance(self._source, Listed):
                return None
            key = (epoch if config.shuffle else 0, rank, world_size)
            if key not in self._budgeted_lengths:
                self._budgeted_lengths[key] = sum(1 for _ in self.steps(epoch, Position(), rank, world_size, Event()))
            return self._budgeted_lengths[key]
        total = self._total(rank, world_size)
        if total is None:
            return None
        return sum(config.is_even or size > rank for size in self._sampler(world_size).sizes(total))

    def steps(self, epoch: int, start: Position, rank: int, world_size: int, cancel: Event) -> Iterator[Step]:
        """This rank's steps from `start` on. Each step's tag is the position after it."""
        config, sampler = self._config, self._sampler(world_size)
        total = self._total(rank, world_size, cancel)
        min_images = (config.batch_size or 1) if config.drop_last and not config.max_patches else 1
        if self._splits_shards(world_size):
            shares = self._from_own_shards(epoch, start.consumed, total or 0, rank, world_size, cancel)
        else:
            shares = self._from_one_sequence(self._sequence(epoch, start, cancel), rank, world_size)
        position = start
        for size, last_id, own in shares:
            before, consumed = position, position.consumed + size
            is_last = total is not None and not any(sampler.sizes(total - consumed))
            position = Position(consumed, last_id, is_last=is_last)
            if config.is_even:
                key = f"{config.seed}/{epoch}/{consumed}/{rank}"
                yield Step(own, position, min_images, functools.partial(self._spares, own, total, key, cancel))
            elif own[before.within :]:
                yield Step(own[before.within :], position, tag_within=before.further)

    def _from_one_sequence(self, items: Iterator[Item], rank: int, world_size: int) -> Iterator[_Share]:
        """This rank's share of each step, where every rank walks through all the inputs."""
        sampler, budget = self._sampler(world_size), self._config.max_patches
        if budget:
            cuts = sampler.by_cost(self._patches(items), rank, budget, is_live=self.is_live)
        else:
            cuts = sampler.by_count(items, rank)
        return ((len(step), step[-1].id if self.is_live else None, own) for step, own in cuts)

    def _sampler(self, world_size: int) -> BatchSampler[Item]:
        return BatchSampler(self._config.batch_size, world_size, self._config.drop_last, self._config.is_even)

    def _splits_shards(self, world_size: int) -> bool:
        """Whether each rank reads its own stretch of the shards. Otherwise all walk through one sequence."""
        return world_size > 1 and not (isinstance(self._source, Listed) or self.is_live or self._config.max_patches)

    def _total(self, rank: int, world_size: int, cancel: Event | None = None) -> int | None:
        """The number of inputs, if it is known. Shards are counted only where the steps depend on their counts."""
        if not self._config.max_patches and (self._config.is_even or world_size > 1):
            count_shards(self._source.parts, rank, world_size, cancel)
        return total_count(part.count for part in self._source.parts)

    def _sequence(self, epoch: int, start: Position, cancel: Event) -> Iterator[Item]:
        """All the epoch's inputs from `start` on, in the epoch's order."""
        source, config = self._source, self._config
        if isinstance(source, Listed):
            count = len(source.items)
            order = permutation(count, config.seed, epoch) if config.shuffle else range(count)
            return map(source.items.__getitem__, order[start.consumed :])
        if not (config.shuffle or start.consumed):
            return iter(source)
        if start.last_id is None:
            return self._stretch(epoch, 0, None, start.consumed, cancel)
        items = self._stretch(epoch, 0, None, start.consumed - 1, cancel)
        found = next((item.id for item in items), None)
        if found != start.last_id:
            raise PatchlineError(
                f"the state is from another data set: its input {start.consumed:,} was {start.last_id!r}, "
                f"and that of {source.name} is {found!r}. Start this one without a state"
            )
        return items

    def _from_own_shards(
        self, epoch: int, consumed: int, total: int, rank: int, world_size: int, cancel: Event
    ) -> Iterator[_Share]:
        """This rank's share of each step, where each rank reads only its own stretch of the shards."""
        sizes = list(self._sampler(world_size).sizes(total))
        done = sum(end <= consumed for end in itertools.accumulate(sizes))

        def share(steps: Sequence[int], ranks: range) -> int:
            return sum(len(range(r, size, world_size)) * times for size, times in Counter(steps).items() for r in ranks)

        # The stretches start somewhere else in each epoch. Otherwise the end of a single shard is always dropped.
        origin = int(random.Random(f"{self._config.seed}/{epoch}").random() * total) if self._config.shuffle else 0
        first, stop = origin + share(sizes, range(rank)), origin + share(sizes, range(rank + 1))
        items = self._stretch(epoch, first, stop, share(sizes[:done], range(rank, rank + 1)), cancel)
        for size in sizes[done:]:
            yield size, None, list(itertools.islice(items, len(range(rank, size, world_size))))

    def _stretch(self, epoch: int, first: int, stop: int | None, skip: int, cancel: Event) -> Iterator[Item]:
        """Inputs `first` to `stop` of the epoch's shards, shuffled, without the first `skip` of the result."""
        config, parts = self._config, self._source.parts
        if config.shuffle:
            parts = [parts[index] for index in permutation(len(parts), config.seed, epoch)]

        def read_from(offset: int) -> Iterator[Item]:
            return unique(self._source.name, read_range(parts, first + offset, stop, cancel), parts)

        if not config.shuffle:
            return read_from(skip)
        return shuffled_stream(read_from, config.shuffle_buffer, f"{config.seed}/{epoch}/{first}", skip)

    def _spares(self, own: list[Item], total: int | None, key: str, cancel: Event) -> Iterator[Item]:
        """Candidates to stand in for rejects: any input if there is random access, or else what is within reach."""
        source, generator = self._source, random.Random(key)
        if isinstance(source, Listed):
            yield from (source.items[int(generator.random() * len(source.items))] for _ in range(16 + 2 * len(own)))
        yield from own
        if isinstance(source.parts[0], UserStream):
            yield from source.parts[0].head
        else:
            first = int(generator.random() * (total or 0))
            yield from read_range(source.parts, first, total and first + total, cancel)
