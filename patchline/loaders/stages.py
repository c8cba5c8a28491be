"""Running a list of stages in threads, so that their results come out in the order in which the inputs went in."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from patchline.errors import PatchlineError

_STALL_PATIENCE_SECONDS = 3  # A thread that is stuck in a user's source or a server ends by itself when that returns.
_END = object()


@dataclass(frozen=True)
class Stage:
    """`function` turns one input into any number of results, and runs in `threads` threads at once.

    A thread keeps each result until the next stage has taken it, so a stage holds at most one result per thread. With
    `cost`, an input also waits until those in the stage cost no more than `budget` together with it. A stage that
    `may_stall` waits for the outside world, so closing does not wait long for it. It uses `executors`.
    """

    name: str
    function: Callable[[Any], Iterable[Any]]
    threads: int = 1
    cost: Callable[[Any], int] = lambda item: 0
    budget: int = 0
    may_stall: bool = False
    executors: Sequence[Executor] = ()


class _Mailbox:
    """Where one thread leaves its results."""

    def __init__(self) -> None:
        self.results: SimpleQueue[Any] = SimpleQueue()
        self.receipts: SimpleQueue[None] = SimpleQueue()


class _RunningStage:
    """A stage's threads. Iterating gives their results, and raises their errors, in the order of the inputs."""

    def __init__(self, stage: Stage, inputs: Iterator[Any], stop: threading.Event) -> None:
        self.stage = stage
        self._inputs = inputs
        self._stop = stop
        self._taking = threading.Lock()
        self._turns: SimpleQueue[_Mailbox | None] = SimpleQueue()  # whose mailbox has the next input's results
        self._room = threading.Condition()
        self._spent = 0
        self._mailboxes = [_Mailbox() for _ in range(stage.threads)]
        self.threads = [
            threading.Thread(target=self._work, args=[mailbox], name=f"patchline-{stage.name}", daemon=True)
            for mailbox in self._mailboxes
        ]

    def __iter__(self) -> Iterator[Any]:
        while not self._stop.is_set() and (mailbox := self._turns.get()) is not None:
            while (result := mailbox.results.get()) is not _END and not self._stop.is_set():
                if isinstance(result, BaseException):
                    raise result
                mailbox.receipts.put(None)
                yield result
                del result  # It may be large, and the next one may take long.

    def wake(self) -> None:
        """Let every thread that waits on this stage see that `stop` is set."""
        self._turns.put(None)
        for mailbox in self._mailboxes:
            mailbox.results.put(_END)
            mailbox.receipts.put(None)
        for executor in self.stage.executors:
            executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        for thread in self.threads:
            if thread.is_alive():
                thread.join()
        for executor in self.stage.executors:
            executor.shutdown()

    def _work(self, mailbox: _Mailbox) -> None:
        while not self._stop.is_set():
            try:
                if not self._do_next(mailbox):
                    return
            except BaseException as error:
                mailbox.results.put(error)
                return

    def _do_next(self, mailbox: _Mailbox) -> bool:
        """Take one input and hand over its results. False if there are no more inputs."""
        with contextlib.ExitStack() as cleanup:
            with self._taking:
                self._turns.put(mailbox)
                item = next(self._inputs, _END)
                if item is _END:
                    mailbox.results.put(_END)
                    self._turns.put(None)
                    return False
                cleanup.enter_context(self._within_budget(self.stage.cost(item)))
            results = () if self._stop.is_set() else self.stage.function(item)
            if isinstance(results, Generator):
                cleanup.callback(results.close)
            for result in results:
                mailbox.results.put(result)
                del result
                mailbox.receipts.get()
                if self._stop.is_set():
                    return False
        mailbox.results.put(_END)
        return True

    @contextlib.contextmanager
    def _within_budget(self, cost: int) -> Iterator[None]:
        with self._room:
            self._room.wait_for(lambda: not self._spent or self._spent + cost <= self.stage.budget)
            self._spent += cost
        try:
            yield
        finally:
            with self._room:
                self._spent -= cost
                self._room.notify()


class StagePipeline:
    """Stages that run one after the other on `inputs`, which a thread of its own iterates. Closing it sets `stop`."""

    def __init__(self, inputs: Iterable[Any], stages: Sequence[Stage], stop: threading.Event) -> None:
        self._stop = stop
        self._process = os.getpid()
        self._closing = threading.RLock()  # A second caller of `close` must also wait until the threads have ended.
        # The first stage has one input, `inputs` itself, and its results are the items of that.
        self._stages = [_RunningStage(Stage("schedule", iter, may_stall=True), iter([inputs]), stop)]
        for stage in stages:
            self._stages.append(_RunningStage(stage, iter(self._stages[-1]), stop))
        try:
            for running in reversed(self._stages):
                for thread in running.threads:
                    thread.start()
        except BaseException:  # After a Ctrl-C here, the caller would have nothing to close.
            self.close()
            raise

    def __iter__(self) -> Iterator[Any]:
        for result in self._stages[-1] if self._stages else ():
            yield result
            if os.getpid() != self._process:
                raise PatchlineError(
                    "the process has forked since this pass began, and has lost its threads: start a new pass"
                )

    def close(self) -> None:
        """Stop the threads and the executors, and wait for them. None of them may be the caller."""
        if os.getpid() != self._process:
            return  # A forked child has none of the threads, and may have inherited their locks held.
        self._stop.set()
        with self._closing:
            self._join_stages()

    def _join_stages(self) -> None:
        stages, self._stages = self._stages, []  # Their mailboxes hold results, and with them GPU memory.
        for running in stages:
            running.wake()
        deadline = time.monotonic() + _STALL_PATIENCE_SECONDS
        for running in reversed(stages):
            if running.stage.may_stall:
                in_background(running.join, patience=deadline - time.monotonic())
            else:
                running.join()


def in_background(function: Callable[[], None], patience: float = 0.0) -> None:
    """Call `function` in a new thread, and wait up to `patience` seconds for it."""
    thread = threading.Thread(target=function, name="patchline-close", daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
        thread.start()
        thread.join(max(patience, 0.0))
