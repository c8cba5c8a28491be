"""The loader with the hardware JPEG decoder and without it, as on a GPU that has none: its speed and its pixels.

The speed is that from a folder to normalised 224 px tensors at batch 256, and the peer is DALI's recipe with the same
decoders. The pixel error is that of each photo against transformers' processor, in 8-bit levels.
"""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import patchline
from benchmarks.common import DEVICE, arguments, copy_photos, for_gpu, photo_paths, record
from benchmarks.loader import our_rate, passes
from benchmarks.seeded import save_processor
from benchmarks.sources import dali_rate
from patchline.io.model_files import ModelFiles
from patchline.loaders.decode.dali.driver import HARDWARE_SWITCH
from patchline.pipelines.tools import reference

_BATCH_SIZE = 256
_COMPARED_PHOTOS = 300
_MODES = {"with": ("0", 0.9), "without": ("1", 0.0)}  # the switch, and the peer's share for the hardware decoder


def pixel_errors(photos: list[Path], model: Path) -> dict[str, float]:
    processor = reference.reference_processor(ModelFiles(model), {})
    errors = []
    with patchline.Loader(photos, model, batch_size=1, device=DEVICE, backend="dali", strict=True) as loader:
        for batch, photo in zip(loader, photos, strict=True):
            expected = processor(reference.reference_image(photo.read_bytes()), return_tensors="pt")
            errors.append(reference.pixel_error(batch, expected))
    means, largest = zip(*errors, strict=True)
    return {
        "mean": round(statistics.fmean(means), 5),
        "worst_photo": round(max(means), 5),
        "largest": round(max(largest)),
    }


def main() -> None:
    options = for_gpu(arguments(__doc__, images=80_000))
    batch_size = 2 if options.smoke else _BATCH_SIZE
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_processor(Path(scratch, "model"), "Siglip")
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        for mode, (switch, share) in _MODES.items():
            with mock.patch.dict(os.environ, {HARDWARE_SWITCH: switch}):
                errors = pixel_errors(photo_paths(options.photos)[:_COMPARED_PHOTOS], model)
                with patchline.Loader(paths, model, batch_size=batch_size, device=DEVICE, strict=True) as loader:
                    ours = our_rate(passes(loader), options.smoke)
            theirs = dali_rate(paths, batch_size, share, options.smoke)
            results[mode] = {"pixel_error": errors, "images_per_s": {"patchline": ours, "dali": theirs}}
    rates = results["without"]["images_per_s"]
    ratios = {"Loader, no hardware decoder / DALI's recipe": rates["patchline"]["median"] / rates["dali"]["median"]}
    record({"images": options.images, "hardware_decoder": results}, options, ratios)


if __name__ == "__main__":
    main()
