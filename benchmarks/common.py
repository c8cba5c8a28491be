"""Timing, inputs and the record of a run."""

import argparse
import importlib.metadata
import itertools
import json
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from patchline.devices import usable_cores
from patchline.loaders.formats import has_image_extension


def arguments(description: str | None, images: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if images is not None:
        parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
        parser.add_argument("--images", type=int, default=images, help="the photos are copied up to this count")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def photo_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if has_image_extension(path.name))
    if not paths:
        raise SystemExit(f"{folder} holds no photos")
    return paths


def copy_photos(photos: Path, folder: Path, count: int) -> list[Path]:
    folder.mkdir()
    numbered = enumerate(itertools.islice(itertools.cycle(photo_paths(photos)), count))
    return [Path(shutil.copyfile(path, folder / f"{index:07d}{path.suffix}")) for index, path in numbered]


def rate(work: Callable[[], int], repeats: int = 3) -> dict[str, float]:
    """Items per second on the wall clock, for warmed-up `work` that returns its item count."""
    rates = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        count = work()
        torch.cuda.synchronize()
        rates.append(count / (time.perf_counter() - started))
    return {"median": round(statistics.median(rates), 1), "min": round(min(rates), 1), "max": round(max(rates), 1)}


def record(results: dict[str, Any], path: Path | None) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers", "pillow")}
    versions["dali"] = importlib.metadata.version("nvidia-dali-cuda130")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    machine = {"gpu": gpu, "cores": usable_cores(), "versions": versions}
    text = json.dumps(machine | results, indent=1)
    print(text)
    if path is not None:
        path.write_text(text + "\n")
