"""The real EmbeddingGemma 2 on clips that pan over photos, against transformers. `-s` shows the figures."""

import statistics

import pytest

import patchline
from benchmarks.video_files import panning_clip
from patchline.configs.build import build_job
from patchline.pipelines.tools.verify import verify
from tests.helpers import PHOTOS, write_files

pytestmark = pytest.mark.hub


def write_clips(folder, photos, seconds):
    return write_files(folder, {f"{x.stem}.mp4": panning_clip(x, 360, 640, seconds, fps=5) for x in photos})


def compare(folder, device, least_mean):
    settings = {"source": str(folder), "source.media": "video", "run.device": device}
    results = verify(build_job(settings, {"processor.video.max_soft_tokens": 70}), 64, lambda *done: None).comparisons
    cosines = [result.cosine for result in results]
    print(f"\n{len(results)} clips: mean cosine {statistics.fmean(cosines):.8f}, worst {min(cosines):.8f}")
    print(f"largest pixel error {max(result.max_error for result in results):.6f} levels")
    assert len(results) == len(list(folder.iterdir()))
    assert all(result.passed for result in results)
    assert statistics.fmean(cosines) >= least_mean


def test_a_clip_of_two_frames(tmp_path):
    compare(write_clips(tmp_path, PHOTOS[:1], 2), "cpu", 0.9999)


@pytest.fixture
def photos(outside_data):
    return sorted((outside_data / "photos").iterdir())[::4]


@pytest.mark.parametrize(
    ("device", "least_mean"),
    [pytest.param("cpu", 0.9999, marks=pytest.mark.slow), pytest.param("cuda", 0.9995, marks=pytest.mark.gpu)],
)
def test_clips_of_four_frames(tmp_path, photos, device, least_mean):
    compare(write_clips(tmp_path, photos, 4), device, least_mean)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_clips_are_found_by_text(tmp_path, photos, device):
    encoder = patchline.load_encoder(device=device)
    patchline.embed(write_clips(tmp_path / "clips", photos, 4), tmp_path / "out", model=encoder, media="video")
    names = [photo.stem.partition("_")[2].replace("_", " ") for photo in photos]
    found = [patchline.search(tmp_path / "out", name, model=encoder, top=1)[0].id for name in names]
    missed = {name for name, photo, id_ in zip(names, photos, found, strict=True) if id_ != f"{photo.stem}.mp4"}
    assert missed <= {"thatch"}  # The model itself misses that one: its clip's features equal transformers'.
