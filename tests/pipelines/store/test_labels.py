"""`labels: folders` in extraction."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

from patchline.pipelines.extract import models
from tests.fixtures.release_0_1 import cases
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import embed, photos, snapshot, stored

LABELLED = {"loader.labels": "folders"}
FILES = {"cat/1.jpg": jpeg(1), "dog/old/2.jpg": jpeg(2), "dog/3.jpg": b"", "007/4.jpg": jpeg(4), "5.jpg": jpeg(5)}
LABELS = {"cat/1.jpg": "cat", "dog/old/2.jpg": "dog", "007/4.jpg": "007", "5.jpg": None}


def labels(output):
    return {row["id"]: row["label"] for row in pq.read_table(output).to_pylist()}


def test_each_row_names_its_class_also_after_one_is_added(tmp_path, tiny_vit):
    source, out = write_files(tmp_path / "in", FILES), tmp_path / "out"
    embed(source, out, tiny_vit, LABELLED)
    assert labels(out) == LABELS
    before = {path: data for path, data in snapshot(out).items() if path.match("out/part-*")}
    report = embed(write_files(source, {"ant/6.jpg": jpeg(6)}), out, tiny_vit, LABELLED)
    assert (report.written, report.changed, labels(out)) == (1, [], LABELS | {"ant/6.jpg": "ant"})
    assert before.items() <= snapshot(out).items()


def test_stored_rows_get_their_labels_without_the_model(tmp_path, tiny_vit, monkeypatch):
    source, out = write_files(tmp_path / "in", FILES), tmp_path / "out"
    embed(source, out, tiny_vit)
    rows = stored(out)[0]
    with monkeypatch.context() as patch:
        patch.setattr(models, "build_encoder", None)
        embed(source, out, tiny_vit, LABELLED)
    assert labels(out) == LABELS
    pd.testing.assert_frame_equal(stored(out)[0].drop(columns="label"), rows)
    embed(write_files(source, {"cat/6.jpg": jpeg(6)}), out, tiny_vit)
    embed(source, out, tiny_vit, LABELLED)
    assert labels(out) == LABELS | {"cat/6.jpg": "cat"}


@pytest.mark.parametrize("files", [photos(2), {"a.tar": tar_of(photos(2))}])
def test_a_source_without_class_folders_is_embedded_with_a_warning(tmp_path, tiny_vit, files):
    with pytest.warns(UserWarning, match="no labels are written: labels is 'folders', but"):
        assert embed(write_files(tmp_path / "in", files), tmp_path / "out", tiny_vit, LABELLED).embedded == 2
    assert "label" not in stored(tmp_path / "out")[0]


def test_a_dry_run_does_not_call_them_training_only(run, tmp_path, tiny_vit):
    write_files(tmp_path, {"cat/1.jpg": jpeg()})
    settings = ("--set", "loader.labels=folders", "--set", "loader.shuffle=true")
    out = run("embed", ".", "-o", "out", "--model", tiny_vit, "--dry-run", "--json", *settings)[1]
    assert json.loads(out)["for_training_only"] == ["loader.shuffle"]


def test_a_job_of_the_release_resumes_with_the_setting_that_it_ignored(tmp_path, monkeypatch):
    case = cases.OUTPUTS["exactly"]
    cases.lay_out(tmp_path, case)
    shutil.copytree(cases.HERE / "outputs/exactly", tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cases, "SETTINGS", cases.SETTINGS | LABELLED)
    released = json.loads((cases.HERE / "outputs.json").read_text())["exactly"]
    with pytest.warns(UserWarning, match="no labels are written"):
        report = cases.embed(case)
    assert (report.written, report.changed, report.finished) == (released["written"], [], True)
