"""What 1% of bad or CPU-decoded files costs the loader, against the same photos with none.

This is the loader alone, at 224 px, where the cost shows most: behind an encoder it is hidden.
"""

import functools
import io
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

import patchline
from benchmarks.common import DEVICE, arguments, copy_photos, for_gpu, rates_in_turns, record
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


def one_pass(loader: patchline.Loader) -> int:
    return sum(len(batch.to_hf(torch.bfloat16)["pixel_values"]) for batch in loader)


def main() -> None:
    options = for_gpu(arguments(__doc__, images=24000))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        save_processor(root, "Siglip")
        clean = copy_photos(options.photos, root / "photos", options.images)
        chosen = random.Random(0).sample(range(len(clean)), max(len(clean) // 100, 1))
        sources = {"clean": clean}
        for name, kinds in (("bad", BAD), ("cpu_decoded", ON_CPU)):
            sources[name] = list(clean)
            for turn, index in enumerate(chosen):
                path = sources[name][index] = Path(shutil.copyfile(clean[index], root / f"{name}-{index}.jpg"))
                path.write_bytes(kinds[turn % len(kinds)](path.read_bytes()))

        loaders = {
            name: patchline.Loader(paths, root, batch_size=256, device=DEVICE) for name, paths in sources.items()
        }
        rates = rates_in_turns({name: functools.partial(one_pass, loader) for name, loader in loaders.items()})
    results = {
        name: {
            "images_per_s": rates[name],
            "rejects": len(loader.rejects),
            "ratio_to_clean": round(rates[name]["median"] / rates["clean"]["median"], 3),
        }
        for name, loader in loaders.items()
    }
    record({"images": options.images} | results, options)


if __name__ == "__main__":
    main()
