"""When another pipeline starts, by a clock that the tests move."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from patchline.loaders.decode.dali import pool as pool_module
from patchline.loaders.decode.dali.pool import PipelinePool

LIMIT, PATIENCE = 3, 1.0


def pipelines_after(monkeypatch, chunks, starting=0.0):
    """Each chunk is the seconds that it queues unless it gets a new pipeline, then those until the next one comes."""
    clock, pipelines, borrowed = SimpleNamespace(now=0.0), [], contextlib.ExitStack()
    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def start():
        clock.now += starting
        pipelines.append(object())
        return pipelines[-1]

    class Queueing(threading.Condition):
        def wait(self, timeout=None):
            clock.now += queueing
            borrowed.close()

    pool = PipelinePool(start, LIMIT, PATIENCE)
    pool._returned = Queueing()
    with borrowed:
        for queueing, pause in chunks:  # noqa: B007
            borrowed.enter_context(pool.borrow())
            clock.now += pause
    return len(pipelines)


def test_more_pipelines_start_only_while_chunks_queue(monkeypatch):
    assert pipelines_after(monkeypatch, [(0.1, 0.1)] * 5) == 1
    assert pipelines_after(monkeypatch, [(0.1, 0.1)] * 20 + [(0, 0.1)] * 100) == 2
    assert pipelines_after(monkeypatch, [(0.3, 0.1)] * 100) == LIMIT


def test_a_start_or_a_rare_wait_is_no_reason_for_another_pipeline(monkeypatch):
    assert pipelines_after(monkeypatch, [(0, 0.1)] * 100, starting=3) == 1
    assert pipelines_after(monkeypatch, [(0.3, 20)] * 100) == 1


def test_a_pipeline_is_kept_unless_an_error_passed_through_it():
    pool = PipelinePool(object, LIMIT, PATIENCE)
    with pool.borrow() as first:
        pass
    with pytest.raises(KeyError), pool.borrow() as second:
        raise KeyError
    with pool.borrow() as third:
        assert first is second is not third
    assert pool.started == 1


def test_a_start_that_fails_is_tried_again():
    attempts = iter([lambda: 1 / 0, lambda: "pipeline"])
    pool = PipelinePool(lambda: next(attempts)(), LIMIT, PATIENCE)
    with pytest.raises(ZeroDivisionError), pool.borrow():
        pass
    with pool.borrow() as pipeline:
        assert pipeline == "pipeline"
