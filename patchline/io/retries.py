"""Retries for requests to remote storage."""

import math
import random
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

import tenacity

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


UNTIL_SERVED = math.inf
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
    policy = tenacity.Retrying(retry=_may_pass, wait=_next_pause, sleep=pause)
    return interruptibly(lambda: policy(action))


def _may_pass(state: tenacity.RetryCallState) -> bool:
    error = state.outcome and state.outcome.exception()
    if not isinstance(error, Exception) or isinstance(error, FINAL_ERRORS):
        return False
    return state.attempt_number < (getattr(error, "tries", None) or len(_RETRY_PAUSES) + 1)


def _next_pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    backoff = _RETRY_PAUSES[min(state.attempt_number, len(_RETRY_PAUSES)) - 1]
    asked = error.retry_after if isinstance(error, UnavailableError) else 0.0
    return max(backoff, asked) * (1 + _JITTER * _random.random())
