"""Threads for requests, made so that a silent server delays neither Ctrl-C nor the program's exit."""

import atexit
import contextlib
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

URL_TIMEOUT = 20.0  # in seconds
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 0.25  # for threads that may be waiting for a server

# A task in `DaemonThreads` inherits the timeout of the code that submits it.
_timeout = contextvars.ContextVar("url_timeout", default=URL_TIMEOUT)
_this_thread = threading.local()


@contextlib.contextmanager
def url_timeout(seconds: float) -> Iterator[None]:
    """Within the block, a request fails once its server has been silent for this long."""
    token = _timeout.set(seconds)
    try:
        yield
    finally:
        _timeout.reset(token)


def current_timeout() -> float:
    return _timeout.get()


def stop_flag() -> bytearray:
    """The byte that is set once this thread's read is no longer wanted. C code can watch it without the GIL."""
    return getattr(_this_thread, "stop", None) or bytearray(1)


def raise_if_stopped() -> None:
    """End a long step of a background read whose consumer has gone."""
    if stop_flag()[0]:
        raise CancelledError


def pause(seconds: float) -> None:
    """Sleep, unless or until this thread's read is no longer wanted."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, _POLL_SECONDS))


class DaemonThreads(Executor):
    """A pool of up to `count` threads. Python would join those of a `ThreadPoolExecutor` before it exits.

    Shutting down always cancels what is left, and sets the threads' `stop_flag`. It then waits only briefly for a
    running task, unless the pool `is_joined`. The tasks of such a pool wait for servers through `interruptibly`.
    """

    def __init__(self, count: int, name: str, *, is_joined: bool = False) -> None:
        self._count = count
        self._name = name
        self._is_joined = is_joined
        self._stop = bytearray(1)
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []
        if is_joined:
            _joined_pools[self] = os.getpid()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        context = contextvars.copy_context()
        with self._lock:
            if self._stop[0]:
                raise CancelledError
            self._unfinished.add(future)
            self._tasks.put((future, lambda: context.run(function, *arguments, **options)))
            if len(self._threads) < min(len(self._unfinished), self._count):
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._stop[0] = True
        self._tasks.put(None)
        if stop_flag() is self._stop:  # The garbage collector may get here in one of these very threads.
            wait = False
        with self._lock:
            unfinished = self._unfinished.copy()
        for future in unfinished:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(CancelledError())
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads if wait else ():
            thread.join(None if self._is_joined else max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        _this_thread.stop = self._stop
        if self._is_joined:  # A second thread waits for servers in this one's place, and keeps its connections.
            _this_thread.request_thread = DaemonThreads(1, "patchline-remote")
        while (task := self._tasks.get()) is not None and not self._stop[0]:
            self._run(*task)
            del task  # Its result may be large, and the next task may be long in coming.
        self._tasks.put(None)  # Each thread that ends wakes the next.
        if self._is_joined:
            _this_thread.request_thread.shutdown(wait=False)

    def _run(self, future: Future[Any], call: Callable[[], Any]) -> None:
        with contextlib.suppress(InvalidStateError):  # Shutting down has cancelled the future during the call.
            try:
                result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        self._unfinished.discard(future)


_joined_pools: weakref.WeakKeyDictionary[DaemonThreads, int] = weakref.WeakKeyDictionary()  # with their processes


@atexit.register
def _join_pools() -> None:
    """A thread that is still inside a C++ library when the interpreter ends would abort the process."""
    for pool, process in list(_joined_pools.items()):
        if process == os.getpid():
            pool.shutdown()


def interruptibly(call: Callable[[], T]) -> T:
    """Make a call that may block. A thread that will be joined leaves it to another, and gives up once stopped."""
    request_thread: DaemonThreads | None = getattr(_this_thread, "request_thread", None)
    if request_thread is None:
        return call()
    future = request_thread.submit(call)
    while not wait([future], _POLL_SECONDS).done:
        raise_if_stopped()
    return future.result()
