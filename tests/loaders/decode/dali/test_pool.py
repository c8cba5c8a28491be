"""Each thread gets its own batch's output, and further pipelines start by a clock that the tests move."""

import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from patchline.loaders.decode.dali import pool as pool_module
from patchline.loaders.decode.dali.pool import PipelinePool

LIMIT, PATIENCE = 3, 1.0


class Negating:
    """A pipeline whose output is its batch negated. It notes how deep its queue got, and fails if threads overlap."""

    def __init__(self, work=lambda: None):
        self.batches, self.deepest, self.work, self.in_use = deque(), 0, work, threading.Lock()

    def schedule(self, batch):
        assert not self.in_use.locked()
        self.batches.append(batch)
        self.deepest = max(self.deepest, len(self.batches))

    def collect(self):
        assert self.in_use.acquire(blocking=False)
        self.work()
        self.in_use.release()
        return -self.batches.popleft()


def pipelines_after(monkeypatch, threads, starting=0.0, pause=0.0):
    """The pipelines that 200 batches start. By the pool's clock, each batch takes 0.1 s and then `pause`."""
    clock, pipelines = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work():
        time.sleep(0.001)
        clock.now += 0.1

    def start():
        clock.now += starting
        pipelines.append(Negating(work))
        return pipelines[-1]

    def run(batch):
        clock.now += pause
        return pool.run(batch)

    pool = PipelinePool(start, LIMIT, PATIENCE)
    with ThreadPoolExecutor(threads) as executor:
        assert list(executor.map(run, range(200))) == [-batch for batch in range(200)]
    return pipelines


def test_a_backlog_keeps_two_batches_in_a_pipeline_and_starts_more_up_to_the_limit(monkeypatch):
    assert [pipeline.deepest for pipeline in pipelines_after(monkeypatch, threads=16)] == [2] * LIMIT


def test_neither_a_slow_start_nor_a_busy_pipeline_without_a_backlog_starts_another(monkeypatch):
    assert len(pipelines_after(monkeypatch, threads=1, starting=3)) == 1
    assert len(pipelines_after(monkeypatch, threads=1, pause=5)) == 1


def test_a_pipeline_is_kept_unless_it_raises():
    pipelines = []
    pool = PipelinePool(lambda: pipelines.append(Negating()) or pipelines[-1], LIMIT, PATIENCE)
    assert [pool.run(1), pool.run(2), len(pipelines)] == [-1, -2, 1]
    with pytest.raises(TypeError):
        pool.run("no number")
    assert [pool.run(3), len(pipelines), pool.started] == [-3, 2, 1]


def test_no_thread_is_left_waiting_when_pipelines_raise():
    pool = PipelinePool(lambda: Negating(lambda: time.sleep(0.001)), LIMIT, PATIENCE)
    with ThreadPoolExecutor(8) as executor:
        outputs = [executor.submit(pool.run, batch if batch % 5 else "no number") for batch in range(100)]
    for batch, output in enumerate(outputs):
        assert isinstance(output.exception(), TypeError) or output.result() == -batch
    assert all(output.exception() for output in outputs[::5])


def test_a_start_that_fails_is_tried_again():
    attempts = iter([lambda: 1 / 0, Negating])
    pool = PipelinePool(lambda: next(attempts)(), LIMIT, PATIENCE)
    with pytest.raises(ZeroDivisionError):
        pool.run(1)
    assert pool.run(2) == -2
