"""The loader on data as people keep it, to normalised 224 px tensors at batch 256, on all cores and on four.

The peers are DALI's usual recipe, at its better share for the hardware decoder, and DataLoader with the processor.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import patchline
from benchmarks import data_sets, peers
from benchmarks.common import (
    DEVICE,
    arguments,
    best,
    for_gpu,
    milliseconds,
    rate_by_the_clock,
    record,
    resident_mb,
)
from benchmarks.data_sets import EncodedImage, write_folder, write_parquet_shards, write_tar_shards
from benchmarks.loader import data_loader_rate, normalised, our_rate, passes
from benchmarks.seeded import save_processor
from patchline.devices import resolve_device
from patchline.loaders.decode.dali.driver import NvjpegHandle

_BATCH_SIZE = 256
_FEW_CORES = 4
_DALI_WARM_UP_SECONDS, _DALI_WINDOW_SECONDS = 0.4, 0.5
_DEFAULT_SHARE, _HIGH_SHARE = 0.65, 0.9


@dataclass(frozen=True)
class Row:
    """One kind of data. `share` is its part of `--images`, so that a pass over slow files is not needlessly long."""

    label: str
    encode: data_sets.Encode | None  # None for the web mix
    write: Callable[[Path, Sequence[EncodedImage], int], Path] = write_folder
    share: float = 1.0
    shuffle: bool = False
    dali_shares: tuple[float, ...] = (_DEFAULT_SHARE, _HIGH_SHARE)
    like: str | None = None  # where DALI has no reader, the row of the same images that this one is compared with
    data_loader_batch_size: int = 0  # 0 where DataLoader has no reader

    def make(self, photos: Path, folder: Path, count: int) -> Path:
        if folder.exists():
            return folder
        images = data_sets.encoded(photos, self.encode) if self.encode else data_sets.web_mix(photos)
        return self.write(folder, images, max(int(count * self.share), 4))


_NO_HARDWARE = {"share": 0.25, "dali_shares": (_DEFAULT_SHARE,), "data_loader_batch_size": 16}
ROWS = {
    "folder": Row("folder of JPEGs", data_sets.as_it_is, data_loader_batch_size=32),
    "tar": Row("tar shards", data_sets.as_it_is, write_tar_shards),
    "shuffled_tar": Row("tar shards, shuffled", data_sets.as_it_is, write_tar_shards, shuffle=True, like="tar"),
    "small_tar": Row("tar shards, 256 px", data_sets.small, write_tar_shards),
    "parquet": Row("Parquet", data_sets.as_it_is, write_parquet_shards, like="tar"),
    "zip": Row("zip files", data_sets.as_it_is, data_sets.write_zip, like="folder"),
    "stored_zip": Row("zip files, not deflated", data_sets.as_it_is, data_sets.write_stored_zip, like="folder"),
    "datasets": Row("saved datasets.Dataset", data_sets.as_it_is, data_sets.write_dataset, like="folder"),
    "web_mix": Row("web mix", None, data_loader_batch_size=32),
    "progressive": Row("progressive JPEG", data_sets.progressive, **_NO_HARDWARE),
    "png": Row("PNG", data_sets.png, **_NO_HARDWARE),
    "webp": Row("WebP", data_sets.webp, **_NO_HARDWARE),
    "phone": Row("12 MP phone JPEGs", data_sets.phone, share=0.25, data_loader_batch_size=1),
}


def with_memory(counts: Iterator[int], host_memory: list[int]) -> Iterator[int]:
    """Pass `counts` on. About once a second, this process's resident MB are added to `host_memory`."""
    due = 0.0
    for count in counts:
        if time.perf_counter() > due:
            due = time.perf_counter() + 1
            host_memory.append(resident_mb())
        yield count


def first_pass(folder: Path, model: Path, batch_size: int) -> dict[str, float]:
    """A new loader's first pass against its second. Only the kernels are ready beforehand."""
    sum(normalised(patchline.Loader(next(folder.iterdir()), model, backend="pillow", device=DEVICE)))
    started = time.perf_counter()
    with patchline.Loader(folder, model, batch_size=batch_size, device=DEVICE) as loader:
        making = time.perf_counter() - started
        first, second = (milliseconds(lambda: sum(normalised(loader))) / 1000 for _ in range(2))
    seconds = {"making_s": making, "first_s": first, "second_s": second}
    ratios = {"ratio": second / first, "ratio_with_making": second / (making + first)}
    return {name: round(value, 2) for name, value in (seconds | ratios).items()}


def dali_rate(paths: list[Path], batch_size: int, hardware_share: float, smoke: bool) -> dict[str, float]:
    counts = map(len, peers.usual_dali(paths, batch_size, hardware_share))
    return rate_by_the_clock(counts, *((0, 0) if smoke else (_DALI_WARM_UP_SECONDS, _DALI_WINDOW_SECONDS)))


def measure(row: Row, folder: Path, model: Path, options: argparse.Namespace) -> dict[str, Any]:
    batch_size = 2 if options.smoke else _BATCH_SIZE
    paths = sorted(folder.iterdir())
    host_memory: list[int] = []
    with patchline.Loader(
        folder, model, batch_size=batch_size, device=DEVICE, shuffle=row.shuffle, strict=True
    ) as loader:
        result: dict[str, Any] = {"patchline": our_rate(with_memory(passes(loader), host_memory), options.smoke)}
        result["host_mb"] = host_memory
        result["waited_s"] = {wait: round(seconds, 1) for wait, seconds in loader.stats()["seconds"].items()}
    if row.like is None:
        result["dali"] = {share: dali_rate(paths, batch_size, share, options.smoke) for share in row.dali_shares}
    if row.data_loader_batch_size and not options.no_data_loader:
        result["data_loader"] = data_loader_rate(paths, model, 1 if options.smoke else row.data_loader_batch_size)
    return result


def main() -> None:
    parser = arguments(__doc__, images=80_000)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all of them")
    parser.add_argument("--cores", nargs="+", type=int, help="default: all of them, and then four")
    parser.add_argument("--no-data-loader", action="store_true", help="leave out that peer")
    options = for_gpu(parser)
    all_cores = sorted(os.sched_getaffinity(0))
    counts = options.cores or sorted({len(all_cores), min(len(all_cores), _FEW_CORES)}, reverse=True)
    results: dict[int, dict[str, Any]] = {count: {} for count in counts}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_processor(Path(scratch, "model"), "Siglip")

        def folder_of(name: str) -> Path:
            return ROWS[name].make(options.photos, Path(scratch, name.removeprefix("shuffled_")), options.images)

        start = first_pass(folder_of("folder"), model, 2 if options.smoke else _BATCH_SIZE)
        print(start, file=sys.stderr)
        wanted = {*options.rows, *(ROWS[name].like for name in options.rows)}
        folders = {name: folder_of(name) for name in ROWS if name in wanted}
        os.sync()  # Otherwise the disk's write-back would run beside the first rows.
        driver = NvjpegHandle(resolve_device(DEVICE))  # Every start from here on, the peer's too, is a second shorter.
        try:
            for count, by_row in results.items():
                os.sched_setaffinity(0, all_cores[:count])  # Every thread and process that starts later inherits this.
                for name, folder in folders.items():
                    result = by_row[name] = measure(ROWS[name], folder, model, options)
                    rate, like = result["patchline"]["median"], ROWS[name].like
                    result["ratio_to_dali"] = round(rate / best(by_row[like or name]["dali"]), 2)
                    if like is not None:
                        result[f"ratio_to_{like}"] = round(rate / by_row[like]["patchline"]["median"], 2)
                    print(count, name, result, file=sys.stderr)
        finally:
            driver.close()
            os.sched_setaffinity(0, all_cores)
    ratios = {f"Loader, {ROWS[x].label} / DALI's recipe": y["ratio_to_dali"] for x, y in results[counts[0]].items()}
    record({"images": options.images, "first_pass": start, "images_per_s_by_cores": results}, options, ratios)


if __name__ == "__main__":
    main()
