import itertools

import pytest

import patchline
from patchline.batch_ops import split_batch
from tests.clips import clip
from tests.helpers import jpeg, processor_folder, write_files

BUDGET = 200


@pytest.mark.parametrize("options", [{"clip_seconds": 2}, {"augment": {"window_seconds": 2}}], ids=str)
def test_batches_of_clips_and_images_are_filled_up_to_max_patches(tmp_path, options):
    model = processor_folder(tmp_path / "model", "Qwen2VL", patch_size=16, merge_size=1, min_pixels=256)
    uneven = [n + 5 * max(n - 10, 0) for n in range(14)]
    files = {f"{n}.mp4": clip(14, fps=5, times=uneven, b_frames=0, width=48 + 16 * (n % 2)) for n in range(6)}
    folder = write_files(tmp_path / "in", files | {"2.jpg": jpeg(), "3.mkv": b""})
    options = options | {"media": "all", "max_patches": BUDGET, "device": "cpu", "backend": "pillow", "threads": 1}
    with patchline.Loader(folder, model, **options) as loader:
        loader.set_epoch(3)
        length = len(loader)
        batches = list(loader)
    assert (length, [reject.id for reject in loader.rejects]) == (len(batches), ["3.mkv"])
    assert 1 < len(batches) < sum(map(len, batches))
    assert all(len(batch.pixels) <= BUDGET for batch in batches)
    for batch, following in itertools.pairwise(batches):
        assert len(batch.pixels) + len(split_batch(following, 1)[0].pixels) > BUDGET
