"""Running a job again."""

import decimal
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.pipelines.extract import models
from patchline.pipelines.store import writer
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import assert_same, embed, photos, snapshot, stored
from tests.seeded_models import SMALL, saved, seeded

FORMAT_1 = Path(__file__).parents[2] / "fixtures/format-1"


def as_parquet(files):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": list(files), "image": list(files.values())}), sink, row_group_size=3)
    return bytes(sink.getvalue())


def test_with_nothing_to_do_nothing_is_loaded_or_written(tmp_path, tiny_vit, monkeypatch):
    source = write_files(tmp_path / "in", photos(10, bad_every=5))
    first, before = embed(source, tmp_path / "out", tiny_vit), snapshot(tmp_path / "out")
    monkeypatch.setattr(models, "build_encoder", None)
    again = embed(source, tmp_path / "out", tiny_vit, {"loader.batch_size": 7})
    assert (first.written, again.written, again.embedded, again.rejects, again.finished) == (
        8,
        0,
        8,
        first.rejects,
        True,
    )
    assert snapshot(tmp_path / "out") == before


def test_added_changed_and_removed_files(tmp_path, tiny_vit):
    source, out = write_files(tmp_path / "in", photos(10, bad_every=5)), tmp_path / "out"
    embed(source, out, tiny_vit)
    write_files(source, {"002.jpg": jpeg(99), "001.jpg": jpeg(98), "003.jpg": b"", "a/new.jpg": jpeg(97)})
    (source / "004.jpg").unlink()
    for written in (1, 0):
        report = embed(source, out, tiny_vit)
        assert (report.written, report.changed, report.removed) == (
            written,
            ["001.jpg", "002.jpg", "003.jpg"],
            ["004.jpg"],
        )
    assert "004.jpg" in stored(out)[0].index

    report = embed(source, out, tiny_vit, refresh=True)
    assert (report.written, report.embedded, report.inputs, report.finished) == (2, 8, 10, True)
    embed(source, tmp_path / "fresh", tiny_vit)
    assert_same(out, tmp_path / "fresh")
    report = embed(write_files(source, {"004.jpg": jpeg(4)}), out, tiny_vit)
    assert (report.written, report.changed, report.removed) == (1, [], [])


@pytest.mark.parametrize("pack", [None, tar_of, as_parquet])
def test_refresh_retries_the_rejects_and_nothing_else(tmp_path, tiny_vit, pack):
    files = photos(11, bad_every=10) | {"big.jpg": jpeg(0, (300, 300)), "bigger.jpg": jpeg(0, (400, 400))}
    name = "a.tar" if pack is tar_of else "a.parquet"
    source, out = write_files(tmp_path / "in", {name: pack(files)} if pack else files), tmp_path / "out"
    assert len(embed(source, out, tiny_vit, {"loader.max_image_pixels": 50_000}).rejects) == 3
    assert embed(source, out, tiny_vit).written == 0
    assert embed(source, out, tiny_vit, {"loader.max_image_pixels": 100_000}, refresh=True).written == 1
    assert embed(source, out, tiny_vit, refresh=True).written == 1
    embed(source, tmp_path / "fresh", tiny_vit)
    assert_same(out, tmp_path / "fresh")


@pytest.mark.parametrize(("pack", "ending"), [(tar_of, "tar"), (as_parquet, "parquet")])
def test_added_changed_and_removed_shards(tmp_path, tiny_vit, pack, ending):
    source, out = tmp_path / "in", tmp_path / "out"
    write_files(source, {f"{n}.{ending}": pack(photos(6, bad_every=7, start=10 * n)) for n in range(3)})
    embed(source, out, tiny_vit)
    write_files(source, {f"1.{ending}": pack(photos(2, start=10)), f"3.{ending}": pack(photos(5, start=30))})
    (source / f"0.{ending}").unlink()
    report = embed(source, out, tiny_vit)
    assert (report.written, report.changed, report.removed) == (5, [f"1.{ending}"], [f"0.{ending}"])
    assert embed(source, out, tiny_vit, refresh=True).written == 2
    embed(source, tmp_path / "fresh", tiny_vit)
    assert_same(out, tmp_path / "fresh")


def test_a_changed_column_counts_as_a_change(tmp_path, tiny_vit):
    rows = '{"path": "000.jpg", "n": 1}\n{"path": "001.jpg", "n": %s}'
    source, out = write_files(tmp_path / "in", photos(2) | {"a.jsonl": rows % 2}), tmp_path / "out"
    embed(source / "a.jsonl", out, tiny_vit)
    write_files(source, {"a.jsonl": rows % '"two"'})
    assert embed(source / "a.jsonl", out, tiny_vit, refresh=True).changed == ["001.jpg"]
    assert list(stored(out)[0]["n"]) == ["1", "two"]


def test_a_stream_is_resumed_by_id(tmp_path, tiny_vit):
    def stream(count, fail=False):
        yield from (Sample(*pair) for pair in reversed(photos(count, bad_every=5).items()))
        if fail:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        embed(stream(6, fail=True), tmp_path / "out", tiny_vit)
    assert [embed(stream(count), tmp_path / "out", tiny_vit).written for count in (8, 8, 10)] == [1, 0, 2]
    assert embed(stream(9), tmp_path / "out", tiny_vit, refresh=True).written == 7
    embed(list(stream(9)), tmp_path / "fresh", tiny_vit)
    assert_same(tmp_path / "out", tmp_path / "fresh")


def test_a_long_stream_is_committed_as_it_goes(tmp_path, tiny_vit, monkeypatch):
    monkeypatch.setattr(writer, "_LONG_ROWS", 3)
    monkeypatch.setattr(writer, "_LONG_SECONDS", 0)
    embed((Sample(*pair) for pair in photos(10).items()), tmp_path / "out", tiny_vit, settings={"loader.batch_size": 1})
    assert [pq.read_metadata(part).num_rows for part in sorted((tmp_path / "out").glob("part-*"))] == [4, 4, 2]


def test_strict_goes_on_once_the_file_is_mended_or_gone(tmp_path, tiny_vit):
    source, out = write_files(tmp_path / "in", photos(10, bad_every=5)), tmp_path / "out"
    for name, mend in (("001.jpg", lambda path: path.write_bytes(jpeg())), ("006.jpg", Path.unlink)):
        for _ in range(2):
            with pytest.raises(PatchlineError, match=f"{name}: empty"):
                embed(source, out, tiny_vit, strict=True)
        mend(source / name)
    report = embed(source, out, tiny_vit, strict=True)
    assert (report.embedded, report.inputs, report.changed, report.removed, report.finished) == (9, 9, [], [], True)


@pytest.mark.filterwarnings("ignore:.*has loose images")
def test_a_refresh_does_not_empty_the_output_unless_it_is_allowed_to(tmp_path, tiny_vit):
    write_files(
        tmp_path, {f"disk/{name}": data for name, data in photos(4).items()} | {"tars/0.tar": tar_of(photos(4))}
    )
    write_files(tmp_path, {"list.txt": "\n".join(f"disk/{name}" for name in photos(4))})
    sources = {"a": tmp_path / "list.txt", "b": tmp_path / "tars", "c": iter(photos(4).values())}
    for name, source in sources.items():
        embed(source, tmp_path / name, tiny_vit)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    embed(write_files(tmp_path / "tars", {"preview.jpg": jpeg()}), tmp_path / "b", tiny_vit)
    for name, source in sources.items():
        with pytest.raises(PatchlineError, match=r"would drop 4 of the [45] rows"):
            embed(source, tmp_path / name, tiny_vit, refresh=True)
        assert len(stored(tmp_path / name)[0]) >= 4
    assert embed(tmp_path / "tars", tmp_path / "b", tiny_vit, {"run.max_drop": 1}, refresh=True).embedded == 1


def test_the_same_files_under_other_ids_are_refused(tmp_path, tiny_vit):
    write_files(
        tmp_path, {"a/1.jpg": jpeg(), "b/2.jpg": jpeg(1), "1.tar": tar_of(photos(1)), "2.tar": tar_of(photos(1))}
    )
    for number, (first, second, message) in enumerate(
        [
            (tmp_path / "a", [tmp_path / "a", tmp_path / "b"], r"has 1\.jpg, which this source calls .*a/1\.jpg"),
            (tmp_path / "1.tar", sorted(tmp_path.glob("*.tar")), r"has 1\.tar, which this source calls"),
            (tmp_path.glob("a/*"), list(tmp_path.glob("a/*")), "another kind of source"),
            (list(tmp_path.glob("a/*")), tmp_path.glob("a/*"), "another kind of source"),
        ]
    ):
        embed(first, tmp_path / f"out-{number}", tiny_vit)
        with pytest.raises(PatchlineError, match=message):
            embed(second, tmp_path / f"out-{number}", tiny_vit)
    assert embed(tmp_path / "b", tmp_path / "out-0", tiny_vit).embedded == 2


def test_an_output_inside_its_source_is_no_shard(tmp_path, tiny_vit):
    write_files(tmp_path, {"a.parquet": as_parquet(photos(3))})
    assert [embed(tmp_path, tmp_path / "features", tiny_vit).written for _ in range(2)] == [3, 0]


def test_a_unit_that_was_retried_can_be_redone(tmp_path, tiny_vit):
    source, out = (
        write_files(tmp_path / "in", {"a.tar": tar_of({"a.jpg": jpeg(0, (9, 9)), "b.jpg": jpeg(), "c.jpg": b""})}),
        tmp_path / "out",
    )
    embed(source, out, tiny_vit, {"loader.max_image_pixels": 100})
    embed(source, out, tiny_vit, refresh=True)
    (out / "part-000000-0000.parquet").unlink()
    assert (embed(source, out, tiny_vit).written, *map(len, stored(out))) == (1, 2, 1)


@pytest.mark.parametrize("values", [(2**60 + 1, 0.5), (decimal.Decimal("1.5"), 0.25)])
def test_numbers_that_share_no_type_become_text(tmp_path, tiny_vit, values):
    for number, value in enumerate(values):
        embed([Sample(str(number), jpeg(number), {"x": value})], tmp_path, tiny_vit)
    assert [text.strip('"') for text in stored(tmp_path)[0]["x"]] == list(map(str, values))


def test_a_refresh_drops_nothing_that_it_cannot_see(tmp_path, tiny_vit, monkeypatch):
    source, out = write_files(tmp_path / "in", {"a/1.jpg": jpeg(), "b/2.jpg": jpeg()}), tmp_path / "out"
    (source / "link").symlink_to(write_files(tmp_path / "disk", photos(1)))
    embed(source, out, tiny_vit)
    shutil.rmtree(tmp_path / "disk")
    scan = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scan(f"{path}gone" if str(path).endswith("in/b/") else path))
    report = embed(source, out, tiny_vit, refresh=True)
    assert (report.embedded, report.removed, [reject.id for reject in report.rejects]) == (3, [], ["b/"])


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"features.dtype": "float16"}, "features.dtype is float32 there and float16 here"),
        ({"features.dim": 128}, "features.dim is 256 there and 128 here"),
        ({"features.dim": None}, "features.dim is 256 there and 768 here"),
        ({"features.normalize": False}, "features.normalize is True there and False here"),
        ({"processor.max_soft_tokens": 140}, "max_tokens=70.* there and .*max_tokens=140"),
    ],
)
def test_other_features_are_refused(tmp_path, tiny_model, settings, difference):
    embed([jpeg()], tmp_path, tiny_model, {"features.dim": 256})
    before = snapshot(tmp_path)
    with pytest.raises(PatchlineError, match=difference):
        embed([jpeg(), jpeg()], tmp_path, tiny_model, {"features.dim": 256} | settings)
    assert snapshot(tmp_path) == before


def test_a_model_is_known_by_its_weights(tmp_path, tiny_vit):
    embed([jpeg()], tmp_path / "out", tiny_vit)
    moved = shutil.copytree(tiny_vit, tmp_path / "model")
    assert embed([jpeg()] * 2, tmp_path / "out", moved, {"features.dim": 32, "features.normalize": True}).written == 1
    model = seeded("ViTModel", **SMALL, image_size=32)
    model.layernorm.bias.data[0] += 1
    with pytest.raises(PatchlineError, match=r"revision is sha256:\w+ there and sha256:\w+ here"):
        embed([jpeg()] * 3, tmp_path / "out", saved(moved, model, "ViT", size=32))


@pytest.mark.hub
def test_another_hub_model_or_revision_is_refused(tmp_path):
    embed([jpeg()], tmp_path, "facebook/dinov2-small")
    with pytest.raises(PatchlineError, match="model is facebook/dinov2-small there and microsoft/resnet-50 here"):
        embed([jpeg()], tmp_path, "microsoft/resnet-50")
    manifest = json.loads((tmp_path / "_manifest.json").read_text())
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest | {"revision": "abc"}))
    with pytest.raises(PatchlineError, match=rf"revision is abc there and {manifest['revision']} here.*revision=abc"):
        embed([jpeg()], tmp_path, "facebook/dinov2-small")


def test_a_job_that_cannot_start_claims_nothing(tmp_path, tiny_vit):
    with pytest.raises(PatchlineError, match="dim is 7"):
        embed([jpeg()], tmp_path / "out", tiny_vit, {"features.dim": 7})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("files", "output", "message"),
    [
        ({"part-000000-0000.parquet": "x"}, ".", "holds other files"),
        ({"_manifest.json": '{"format_version": 1}'}, ".", "not patchline's"),
        ({"_manifest.json": "[]"}, ".", "not patchline's"),
        ({"_manifest.json": '{"format_version": 2}'}, ".", "format 2.*upgrade"),
        ({"file": "x"}, "file/out", "not a folder"),
    ],
)
def test_a_folder_that_is_not_ours_is_never_written_into(tmp_path, tiny_vit, files, output, message):
    before = snapshot(write_files(tmp_path, files))
    with pytest.raises(PatchlineError, match=message):
        embed([jpeg()], tmp_path / output, tiny_vit)
    assert snapshot(tmp_path) == before


def test_a_damaged_part_is_named_and_redone_once_it_is_deleted(tmp_path, tiny_vit):
    source, part = list(photos(9).values()), tmp_path / "part-000001-0000.parquet"
    embed(source, tmp_path, tiny_vit)
    part.write_bytes(part.read_bytes()[:-9])
    with pytest.raises(PatchlineError, match=f"{part.name} cannot be read.*delete it"):
        embed(source, tmp_path, tiny_vit)
    part.unlink()
    assert (embed(source, tmp_path, tiny_vit).written, len(stored(tmp_path)[0])) == (4, 9)


def test_an_id_twice_in_a_shard_is_an_error_in_every_run(tmp_path, tiny_vit):
    pq.write_table(pa.table({"id": list("abcdeafg"), "image": [jpeg()] * 8}), tmp_path / "a.parquet")
    for _ in range(2):
        with pytest.raises(PatchlineError, match="duplicate ids: 'a'"):
            embed(tmp_path / "a.parquet", tmp_path / "out", tiny_vit, {"output.rows_per_part": 8})


def test_a_name_twice_in_a_tar_is_a_reject_in_every_run(tmp_path, tiny_vit):
    members = tar_of({"a.jpg": jpeg(0), "b.jpg": jpeg(1)})
    write_files(tmp_path, {"a.tar": members[: members.index(b"b.jpg")] + members})
    for refresh in (False, False, True):
        report = embed(tmp_path / "a.tar", tmp_path / "out", tiny_vit, refresh=refresh)
        assert (report.finished, report.embedded, [x.id for x in report.rejects]) == (True, 2, ["a.tar/a.jpg#1"])


def test_an_id_in_two_shards_is_an_error(tmp_path, tiny_vit):
    source = write_files(
        tmp_path / "in", {"a.parquet": as_parquet(photos(3)), "b.parquet": as_parquet(photos(3, start=2))}
    )
    with pytest.raises(PatchlineError, match=r"duplicate ids: '002\.jpg'"):
        embed(source, tmp_path / "out", tiny_vit)
    embed(write_files(source, {"b.parquet": as_parquet(photos(2, start=3))}), tmp_path / "out", tiny_vit, refresh=True)
    assert len(stored(tmp_path / "out")[0]) == 5


def test_a_stored_output_of_format_1_opens_and_resumes(tmp_path, monkeypatch):
    """The fixture is never written again: see its README."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    rows, rejects = stored("output")
    assert (list(rows.index), list(rows["label"]), list(rejects.index)) == (["0", "2", "3"], ["a", "c", "d"], ["1"])
    images = [path.read_bytes() for path in sorted(Path("images").iterdir())]
    best = patchline.search("output", image=images[2], device="cpu")[0]
    assert (best.id, best.score) == ("2", pytest.approx(1))
    source = [Sample(str(n), image, {"label": "abcdef"[n]}) for n, image in enumerate(images)]
    report = embed(source, "output", "model")
    assert (report.written, report.changed, report.removed, report.finished) == (2, [], [], True)
    pd.testing.assert_frame_equal(stored("output")[0][:3], rows)
