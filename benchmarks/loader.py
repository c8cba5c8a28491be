"""The loader alone, from files to the processor's normalised tensors on the device.

The peers are DataLoader with the Hugging Face processor and, at 224 px, DALI's usual recipe, each at its best setting.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import patchline
from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, WINDOWS, arguments, best, copy_photos, for_gpu, record, steady_rate
from benchmarks.seeded import save_processor

_QWEN3_VL = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
# Each has its family, settings, our batch size, its slow peer's, and the share of a window that this peer gets.
_WORK: dict[str, tuple[str, dict[str, Any], int, tuple[int, ...], float]] = {
    "224 px": ("Siglip", {}, 512, (16, 64), 1 / 8),
    "Gemma 4": ("Gemma4", {}, 256, (2, 8), 1 / 80),
    "Qwen3-VL": ("Qwen2VL", _QWEN3_VL, 256, (8, 32), 1 / 14),
}


def our_rate(paths: list[Path], model: Path, batch_size: int, **options: Any) -> dict[str, float]:
    def count(batch: patchline.Batch) -> int:
        batch.to_hf(DTYPE)
        return len(batch)

    with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True, **options) as loader:
        return steady_rate(map(count, loader), _window(paths))


def data_loader_rate(paths: list[Path], model: Path, batch_size: int, share: float) -> dict[str, float]:
    window = peers.whole_rounds(int(_window(paths) * share), batch_size)
    return steady_rate((count for _, count in peers.hugging_face(paths, model, batch_size, window)), window)


def _window(paths: list[Path]) -> int:
    return len(paths) // (WINDOWS + 1)


def main() -> None:
    options = for_gpu(arguments(__doc__, images=122880))
    results: dict[str, Any] = {}
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for name, (family, settings, batch_size, sizes, share) in _WORK.items():
            model = save_processor(Path(scratch, family), family, **settings)
            batch_size, sizes = (1, (1,)) if options.smoke else (batch_size, sizes)
            loads = (1.0, "auto") if name == "224 px" else (1.0,)
            ours = {load: our_rate(paths, model, batch_size, hw_decoder_load=load) for load in loads}
            theirs = {size: data_loader_rate(paths, model, size, share) for size in sizes}
            results[name] = {"patchline_by_hw_decoder_load": ours, "data_loader_by_batch_size": theirs}
            ratios[f"Loader, {name} / DataLoader + processor"] = best(ours) / best(theirs)
            print(name, results[name], file=sys.stderr)
        shares = (0.55, 0.65, 0.75, 1.0) if DEVICE == "cuda" else (0.0,)
        dali = {x: steady_rate(peers.usual_dali(paths, min(256, len(paths)), x), _window(paths)) for x in shares}
    results["224 px"]["dali_by_hw_decoder_load"] = dali
    fastest = best(results["224 px"]["patchline_by_hw_decoder_load"])
    ratios["Loader, 224 px / DALI's usual recipe"] = fastest / best(dali)
    record({"images": options.images, "images_per_s": results}, options, ratios)


if __name__ == "__main__":
    main()
