"""The loader alone with native-resolution processors, from files to their normalised tensors on the device.

The peer is DataLoader with the Hugging Face processor, at the better of two batch sizes.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import patchline
from benchmarks import peers
from benchmarks.common import (
    DEVICE,
    DTYPE,
    arguments,
    best,
    copy_photos,
    for_gpu,
    rate_by_the_clock,
    record,
    steady_rate,
)
from benchmarks.seeded import save_processor

_QWEN3_VL = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
_BATCH_SIZE = 256
_WARM_UP_SECONDS, _WINDOW_SECONDS = 8.0, 1.0  # Further DALI pipelines start within the warm-up.
# Each has its family, its settings and the peer's batch sizes.
_WORK: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "Gemma 4": ("Gemma4", {}, (4, 8)),
    "Qwen3-VL": ("Qwen2VL", _QWEN3_VL, (8, 32)),
}


def normalised(loader: patchline.Loader) -> Iterator[int]:
    """One pass, as each batch's number of images."""
    for batch in loader:
        batch.to_hf(DTYPE)
        yield len(batch)


def passes(loader: patchline.Loader) -> Iterator[int]:
    """Pass after pass, without end."""
    return itertools.chain.from_iterable(map(normalised, itertools.repeat(loader)))


def our_rate(counts: Iterator[int], smoke: bool) -> dict[str, float]:
    return rate_by_the_clock(counts, 0, 0) if smoke else rate_by_the_clock(counts, _WARM_UP_SECONDS, _WINDOW_SECONDS)


def data_loader_rate(paths: list[Path], model: Path, batch_size: int) -> dict[str, float]:
    window = peers.whole_rounds(1, batch_size)
    counts = (count for _, count in peers.hugging_face(paths, model, batch_size, window))
    return steady_rate(counts, window, peers.warm_up(batch_size))


def main() -> None:
    options = for_gpu(arguments(__doc__, images=81920))
    results: dict[str, Any] = {}
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for name, (family, settings, sizes) in _WORK.items():
            model = save_processor(Path(scratch, family), family, **settings)
            batch_size, sizes = (1, (1,)) if options.smoke else (_BATCH_SIZE, sizes)
            with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True) as loader:
                ours = our_rate(passes(loader), options.smoke)
            theirs = {size: data_loader_rate(paths, model, size) for size in sizes}
            results[name] = {"patchline": ours, "data_loader_by_batch_size": theirs}
            ratios[f"Loader, {name} / DataLoader + processor"] = ours["median"] / best(theirs)
            print(name, results[name], file=sys.stderr)
    record({"images": options.images, "images_per_s": results}, options, ratios)


if __name__ == "__main__":
    main()
