"""The loader alone, from files to the processor's normalised tensors on the device.

The peers are DataLoader with the Hugging Face processor and, at 224 px, DALI's usual recipe, each at its best setting.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import patchline
from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, WINDOWS, arguments, best, copy_photos, for_gpu, record, steady_rate
from benchmarks.seeded import save_processor

_QWEN3_VL = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
_DALI_SETTINGS = [(256, 0.65), (256, 0.75), (512, 0.65), (512, 0.75), (512, 1.0)]
# Each has its family, settings, our batch size, its slow peer's, and the share of a window that this peer gets.
_WORK: dict[str, tuple[str, dict[str, Any], int, tuple[int, ...], float]] = {
    "224 px": ("Siglip", {}, 512, (64, 128), 1 / 5),
    "Gemma 4": ("Gemma4", {}, 256, (8, 16), 1 / 60),
    "Qwen3-VL": ("Qwen2VL", _QWEN3_VL, 256, (8, 32), 1 / 10),
}


def normalised(loader: patchline.Loader) -> Iterator[int]:
    """One pass, as each batch's number of images."""
    for batch in loader:
        batch.to_hf(DTYPE)
        yield len(batch)


def our_rate(loader: patchline.Loader, window: int) -> dict[str, float]:
    """Of the second pass. In the first, the graphs start."""
    sum(normalised(loader))
    return steady_rate(normalised(loader), window)


def data_loader_rate(paths: list[Path], model: Path, batch_size: int, share: float) -> dict[str, float]:
    window = peers.whole_rounds(int(window_of(paths) * share), batch_size)
    counts = (count for _, count in peers.hugging_face(paths, model, batch_size, window))
    return steady_rate(counts, window, peers.warm_up(batch_size))


def window_of(paths: list[Path]) -> int:
    return len(paths) // (WINDOWS + 1)


def main() -> None:
    options = for_gpu(arguments(__doc__, images=81920))
    results: dict[str, Any] = {}
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for name, (family, settings, batch_size, sizes, share) in _WORK.items():
            model = save_processor(Path(scratch, family), family, **settings)
            batch_size, sizes = (1, (1,)) if options.smoke else (batch_size, sizes)
            with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True) as loader:
                ours = our_rate(loader, window_of(paths))
            theirs = {size: data_loader_rate(paths, model, size, share) for size in sizes}
            results[name] = {"patchline": ours, "data_loader_by_batch_size": theirs}
            ratios[f"Loader, {name} / DataLoader + processor"] = ours["median"] / best(theirs)
            print(name, results[name], file=sys.stderr)
        dali = {
            f"{size}, {load}": steady_rate(map(len, peers.usual_dali(paths, size, load)), window_of(paths))
            for size, load in ([(1, 0.0)] if options.smoke else _DALI_SETTINGS)
        }
    results["224 px"]["dali_by_batch_size_and_hw_decoder_load"] = dali
    ratios["Loader, 224 px / DALI's usual recipe"] = results["224 px"]["patchline"]["median"] / best(dali)
    record({"images": options.images, "images_per_s": results}, options, ratios)


if __name__ == "__main__":
    main()
