"""Retries for requests to remote storage."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")

_RETRY_PAUSES = (0.2, 1.0, 3.0)  # in seconds
# Every fsspec backend has its own errors for a dropped connection, so all errors but these are retried.
_FINAL_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)


def retrying(action: Callable[[], T]) -> T:
    """Call `action`, and again after each pause while it fails for a cause that may pass."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_not_exception_type(_FINAL_ERRORS),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _RETRY_PAUSES)),
        stop=tenacity.stop_after_attempt(len(_RETRY_PAUSES) + 1),
        reraise=True,
    )(action)
