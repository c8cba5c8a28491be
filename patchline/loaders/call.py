"""Calling a processor on images. The loader's stages run in the calling thread, with decoders that stay open."""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from patchline.batch import Batch
from patchline.configs.job import LoaderConfig
from patchline.devices import resolve_device
from patchline.errors import BadImageError, NoNativePlanError, PatchlineError, first_line
from patchline.loaders.decode.backend import Backend
from patchline.loaders.engine import Engine, StageFunctions
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.pillow_header import blame_the_file, orientation_of
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step
from patchline.loaders.sources.in_memory import is_in_memory, is_stack
from patchline.loaders.sources.streams import as_item, path_as_id
from patchline.processors import fallback
from patchline.processors.load import resolve_native
from patchline.processors.origin import Origin
from patchline.processors.plan import Processor
from patchline.processors.read import merged_settings
from patchline.processors.transformers_classes import image_processor_of

_CPU = torch.device("cpu")
_KEPT_DECODERS = 8  # pairs of a processor and a device
_CHUNK_IMAGES = 64
_CPU_THREADS = 2  # With more, a call would start worker processes, which a program that calls it does not expect.
_TAKE_A_LIST_AS_ONE_SAMPLE = {"Idefics2", "Idefics3", "SmolVLM", "Mllama", "GraniteDocling"}


class Named(NamedTuple):
    """An image as the caller gave it, with what an error calls it: its path, or its place among the arguments."""

    name: str
    image: Any


def call(
    processor: Processor,
    images: Any,
    return_tensors: str | None,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
    overrides: Mapping[str, Any],
) -> Any:
    """Do what `Processor.__call__` documents."""
    from transformers import BatchFeature

    if return_tensors not in (None, "pt", "np"):
        raise PatchlineError(f"return_tensors is {return_tensors!r}, but must be 'pt', 'np' or None")
    dtype = torch.float32 if dtype is None else dtype
    if not getattr(dtype, "is_floating_point", False) or (return_tensors == "np" and dtype == torch.bfloat16):
        raise PatchlineError(
            f"dtype is {dtype!r}, but must be a floating dtype of torch, and one that NumPy has for 'np'"
        )
    samples, is_nested = _samples(images)
    flat = [*itertools.chain(*samples)]
    on_gpu = (named.image.device for named in flat if isinstance(named.image, torch.Tensor) and named.image.is_cuda)
    device = resolve_device(next(on_gpu, _CPU) if device is None else device)
    native = _native_for(processor, flat, overrides)
    # Without a tensor type, transformers leaves images of varying size in a list, which no plan does.
    if native is None or (return_tensors is None and native.kind == "padded"):
        inputs = _through_transformers(processor, samples, is_nested, return_tensors, overrides)
        inputs = fallback.on_device(inputs, device, dtype)
    else:
        is_one_sample = not is_nested and native.family in _TAKE_A_LIST_AS_ONE_SAMPLE
        inputs = _load(native, [flat] if is_one_sample else samples, device).to_hf(dtype)
        if return_tensors is None and native.patches is None:
            inputs["pixel_values"] = list(inputs["pixel_values"])
    if return_tensors == "np":
        inputs = fallback.mapped(lambda tensor: tensor.cpu().numpy(), inputs)
    return BatchFeature(inputs)


def batch_of(processor: Processor, images: Any, device: torch.device) -> Batch:
    """Load an image, a list of images or a list for each sample."""
    return _load(processor, _samples(images)[0], device)


def _samples(images: Any) -> tuple[list[list[Named]], bool]:
    """Return each sample's images, and whether the caller has grouped them. If not, each image is a sample."""
    if not _is_list(images):
        return [[_named(images, "images")]], False
    samples = [
        [_named(image, f"images[{at}][{place}]") for place, image in enumerate(entry)]
        if _is_list(entry)
        else [_named(entry, f"images[{at}]")]
        for at, entry in enumerate(images)
    ]
    if not any(samples):
        raise PatchlineError("images has no image: give at least one")
    return samples, any(map(_is_list, images))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_stack(value)


def _named(image: Any, place: str) -> Named:
    if isinstance(image, str | os.PathLike):
        return Named(path_as_id(os.fspath(image)), image)
    if not is_in_memory(image):
        raise PatchlineError(
            f"{place} is a {type(image).__name__}, but must be a PIL image, an array, a tensor, a path, a URL, "
            "encoded bytes or a binary file object"
        )
    return Named(place, image)


def _native_for(processor: Processor, images: list[Named], overrides: Mapping[str, Any]) -> Processor | None:
    """Return the native plan for one call, or None if only transformers can do what it asks for."""
    origin = processor.origin
    if origin.library != "transformers":
        return _with_call_settings(origin.overridden(overrides)) if overrides else processor
    arrays = (named.image for named in images if isinstance(named.image, np.ndarray | torch.Tensor))
    if not processor.is_native or any(array.dtype not in (np.uint8, torch.uint8) for array in arrays):
        return None
    if not overrides:
        return processor
    values = merged_settings(origin).values
    if not overrides.keys() <= values.keys() | {"min_pixels", "max_pixels"}:
        return None  # Such as annotations or segmentation maps, which are data and no settings.
    # In a call, a dict such as `size` replaces the whole of the processor's, where an override keeps its other keys.
    whole = {
        key: dict.fromkeys(values[key]) | value
        for key, value in overrides.items()
        if isinstance(value, dict) and isinstance(values.get(key), dict)
    }
    with contextlib.suppress(NoNativePlanError):
        return _with_call_settings(origin.overridden({**overrides, **whole}))
    return None


@functools.lru_cache(maxsize=64)
def _with_call_settings(origin: Origin) -> Processor:
    return resolve_native(origin)


def _load(processor: Processor, samples: list[list[Named]], device: torch.device) -> Batch:
    step = Step([_as_sample(processor, images, index) for index, images in enumerate(samples)])
    # The stages make their device the thread's current one, and this thread is the caller's.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        collated = _open_stages(processor, device).load(step)
    if collated.rejects:
        if any(len(images) > 1 for images in samples):  # Only alone does an image's reject have that image's name.
            _load(processor, [[named] for images in samples for named in images], device)
        raise PatchlineError(f"{collated.rejects[0].id}: {collated.rejects[0].reason}")
    [batch] = collated.batches
    batch.processor = processor  # The stages may have been opened for an equal one from another model.
    return batch


def _as_sample(processor: Processor, images: list[Named], index: int) -> Sample | Reject:
    name = images[0].name if len(images) == 1 else f"images[{index}]"
    try:
        given = [_as_transformers_sees(named.image, processor.whitens_transparency) for named in images]
    except BadImageError as error:
        return Reject(name, str(error))
    return as_item(Sample(name, given[0] if len(given) == 1 else given), index)


def _as_transformers_sees(image: Any, whitens: bool) -> Any:
    """A processor that is called on a PIL image does not turn it upright, and `do_convert_rgb` puts it on white."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if not isinstance(image, Image.Image) or (getattr(image, "tile", None) and getattr(image, "fp", None) is None):
        return image  # The stages say what is wrong with an image whose file is closed.
    with blame_the_file(image.format or "PIL image"):
        if whitens and image.has_transparency_data:
            return Pixels(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")))
        if orientation_of(image.getexif()) == 1:
            return image
        image.load()
    return Pixels(image)


@functools.lru_cache(maxsize=_KEPT_DECODERS)
def _open_stages(processor: Processor, device: torch.device) -> StageFunctions:
    """The decoders live here and not in the processor, which therefore stays plain data that can be pickled."""
    is_cpu = device.type == "cpu"
    config = LoaderConfig(batch_size=_CHUNK_IMAGES, threads=_CPU_THREADS if is_cpu else None)
    engine = Engine([processor], config, Backend("pillow" if is_cpu else "auto", device))
    stages = engine.stage_functions()
    weakref.finalize(stages, _close, engine, stages.remote_threads, os.getpid()).atexit = False
    return stages


def _close(engine: Engine, remote_threads: Any, process: int) -> None:
    if os.getpid() == process:  # A forked child has none of the threads, and may have inherited their locks held.
        remote_threads.shutdown(wait=False)
        engine.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_stages.cache_clear)


def _through_transformers(
    processor: Processor,
    samples: list[list[Named]],
    is_nested: bool,
    return_tensors: str | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Decode the files, and give transformers those and the other images in the caller's own grouping."""
    image_processor = image_processor_of(processor.origin)
    flat = [*itertools.chain(*samples)]
    whitens = bool(overrides.get("do_convert_rgb", processor.whitens_transparency))
    files = [[named] for named in flat if _is_file(named.image)]
    decoded = itertools.chain(*fallback.samples_of(_load(fallback.whole_images(whitens), files, _CPU)) if files else ())
    images = [next(decoded) if _is_file(named.image) else named.image for named in flat]
    grouped = fallback.by_sample(images, [*map(len, samples)]) if is_nested else images
    try:
        return fallback.as_inputs(image_processor(grouped, return_tensors=return_tensors, **overrides))
    except Exception as error:
        if fallback.is_machine_fault(error):
            raise
        refused = {} if overrides else fallback.process(image_processor, [[image] for image in images]).refused
        culprits = (f"{flat[at].name}: {reason}" for at, reason in refused.items())
        raise PatchlineError(next(culprits, f"{type(image_processor).__name__}: {first_line(error)}")) from error


def _is_file(image: Any) -> bool:
    return image.ndim == 1 if isinstance(image, np.ndarray | torch.Tensor) else not isinstance(image, Image.Image)
