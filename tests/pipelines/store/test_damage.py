"""Parts that are overwritten, cut short or deleted."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.errors import BadImageError
from patchline.io.files import LocalFile
from patchline.pipelines.extract import extraction
from patchline.pipelines.store import writer
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.parts import DamagedPartError, read_verified
from patchline.pipelines.tools.info import check_parts
from tests.fixtures.release_0_1 import cases
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import assert_same, embed, photos, snapshot

ONE_UNIT = {"output.rows_per_part": 100}


def overwrite(path, at=100):
    data = bytearray(path.read_bytes())
    data[at : at + 64] = b"x" * len(data[at : at + 64])
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.fixture
def small_parts(monkeypatch):
    """Each batch of three images becomes a piece."""
    monkeypatch.setattr(writer, "_PART_BYTES", 200)


def test_damage_is_found_anywhere_in_a_part(tmp_path, tiny_vit):
    embed(list(photos(4, bad_every=4).values()), tmp_path, tiny_vit)
    part = tmp_path / "part-000000-0000.parquet"
    intact = part.read_bytes()
    for at in range(0, len(intact), 7):
        part.write_bytes(intact)
        overwrite(part, at)
        with pytest.raises(DamagedPartError, match=part.name):
            read_verified(LocalFile(str(part)), lambda parquet: None)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("kind", ["folder", "tar"])
@pytest.mark.parametrize("harm", [overwrite, cut, Path.unlink])
@pytest.mark.parametrize(("piece", "lost"), [(0, 2), (1, 3), (3, 1)])
def test_it_is_named_and_a_refresh_redoes_only_its_rows(run, tmp_path, tiny_vit, kind, harm, piece, lost):
    files = photos(10, bad_every=10)
    source = write_files(tmp_path / "in", {"a.tar": tar_of(files)} if kind == "tar" else files)
    embed(source, "out", tiny_vit, ONE_UNIT)
    shutil.copytree("out", "undisturbed")
    part = Path(f"out/part-000000-{piece:04d}.parquet")
    harm(part)

    code, out, error = run("info", "out", "--check", "--json")
    named = {"damaged": [], "missing": []} | {"missing" if harm is Path.unlink else "damaged": [part.name]}
    assert (code, "--refresh" in error) == (1, True)
    assert json.loads(out).items() >= (named | {"finished": False}).items()
    with pytest.raises(PatchlineError, match=f"{part.name}.*--refresh"):
        patchline.search("out", image=jpeg(), device="cpu")

    report = embed(source, "out", tiny_vit, ONE_UNIT, refresh=True)
    assert (report.written, report.finished) == (lost, True)
    assert_same("out", "undisturbed")
    assert run("info", "out", "--check")[0] == 0


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("writes", range(4))
def test_a_refresh_may_stop_at_any_write(tmp_path, tiny_vit, monkeypatch, writes):
    source, out = list(photos(10).values()), tmp_path / "out"
    embed(source, out, tiny_vit, ONE_UNIT)
    shutil.copytree(out, tmp_path / "undisturbed")
    overwrite(out / "part-000000-0000.parquet")
    (out / "part-000000-0002.parquet").unlink()
    write, done = Folder.write, itertools.count()

    def write_or_stop(*arguments, **options):
        if next(done) >= writes:
            raise KeyboardInterrupt
        return write(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", write_or_stop)
        with pytest.raises(KeyboardInterrupt):
            embed(source, out, tiny_vit, refresh=True)
    assert embed(source, out, tiny_vit, refresh=True).written == 6
    assert_same(out, tmp_path / "undisturbed")


def test_rewriting_a_part_does_not_hide_its_damage(tmp_path, tiny_vit):
    embed([jpeg()] * 4, tmp_path, tiny_vit)
    overwrite(tmp_path / "part-000000-0000.parquet", 300)
    with pytest.raises(PatchlineError, match=r"part-000000-0000\.parquet is damaged \(its checksum"):
        embed([*[jpeg()] * 4, Sample("new", jpeg(), {"column": 1})], tmp_path, tiny_vit)
    assert check_parts(str(tmp_path))["damaged"] == ["part-000000-0000.parquet"]


def test_a_part_that_cannot_be_fetched_is_left_alone(tmp_path, tiny_vit, monkeypatch):
    embed([jpeg()], tmp_path, tiny_vit)
    before, read = snapshot(tmp_path), LocalFile.read

    def fail_for_parts(self, limit):
        if self.location.endswith(".parquet"):
            raise BadImageError("unreadable: Input/output error")
        return read(self, limit)

    monkeypatch.setattr(LocalFile, "read", fail_for_parts)
    with pytest.raises(PatchlineError, match="Input/output error"):
        embed([jpeg()], tmp_path, tiny_vit, refresh=True)
    assert snapshot(tmp_path) == before


def test_work_that_is_only_planned_is_not_missing(tmp_path, tiny_vit, monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    embed([jpeg()], tmp_path, tiny_vit)
    monkeypatch.setattr(extraction, "reconcile", killed)
    with pytest.raises(KeyboardInterrupt):
        embed([jpeg()] * 2, tmp_path, tiny_vit)
    assert check_parts(str(tmp_path)).items() >= {"intact": True, "finished": False}.items()


def test_in_an_object_store(s3_mock, tiny_vit):
    s3_mock.mkdir("damage")
    source, out, part = list(photos(9).values()), "s3://damage/out", "damage/out/part-000001-0000.parquet"
    embed(source, out, tiny_vit)
    data = s3_mock.cat_file(part)
    s3_mock.pipe_file(part, data[:200] + bytes(64) + data[264:])
    assert check_parts(out)["damaged"] == ["part-000001-0000.parquet"]
    assert (embed(source, out, tiny_vit, refresh=True).written, check_parts(out)["intact"]) == (4, True)


def test_the_parts_of_the_release_have_no_checksum_and_are_checked_by_reading(tmp_path, monkeypatch):
    case = cases.OUTPUTS["exactly"]
    cases.lay_out(tmp_path, case)
    shutil.copytree(cases.HERE / "outputs/exactly", tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    cases.embed(case)
    assert check_parts("output").items() >= {"intact": True, "without_checksum": 2}.items()
    overwrite(Path("output/part-000000-0000.parquet"), 4)
    assert check_parts("output")["damaged"] == ["part-000000-0000.parquet"]
