"""The usual ways to load images, each as a function that makes one pass and yields tensors on the device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoImageProcessor
from transformers.image_utils import load_image

from benchmarks.common import DEVICE, DTYPE
from patchline.devices import usable_cores

Pass = Callable[[], Iterator[torch.Tensor]]


def data_loader(items: Any, batch_size: int, **options: Any) -> torch.utils.data.DataLoader:
    """With all cores but the one that drives the GPU, and workers that outlive an epoch."""
    workers = {"num_workers": max(usable_cores() - 1, 1), "persistent_workers": True, "prefetch_factor": 4}
    return torch.utils.data.DataLoader(items, batch_size, pin_memory=DEVICE == "cuda", **workers, **options)


def _process(processor: Any, paths: list[Path]) -> torch.Tensor:
    return processor([load_image(str(path)) for path in paths], return_tensors="pt")["pixel_values"].to(DTYPE)


def hugging_face(paths: Sequence[Path], model: Path, batch_size: int) -> Pass:
    process = functools.partial(_process, AutoImageProcessor.from_pretrained(model))
    loader = data_loader(paths, batch_size, collate_fn=process)
    return lambda: (pixels.to(DEVICE, non_blocking=True) for pixels in loader)


def usual_dali(paths: Sequence[Path], batch_size: int, hardware_share: float) -> Callable[[], int]:
    """Reader, decode, one resize to 224 and normalise. Its outputs stay in DALI's buffers."""
    from nvidia.dali import Pipeline, fn, types

    on_gpu = DEVICE == "cuda"
    pipeline = Pipeline(batch_size, usable_cores(), device_id=0 if on_gpu else None)
    with pipeline:
        encoded, _ = fn.readers.file(files=list(map(str, paths)))
        where = {"device": "mixed", "hw_decoder_load": hardware_share} if on_gpu else {"device": "cpu"}
        images = fn.resize(fn.decoders.image(encoded, **where), size=[224, 224], interp_type=types.INTERP_CUBIC)
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mean=[127.5], std=[127.5], dtype=types.FLOAT16))
    return lambda: sum(len(pipeline.run()[0]) for _ in range(max(len(paths) // batch_size, 1)))
