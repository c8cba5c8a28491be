"""Time and memory of `patchline embed` as the number of inputs grows, and of running it again with nothing to do.

The images and the model are tiny, so that listing, planning and the store are what shows. It needs no GPU. Each figure
is that of a whole command in its own process; the same command on one image gives the model's share of the memory.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common import arguments, record
from benchmarks.seeded import TINY_VIT, save_vit

_FILES_IN_A_FOLDER = 10_000


def make_images(folder: Path, count: int) -> Path:
    """Each subfolder holds hard links to one file, which spares the disk."""
    Image.radial_gradient("L").resize((64, 64)).convert("RGB").save(data := io.BytesIO(), "JPEG")
    for start in range(0, count, _FILES_IN_A_FOLDER):
        first = folder / f"{start:08d}/photo-{start:08d}.jpg"
        first.parent.mkdir(parents=True)
        first.write_bytes(data.getvalue())
        for index in range(start + 1, min(start + _FILES_IN_A_FOLDER, count)):
            os.link(first, first.with_name(f"photo-{index:08d}.jpg"))
    return folder


def command(source: Path, model: Path) -> dict[str, Any]:
    options = ["-o", f"{source}-features", "--model", str(model), "--json", "--set", "loader.batch_size=512"]
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "patchline", "embed", source, *options], stdout=subprocess.PIPE
    ) as run:
        report, usage = json.load(run.stdout), os.wait4(run.pid, 0)[2]
    seconds = round(time.perf_counter() - started, 1)
    return {"written": report["written"], "seconds": seconds, "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    options.counts = [100] if options.smoke else options.counts
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_vit(Path(scratch, "model"), "ViTModel", "ViT", image_size=16, **TINY_VIT)
        for count in [1, *options.counts]:
            source = make_images(Path(scratch, str(count)), count)
            results[str(count)] = {"first": command(source, model), "again": command(source, model)}
    alone = results["1"]["first"]
    for count in options.counts:
        first = results[str(count)]["first"]
        first["us_per_image"] = round((first["seconds"] - alone["seconds"]) / count * 1e6)
        first["gb_above_the_model"] = round(first["peak_gb"] - alone["peak_gb"], 2)
    record({"inputs": results}, options)


if __name__ == "__main__":
    main()
