"""EmbeddingGemma 2 from a cold start, and then for minutes on photos of mixed sizes, some of them 12 MP.

It gives the seconds from launch to the first embedding with an empty kernel cache, how many kernels new image shapes
compiled after that, and the memory of the host and the GPU over time. The weights are seeded, and on disk.
"""

import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

import patchline
from benchmarks.common import DEVICE, arguments, for_gpu, photo_paths, record, resident_mb

_SIZES = 200
_READINGS = 12


def mixed_sizes(photos: Path, folder: Path, count: int) -> None:
    generator = random.Random(0)
    folder.mkdir()
    for index, path in zip(range(count), itertools.cycle(photo_paths(photos))):
        size = (4000, 3000) if index % 20 == 3 else (generator.randint(100, 1600), generator.randint(100, 1600))
        Image.open(path).convert("RGB").resize(size).save(data := io.BytesIO(), "JPEG", quality=90)
        (folder / f"{index}.jpg").write_bytes(data.getvalue())


def _gpu_mb() -> int:
    """This process's share. Where the driver knows it by another id, as in a container, the whole GPU's."""
    if DEVICE != "cuda":
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    free, whole = torch.cuda.mem_get_info()
    own = used.get(str(os.getpid()), "")
    return (int(own) * 2**20 if own.isdecimal() else whole - free) // 10**6


def _torch_mb() -> dict[str, int]:
    """These tell a leak of tensors from the growth of torch's cache, and both from that of DALI's pool."""
    return {
        "torch_peak_allocated_mb": torch.cuda.max_memory_allocated() // 10**6,
        "torch_reserved_mb": torch.cuda.memory_reserved() // 10**6,
    }


def measured_run(root: Path, launched: float, seconds: float) -> None:
    """In a process of its own."""
    paths, generator = sorted((root / "photos").iterdir()), random.Random(0)
    readings: list[dict[str, float]] = []

    def stream() -> Iterator[patchline.Sample]:
        for index in itertools.count():
            if len(readings) > _READINGS:
                return
            yield patchline.Sample(str(index), generator.choice(paths))

    def progress(done: int, total: int | None) -> None:
        now = time.time() - launched
        is_due = not readings or now > readings[0]["seconds"] + len(readings) * seconds / _READINGS
        if done and is_due and len(readings) <= _READINGS:
            memory = {"host_mb": resident_mb(), "gpu_mb": _gpu_mb()} | _torch_mb()
            kernels = len(list((root / "kernels").rglob("*.cubin")))
            readings.append({"seconds": round(now, 1), "images": done, "kernels": kernels} | memory)
            print(readings[-1], file=sys.stderr)

    patchline.embed(stream(), root / "features", model=root / "model", device=DEVICE, progress=progress)
    print(json.dumps(readings))


def main() -> None:
    from benchmarks.seeded import save_embedding_gemma  # Not in the measured process, which needs no transformers.

    parser = arguments(__doc__, images=_SIZES)
    parser.add_argument("--seconds", type=float, default=180)
    options = for_gpu(parser)
    with tempfile.TemporaryDirectory() as scratch:
        save_embedding_gemma(Path(scratch, "model"), tiny=options.smoke)
        mixed_sizes(options.photos, Path(scratch, "photos"), options.images)
        program = (
            "import sys, benchmarks.endurance as e; e.measured_run(e.Path(sys.argv[1]), *map(float, sys.argv[2:]))"
        )
        command = [
            sys.executable,
            "-c",
            program,
            scratch,
            str(time.time()),
            str(1 if options.smoke else options.seconds),
        ]
        readings = json.loads(
            subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": f"{scratch}/kernels"})
        )
    first, warm, last = readings[0], readings[_READINGS // 3], readings[-1]
    results = {
        "seconds_to_first_embedding": first["seconds"],
        "kernels_compiled_later": last["kernels"] - first["kernels"],
        "growth_after_a_third": {key: last[key] - warm[key] for key in ("host_mb", "gpu_mb")},
    }
    record(results | {"readings": readings}, options)


if __name__ == "__main__":
    main()
