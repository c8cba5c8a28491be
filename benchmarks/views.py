"""DINO's two global and eight local views of JPEG files, with its changes of colour, as normalised tensors on the GPU.

patchline against DataLoader with torchvision, which gets to send uint8 and to normalise on the GPU, its fastest way.
"""

import functools
import json
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import patchline
from benchmarks import peers
from benchmarks.common import (
    DEVICE,
    DTYPE,
    arguments,
    best,
    copy_photos,
    for_gpu,
    rate_by_the_clock,
    record,
    steady_rate,
)

_BATCH_SIZE = 128
_PEER_BATCH_SIZE = 32  # Its workers transform one image at a time, so a larger batch only takes longer to warm up.
_WARM_UP_SECONDS, _WINDOW_SECONDS = 3.0, 1.0
_JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
_SHARED = {"flip": True, "jitter_probability": 0.8, "grayscale": 0.2, **_JITTER}
_VIEWS = [
    {"count": 1, "size": 224, "crop_scale": (0.32, 1.0), "blur": 1.0, "solarize": 0.0},
    {"count": 1, "size": 224, "crop_scale": (0.32, 1.0), "blur": 0.1, "solarize": 0.2},
    {"count": 8, "size": 96, "crop_scale": (0.05, 0.32), "blur": 0.5, "solarize": 0.0},
]


def _by_patchline(data: Path, model: Path, batch_size: int) -> Iterator[list[Tensor]]:
    options = {"augment": _SHARED | {"views": _VIEWS}, "shuffle": True, "drop_last": True}
    with patchline.Loader(data, model, batch_size=batch_size, device=DEVICE, **options) as loader:
        while True:
            yield from ([view.to_hf(DTYPE)["pixel_values"] for view in batch.views] for batch in loader)


def _transform(entry: dict[str, Any]) -> v2.Compose:
    steps = [
        v2.RandomResizedCrop(entry["size"], entry["crop_scale"], interpolation=v2.InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(**_JITTER)], _SHARED["jitter_probability"]),
        v2.RandomGrayscale(_SHARED["grayscale"]),
        v2.RandomApply([v2.GaussianBlur(9)], entry["blur"]),
        v2.RandomSolarize(128, entry["solarize"]),
        v2.ToImage(),
    ]
    return v2.Compose(steps)


def _all_views(transforms: list[v2.Compose], image: Any) -> list[Tensor]:
    return [transform(image) for transform in transforms]


def _by_data_loader(images: ImageFolder, model: Path, batch_size: int, window: int) -> Iterator[list[Tensor]]:
    norm = patchline.load_input_norm(model)
    for views, _ in peers.data_loader(images, batch_size, window):
        yield [norm(view.to(DEVICE, non_blocking=True), DTYPE) for view in views]


def _counts(batches: Iterator[list[Tensor]]) -> Generator[int, None, None]:
    return (len(views[0]) for views in batches)


def main() -> None:
    options = for_gpu(arguments(__doc__, images=40960))
    batch_size, peer_batch_size = (2, 2) if options.smoke else (_BATCH_SIZE, _PEER_BATCH_SIZE)
    window = 2 * peers.whole_rounds(1, peer_batch_size)
    transform = functools.partial(_all_views, [_transform(entry) for entry in _VIEWS for _ in range(entry["count"])])
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch), Path(scratch, "data")
        settings = {"image_processor_type": "ViTImageProcessor", "resample": 3}
        (model / "preprocessor_config.json").write_text(json.dumps(settings))
        data.mkdir()
        copy_photos(options.photos, data / "photos", options.images)
        as_tensors = ImageFolder(data, transform, loader=functools.partial(decode_image, mode="RGB"))
        seconds = (0, 0) if options.smoke else (_WARM_UP_SECONDS, _WINDOW_SECONDS)
        rates = {"patchline": rate_by_the_clock(_counts(_by_patchline(data, model, batch_size)), *seconds)}
        print(rates, file=sys.stderr)
        data_sets = {"data_loader_on_pil_images": ImageFolder(data, transform), "data_loader_on_tensors": as_tensors}
        for name, images in data_sets.items():
            counts = _counts(_by_data_loader(images, model, peer_batch_size, window))
            rates[name] = steady_rate(counts, window, peers.warm_up(peer_batch_size))
            counts.close()  # Its workers must end before the next ones start.
            print(name, rates[name], file=sys.stderr)
    peer = best({name: rate for name, rate in rates.items() if name != "patchline"})
    ratios = {"DINO's ten views / DataLoader": rates["patchline"]["median"] / peer}
    record(
        {"images": options.images, "batch_sizes": [batch_size, peer_batch_size], "images_per_s": rates}, options, ratios
    )


if __name__ == "__main__":
    main()
