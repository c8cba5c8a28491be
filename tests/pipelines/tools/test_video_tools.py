"""`search`, `verify` and `info` on videos."""

import base64
import io
import json
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import patchline
from benchmarks.seeded import save_qwen3_vl_embedding
from patchline.configs.build import build_job
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.pipelines.tools.search import Match, time_span
from patchline.pipelines.tools.verify import verify
from patchline.processors.video.sampling import FixedRate
from tests.clips import clip, decode_all, number_of
from tests.encoders.test_video_adapter import save_video_model
from tests.helpers import encode, jpeg, tar_of, write_files
from tests.outputs import embed
from tests.pipelines.tools.test_search import Page

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:transformers")
WINDOWS = {"source.media": "all", "source.clip_seconds": 1.0}


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    """Starting worker processes would take most of each test's time, and the decoder's own tests cover them."""
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)


@pytest.mark.parametrize("source", ["in", "in.tar"])
def test_search_shows_a_windows_times_and_its_middle_frame(run, tmp_path, tiny_vit, source):
    files = {"a.mp4": clip(30, fps=10), "b.mp4": clip(range(500, 530), fps=10, rotation=180), "c.jpg": jpeg(0)}
    write_files(tmp_path, {f"in/{name}": data for name, data in files.items()} | {"in.tar": tar_of(files)})
    embed(source, "out", tiny_vit, WINDOWS)
    code, out, _ = run("search", "out", "--image", "in/b.mp4#t=1,2", "--top", 1, "--html", "page.html")
    assert (code, out.startswith(" 1.0000"), out.endswith("b.mp4#t=1,2  0:01 - 0:02\n")) == (0, True, True)
    page = Page("page.html")
    pictures = [Image.open(io.BytesIO(base64.b64decode(data.partition(",")[2]))) for data in page.sources]
    assert [number_of(np.rot90(picture, 2)) for picture in pictures] == [515, 515]
    assert " 0:01 - 0:02" in page.texts

    frame = encode(Image.fromarray(decode_all(files["a.mp4"])[20]), "PNG")
    best, *others = patchline.search("out", image=frame, device="cpu")
    assert (best.id.endswith("a.mp4#t=2,3"), best.start, best.end, best.score) == (True, 2, 3, pytest.approx(1))
    assert [match.start for match in others if match.id.endswith("c.jpg")] == [None]
    assert json.loads(run("search", "out", "--image", "in/a.mp4", "--json")[1])[0].keys() >= {"start", "end"}


def test_search_by_a_video_with_a_video_model(tmp_path):
    save_video_model(tmp_path / "model", "TimesformerModel")
    videos = [clip(range(at, at + 8)) for at in (0, 300)]
    embed(videos, tmp_path / "out", tmp_path / "model", {"source.media": "video"})
    best = patchline.search(tmp_path / "out", image=videos[1], device="cpu")[0]
    assert (best.id, best.score, best.start) == ("1", pytest.approx(1), None)
    assert len(patchline.search(tmp_path / "out", image=jpeg(0), device="cpu")) == 2


def test_times_read_as_on_a_player():
    assert time_span(Match("", 0, "", 600, 3727.25)) == "10:00 - 1:02:07.25"


def comparisons(source, model, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    job = build_job({"source": str(source), "model": str(model), "run.device": "cpu", "source.media": "all"}, settings)
    verdict = verify(job, 32, lambda done, total: None)
    assert not verdict.rejects
    return verdict.comparisons


def assert_all_agree(results, count):
    assert [result.problem for result in results] == [None] * count
    assert max(result.max_error for result in results) < 0.01
    assert min(result.cosine for result in results) > 0.99999


@pytest.mark.parametrize(("clip_seconds", "count"), [(None, 9), (1.0, 21)])
def test_verify_agrees_on_awkward_files(tmp_path, tiny_vit, clip_seconds, count):
    files = {
        "turned.mp4": clip(20, fps=10, rotation=90, matrix="bt709"),
        "mirrored.mp4": clip(20, fps=10, rotation=270, mirror=True),
        "uneven.mkv": clip(20, "matroska", fps=10, times=[*range(3, 18), 20, 24, 45, 46, 47]),
        "paused.mp4": clip(20, fps=10, times=[*range(10), *range(20, 30)]),
        "edited.mp4": clip(25, fps=10, times=range(-5, 20)),
        "few-times.mpg": clip(50, "mpeg", "libx264"),
        "b-frames.avi": clip(20, "avi", fps=10),
        "ntsc.ts": clip(60, "mpegts", fps=Fraction(30000, 1001)),
        "photo.jpg": jpeg(0),
    }
    results = comparisons(
        write_files(tmp_path, files), tiny_vit, source__clip_seconds=clip_seconds, processor__video__fps=3
    )
    assert_all_agree(results, count)


@pytest.mark.parametrize("name", ["gemma", "qwen", "VJEPA2Model", "VideoMAEModel"])
def test_verify_runs_each_kind_of_video_model(tmp_path, tiny_model, name):
    model, video = tmp_path / "model", {}
    if name == "qwen":
        save_qwen3_vl_embedding(model, tiny=True)
        video = {
            "video_processor_type": "Qwen3VLVideoProcessor",
            "num_frames": 5,
            "min_pixels": 4096,
            "max_pixels": 10**5,
        }
    elif name == "gemma":
        model = tiny_model
    else:
        save_video_model(model, name)
    files = {"a.mp4": clip(20, fps=10, height=64, width=96), "short.mp4": clip(2, fps=10, height=64, width=64)}
    results = comparisons(write_files(tmp_path / "in", files), model, source__media="video", processor__video=video)
    assert_all_agree(results, 2)


def test_verify_fails_on_other_frames(run, tmp_path, tiny_vit, monkeypatch):
    write_files(tmp_path, {"in/a.mp4": clip([7] * 20, fps=10)})
    command = ("verify", "in", "--model", tiny_vit, "--media", "video")
    assert "OK: every clip" in run(*command)[1]
    monkeypatch.setattr(FixedRate, "__call__", lambda *arguments: np.array([0, 11]))
    code, out, _ = run(*command)
    assert (code, "takes the frames [0, 10] of 20, and patchline [0, 11]" in out) == (1, True)


def test_info_describes_the_plan_for_video(run, tiny_model, tiny_vit):
    facts = json.loads(run("info", tiny_model, "--set", "processor.video.fps=2", "--json")[1])
    assert facts["video processor"] == "EmbeddingGemma2VideoProcessor"
    assert (facts["video frames"], "video resample" in facts) == ("FixedRate(fps=2.0, max_frames=32)", False)
    embed([clip(20, fps=10)], "out", tiny_vit, WINDOWS)
    lines = [line.split() for line in run("info", "out")[1].splitlines()]
    assert ["plan.video", "frames", "FixedRate(fps=1.0,", "max_frames=32)"] in lines
    assert ["source.clip_seconds", "1.0"] in lines
