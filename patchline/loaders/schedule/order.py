"""Which inputs a rank gets in each step of an epoch, from any position. It reads no pixels."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from threading import Event
from typing import Any, NamedTuple

from patchline.configs.job import LoaderConfig
from patchline.errors import PatchlineError
from patchline.loaders.schedule.mixing import MixtureOrder
from patchline.loaders.schedule.patch_counts import PatchCounts
from patchline.loaders.schedule.source_order import Item, SourceOrder
from patchline.loaders.schedule.steps import BatchSampler, Step
from patchline.loaders.sources.base import Source
from patchline.loaders.sources.clips import check_all_probed
from patchline.loaders.sources.counts import count_shards
from patchline.loaders.sources.mixture import Mixture
from patchline.processors.plan import Processor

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
        self._is_mixture = isinstance(source, Mixture)
        self._inputs = MixtureOrder(source, config) if isinstance(source, Mixture) else SourceOrder(source, config)
        self.is_live = self._inputs.is_live
        self._patches = PatchCounts(processor, config, source.media, is_live=self.is_live)
        self._budgeted_lengths: dict[tuple[int, int, int], int] = {}

    def terms(self, world_size: int) -> dict[str, Any]:
        """The settings without which a position means something else."""
        config = self._config
        terms: dict[str, Any] = {"shuffle": config.shuffle, "seed": config.seed}
        if isinstance(self._source, Mixture):
            terms["weights"] = list(self._source.shares)
        if config.shuffle and not self._inputs.has_random_access:
            terms["shuffle_buffer"] = config.shuffle_buffer
        if self._splits_shards(world_size):
            terms |= {"world_size": world_size, "batch_size": config.batch_size}
            terms |= {"drop_last": config.drop_last, "even_steps": config.is_even}
        return terms

    def length(self, epoch: int, rank: int, world_size: int) -> int | None:
        """This rank's steps in a whole epoch, where that can be known."""
        config = self._config
        if config.max_patches:
            if not self._inputs.has_random_access:
                return None
            varies = config.shuffle or self._is_mixture or config.augment.window_seconds
            key = (epoch if varies else 0, rank, world_size)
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
            shares = self._from_one_sequence(self._sequence(epoch, start, cancel), epoch, rank, world_size)
        position = start
        for size, last_id, own in shares:
            before, consumed = position, position.consumed + size
            is_last = total is not None and not any(sampler.sizes(total - consumed))
            position = Position(consumed, last_id, is_last=is_last)
            if config.is_even:
                key = f"{config.seed}/{epoch}/{consumed}/{rank}"
                yield Step(own, position, min_images, functools.partial(self._inputs.spares, own, key, cancel))
            elif own[before.within :]:
                yield Step(own[before.within :], position, tag_within=before.further)

    def _from_one_sequence(self, items: Iterator[Item], epoch: int, rank: int, world_size: int) -> Iterator[_Share]:
        """This rank's share of each step, where every rank walks through all the inputs."""
        sampler, budget = self._sampler(world_size), self._config.max_patches
        if budget:
            cuts = sampler.by_cost(self._patches(items, epoch), rank, budget, is_live=self.is_live)
        else:
            cuts = sampler.by_count(items, rank)
        return ((len(step), step[-1].id if self.is_live else None, own) for step, own in cuts)

    def _sampler(self, world_size: int) -> BatchSampler[Item]:
        return BatchSampler(self._config.batch_size, world_size, self._config.drop_last, self._config.is_even)

    def _splits_shards(self, world_size: int) -> bool:
        """Whether each rank reads its own stretch of the shards. Otherwise all walk through one sequence."""
        return world_size > 1 and not (self._inputs.has_random_access or self.is_live or self._config.max_patches)

    def _total(self, rank: int, world_size: int, cancel: Event | None = None) -> int | None:
        """The number of inputs, if it is known. Shards are counted only where the steps depend on their counts."""
        if world_size > 1:
            check_all_probed(self._source)
        if self._is_mixture or (not self._config.max_patches and (self._config.is_even or world_size > 1)):
            count_shards(self._source.parts, rank, world_size, cancel)
        return self._inputs.total

    def _sequence(self, epoch: int, start: Position, cancel: Event) -> Iterator[Item]:
        """All the epoch's inputs from `start` on, in the epoch's order."""
        if start.last_id is None:
            return self._inputs.stretch(epoch, 0, None, start.consumed, cancel)
        items = self._inputs.stretch(epoch, 0, None, start.consumed - 1, cancel)
        found = next((item.id for item in items), None)
        if found != start.last_id:
            raise PatchlineError(
                f"the state is from another data set: its input {start.consumed:,} was {start.last_id!r}, "
                f"and that of {self._source.name} is {found!r}. Start this one without a state"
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

        origin = self._inputs.origin(epoch)
        first, stop = origin + share(sizes, range(rank)), origin + share(sizes, range(rank + 1))
        items = self._inputs.stretch(epoch, first, stop, share(sizes[:done], range(rank, rank + 1)), cancel)
        for size in sizes[done:]:
            yield size, None, list(itertools.islice(items, len(range(rank, size, world_size))))
