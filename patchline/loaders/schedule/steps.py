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
    """The inputs of one batch. If fewer than `least` decode, `spares` make up the number."""

    items: list[Sample | Reject]
    tag: Any = None
    least: int = 0
    spares: Callable[[], Iterable[Sample | Reject]] = tuple
    tag_within: Callable[[int], Any] | None = None  # if it may be cut short: the tag after its first so many inputs


@dataclass(frozen=True)
class Dealer(Generic[T]):
    batch_size: int | None  # None only with a token budget
    world_size: int
    drop_last: bool
    even: bool

    def sizes(self, total: int) -> Iterator[int]:
        """How many of `total` inputs each step takes, over all ranks."""
        while (size := self._size(total)) > 0:
            yield size
            total -= size

    def _size(self, remaining: int) -> int:
        full = (self.batch_size or 1) * self.world_size
        if remaining < full:
            return 0 if self.drop_last else remaining
        starves_a_rank = (
            self.even and not self.drop_last and self.batch_size != 1 and 0 < remaining - full < self.world_size
        )
        return remaining - self.world_size if starves_a_rank else full

    def by_count(self, items: Iterable[T], rank: int) -> Iterator[tuple[list[T], list[T]]]:
        """For each step, all of its inputs and this rank's."""
        items = iter(items)
        lookahead = ((self.batch_size or 1) + 1) * self.world_size
        window: list[T] = []
        while True:
            window += itertools.islice(items, lookahead - len(window))
            if not (size := self._size(len(window))):
                return
            yield window[:size], window[rank : size : self.world_size]
            del window[:size]

    def by_cost(self, items: Iterable[tuple[T, int]], rank: int, budget: int) -> Iterator[tuple[list[T], list[T]]]:
        """The same, with each batch filled until the next input would go over the budget."""
        batches: list[list[T]] = [[]]
        spent = 0
        for item, cost in items:
            if batches[-1] and (spent + cost > budget or len(batches[-1]) == self.batch_size):
                if len(batches) == self.world_size:
                    yield [*itertools.chain(*batches)], batches[rank]
                    batches = []
                batches.append([])
                spent = 0
            batches[-1].append(item)
            spent += cost
        is_full = len(batches) == self.world_size and (spent == budget or len(batches[-1]) == self.batch_size)
        if batches[0] and (is_full or not self.drop_last):
            while len(batches) < self.world_size:
                at = max(range(len(batches)), key=lambda index: len(batches[index]))
                half = (len(batches[at]) + 1) // 2
                batches[at : at + 1] = batches[at][:half], batches[at][half:]
            yield [*itertools.chain(*batches)], batches[rank]
