"""`embed` on videos."""

import signal
import sys

import numpy as np
import pandas as pd
import pytest

import patchline
from patchline import PatchlineError
from patchline.loaders.decode.video.decoder import VideoDecoder
from tests.clips import clip, decode_all
from tests.helpers import jpeg, write_files
from tests.outputs import assert_same, embed, snapshot, stored
from tests.pipelines.extract.test_crashes import exit_codes, start  # noqa: F401

WINDOWS = {"source.media": "all", "source.clip_seconds": 1.0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    files = {f"{n}.mp4": clip(range(100 * n, 100 * n + 40), fps=10) for n in range(5)}
    return write_files(tmp_path_factory.mktemp("videos"), files | {"bad.mp4": files["0.mp4"][:900], "z.jpg": jpeg(0)})


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    """Starting them would take most of each test's time. The runs that are killed have them."""
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)


@pytest.fixture
def undisturbed(tmp_path, source, tiny_vit):
    embed(source, tmp_path / "undisturbed", tiny_vit, WINDOWS)
    return tmp_path / "undisturbed"


def mean_of(model, path, frames):
    encoder = patchline.load_encoder(model, device="cpu", normalize=False)
    mean = encoder([decode_all(path.read_bytes())[frame] for frame in frames]).mean(0)
    return mean / mean.norm()


def test_each_window_is_a_row(source, tiny_vit, undisturbed):
    rows, rejects = stored(undisturbed)
    assert (len(rows), list(rejects.index), pd.isna(rows.loc["z.jpg", "start"])) == (21, ["bad.mp4"], True)
    row = rows.loc["3.mp4#t=2,3"]
    assert list(row[["start", "end", "width", "height"]]) == [2, 3, 80, 48]
    np.testing.assert_allclose(row["embedding"], mean_of(tiny_vit, source / "3.mp4", [20]), atol=1e-5)


def test_a_killed_job_resumes_exactly_and_in_shards(tmp_path, source, tiny_vit, undisturbed, start):  # noqa: F811
    out = tmp_path / "out"
    assert exit_codes([start(19, 0, source, out, tiny_vit, WINDOWS)]) == [-signal.SIGKILL]
    before = len(pd.read_parquet(out))
    reports = [embed(source, out, tiny_vit, WINDOWS | {"run.shard": f"{index}/2"}) for index in range(2)]
    assert 0 < before == 21 - sum(report.written for report in reports) < 21
    assert [report.finished for report in reports] == [False, True]
    assert_same(out, undisturbed)


def test_each_model_has_its_own_sampling(tmp_path, source, tiny_vit):
    samplings = {"slow": {"num_frames": 2}, "fast": {"fps": 2, "max_frames": 3, "overflow_strategy": "truncate"}}
    models = {key: {"name": str(tiny_vit), "processor": {"video": video}} for key, video in samplings.items()}
    patchline.embed(source, tmp_path, models=models, device="cpu", settings={"source.media": "video"})
    row = stored(tmp_path)[0].loc["1.mp4"]
    for key, frames in {"slow": [0, 20], "fast": [0, 5, 10]}.items():
        np.testing.assert_allclose(row[key], mean_of(tiny_vit, source / "1.mp4", frames), atol=1e-5)


def test_the_command_and_a_changed_sampling(run, tmp_path, source, tiny_vit):
    job = f"source: {{paths: {source}, media: video}}\nmodel: {tiny_vit}\noutput: out\nprocessor: {{video: {{fps: 2}}}}"
    write_files(tmp_path, {"job.yaml": job})
    assert ["clips", "6"] in [line.split() for line in run("run", "job.yaml", "--dry-run")[1].splitlines()]
    code, summary, _ = run("run", "job.yaml")
    assert (code, "5 of 6 clips" in summary, "clips/s" in summary, "image" in summary) == (0, True, True, False)
    command = ("embed", source, "-o", "out", "--model", tiny_vit, "--media", "video", "--set")
    assert "Nothing new" in run(*command, "processor.video.fps=2")[1]
    before = snapshot("out")
    code, _, error = run(*command, "processor.video.fps=3")
    assert (code, snapshot("out")) == (2, before)
    assert "video frames is FixedRate(fps=2.0, max_frames=32) there and FixedRate(fps=3.0, max_frames=32)" in error


def test_mistakes_leave_no_output(tmp_path, source, tiny_vit, monkeypatch):
    with pytest.raises(PatchlineError, match=r"processor\.video has no effect unless"):
        embed([jpeg(0)], tmp_path / "out", tiny_vit, {"processor.video.fps": 2})
    monkeypatch.setitem(sys.modules, "av", None)
    for settings in ({"source.media": "video"}, WINDOWS):
        with pytest.raises(PatchlineError, match=r"needs PyAV: pip install 'patchline\[video\]'"):
            embed(source, tmp_path / "out", tiny_vit, settings)
    with pytest.raises(PatchlineError, match="needs PyAV"):
        patchline.Loader(source, tiny_vit, media="video")
    assert not (tmp_path / "out").exists()
