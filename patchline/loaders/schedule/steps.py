"""Cutting a sequence of inputs into steps, and each step among the ranks.

No rank talks to another: the cuts depend only on the inputs that remain, never on which of them decode. So all ranks
agree on them, and a pass that resumes at some position makes the cuts that the first would have made.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from patchline.loaders.sample import Reject, Sample

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Step:
    """The inputs of one batch on one rank."""

    samples: list[Sample | Reject]
    tag: Any = None  # comes back with the batch, to say how far the pass has got
    min_images: int = 0  # If fewer decode, stand-ins from `spares` make up the number.
    spares: Callable[[], Iterable[Sample | Reject]] = tuple
    # Given for a step that may become several batches. It returns the tag after the step's first so many inputs.
    tag_within: Callable[[int], Any] | None = None


@dataclass(frozen=True)
class BatchSampler(Generic[T]):
    """Groups inputs into steps. Each step is yielded as all of its inputs, and then this rank's share of them."""

    batch_size: int | None  # None only with a token budget
    world_size: int
    drop_last: bool
    even: bool

    @property
    def _full_step(self) -> int:
        return (self.batch_size or 1) * self.world_size

    @property
    def _shares_last_steps(self) -> bool:
        """Whether the last two steps may share their inputs, so that no rank goes without."""
        return self.even and not self.drop_last and self.batch_size != 1 and self.world_size > 1

    def sizes(self, total: int) -> Iterator[int]:
        """How many of `total` inputs each step takes, over all ranks."""
        while (size := self._next_size(total)) > 0:
            yield size
            total -= size

    def _next_size(self, remaining: int) -> int:
        if remaining < self._full_step:
            return 0 if self.drop_last else remaining
        starves_a_rank = self._shares_last_steps and 0 < remaining - self._full_step < self.world_size
        return remaining - self.world_size if starves_a_rank else self._full_step

    def by_count(self, items: Iterable[T], rank: int) -> Iterator[tuple[list[T], list[T]]]:
        """Steps of `batch_size` inputs a rank. It reads past a step only where the step's size depends on that."""
        items = iter(items)
        lookahead = self._full_step + (self.world_size if self._shares_last_steps else 0)
        window: list[T] = []
        while True:
            window += itertools.islice(items, lookahead - len(window))
            if not (size := self._next_size(len(window))):
                return
            yield window[:size], window[rank : size : self.world_size]
            del window[:size]

    def by_cost(
        self, items: Iterable[tuple[T, int]], rank: int, budget: int, *, is_live: bool = False
    ) -> Iterator[tuple[list[T], list[T]]]:
        """Steps in which each rank's batch is filled until the next input would go over `budget`.

        A batch at exactly its budget still has room for a reject, which costs nothing. In a live stream it does not
        wait for one.
        """
        batches: list[list[T]] = [[]]
        spent = 0

        def is_full(at_budget: bool) -> bool:
            return len(batches) == self.world_size and (at_budget or len(batches[-1]) == self.batch_size)

        for item, cost in items:
            if batches[-1] and (spent + cost > budget or len(batches[-1]) == self.batch_size):
                if len(batches) == self.world_size:
                    yield [*itertools.chain(*batches)], batches[rank]
                    batches = []
                batches.append([])
                spent = 0
            batches[-1].append(item)
            spent += cost
            if is_full(is_live and spent == budget):
                yield [*itertools.chain(*batches)], batches[rank]
                batches, spent = [[]], 0
        if batches[0] and (is_full(spent == budget) or not self.drop_last):
            while len(batches) < self.world_size:  # The longest batch is halved, until every rank has one.
                at = max(range(len(batches)), key=lambda index: len(batches[index]))
                half = (len(batches[at]) + 1) // 2
                batches[at : at + 1] = batches[at][:half], batches[at][half:]
            yield [*itertools.chain(*batches)], batches[rank]
