"""Stages in threads: order, errors, look-ahead, budget and closing. Events decide every interleaving."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchline.loaders.stages import Stage, StagePipeline

PATIENCE = 60  # seconds, after which a test that would hang fails


def running(inputs, *stages):
    return contextlib.closing(StagePipeline(inputs, stages, threading.Event()))


def once(item):
    return [item]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), max_size=30), st.integers(1, 5), st.integers(1, 5))
def test_any_number_of_results_keeps_the_order_of_the_inputs(counts, first_threads, second_threads):
    repeat = Stage("repeat", lambda at: [(at, n) for n in range(counts[at])], first_threads)
    with running(range(len(counts)), repeat, Stage("pass", once, second_threads)) as results:
        assert list(results) == [(at, n) for at, count in enumerate(counts) for n in range(count)]


def test_inputs_that_finish_in_reverse_come_out_in_order():
    finished = [threading.Event() for _ in range(4)]

    def after_the_next(at):
        assert at == 3 or finished[at + 1].wait(PATIENCE)
        finished[at].set()
        return [at]

    with running(range(4), Stage("reverse", after_the_next, 4)) as results:
        assert list(results) == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["source", "first", "cost", "last"])
def test_an_error_is_raised_after_everything_before_it(place, error):
    def checked(here, item):
        if (here, item) == (place, 5):
            raise error
        return item

    first = Stage("first", lambda x: [checked("first", x)], 3, cost=lambda x: checked("cost", x), budget=100)
    last, seen = Stage("last", lambda x: [checked("last", x)], 3), []
    with running((checked("source", x) for x in range(9)), first, last) as results, pytest.raises(error):
        seen.extend(results)
    assert seen == [0, 1, 2, 3, 4]


def test_it_looks_ahead_by_one_input_for_each_thread():
    ahead, taken, arrived = 1 + 2 + 3, [], threading.Semaphore(0)

    def source():
        for item in itertools.count():
            taken.append(item)
            arrived.release()
            yield item

    with running(source(), Stage("a", once, 2), Stage("b", once, 3)) as results:
        assert all(arrived.acquire(timeout=PATIENCE) for _ in range(ahead))
        for item in itertools.islice(results, 200):
            assert arrived.acquire(timeout=PATIENCE)
            assert len(taken) == item + 1 + ahead


def test_the_inputs_in_a_stage_stay_within_its_budget_and_a_dearer_one_is_alone():
    costs, inside, seen, both_in = [4, 6, 25, 3, 3, 3, 3, 9, 11, 1] * 5, [], [], threading.Barrier(2)

    def work(at):
        inside.append(costs[at])
        seen.append(list(inside))
        if at < 2:
            both_in.wait(PATIENCE)
        yield at
        inside.remove(costs[at])

    with running(range(len(costs)), Stage("work", work, 6, cost=costs.__getitem__, budget=10)) as results:
        assert list(results) == list(range(len(costs)))
    assert all(sum(together) <= 10 or len(together) == 1 for together in seen)


def test_closing_ends_the_threads_the_generators_and_the_executors():
    before, opened, closed = set(threading.enumerate()), [], []

    def endless(item):
        opened.append(item)
        try:
            yield from itertools.repeat(item)
        finally:
            closed.append(item)

    executor = ThreadPoolExecutor(1)
    stages = [Stage("endless", endless, 4, cost=lambda item: 1, budget=2), Stage("pass", once, 2, executors=[executor])]
    pipeline = StagePipeline(endless("source"), stages, stop := threading.Event())
    results = iter(pipeline)
    assert next(results) == executor.submit(str, "source").result()
    pipeline.close()
    assert stop.is_set()
    assert list(results) == []
    assert closed == opened
    assert set(threading.enumerate()) <= before


def test_closing_does_not_wait_for_a_source_that_is_stuck(monkeypatch):
    monkeypatch.setattr("patchline.loaders.stages._STALL_PATIENCE_SECONDS", 0)
    released, was_released = threading.Event(), []

    def source():
        yield 0
        was_released.append(released.wait(PATIENCE))

    with running(source(), Stage("pass", once, 2)) as results:
        assert next(iter(results)) == 0
    assert was_released == []
    released.set()


def test_closing_does_not_wait_for_a_read_that_is_stuck(monkeypatch):
    monkeypatch.setattr("patchline.loaders.stages._STALL_PATIENCE_SECONDS", 0)
    executor, is_stuck, released, was_released = ThreadPoolExecutor(1), threading.Event(), threading.Event(), []

    def request():
        is_stuck.set()
        was_released.append(released.wait(PATIENCE))

    def read(item):
        yield executor.submit(request).result() if item else item

    with running([0, 1], Stage("read", read, may_stall=True, executors=[executor])) as results:
        assert next(iter(results)) == 0
        assert is_stuck.wait(PATIENCE)
    assert was_released == []
    released.set()


def test_a_second_close_also_waits_for_the_threads():
    stop, is_working, released, has_ended = threading.Event(), threading.Event(), threading.Event(), []

    def work(item):
        is_working.set()
        released.wait(PATIENCE)
        has_ended.append(item)
        return []

    stages = StagePipeline([0], [Stage("decode", work)], stop)
    assert is_working.wait(PATIENCE)
    with ThreadPoolExecutor(2) as closers:
        closers.submit(stages.close)
        assert stop.wait(PATIENCE)
        seen_after_closing = closers.submit(lambda: stages.close() or list(has_ended))
        threading.Timer(0.05, released.set).start()
    assert seen_after_closing.result() == [0]


def test_ctrl_c_while_the_threads_start_leaves_none_behind(monkeypatch):
    started, start = [], threading.Thread.start

    def start_until_interrupted(thread):
        if thread.name == "patchline-schedule":
            raise KeyboardInterrupt
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        StagePipeline(itertools.count(), [Stage("work", once, 3)], threading.Event())
    assert [thread.is_alive() for thread in started if thread.name == "patchline-work"] == [False] * 3
