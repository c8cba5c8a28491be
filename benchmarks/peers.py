"""The usual ways to load images, each as an unbroken pass."""

import functools
import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoImageProcessor
from transformers.image_utils import load_image

from benchmarks.common import DEVICE, DTYPE, WINDOWS
from patchline.devices import usable_cores

_PREFETCH = 4


def workers() -> int:
    """All cores but the one that drives the GPU."""
    return max(usable_cores() - 1, 1)


def whole_rounds(images: int, batch_size: int) -> int:
    """Workers deliver in rounds, so a window that ended within one would flatter or harm them."""
    return max(math.ceil(images / (workers() * batch_size)), 1) * workers() * batch_size


def warm_up(batch_size: int) -> int:
    """Workers get ahead while their consumer starts. This uses up their lead, which is not part of their pace."""
    return (_PREFETCH + 1) * workers() * batch_size


def data_loader(items: Any, batch_size: int, window: int, **options: Any) -> Iterable[Any]:
    """It goes round `items`, and its workers are still busy when the last window ends."""
    gc.collect()  # A forked worker would abort if it collected a CUDA tensor that an earlier row has left in a cycle.
    order = [index % len(items) for index in range(warm_up(batch_size) + (WINDOWS + 1) * window)]
    options |= {"num_workers": workers(), "prefetch_factor": _PREFETCH, "pin_memory": DEVICE == "cuda"}
    return torch.utils.data.DataLoader(items, batch_size, sampler=order, **options)


def _process(processor: Any, paths: list[Path]) -> tuple[torch.Tensor, int]:
    inputs = processor([load_image(str(path)) for path in paths], return_tensors="pt")
    return inputs["pixel_values"].to(DTYPE), len(paths)


def hugging_face(
    paths: Sequence[Path], model: Path, batch_size: int, window: int
) -> Iterator[tuple[torch.Tensor, int]]:
    """Each batch's pixels on the device, and its number of images."""
    process = functools.partial(_process, AutoImageProcessor.from_pretrained(model))
    for pixels, count in data_loader(paths, batch_size, window, collate_fn=process):
        yield pixels.to(DEVICE, non_blocking=True), count


def usual_dali(paths: Sequence[Path], batch_size: int, hardware_share: float) -> Iterator[Any]:
    """DALI's reader of files or tar shards, its decoder, one resize to 224 and its normalise, round and round."""
    from nvidia.dali import Pipeline, fn, types

    on_gpu = DEVICE == "cuda"
    pipeline = Pipeline(batch_size, usable_cores(), device_id=0 if on_gpu else None)
    with pipeline:
        if paths[0].suffix == ".tar":
            encoded, *_ = fn.readers.webdataset(paths=list(map(str, paths)), ext=["jpg", "txt", "json"])
        else:
            encoded, _ = fn.readers.file(files=list(map(str, paths)))
        where = {"device": "mixed", "hw_decoder_load": hardware_share} if on_gpu else {"device": "cpu"}
        images = fn.resize(fn.decoders.image(encoded, **where), size=[224, 224], interp_type=types.INTERP_CUBIC)
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mean=[127.5], std=[127.5], dtype=types.FLOAT16))
    while True:
        yield pipeline.run()[0]
