"""Runs that are killed, interrupted, out of disk space or not alone."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import threading
import time

import pandas as pd
import pytest
import torch

from patchline import PatchlineError
from patchline.pipelines.store import writer
from patchline.pipelines.tools.info import describe_output
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import assert_same, embed, photos, stored


def doomed_run(fuse, delay, *arguments, **options):
    """`kill -9`, `delay` seconds after the file operation numbered `fuse` has begun."""
    operations = itertools.count()

    def counted(operation):
        def call(*paths):
            if next(operations) == fuse:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                time.sleep(0 if delay else 60)
            return operation(*paths)

        return call

    for name in ("fsync", "link", "replace", "unlink"):
        setattr(os, name, counted(getattr(os, name)))
    torch.set_num_threads(1)
    writer._PART_BYTES = 400  # so that units are committed in several parts
    embed(*arguments, **options)


@pytest.fixture(scope="module")
def start():
    """Starts `doomed_run` in a process that has its imports already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["patchline.pipelines.extract.embed", "patchline.pipelines.tools.info", "pandas", "pytest"]
    )

    def start_run(*arguments, **options):
        process = context.Process(target=doomed_run, args=arguments, kwargs=options)
        process.start()
        return process

    return start_run


def exit_codes(processes):
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def assert_readable(output):
    if list(output.glob("part-*")):
        assert pd.read_parquet(output)["id"].is_unique
    if (output / "_manifest.json").exists():
        assert describe_output(str(output))["embedded"] == len(pd.read_parquet(output))


@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_killed_at_20_moments_with_changing_worker_counts(tmp_path, tiny_vit, start, kind):
    files = photos(720, bad_every=9)
    if kind == "tar":
        files = {f"{n}.tar": tar_of(dict(list(files.items())[n::12])) for n in range(12)}
    source, out, generator = write_files(tmp_path / "in", files), tmp_path / "out", random.Random(0)
    embed(source, tmp_path / "undisturbed", tiny_vit)
    progress = []
    for moment in range(20):
        workers, settings = (
            generator.randint(1, 3),
            {"output.rows_per_part": 8, "loader.batch_size": generator.randint(1, 4)},
        )
        fuses = [(generator.randrange(4 + 2 * moment), generator.choice([0, 0, 0.003])) for _ in range(workers)]
        runs = [
            start(*f, source, out, tiny_vit, settings | {"run.shard": f"{i}/{workers}"}) for i, f in enumerate(fuses)
        ]
        assert set(exit_codes(runs)) - {0} == {-signal.SIGKILL}
        assert_readable(out)
        progress.append(len(pd.read_parquet(out)) if list(out.glob("part-*")) else 0)
    assert progress == sorted(progress)
    assert 0 < progress[-1] < 640
    assert embed(source, out, tiny_vit).written == 640 - progress[-1]
    assert_same(out, tmp_path / "undisturbed")
    assert json.loads((out / "_manifest.json").read_text())["finished"]


def test_a_refresh_killed_at_any_step(tmp_path, tiny_vit, start):
    source, out = write_files(tmp_path / "in", photos(16, bad_every=9)), tmp_path / "out"
    embed(source, out, tiny_vit)
    for fuse in range(0, 30, 3):
        write_files(source, {"002.jpg": jpeg(100 + fuse), "013.jpg": jpeg(200 + fuse)})
        (source / f"{3 + fuse // 3:03d}.jpg").unlink()
        assert exit_codes([start(fuse, 0, source, out, tiny_vit, refresh=True)]) == [-signal.SIGKILL]
        assert_readable(out)
        embed(source, out, tiny_vit, refresh=True)
        embed(source, tmp_path / f"fresh-{fuse}", tiny_vit)
        assert_same(out, tmp_path / f"fresh-{fuse}")


def test_runs_at_the_same_time_neither_corrupt_nor_duplicate(tmp_path, tiny_vit, start):
    source, out = write_files(tmp_path / "in", photos(200, bad_every=9)), tmp_path / "out"
    for round_ in range(2):
        settings = [{"loader.batch_size": size, "output.rows_per_part": 3 * size} for size in (2, 3, 5)]
        assert exit_codes([start(-1, 0, source, out, tiny_vit, s, refresh=bool(round_)) for s in settings]) == [0] * 3
        embed(source, tmp_path / f"alone-{round_}", tiny_vit)
        assert_same(out, tmp_path / f"alone-{round_}")
        assert json.loads((out / "_manifest.json").read_text())["counts"]["inputs"] == 200
        write_files(source, {name: jpeg(n) for n, name in enumerate(photos(60))})


def test_a_run_that_is_overtaken_leaves_the_unit_to_the_other(tmp_path, tiny_vit):
    source = list(photos(9).values())

    def another_run_overtakes(done, total):
        if done == 3:
            assert embed(source, tmp_path, tiny_vit).written == 9

    report = embed(source, tmp_path, tiny_vit, progress=another_run_overtakes)
    assert (report.written, report.finished, len(stored(tmp_path)[0])) == (0, True, 9)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_keeps_the_rows_so_far(tmp_path, tiny_vit):
    def interrupt(done, total):
        if done == 6:
            signal.raise_signal(signal.SIGINT)

    source, settings = list(photos(20).values()), {"output.rows_per_part": 100}
    with pytest.raises(KeyboardInterrupt):
        embed(source, tmp_path, tiny_vit, settings, progress=interrupt)
    assert (len(stored(tmp_path)[0]), describe_output(str(tmp_path))["finished"]) == (6, False)
    assert (embed(source, tmp_path, tiny_vit, settings).written, len(stored(tmp_path)[0])) == (14, 20)


@pytest.mark.parametrize("room", [0, 2, 13, 15])
def test_a_full_disk(tmp_path, tiny_vit, monkeypatch, room):
    source, out, syncs = list(photos(20, bad_every=9).values()), tmp_path / "out", itertools.count()

    def sync(descriptor):
        if next(syncs) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        with pytest.raises(PatchlineError, match=r"cannot be written \(No space.*again"):
            embed(source, out, tiny_vit)
    assert_readable(out)
    assert not list(out.rglob(".*"))
    embed(source, out, tiny_vit)
    embed(source, tmp_path / "undisturbed", tiny_vit)
    assert_same(out, tmp_path / "undisturbed")


def test_a_disk_without_hard_links(tmp_path, tiny_vit, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert embed(list(photos(9).values()), tmp_path, tiny_vit).embedded == 9
