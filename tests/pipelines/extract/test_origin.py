"""A second source for one output, and a source that has moved."""

import contextlib
import json
import os
import re
import shlex
import shutil
import warnings
from pathlib import Path

import pytest

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import assert_same, embed, photos, snapshot, stored


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["folder", "tar"])
def pack(request):
    return (lambda files: {"0.tar": tar_of(files)}) if request.param == "tar" else dict


def write_month(name, number, pack):
    for path in write_files(Path(name), pack({"IMG_0.jpg": jpeg(number)})).iterdir():
        os.utime(path, (number, number))


def test_a_second_folder_is_refused_and_the_advice_works(run, tiny_vit, pack):
    options = ("-o", "out", "--model", tiny_vit, "--set", "loader.backend=pillow")
    for number, name in enumerate(("jan", "feb", "mar")):
        write_month(name, number, pack)
    assert run("embed", "jan", *options)[0] == 0
    before = snapshot("out")
    for flags in ((), ("--refresh",), ("--dry-run",)):
        code, _, error = run("embed", "feb", *options, *flags)
        assert (code, "features of jan, and feb has other files" in error) == (2, True)
    assert snapshot("out") == before

    assert run("embed", *shlex.split(" ".join(re.findall("`(.+?)`", error))), *options)[0] == 0
    assert "Embedded 1 in" in run("embed", "jan", "feb", "mar", *options)[1]
    assert len(stored("out")[0]) == 3
    for number, name in enumerate(("jan", "feb", "mar")):
        best = patchline.search("out", image=jpeg(number), device="cpu")[0]
        assert (best.id.partition("/")[0], best.score) == (name, pytest.approx(1))


def test_it_is_refused_under_the_same_spelling_and_when_the_first_is_gone(tmp_path, tiny_vit, monkeypatch, pack):
    write_month("jan", 0, pack)
    write_month("feb", 1, pack)
    monkeypatch.chdir("jan")
    embed(".", tmp_path / "out", tiny_vit)
    monkeypatch.chdir("../feb")
    shutil.rmtree("../jan")
    with pytest.raises(PatchlineError, match="other files under the same ids"):
        embed(".", tmp_path / "out", tiny_vit)
    assert embed(".", tmp_path / "out", tiny_vit, {"run.max_drop": 1}, refresh=True).written == 1


def test_a_moved_source_resumes(tiny_vit, pack):
    embed(write_files(Path("here"), pack(photos(3))), "out", tiny_vit)
    Path("here").rename("there")
    report = embed("there", "out", tiny_vit)
    assert (report.written, report.changed, report.removed, report.finished) == (0, [], [], True)


def test_a_moved_source_may_have_additions_and_edits(tiny_vit):
    embed(write_files(Path("here"), photos(3)), "out", tiny_vit)
    write_files(Path("here").rename("there"), {"001.jpg": jpeg(8), "new.jpg": jpeg(9)})
    report = embed("there", "out", tiny_vit)
    assert (report.written, report.changed) == (1, ["001.jpg"])


def test_a_copy_that_lost_its_times_counts_as_changed(tiny_vit, pack):
    files = pack(photos(3))
    embed(write_files(Path("here"), files), "out", tiny_vit)
    for path in write_files(Path("there"), files).iterdir():
        os.utime(path, (1, 1))
    assert embed("there", "out", tiny_vit).changed == list(files)


def stop_at_3(done, total):
    if done >= 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_copy_whose_original_is_gone_resumes_as_the_refusal_says(run, tiny_vit, pack, is_finished):
    files = pack(photos(8, bad_every=8))
    embed(write_files(Path("here"), files), "expected", tiny_vit)
    with contextlib.suppress(KeyboardInterrupt):
        embed("here", "out", tiny_vit, progress=None if is_finished else stop_at_3)
    left = 7 - len(stored("out")[0])
    assert bool(left) != is_finished
    shutil.rmtree("here")
    for path in write_files(Path("there"), files).iterdir():
        os.utime(path, (1, 1))

    command = ("embed", "there", "-o", "out", "--model", tiny_vit, "--set", "loader.backend=pillow", "--json")
    if is_finished:
        code, _, error = run(*command)
        assert (code, "--set run.moved=true" in error) == (2, True)
    before = snapshot("out")
    assert (run(*command, "--set", "run.moved=true", "--dry-run")[0], snapshot("out")) == (0, before)
    with warnings.catch_warnings(action="always"):
        code, summary, error = run(*command, "--set", "run.moved=true")
    assert "Leave it out of later runs" in error
    assert (code, json.loads(summary)["written"], json.loads(summary)["changed"]) == (0, left, [])
    report = embed("there", "out", tiny_vit, refresh=True)
    assert (report.written, report.changed, report.finished) == (0, [], True)
    assert_same("out", "expected")

    edited = pack(photos(8, bad_every=8) | {"002.jpg": jpeg(20)})
    name = next(name for name in files if files[name] != edited[name])
    write_files(Path("there"), {name: edited[name]})
    assert embed("there", "out", tiny_vit).changed == [name]


def test_images_in_memory_that_change_places_give_a_warning(tiny_vit):
    images = [jpeg(n) for n in range(3)]
    embed(images, "out", tiny_vit)
    with pytest.warns(UserWarning, match="2 ids of out, such as 0, now stand for other images"):
        assert embed(images[::-1], "out", tiny_vit).changed == ["0", "2"]
