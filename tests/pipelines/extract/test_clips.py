"""Jobs whose videos are cut into windows: a row for each, which resumes, refreshes and is shared as an image's is."""

import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from patchline.loaders.decode.video.decoder import VideoDecoder
from tests.clips import clip
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import assert_same, embed, stored

CLIPS = {"source.media": "all", "source.clip_seconds": 1, "output.rows_per_part": 2}
WINDOWS = ["a/1.mp4#t=0,1", "a/1.mp4#t=1,2", "a/1.mp4#t=2,3.2", "b/2.jpg", "b/4.mp4#t=0,1"]


@functools.cache
def video(frames):
    return clip(frames, fps=5)


def files():
    return {"a/1.mp4": video(16), "b/2.jpg": jpeg(), "b/3.mp4": b"", "b/4.mp4": video(5)}


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    """Starting worker processes would take most of each run's time, and the sources' own tests cover them."""
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)


def test_embed_takes_media(tmp_path, tiny_vit):
    patchline.embed(write_files(tmp_path / "in", files()), tmp_path / "out", model=tiny_vit, media="video")
    assert list(stored(tmp_path / "out")[0].index) == ["a/1.mp4", "b/4.mp4"]


def test_each_window_is_a_row_and_a_refresh_follows_a_new_length(tmp_path, tiny_vit):
    folder, out, settings = (
        write_files(tmp_path / "in", files()),
        tmp_path / "out",
        CLIPS | {"loader.labels": "folders"},
    )
    embed(folder, out, tiny_vit, settings)
    rows, rejects = stored(out)
    assert (list(rows.index), list(rows["label"]), list(rejects.index)) == (WINDOWS, list("aaabb"), ["b/3.mp4"])
    np.testing.assert_array_equal(rows[["start", "end"]], [[0, 1], [1, 2], [2, 3.2], [np.nan, np.nan], [0, 1]])
    first, second, _, _, same_as_first = np.stack(rows["embedding"])
    assert np.linalg.norm(first - same_as_first) < np.linalg.norm(first - second) / 5
    assert json.loads((out / "_manifest.json").read_text())["config"]["source"]["clip_seconds"] == 1
    with pytest.raises(PatchlineError, match=r"source\.clip_seconds is 1\.0 there and 2\.0 here"):
        embed(folder, out, tiny_vit, settings | {"source.clip_seconds": 2})

    write_files(folder, {"a/1.mp4": video(10)})
    report = embed(folder, out, tiny_vit, settings, refresh=True)
    assert (report.changed, report.removed, report.written) == (WINDOWS[:2], WINDOWS[2:3], 2)


def test_shards_resume_within_a_video_and_are_shared_out(tmp_path, tiny_vit):
    write_files(tmp_path, {"x.tar": tar_of(files())})
    pq.write_table(pa.table({"id": list(files()), "video": list(files().values())}), tmp_path / "x.parquet")
    source, out = [tmp_path / "x.tar", tmp_path / "x.parquet"], tmp_path / "out"
    assert embed(source, out, tiny_vit, CLIPS | {"run.limit": 2}).written == 2
    assert [embed(source, out, tiny_vit, CLIPS | {"run.shard": f"{n}/2"}).written for n in range(2)] == [3, 5]
    assert embed(source, tmp_path / "at once", tiny_vit, CLIPS).finished
    assert_same(out, tmp_path / "at once")


def test_the_command_takes_media_and_counts_windows_in_a_dry_run(tmp_path, tiny_vit, run):
    write_files(tmp_path, {"x.tar": tar_of(files())})
    flags = ["--model", tiny_vit, "--media", "video", "--set", "source.clip_seconds=1", "--dry-run", "--json"]
    status, printed, _ = run("embed", "x.tar", "-o", "out", "--device", "cpu", *flags)
    assert (status, json.loads(printed)["images"]) == (0, 5)


def test_a_video_whose_server_is_down_keeps_its_rows(tmp_path, tiny_vit, site):
    site.files = {"a.mp4": video(10), "b.jpg": jpeg()}
    urls, out = [f"{site.url}/{name}" for name in site.files], tmp_path / "out"
    assert embed(urls, out, tiny_vit, CLIPS).embedded == 3
    site.faults["a.mp4"] = [503] * 99
    report = embed(urls, out, tiny_vit, CLIPS, refresh=True)
    assert (report.embedded, report.removed, [reject.id for reject in report.rejects]) == (3, [], urls[:1])
    site.faults.clear()
    report = embed(urls, out, tiny_vit, CLIPS)
    assert (report.embedded, report.written, report.rejects, report.finished) == (3, 0, [], True)
