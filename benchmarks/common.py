"""Timing, inputs and the record of a run."""

import argparse
import importlib.metadata
import itertools
import json
import math
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from patchline.devices import usable_cores
from patchline.loaders.probe.formats import has_image_extension
from patchline.ops._triton import has_float8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
_SMOKE_IMAGES = 8
_REAL_COPIES = 4096
WINDOWS = 4


def arguments(description: str | None, images: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if images is not None:
        parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
        parser.add_argument("--images", type=int, default=images, help="the photos are copied up to this count")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--smoke", action="store_true", help="tiny models and sizes: only shows that it runs")
    return parser


def for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.smoke:
        options.images = _SMOKE_IMAGES
    elif DEVICE != "cuda":
        parser.error("this benchmark needs a CUDA GPU; --smoke runs without one")
    return options


def runs_float8() -> bool:
    """Whether to add the rows in FP8. A smoke run on the CPU simulates them."""
    return DEVICE == "cpu" or has_float8(torch.device(DEVICE))


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def resident_mb() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 10**6


def spread(values: Sequence[float], digits: int = 1) -> dict[str, float]:
    ways = {"median": statistics.median, "min": min, "max": max}
    return {name: round(way(values), digits) for name, way in ways.items()}


def best(rates: Mapping[Any, Mapping[str, float]]) -> float:
    return max(rate["median"] for rate in rates.values())


def photo_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if has_image_extension(path.name))
    if not paths:
        raise SystemExit(f"{folder} holds no photos")
    return paths


def copy_photos(photos: Path, folder: Path, count: int) -> list[Path]:
    """Past the first few thousand, which are too many for the processor's caches, the copies are hard links."""
    folder.mkdir()
    originals, paths = photo_paths(photos), []
    copies = len(originals) * math.ceil(_REAL_COPIES / len(originals))
    for index in range(count):
        original = originals[index % len(originals)]
        paths.append(folder / f"{index:07d}{original.suffix}")
        if index < copies:
            shutil.copyfile(original, paths[-1])
        else:
            os.link(paths[index % copies], paths[-1])
    return paths


def milliseconds(work: Callable[[], object], calls: int = 1) -> float:
    synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - started) * 1000 / calls


def timed_rates(work: Callable[[], int], repeats: int = 3) -> list[float]:
    """Items per second on the wall clock, for warmed-up `work` that returns its item count."""
    rates = []
    for _ in range(repeats):
        synchronize()
        started = time.perf_counter()
        count = work()
        synchronize()
        rates.append(count / (time.perf_counter() - started))
    return rates


def window_rates(counts: Iterable[int], window: int, warm_up: int = 0) -> list[float]:
    """Items per second in one unbroken pass, over windows of at least `window` items.

    The first window warms up, and has at least `warm_up` items.
    """
    counts = iter(counts)

    def one_window(size: int = window) -> int:
        return next(total for total in itertools.accumulate(counts) if total >= size)

    one_window(max(window, warm_up))
    return timed_rates(one_window, WINDOWS - 1)


def steady_rate(counts: Iterable[int], window: int, warm_up: int = 0) -> dict[str, float]:
    return spread(window_rates(counts, window, warm_up))


def rate_by_the_clock(counts: Iterable[int], warm_up_seconds: float, window_seconds: float) -> dict[str, float]:
    """Items per second in one unbroken run of `counts`, for workloads whose speed is not known beforehand."""
    counts = iter(counts)

    def count_for(seconds: float) -> int:
        deadline, total = time.perf_counter() + seconds, next(counts)
        while time.perf_counter() < deadline:
            total += next(counts)
        return total

    next(counts)  # The first batch waits for everything to start.
    count_for(warm_up_seconds)
    return spread(timed_rates(lambda: count_for(window_seconds), WINDOWS - 1))


def record(results: dict[str, Any], options: argparse.Namespace, ratios: Mapping[str, float] | None = None) -> None:
    """`ratios` are the speeds, relative to a peer, that the chart shows."""
    path, results = options.json, results | ({"smoke": True} if options.smoke else {})
    results |= {"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}} if ratios else {}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers", "pillow")}
    versions["dali"] = importlib.import_module("nvidia.dali").__version__
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    machine = {"gpu": gpu, "cores": usable_cores(), "versions": versions}
    text = json.dumps(machine | results, indent=1)
    print(text)
    if path is not None:
        path.write_text(text + "\n")
