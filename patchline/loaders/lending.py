"""Handing out memory that is used again, as an array that needs no closing."""

import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

_T = TypeVar("_T")


def lend(memory: np.ndarray, take_back: Callable[[_T], object], owner: _T) -> np.ndarray:
    """Flat uint8 `memory` as a new array. Once no view of that array is left, `take_back` is called with `owner`."""
    array = np.frombuffer(memory.data, np.uint8)  # Slices of a plain view would refer to `memory` instead.
    weakref.finalize(array, take_back, owner).atexit = False
    return array
