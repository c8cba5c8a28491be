"""Processors that tile, pad or are not native in the loader, and the plain call on JPEG files.

The loader's peer is DataLoader with the Hugging Face processor, at the best of its batch sizes. The call's peer is
transformers with its decoding, by the better of its CPU and CUDA routes. Both sides end with tensors on the device.
"""

import functools
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torchvision.io import ImageReadMode, decode_jpeg, read_file
from transformers import AutoImageProcessor

import patchline
from benchmarks.common import DEVICE, DTYPE, arguments, best, copy_photos, for_gpu, rate_by_the_clock, record
from benchmarks.loader import data_loader_rate, passes
from benchmarks.seeded import save_processor


class Work(NamedTuple):
    """One row of the loader's comparison."""

    family: str
    settings: dict[str, Any]
    smoke_settings: dict[str, Any]
    batch_size: int
    peer_batch_sizes: tuple[int, ...]
    is_native: bool = True
    warm_up_seconds: float = 8.0  # Further DALI pipelines start within it.


_LLAVA_NEXT = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
_SMOLVLM = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
_SMALL_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_SMALL_GRID = {"size": {"shortest_edge": 32}, "crop_size": 32, "image_grid_pinpoints": [[64, 64]]}
_SMALL_PAGE = {"size": {"height": 64, "width": 48}}
_WORK = {
    "LLaVA-NeXT": Work("LlavaNext", _LLAVA_NEXT, _SMALL_GRID, 128, (4, 16)),
    "SmolVLM": Work("SmolVLM", _SMOLVLM, _SMALL_TILES, 32, (1, 4)),
    "DETR": Work("Detr", {}, {"size": {"shortest_edge": 48, "longest_edge": 96}}, 64, (2, 8)),
    # Its worker processes start after five seconds, and then import transformers.
    "Nougat (not native)": Work("Nougat", {}, _SMALL_PAGE, 16, (4, 16), is_native=False, warm_up_seconds=40.0),
}
_CALLED_FAMILY = "Siglip"
_CALL_SIZES = (1, 32)
_WINDOW_SECONDS, _CALL_SECONDS = 2.0, 1.0  # A call warms up for as long as one of its windows.

Call = Callable[[list[str]], object]


def loader_rates(paths: list[Path], folder: Path, work: Work, smoke: bool) -> dict[str, Any]:
    model = save_processor(folder, work.family, **work.settings | (work.smoke_settings if smoke else {}))
    batch_size, sizes = (1, (1,)) if smoke else (work.batch_size, work.peer_batch_sizes)
    seconds = (0, 0) if smoke else (work.warm_up_seconds, _WINDOW_SECONDS)
    with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True) as loader:
        if loader.processor.is_native != work.is_native:
            raise SystemExit(f"{work.family} no longer takes the route that this row measures: choose another class")
        ours = rate_by_the_clock(passes(loader), *seconds)
    theirs = {size: data_loader_rate(paths, model, size) for size in sizes}
    return {"patchline": ours, "data_loader_by_batch_size": theirs}


def their_calls(model: Path) -> dict[str, Call]:
    """transformers' routes from paths to the device: all on the CPU, with a CUDA resize, and with nvJPEG too."""
    processor = functools.partial(AutoImageProcessor.from_pretrained(model), return_tensors="pt")

    def decoded_on_the_device(paths: list[str]) -> object:
        images = decode_jpeg(list(map(read_file, paths)), ImageReadMode.RGB, DEVICE)
        return processor(images).to(DTYPE)

    return {
        "cpu": lambda paths: processor(paths).to(DEVICE, DTYPE),
        "resized_on_device": lambda paths: processor(paths, device=DEVICE).to(DTYPE),
        "decoded_on_device": decoded_on_the_device,
    }


def call_rates(paths: list[Path], model: Path, count: int, smoke: bool) -> dict[str, Any]:
    def rate(call: Call) -> dict[str, float]:
        names = itertools.cycle(map(str, paths))

        def one_call() -> int:
            call(list(itertools.islice(names, count)))
            return count

        return rate_by_the_clock(iter(one_call, None), *((0, 0) if smoke else (_CALL_SECONDS, _CALL_SECONDS)))

    ours = functools.partial(patchline.load_processor(model), return_tensors="pt", device=DEVICE, dtype=DTYPE)
    return {
        "patchline": rate(ours),
        "transformers_by_route": {route: rate(call) for route, call in their_calls(model).items()},
    }


def main() -> None:
    options = for_gpu(arguments(__doc__, images=32768))
    results: dict[str, Any] = {}
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for name, work in _WORK.items():
            rates = results[name] = loader_rates(paths, Path(scratch, work.family), work, options.smoke)
            theirs = best(rates["data_loader_by_batch_size"])
            ratios[f"Loader, {name} / DataLoader + processor"] = rates["patchline"]["median"] / theirs
            print(name, rates, file=sys.stderr)
        model = save_processor(Path(scratch, _CALLED_FAMILY), _CALLED_FAMILY)
        for count in (1, 2) if options.smoke else _CALL_SIZES:
            name = f"Call on {count} JPEG{'s' * (count > 1)}"
            rates = results[name] = call_rates(paths, model, count, options.smoke)
            ratios[f"{name} / transformers"] = rates["patchline"]["median"] / best(rates["transformers_by_route"])
            print(name, rates, file=sys.stderr)
    record({"images": options.images, "images_per_s": results}, options, ratios)


if __name__ == "__main__":
    main()
