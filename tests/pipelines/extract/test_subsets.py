"""`source.include` and `source.exclude` in extraction and its tools."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from tests.helpers import tar_of, write_files
from tests.outputs import embed, photos, stored


@pytest.fixture(params=["folder", "tar", "parquet"])
def source(request, tmp_path):
    """Twenty images."""
    folder = write_files(tmp_path / "in", photos(20) if request.param == "folder" else {"notes.md": ""})
    for number in range(2):
        files = photos(10, start=10 * number)
        if request.param == "tar":
            write_files(folder, {f"{number}.tar": tar_of(files)})
        elif request.param == "parquet":
            pq.write_table(pa.table({"image": list(files.values())}), folder / f"{number}.parquet", 3)
    return folder


def ids_of(source):
    return [item.id for item in patchline.open_source(source)]


def features(output):
    return stored(output)[0]["embedding"].to_dict()


def test_two_processes_embed_a_subset_and_a_refresh_follows_it(tmp_path, tiny_vit, source):
    out, ids = tmp_path / "out", ids_of(source)
    some = {"source.include": ids[1:9] + ids[15:17]}
    reports = [embed(source, out, tiny_vit, some | {"run.shard": share}) for share in ("0/2", "1/2", None)]
    assert [(report.written > 0, report.finished) for report in reports] == [(True, False), (True, True), (False, True)]
    subset = features(out)
    assert sorted(subset) == some["source.include"]

    with pytest.raises(PatchlineError, match="a refresh would drop 8 of the 10 rows"):
        embed(source, out, tiny_vit, {"source.include": [ids[1], ids[15]]}, refresh=True)
    report = embed(source, out, tiny_vit)
    assert report.embedded == 20 or len(report.changed) == 2
    embed(source, out, tiny_vit, refresh=True)
    whole = features(out)
    assert sorted(whole) == ids
    assert all(subset[id_] == pytest.approx(whole[id_], abs=1e-5) for id_ in subset)
    assert embed(source, out, tiny_vit, include=out).changed == []
    embed(source, out, tiny_vit, exclude=pa.array(ids[:3]), refresh=True)
    assert sorted(features(out)) == ids[3:]


def test_the_commands(run, tmp_path, tiny_vit, source):
    ids = ids_of(source)
    write_files(tmp_path, {"kept.txt": "\n".join(ids[5:12]), "query.jpg": photos(1)["000.jpg"]})
    settings = [
        "source.include=kept.txt",
        f"source.exclude=[{ids[6]}]",
        "loader.backend=pillow",
        "output.rows_per_part=2",
    ]
    options = ["--model", tiny_vit, *(f"--set={setting}" for setting in settings)]
    assert json.loads(run("embed", "in", "-o", "out", "--dry-run", "--json", *options)[1])["images"] == 6
    assert "Compared 6 with" in run("verify", "in", *options)[1]
    assert "Embedded 6 of 6" in run("embed", "in", "-o", "out", *options)[1]
    config = json.loads(run("info", "out", "--json")[1])["config"]["source"]
    assert (config["include"], config["exclude"]) == ("kept.txt", [ids[6]])
    (tmp_path / "kept.txt").unlink()
    assert run("search", "out", "--image", "query.jpg", "--html", "page.html")[2] == "Wrote page.html\n"


def test_an_unfinished_output_is_no_silent_list_of_ids(tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", photos(8))
    embed(source, tmp_path / "out", tiny_vit, {"run.shard": "0/2"})
    with pytest.warns(UserWarning, match="unfinished or lacks a part, so it names only 4 ids"):
        assert patchline.open_source(source, include=tmp_path / "out").count == 4


def test_a_stream(tmp_path, tiny_vit):
    for kept in (["1"], ["1", "3"]):
        report = embed(iter(photos(4).values()), tmp_path / "out", tiny_vit, {"source.include": kept})
        assert (report.written, sorted(features(tmp_path / "out"))) == (1, kept)
