"""The worker processes that decode, and the shared memory through which files go out and pixels come back."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from typing import Any, TypeVar

import loky
import numpy as np
from loky.backend.context import LokyContext

from patchline.loaders.decode.cpu import worker
from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.cpu.worker import Outcome, PillowSettings, SharedFile

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # A file in the working directory must not stand in for a module.
    # Left alone, glibc returns each image's memory to the system, and faulting it in again takes a tenth of the time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
_CLOSE_ON_EXEC = 1
_PIECES_PER_WRITE = 1024
_KEPT_BLOCK_BYTES = 2**28  # A larger block is freed after its one use.
_T = TypeVar("_T")


def _create_memory_file() -> int:
    """Call the C library's `memfd_create`, which the `os` module of conda's Python lacks."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"patchline", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedBlock:
    """An anonymous file in memory. Unlike one in /dev/shm, it is not held to a container's 64 MB, and cannot leak."""

    def __init__(self, size: int) -> None:
        self._descriptor = descriptor = _create_memory_file()
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.shared = SharedDescriptor.of(descriptor)
        self.memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)

    def write(self, pieces: Sequence[Any], at: int) -> None:
        """Copy buffers into the block, back to back, without holding the interpreter lock."""
        for first in range(0, len(pieces), _PIECES_PER_WRITE):
            some = pieces[first : first + _PIECES_PER_WRITE]
            end = at + sum(map(len, some))
            if os.pwritev(self._descriptor, some, at) < end - at:  # One call writes at most 2 GB.
                np.concatenate([np.frombuffer(piece, np.uint8) for piece in some], out=self.memory[at:end])
            at = end


class SpareBlocks:
    """Shared memory that is used again, since fresh pages cost more than filling them does. Any thread may use it."""

    def __init__(self) -> None:
        self._blocks: deque[SharedBlock] = deque()

    def take(self, size: int) -> SharedBlock:
        """A block of at least `size` bytes. After an error, drop it, since a worker may still be writing to it."""
        with contextlib.suppress(IndexError):
            if len((block := self._blocks.pop()).memory) >= size:
                return block
        return SharedBlock(1 << size.bit_length())

    def keep(self, block: SharedBlock) -> None:
        if len(block.memory) <= _KEPT_BLOCK_BYTES:
            self._blocks.append(block)

    def clear(self) -> None:
        self._blocks.clear()


class WorkerProcesses:
    """A pool that starts on request, and again after a worker has died. Any thread may use it."""

    def __init__(self, count: int, environment: Mapping[str, str] | None = None) -> None:
        self._count = count
        self._environment = environment
        self._can_start = sys.platform == "linux" and not getattr(sys, "frozen", False)
        self._pool: Any = None
        self._lock = threading.Lock()
        self._spare_blocks = SpareBlocks()

    def start(self) -> bool:
        """Start the workers unless they are running. False where none can start, as in a daemonic process."""
        with self._lock:
            if self._pool is None and self._can_start:
                try:
                    self._pool = _started_pool(self._count, self._environment)
                except Exception:  # Threads give the same pixels.
                    self._can_start = False
            return self._can_start

    @contextlib.contextmanager
    def block(self, size: int) -> Iterator[SharedBlock]:
        """At least `size` bytes. The block is used again, unless there is an error."""
        block = self._spare_blocks.take(size)
        yield block
        self._spare_blocks.keep(block)

    def submit(self, block: SharedBlock, files: Sequence[SharedFile], whiten: bool) -> Callable[[], list[Outcome]]:
        """Start decoding `files`. The returned function waits for their outcomes."""
        pool, future = self._pool, None
        if pool is not None:
            with contextlib.suppress(BrokenExecutor, RuntimeError):  # It has broken since it was started.
                future = _submit(pool, block, files, whiten)

        def wait() -> list[Outcome]:
            with contextlib.suppress(BrokenExecutor):
                if future is not None:
                    return future.result()
            with self._lock:
                if self._pool is pool:
                    self._pool = None
            return list(_decode_in_isolation(block, files, whiten))

        return wait

    def run(self, task: Callable[..., _T], *args: Any, timeout: float | None = None) -> _T:
        """Call `task` in a started worker, and wait. After a BrokenExecutor, the workers must be started again."""
        pool = self._pool
        if pool is None:
            raise RuntimeError("the worker processes are closed")
        try:
            result: _T = pool.submit(task, *args).result(timeout)
        except BrokenExecutor:
            self.close()
            raise
        return result

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)
        self._spare_blocks.clear()


def _started_pool(count: int, environment: Mapping[str, str] | None = None) -> Any:
    """A pool whose workers have shown that they can run, and can open our shared memory."""
    block = SharedBlock(1)
    context = LokyContext()  # By name, it would be joblib's copy of loky in any program that imports scikit-learn.
    pool = loky.ProcessPoolExecutor(
        count,
        context=context,
        initializer=worker.start_worker,
        initargs=[os.getpid()],
        env={**_ENVIRONMENT, **(environment or {})},
    )
    # The first task starts the workers. They inherit this mask, so that Ctrl-C does not reach them as they import.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        _submit(pool, block, [], False).result()
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _submit(pool: Any, block: SharedBlock, files: Sequence[SharedFile], whiten: bool) -> Future[list[Outcome]]:
    future: Future[list[Outcome]] = pool.submit(
        worker.decode_shared, block.shared, files, whiten, PillowSettings.current()
    )
    return future


def _decode_in_isolation(block: SharedBlock, files: Sequence[SharedFile], whiten: bool) -> Iterator[Outcome]:
    """After a worker has died, decode each file that was under way alone, so that only the culprit is rejected."""
    pool = _started_pool(1)
    try:
        for file in files:
            try:
                yield from _submit(pool, block, [file], whiten).result()
            except BrokenExecutor as error:
                if "SIGKILL" in str(error):  # That is the system's doing, and no fault of the file.
                    raise MemoryError("the system killed a worker process, most likely for lack of memory") from error
                yield Outcome(reason="damaged: it crashes the decoder")
                pool = _started_pool(1)
    finally:
        pool.shutdown(kill_workers=True)
