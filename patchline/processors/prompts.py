"""A batch's prompts as token ids. The model's full processor does all of the text, around tensors that are ours."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchline.errors import NoNativePlanError, PatchlineError, first_line
from patchline.processors import fallback
from patchline.processors.kinds import KINDS
from patchline.processors.load import resolve_native
from patchline.processors.origin import Origin
from patchline.processors.plan import Samples, by_sample
from patchline.processors.read import merged_settings
from patchline.processors.transformers_classes import full_processor_of, image_processor_of
from patchline.processors.video.prompts import Videos

Text = str | Sequence[str]
_CALL_OPTIONS = {"return_tensors", "return_row_col_info", "data_format", "device"}  # They change no pixel.


class StandIn:
    """Takes the place of a full processor's image or video processor. It has that one's settings, but not its call."""

    def __init__(self, original: Any, call: Callable[..., Mapping[str, Any]]) -> None:
        self._original = original
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from transformers import BatchFeature

        result = self._call(*arguments, **options)
        return BatchFeature(result) if isinstance(result, dict) else result


def with_text(
    batch: Samples,
    inputs: dict[str, Any],
    text: Text,
    options: Mapping[str, Any],
    dtype: torch.dtype,
    videos: Videos | None = None,
) -> dict[str, Any]:
    """Return the full processor's result for `text`, `videos` and the batch's images, whose tensors are `inputs`."""
    origin = batch.processor.origin
    full = full_processor_of(origin)
    _check_options(origin, options)
    prompts = _as_prompts(text)
    mismatch = _mismatch(batch, prompts, getattr(full, "image_token", None))
    images = _images(batch)

    video_options = {} if videos is None else {"videos": videos.blanks()}
    if videos is not None and hasattr(full, "video_token"):
        videos.check_prompts(prompts, full.video_token)

    def run(all_inputs: dict[str, Any]) -> dict[str, Any]:
        swapped = copy.copy(full)
        call = functools.partial(_image_call, batch, origin, images, {key: all_inputs[key] for key in inputs})
        swapped.image_processor = StandIn(image_processor_of(origin), call)
        if videos is not None:
            swapped.video_processor = StandIn(
                _video_processor_of(full, origin), functools.partial(videos.answer, all_inputs)
            )
        return dict(
            swapped(
                text=prompts, images=images, **video_options, **{"padding": True, **options, "return_tensors": "pt"}
            )
        )

    try:
        result = without_copying_pixels(run, inputs if videos is None else inputs | videos.inputs)
    except Exception as error:
        if isinstance(error, PatchlineError) or fallback.is_machine_fault(error):
            raise
        raise mismatch or PatchlineError(f"{type(full).__name__} refuses the text: {first_line(error)}") from error
    if mismatch and not (result["input_ids"] == full.tokenizer.convert_tokens_to_ids(str(full.image_token))).any():
        raise mismatch
    added = {key: value for key, value in result.items() if value is not inputs.get(key)}
    return result | fallback.on_device(added, batch.pixels.device, dtype)


def _video_processor_of(full: Any, origin: Origin) -> Any:
    """The full processor's video processor with the user's overrides, some of which the text side reads."""
    video_processor = copy.copy(full.video_processor)
    vars(video_processor).update(origin.video_overrides)
    return video_processor


def without_copying_pixels(run: Callable[[dict[str, Any]], dict[str, Any]], inputs: dict[str, Any]) -> dict[str, Any]:
    """Call `run` with tensors that it can read on the host, and put the real ones into its result.

    Some processors convert the pixels to NumPy only to learn their shape, so they get blanks that take no memory. The
    few that rearrange the pixels are run again with the real ones.
    """
    tables = {key: value.cpu() for key, value in inputs.items() if _is_table(value)}
    blanks = {
        key: torch.zeros((), device="cpu").expand(value.shape)
        for key, value in inputs.items()
        if "pixel_values" in key and isinstance(value, Tensor)
    }
    result = run(inputs | tables | blanks)
    if not all(any(value is blank for value in result.values()) for blank in blanks.values()):
        result = run(inputs | tables)
    real = {id(value): inputs[key] for key, value in (tables | blanks).items()}
    return {key: real.get(id(value), value) for key, value in result.items()}


def _is_table(value: Any) -> bool:
    """Return whether a value holds counts or sizes, which the text side reads one number at a time."""
    return isinstance(value, Tensor) and value.ndim <= 2 and not value.is_floating_point()


def _check_options(origin: Origin, options: Mapping[str, Any]) -> None:
    settings = merged_settings(origin).values.keys() | vars(image_processor_of(origin)).keys()
    settings |= {"images_kwargs", "videos_kwargs", "fps", "num_frames", "max_frames", "do_sample_frames"}
    if late := sorted(options.keys() & settings - {"return_tensors"}):
        raise PatchlineError(f"to_hf cannot change {late[0]} of images that are loaded: give it to load_processor")
    if options.get("return_tensors", "pt") != "pt":
        raise PatchlineError("to_hf always returns tensors: drop return_tensors")


def _as_prompts(text: Any) -> list[str]:
    prompts = [text] if isinstance(text, str) else list(text) if isinstance(text, list | tuple) else None
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise PatchlineError(
            f"text is {text!r:.80}, but must be a string or a list of them. "
            "For a conversation, call the AutoProcessor's apply_chat_template first"
        )
    return prompts


def _mismatch(batch: Samples, prompts: list[str], token: Any) -> PatchlineError | None:
    """Raise if a prompt's image tokens do not match its sample's images.

    If no prompt has one, the error is returned, since some processors add the tokens themselves.
    """
    if token is None:
        return None  # The model reads texts and images apart, so any number of texts will do.
    if len(prompts) != len(batch.ids):
        raise PatchlineError(f"text has {len(prompts)} prompt(s) for {len(batch.ids)} sample(s): give one for each")
    counts = [prompt.count(str(token)) for prompt in prompts]
    for id_, tokens, images in zip(batch.ids, counts, batch.image_counts, strict=True):
        if tokens != images:
            error = PatchlineError(
                f"sample {id_} has {images} image(s), but its prompt has {tokens} {token} token(s): "
                "give the prompt one for each image"
            )
            if any(counts):
                raise error
            return error
    return None


def _images(batch: Samples) -> list[list[Any]] | None:
    """Return each sample's images. Of a native plan's originals only the sizes are left, so those are blanks."""
    if not batch.sizes:
        return None
    if not batch.processor.is_native:
        return fallback.samples_of(batch)
    blanks = [np.broadcast_to(np.uint8(0), (height, width, 3)) for width, height in batch.sizes]
    return by_sample(blanks, batch.image_counts)


def _image_call(
    batch: Samples, origin: Origin, ours: Any, inputs: dict[str, Any], /, images: Any, *arguments: Any, **options: Any
) -> Mapping[str, Any]:
    """Answer the full processor's call of its image processor. The user's overrides win over that call's options."""
    image_processor = image_processor_of(origin)
    options = {key: value for key, value in options.items() if key not in origin.overrides}
    changes = {key: value for key, value in options.items() if value != getattr(image_processor, key, None)}
    is_same_call = not arguments and list(map(id, _flat(images))) == list(map(id, _flat(ours)))
    if batch.processor.kind == "transformers":
        is_done = is_same_call and changes.keys() <= {"return_tensors"}
        return inputs if is_done else image_processor(images, *arguments, **options)
    name = type(full_processor_of(origin)).__name__
    if not is_same_call:
        raise PatchlineError(f"{name} changes the images itself: call to_hf without text, and tokenize on your own")
    for key, value in changes.items():
        if key not in _CALL_OPTIONS and not _keeps_the_plan(origin, origin.as_if_stored({key: value})):
            raise PatchlineError(
                f"{name} processes images with {key}={value!r}, and the batch was made without that: "
                f"give load_processor {key}={value!r}, or another value to keep it"
            )
    row_col_info = KINDS[batch.processor.kind].row_col_info
    if row_col_info is None or not options.get("return_row_col_info"):
        return inputs
    return inputs | row_col_info(batch.processor, batch)


def _flat(images: Any) -> list[Any]:
    return [image for item in images for image in _flat(item)] if isinstance(images, list | tuple) else [images]


@functools.lru_cache(maxsize=256)
def _keeps_the_plan(origin: Origin, changed: Origin) -> bool:
    """Return whether other settings would give the same tensors, for images without a transparent colour."""
    try:
        plans = [dataclasses.replace(resolve_native(each), whitens_transparency=False) for each in (origin, changed)]
    except NoNativePlanError:
        return False
    return plans[0] == plans[1]
