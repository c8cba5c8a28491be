"""The loader alone, from files to the processor's normalised tensors on the device.

The peers are DataLoader with the Hugging Face processor and, at 224 px, DALI's usual recipe, each at its best setting.
"""

import tempfile
from pathlib import Path
from typing import Any

import patchline
from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, arguments, best, copy_photos, for_gpu, record, warm_rate
from benchmarks.seeded import save_processor

_QWEN3_VL = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
# Each has its family, settings, our batch size, and the share of the images that its slow peer gets.
_WORK: dict[str, tuple[str, dict[str, Any], int, float]] = {
    "224 px": ("Siglip", {}, 256, 1 / 4),
    "Gemma 4": ("Gemma4", {}, 64, 1 / 24),
    "Qwen3-VL": ("Qwen2VL", _QWEN3_VL, 128, 1 / 8),
}


def our_rate(paths: list[Path], model: Path, batch_size: int) -> dict[str, float]:
    def one_pass() -> int:
        for batch in loader:
            batch.to_hf(DTYPE)
        return len(paths)

    with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True) as loader:
        return warm_rate(one_pass)


def data_loader_rate(paths: list[Path], model: Path, batch_size: int) -> dict[str, float]:
    def one_pass() -> int:
        for _ in batches():
            pass
        return len(paths)

    batches = peers.hugging_face(paths, model, batch_size)
    return warm_rate(one_pass)


def main() -> None:
    options = for_gpu(arguments(__doc__, images=24576))
    results, ratios = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for name, (family, settings, batch_size, share) in _WORK.items():
            model = save_processor(Path(scratch, family), family, **settings)
            ours, fewer = our_rate(paths, model, batch_size), paths[: max(int(len(paths) * share), 2)]
            theirs = {size: data_loader_rate(fewer, model, size) for size in (batch_size // 16, batch_size // 4)}
            results[name] = {"patchline": ours, "data_loader_by_batch_size": theirs}
            ratios[f"Loader, {name} / DataLoader + processor"] = ours["median"] / best(theirs)
        shares = (0.5, 0.65, 0.8, 1.0) if DEVICE == "cuda" else (0.0,)
        dali = {share: warm_rate(peers.usual_dali(paths, min(256, len(paths)), share)) for share in shares}
        results["224 px"]["dali_by_hw_decoder_load"] = dali
        ratios["Loader, 224 px / DALI's usual recipe"] = results["224 px"]["patchline"]["median"] / best(dali)
    record({"images": options.images, "images_per_s": results}, options, ratios)


if __name__ == "__main__":
    main()
