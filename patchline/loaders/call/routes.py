"""Who does the work of a call: a native plan, directly or in the loader's stages, or else transformers."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from patchline.batch import Batch
from patchline.devices import resolve_device
from patchline.errors import NoNativePlanError, PatchlineError, first_line
from patchline.loaders.call.arguments import NamedImage, as_sample, count_channels, group_images
from patchline.loaders.call.direct import load_directly
from patchline.loaders.call.staged import load_in_stages
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.processors import fallback
from patchline.processors.families import FAMILIES
from patchline.processors.load import resolve_native
from patchline.processors.origin import Origin
from patchline.processors.plan import Processor, by_sample
from patchline.processors.read import merged_settings
from patchline.processors.transformers_classes import image_processor_of

_CPU = torch.device("cpu")
_TAKE_A_LIST_AS_ONE_SAMPLE = {"Idefics2", "Idefics3", "SmolVLM", "Mllama", "GraniteDocling"}


def call(
    processor: Processor,
    images: Any,
    annotations: Sequence[Any],
    return_tensors: str | None,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
    overrides: Mapping[str, Any],
) -> Any:
    """Do what `Processor.__call__` documents."""
    from transformers import BatchFeature

    has_dtype = dtype is not None
    dtype = torch.float32 if dtype is None else dtype
    _check_output(return_tensors, dtype)
    samples, is_nested = group_images(images)
    flat = [*itertools.chain(*samples)]
    on_gpu = (named.image.device for named in flat if isinstance(named.image, torch.Tensor) and named.image.is_cuda)
    device = resolve_device(next(on_gpu, _CPU) if device is None else device)
    native = _native_for(processor, flat, annotations, return_tensors, overrides)
    if native is None or (not has_dtype and _keeps_uint8(native)):
        tensor_type = return_tensors and "pt"  # Arrays are made last, after the cast to `dtype`.
        inputs = _through_transformers(processor, samples, is_nested, annotations, tensor_type, overrides)
        inputs = fallback.on_device(inputs, device, dtype)
    else:
        is_one_sample = not is_nested and native.family in _TAKE_A_LIST_AS_ONE_SAMPLE
        inputs = _load(native, [flat] if is_one_sample else samples, device).to_hf(dtype)
        if return_tensors is None:
            inputs["pixel_values"] = list(inputs["pixel_values"])
    if return_tensors == "np":
        inputs = fallback.mapped(_as_array, inputs)
    return BatchFeature(inputs)


def batch_of(processor: Processor, images: Any, device: torch.device) -> Batch:
    """Load an encoder's argument: an image, a list of images or a list for each sample."""
    samples, _ = group_images(images)
    for named in itertools.chain(*samples):
        if named.is_array and "float" in str(named.image.dtype):
            raise PatchlineError(
                f"{named.name} is {named.image.dtype}, as a processor's pixel_values are, but an encoder resizes and "
                "normalises by itself: give it the original images (an array must be uint8), or a Batch from "
                "Loader(..., processor=encoder.processor)"
            )
    return _load(processor, samples, device)


def _check_output(return_tensors: str | None, dtype: torch.dtype) -> None:
    if return_tensors not in (None, "pt", "np"):
        raise PatchlineError(f"return_tensors is {return_tensors!r}, but must be 'pt', 'np' or None")
    if not getattr(dtype, "is_floating_point", False) or (return_tensors == "np" and dtype == torch.bfloat16):
        raise PatchlineError(
            f"dtype is {dtype!r}, but must be a floating dtype of torch, and one that NumPy has for 'np'"
        )


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """Llama 4's pixels are bfloat16, which NumPy lacks."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _native_for(
    processor: Processor,
    images: list[NamedImage],
    annotations: Sequence[Any],
    return_tensors: str | None,
    overrides: Mapping[str, Any],
) -> Processor | None:
    """Return the native plan for one call, or None if only transformers can do what it asks for."""
    origin = processor.origin
    if origin.library != "transformers":
        if annotations:
            raise PatchlineError(f"{origin.library}'s transform takes only images: give the other arguments by name")
        return _resolved(origin.overridden(overrides)) if overrides else processor
    if annotations or not processor.is_native:
        return None
    native = _with_overrides(origin, overrides) if overrides else processor
    if native is None or not all(_becomes_rgb(named, native.whitens_transparency) for named in images):
        return None
    return native if return_tensors is not None or _gives_only_images(native) else None


def _keeps_uint8(processor: Processor) -> bool:
    """Whether a processor neither rescales nor normalises. transformers then returns the pixels in their own dtype."""
    weight, bias = processor.affine
    return processor.origin.library == "transformers" and set(weight) == {1} and set(bias) == {0}


def _gives_only_images(processor: Processor) -> bool:
    """Whether the output is just whole images of one size, which come as a list where `return_tensors` is None.

    Every other class then has its own mix of lists, numbers and tensors. That includes a class such as Gemma 3's, whose
    plan is one of whole images only under some settings.
    """
    is_always_whole = FAMILIES[processor.family].kind == "images"
    has_further_keys = processor.options is not None
    return is_always_whole and processor.kind == "images" and not has_further_keys


def _becomes_rgb(named: NamedImage, do_convert_rgb: bool) -> bool:
    """Whether transformers makes 8-bit RGB of an image in the way that a plan does.

    Without `do_convert_rgb`, it keeps a grey image's one channel, and an alpha channel. It also clips pixels of more
    than 8 bits, and guesses where an ambiguous array has its channels.
    """
    if named.is_array:
        channels = (1, 3, 4) if do_convert_rgb else (3,)
        return named.image.dtype in (np.uint8, torch.uint8) and count_channels(named.image) in channels
    if not isinstance(named.image, Image.Image):
        return True
    is_deep = named.image.mode.startswith(("I", "F"))
    return named.image.mode == "RGB" or (do_convert_rgb and not is_deep)


def _with_overrides(origin: Origin, overrides: Mapping[str, Any]) -> Processor | None:
    """Return the native plan under a call's keywords, if there is one."""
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
        return _resolved(origin.overridden({**overrides, **whole}))
    return None


@functools.lru_cache(maxsize=64)
def _resolved(origin: Origin) -> Processor:
    return resolve_native(origin)


def _load(processor: Processor, samples: list[list[NamedImage]], device: torch.device) -> Batch:
    """Load the samples as one batch, or raise an error that names the first bad image."""
    items = [as_sample(images, index, processor.whitens_transparency) for index, images in enumerate(samples)]
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if (batch := load_directly(processor, items, device)) is not None:
            return batch
        collated = load_in_stages(processor, items, device)
    if collated.rejects:
        if any(len(images) > 1 for images in samples):
            # A reject has its sample's name. Loading the images singly raises an error with the bad image's own.
            _load(processor, [[named] for images in samples for named in images], device)
        reject = collated.rejects[0]
        reason, is_video, _ = reject.reason.partition(HOW_TO_INCLUDE_VIDEOS)
        way_out = "A call takes only images: load videos with Loader(..., media='video')" if is_video else ""
        raise PatchlineError(f"{reject.id}: {reason}{way_out}")
    return collated.batches[0]


def _through_transformers(
    processor: Processor,
    samples: list[list[NamedImage]],
    is_nested: bool,
    annotations: Sequence[Any],
    return_tensors: str | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Decode the files, and give transformers those and the other images in the caller's own grouping."""
    image_processor = image_processor_of(processor.origin)
    flat = [*itertools.chain(*samples)]
    images = _with_files_decoded(flat, bool(overrides.get("do_convert_rgb", processor.whitens_transparency)))
    grouped = by_sample(images, [*map(len, samples)]) if is_nested else images
    try:
        return fallback.as_inputs(image_processor(grouped, *annotations, return_tensors=return_tensors, **overrides))
    except Exception as error:
        if fallback.is_machine_fault(error):
            raise
        culprit = None if overrides or annotations else _first_refusal(image_processor, flat, images)
        raise PatchlineError(culprit or f"{type(image_processor).__name__}: {first_line(error)}") from error


def _first_refusal(image_processor: Any, given: list[NamedImage], images: list[Any]) -> str | None:
    """Name the first image that transformers refuses on its own, with the reason."""
    for at, reason in fallback.process(image_processor, [[image] for image in images]).refused.items():
        is_rgb = _becomes_rgb(given[at], bool(getattr(image_processor, "do_convert_rgb", False)))
        return f"{given[at].name}: {reason}" + ("" if is_rgb else ". Convert the image to 8-bit RGB")
    return None


def _with_files_decoded(images: list[NamedImage], whitens: bool) -> list[Any]:
    """Return the images as the caller gave them, but each file as a PIL image."""
    files = [[named] for named in images if named.is_file]
    decoded = itertools.chain(*fallback.samples_of(_load(fallback.whole_images(whitens), files, _CPU)) if files else ())
    return [next(decoded) if named.is_file else named.image for named in images]
