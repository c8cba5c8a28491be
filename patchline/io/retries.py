"""Retries for requests to remote storage."""

import math
import random
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

from patchline.errors import PatchlineError
from patchline.io.waiting import interruptibly, pause

T = TypeVar("T")

_RETRY_PAUSES = (0.2, 1.0, 3.0)  # in seconds
_JITTER = 0.25  # Requests that failed together must not all return together.
_random = random.Random()  # The module's own functions would change the numbers of a program that has seeded them.


class RefusedError(OSError):
    """A request that would fail in the same way if it were made again."""


class UnavailableError(OSError):
    """A request that failed for a cause that may pass, which says nothing about the file.

    Attributes:
        tries: How often the request is worth making now, if not as often as usual.
        retry_after: How many seconds the server has asked us to wait.
    """

    def __init__(self, message: str, tries: float | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.tries = tries
        self.retry_after = retry_after


UNTIL_SERVED = math.inf  # as `tries`: the request is made again however often it has failed
# Every fsspec backend has its own errors for a dropped connection, so all errors but these are retried.
FINAL_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    RefusedError,
    PatchlineError,
    CancelledError,
)


def retrying(action: Callable[[], T]) -> T:
    """Call `action`, and again after each pause while it fails for a cause that may pass."""
    return interruptibly(lambda: _until_done(action))


def _until_done(action: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return action()
        except FINAL_ERRORS:
            raise
        except Exception as error:
            failures += 1
            tries, asked = (error.tries, error.retry_after) if isinstance(error, UnavailableError) else (None, 0.0)
            if failures >= (tries or len(_RETRY_PAUSES) + 1):
                raise
        backoff = _RETRY_PAUSES[min(failures, len(_RETRY_PAUSES)) - 1]
        pause(max(backoff, asked) * (1 + _JITTER * _random.random()))
