"""Stop a run on SIGTERM as on Ctrl-C, so that a scheduler's notice costs none of the rows so far."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Within the block, SIGTERM raises SystemExit, unless the program has made its own arrangement for it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def keep_sigterm_handler() -> Iterator[None]:
    """Put the handler back if the block replaces it, as `ray.init` does."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _exit(number: int, frame: FrameType | None) -> None:
    # A launcher such as torchrun passes on the signal that the scheduler has already sent to every process.
    # That second one must not cut the last write short.
    signal.signal(number, lambda number, frame: None)
    raise SystemExit(128 + number)
