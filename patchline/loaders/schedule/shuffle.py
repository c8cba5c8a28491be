"""Seeded shuffles. Saved states rely on them, so they use only generators whose output is frozen across versions."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    """The order of `count` inputs in this epoch."""
    return np.random.RandomState([*divmod(seed, 2**32), *divmod(epoch, 2**32)]).permutation(count)


def shuffled_stream(read_from: Callable[[int], Iterable[T]], size: int, key: str, skip: int) -> Iterator[T]:
    """A stream through a shuffle buffer, without the first `skip` that come out.

    `read_from(n)` gives the stream from its entry `n`. Reading starts at the oldest entry that is still due.
    """
    generator = random.Random(key)
    held = list(range(size))  # Replaying the buffer with positions alone shows which entries it still holds.
    # Within `size` of its end the stream may have run dry, and what the buffer then holds is not known here.
    for newest in range(size, skip):
        held[int(generator.random() * size)] = newest
    start = min(held)
    entries = itertools.chain(itertools.repeat(None, start), read_from(start))
    return (entry for entry in itertools.islice(_buffered(entries, size, key), skip, None) if entry is not None)


def _buffered(items: Iterator[T], size: int, key: str) -> Iterator[T]:
    """Each new item takes the place of a random one in the buffer, which comes out."""
    generator = random.Random(key)
    buffer = list(itertools.islice(items, size))
    for item in items:
        slot = int(generator.random() * size)
        yield buffer[slot]
        buffer[slot] = item
    while buffer:
        slot = int(generator.random() * len(buffer))
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        yield buffer.pop()
