"""SIGTERM, as schedulers send it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchline.pipelines.store.writer import Writer
from tests.outputs import embed, photos, stored

SOURCE = list(photos(20).values())
ONE_UNIT = {"output.rows_per_part": 100}


@pytest.fixture(autouse=True)
def _default_action():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGTERM, before)


def terminate():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # The default action would end the test run.
    signal.raise_signal(signal.SIGTERM)


def terminate_at_6(done, total):
    if done == 6:
        terminate()


@pytest.mark.parametrize("is_repeated", [False, True])
def test_the_rows_so_far_are_kept(tmp_path, tiny_vit, monkeypatch, is_repeated):
    close = Writer.close
    with monkeypatch.context() as patch:
        if is_repeated:
            patch.setattr(Writer, "close", lambda self: terminate() or close(self))
        with pytest.raises(SystemExit) as stop:
            embed(SOURCE, tmp_path, tiny_vit, ONE_UNIT, progress=terminate_at_6)
    assert (stop.value.code, len(stored(tmp_path)[0])) == (143, 6)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert (embed(SOURCE, tmp_path, tiny_vit, ONE_UNIT).written, len(stored(tmp_path)[0])) == (14, 20)


def test_a_programs_own_handler_stays_in_charge(tmp_path, tiny_vit):
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    assert embed(SOURCE, tmp_path, tiny_vit, ONE_UNIT, progress=terminate_at_6).embedded == 20
    assert received == [signal.SIGTERM]


def test_a_job_runs_on_a_thread_that_can_set_no_handler(tmp_path, tiny_vit):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(embed, SOURCE, tmp_path, tiny_vit).result().embedded == 20


def test_starting_ray_does_not_change_the_exit(tmp_path, tiny_vit):
    with pytest.raises(SystemExit) as stop:
        embed(SOURCE, tmp_path, tiny_vit, {"run.ray": "local"}, progress=lambda done, total: terminate())
    assert (stop.value.code, signal.getsignal(signal.SIGTERM)) == (143, signal.SIG_DFL)
