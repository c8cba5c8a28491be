"""`max_patches` over ranks, with windows of videos whose frames have uneven times."""

import pytest

import patchline
from patchline.batch_ops import split_batch
from patchline.loaders.decode.video.decoder import VideoDecoder
from tests.clips import clip
from tests.helpers import jpeg, processor_folder, write_files
from tests.processors.test_video import video_folder

BUDGET = 400


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    uneven = [*range(20), *range(20, 80, 6)]
    files = {f"{n}.mp4": clip(10 + 7 * n, fps=10, height=64, width=64 + 32 * (n % 2)) for n in range(5)}
    files |= {"uneven.mkv": clip(30, "matroska", fps=10, times=uneven, height=64, width=64), "photo.jpg": jpeg(0)}
    files |= {"bad.mp4": b"no video", "huge.mp4": clip(20, fps=10, height=320, width=320)}
    return write_files(tmp_path_factory.mktemp("videos"), files)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    size = {"shortest_edge": 4096, "longest_edge": 10**6}
    folder = video_folder(tmp_path_factory.mktemp("model"), "Qwen3VL", size=size, fps=4, min_frames=2)
    return processor_folder(folder, "Qwen2VL", patch_size=16, size=size)


def batches_of(source, model, **options):
    with patchline.Loader(source, model, max_patches=BUDGET, device="cpu", **{"media": "all"} | options) as loader:
        return list(loader)


def patches_by_id(batches):
    singles = (single for batch in batches for single in split_batch(batch, 1))
    return {single.ids[0]: len(single.pixels) for single in singles}


@pytest.mark.parametrize("options", [{"clip_seconds": 1.0}, {"augment": {"window_seconds": 2.0}, "shuffle": True}])
def test_ranks_share_windows_within_the_budget(source, model, monkeypatch, options):
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)
    options = options | {"media": "video", "even_steps": False}
    for seed in range(3 if "augment" in options else 1):
        ranks = [batches_of(source, model, rank=rank, world_size=2, seed=seed, **options) for rank in range(2)]
        ids = [id_ for batches in ranks for batch in batches for id_ in batch.ids]
        assert sorted(ids) == sorted(patches_by_id(batches_of(source, model, seed=seed, **options)))
        assert BUDGET // 2 < max(len(batch.pixels) for batches in ranks for batch in batches) <= BUDGET
