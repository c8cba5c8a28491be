"""The order of a mixture: which source gives each input, and which of its inputs that is.

Each source is an endless run of passes, and the mixture one endless sequence that is cut into epochs. How much each
source has given by any position follows from the weights alone, so a rank or a resumed pass can start anywhere.
Saved states rely on all of this.
"""

import itertools
import random
from collections.abc import Iterator
from fractions import Fraction
from threading import Event

import numpy as np

from patchline.configs.job import LoaderConfig
from patchline.errors import PatchlineError
from patchline.loaders.sample import Sample
from patchline.loaders.schedule.source_order import Item, SourceOrder
from patchline.loaders.sources.base import total_count
from patchline.loaders.sources.mixture import SOURCE_INDEX, MixedSample, Mixture

_BLOCK = 4096  # inputs whose sources are chosen at once
_SEED_STEP = 0x9E3779B97F4A7C15  # between the seeds of two sources, so that those of one length get other orders
_TURNS_PER_LIVE_EPOCH = 2**32


class MixtureOrder:
    """As `SourceOrder`, for a mixture. An epoch is as long as the sources together, or ends with one of its streams."""

    def __init__(self, mixture: Mixture, config: LoaderConfig) -> None:
        self._mixture = mixture
        self._config = config
        self._orders = {
            index: SourceOrder(member, config.model_copy(update={"seed": (config.seed + index * _SEED_STEP) % 2**64}))
            for index, member in mixture.drawn.items()
        }
        shares = [Fraction(str(mixture.shares[index])) for index in self._orders]
        rests = reversed(list(itertools.accumulate(reversed(shares))))
        self._shares_of_rest = [share / rest for share, rest in zip(shares, rests, strict=True)]
        self.has_random_access = all(order.has_random_access for order in self._orders.values())
        self.is_live = any(order.is_live for order in self._orders.values())

    @property
    def total(self) -> int | None:
        """The inputs of an epoch, if the mixture has no stream and its shards have been counted."""
        for index, order in self._orders.items():
            if order.total == 0:
                raise PatchlineError(
                    f"source {index} of the mixture, {self._mixture.members[index].name}, has no images: "
                    "leave it out, or give it the weight 0"
                )
        return None if self.is_live else total_count(order.total for order in self._orders.values())

    def origin(self, epoch: int) -> int:
        """Where the epoch's first stretch starts. Each source moves its own origin, so the mixture's stays at 0."""
        return 0

    def stretch(self, epoch: int, first: int, stop: int | None, skip: int, cancel: Event) -> Iterator[Item]:
        """Inputs `first` to `stop` of the epoch, without the first `skip` of them."""
        total = self.total
        start = first if total is None else epoch * total + first
        end = None if total is None else epoch * total + (total if stop is None else stop)
        if end is not None and start + skip >= end:
            return
        block_start = start + skip - skip % _BLOCK
        blocks = (self._block(epoch, at, end) for at in itertools.count(block_start, _BLOCK))
        choices = itertools.chain.from_iterable(itertools.takewhile(bool, blocks))
        given = self._given(block_start)
        for choice in itertools.islice(choices, skip % _BLOCK):
            given[choice] += 1
        ends = [None] * len(given) if end is None else self._given(end)
        runs = [
            self._run(index, epoch, run_start, run_end, done - run_start, cancel)
            for index, run_start, run_end, done in zip(self._orders, self._given(start), ends, given, strict=True)
        ]
        for choice in choices:
            if (item := next(runs[choice], None)) is None:
                return
            yield item

    def _given(self, position: int) -> list[int]:
        """How many of the first `position` inputs each source gives. Each takes its share of what the earlier leave."""
        counts = []
        for share in self._shares_of_rest:
            counts.append(round(position * share))
            position -= counts[-1]
        return counts

    def _block(self, epoch: int, start: int, end: int | None) -> list[int]:
        """The source of each input of the block at `start`.

        A source's inputs are spread evenly, so that every step has the weights. With `shuffle`, each falls anywhere
        within its interval: a fixed rhythm could give a rank one source only.
        """
        stop = start + _BLOCK if end is None else max(min(start + _BLOCK, end), start)
        counts = [after - before for before, after in zip(self._given(start), self._given(stop), strict=True)]
        generator = random.Random(f"{self._config.seed}/{epoch}/{start}")
        offset = generator.random if self._config.shuffle else lambda: 0.5
        places = [(number + offset()) / count for count in counts for number in range(count)]
        return np.repeat(np.arange(len(counts)), counts)[np.argsort(places, kind="stable")].tolist()

    def _run(self, index: int, epoch: int, start: int, end: int | None, skip: int, cancel: Event) -> Iterator[Item]:
        """Inputs `start` to `end` of one source's passes, without the first `skip`. A stream makes only one pass."""
        order = self._orders[index]
        if order.is_live:
            yield from _marked(order.stretch(epoch, 0, None, skip, cancel), index, 0)
            return
        count = order.total or 1
        # Beside a stream, it is not known where the last epoch ended. So each epoch has passes of its own.
        earlier_turns = epoch * _TURNS_PER_LIVE_EPOCH if self.is_live else 0
        for turn in itertools.count(start // count):
            first = max(start - turn * count, 0)
            stop = count if end is None else min(end - turn * count, count)
            if first >= stop:
                return
            if skip < stop - first:
                origin = order.origin(earlier_turns + turn)
                items = order.stretch(earlier_turns + turn, origin + first, origin + stop, skip, cancel)
                yield from _marked(items, index, turn)
            skip = max(skip - (stop - first), 0)

    def spares(self, own: list[Item], key: str, cancel: Event) -> Iterator[Item]:
        """Candidates to stand in for rejects. A source is chosen by its weight, and offers what it would alone."""
        indices = list(self._orders)
        weights = [self._mixture.shares[index] for index in indices]
        (chosen,) = random.Random(f"{key}/source").choices(indices, weights)
        for index in sorted(indices, key=lambda index: index != chosen):
            order = self._orders[index]
            if index == chosen and not order.has_random_access:
                yield from own
            yield from _marked(order.spares([], key, cancel), index, 0)


def _marked(items: Iterator[Item], index: int, turn: int) -> Iterator[Item]:
    for item in items:
        if isinstance(item, Sample):
            item = MixedSample(item.id, item.image, {**item.metadata, SOURCE_INDEX: index}, turn)
        yield item
