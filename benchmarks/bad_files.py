"""What 1% of bad or CPU-decoded files costs the loader, against the same photos with none.

This is the loader alone, at 224 px, where the cost shows most: behind an encoder it is hidden. The rate drifts
by about as much as that cost, so one loader takes the kinds in turns, and the files change between its passes.
"""

import functools
import io
import itertools
import operator
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import patchline
from benchmarks.common import DEVICE, WINDOWS, arguments, copy_photos, for_gpu, record, spread, window_rates
from benchmarks.loader import normalised
from benchmarks.seeded import save_processor

Spoil = Callable[[bytes], bytes]


def saved_as(file_format: str, mode: str = "RGB") -> Spoil:
    def convert(data: bytes) -> bytes:
        buffer = io.BytesIO()
        Image.open(io.BytesIO(data)).convert(mode).save(buffer, file_format)
        return buffer.getvalue()

    return convert


def overwritten(data: bytes) -> bytes:
    return data[:-3000] + random.Random(0).randbytes(2000) + data[-1000:]


BAD: list[Spoil] = [lambda _: b"", lambda data: data[: len(data) // 2], lambda _: b"<html>404</html>", overwritten]
ON_CPU: list[Spoil] = [saved_as("PNG"), saved_as("WEBP"), saved_as("JPEG", "CMYK"), saved_as("GIF"), saved_as("TIFF")]
KINDS: dict[str, list[Spoil]] = {"clean": [lambda data: data], "bad": BAD, "cpu_decoded": ON_CPU}


@functools.cache
def spoiled(kind: Spoil, data: bytes) -> bytes:
    return kind(data)


def replace(originals: dict[Path, bytes], kinds: list[Spoil]) -> None:
    for (path, data), kind in zip(originals.items(), itertools.cycle(kinds)):
        path.unlink()  # It may be a hard link.
        path.write_bytes(spoiled(kind, data))


def main() -> None:
    parser = arguments(__doc__, images=81920)
    parser.add_argument("--rounds", type=int, default=5)
    options = for_gpu(parser)
    rates: dict[str, list[float]] = defaultdict(list)
    rejects = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_processor(Path(scratch), "Siglip")
        paths = copy_photos(options.photos, model / "photos", options.images)
        originals = {path: path.read_bytes() for path in random.Random(0).sample(paths, max(len(paths) // 100, 1))}
        with patchline.Loader(paths, model, batch_size=1 if options.smoke else 512, device=DEVICE) as loader:
            for _ in range(1 + options.rounds):  # In the first, DALI's pipelines and the worker processes start.
                for name, kinds in KINDS.items():
                    replace(originals, kinds)
                    counts = normalised(loader)
                    rates[name].append(statistics.harmonic_mean(window_rates(counts, len(paths) // (WINDOWS + 1))))
                    sum(counts)  # Leaving early would stop the decoders, and miss some rejects.
                    rejects[name] = len(loader.rejects)
                    print(name, rates[name][-1], file=sys.stderr)
    results = {
        name: {
            "images_per_s": spread(passes[1:]),
            "ratio_to_clean": spread(list(map(operator.truediv, passes, rates["clean"]))[1:], 3),
            "rejects": rejects[name],
        }
        for name, passes in rates.items()
    }
    record({"images": options.images, "rounds": options.rounds} | results, options)


if __name__ == "__main__":
    main()
