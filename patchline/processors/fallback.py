"""The processors without a native plan. patchline decodes their images, and transformers does the rest."""

import dataclasses
import itertools
import json
import re
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError, first_line
from patchline.memory import is_out_of_memory
from patchline.processors.affine import Affine
from patchline.processors.kinds.images import Unchanged
from patchline.processors.origin import Origin
from patchline.processors.plan import Grids, Patches, Processor, Samples, by_sample
from patchline.processors.read import merged_settings
from patchline.processors.transformers_classes import check_overrides, image_processor_of

_NAMES = ("image_processor_type", "feature_extractor_type", "processor_class")  # keys that are no settings
_BLANK_SIZE = (224, 224)
_PIXEL_KEY = re.compile("pixel_values|patches$|^images$")  # such as Pix2Struct's `flattened_patches`


@dataclasses.dataclass(frozen=True)
class ClassSettings:
    """The class that transformers runs, and the settings that differ from its defaults or that its file spells out."""

    class_name: str
    settings_json: str
    code: object = None  # the model or the user's class that has the code, since those may share a class's name

    def to_dict(self) -> dict[str, Any]:
        return {"processor": self.class_name, "native": False, "settings": json.loads(self.settings_json)}


def fallback_processor(origin: Origin) -> Processor:
    """Make the plan that leaves all but the decoding to transformers, or refuse settings that it does not take."""
    check_overrides(origin)
    class_name = type(image_processor_of(origin)).__name__
    values = merged_settings(origin).values
    settings = origin.stored | {key: values[key] for key in origin.overrides}
    stored = json.dumps({key: value for key, value in settings.items() if key not in _NAMES}, sort_keys=True)
    return dataclasses.replace(
        whole_images(bool(getattr(image_processor_of(origin), "do_convert_rgb", False))),
        family=re.sub(r"ImageProcessor(Fast|Pil)?$", "", class_name),
        options=ClassSettings(class_name, stored, origin.model if origin.is_remote_code else origin.own_class),
        origin=origin,
    )


def whole_images(whitens_transparency: bool) -> Processor:
    """Make the plan that only decodes. It packs each upright image as `[height * width, 3]`."""
    return Processor(
        family="",
        kind="transformers",
        size_rule=Unchanged(),
        crops=(),
        resample="bicubic",  # A random crop is stretched to the image's size with this.
        resizes_in_float=False,
        patches=Patches(1),
        affine=Affine((1.0,) * 3, (0.0,) * 3),
        whitens_transparency=whitens_transparency,
    )


def pil_images(pixels: np.ndarray, grids: Grids) -> list[Image.Image]:
    """Copy a batch's packed pixels into an image for each of its grids, as `load_image` would hand them over."""
    ends = np.cumsum([3 * rows * columns for rows, columns in grids]).tolist()
    parts = np.split(pixels.reshape(-1), ends)
    return [Image.fromarray(part.reshape(*grid, 3)) for part, grid in zip(parts, grids, strict=False)]


def samples_of(batch: Samples) -> list[list[Image.Image]]:
    return by_sample(pil_images(batch.pixels.cpu().numpy(), batch.grids), batch.image_counts)


def process_now(batch: Samples) -> dict[str, Any]:
    """Run transformers in this thread, on a batch for which no loader has done that."""
    outcome = process(image_processor_of(batch.processor.origin), samples_of(batch))
    if outcome.inputs is None:
        culprits = (f"{batch.ids[index]}: {reason}" for index, reason in outcome.refused.items())
        raise PatchlineError(next(culprits, outcome.problem))
    return outcome.inputs


class Outcome(NamedTuple):
    """What transformers made of a batch."""

    inputs: dict[str, Any] | None  # None if it failed
    refused: dict[int, str]  # the reason for each sample that is itself to blame
    problem: str = ""  # why it failed, where no sample is to blame


def process(image_processor: Any, samples: list[list[Image.Image]]) -> Outcome:
    """Run transformers on a whole batch, so that it pads as it always does. If that fails, try each sample alone."""
    inputs, problem = _attempt(image_processor, samples)
    if inputs is not None:
        return Outcome(inputs, {})
    name = type(image_processor).__name__
    refused = {}
    for index, images in enumerate(samples):
        if images and (reason := _attempt(image_processor, [images])[1]) is not None:
            if _attempt(image_processor, [[Image.new("RGB", _BLANK_SIZE)] * len(images)])[0] is None:
                way_out = "check its settings, and how many images it takes in a sample"
                return Outcome(None, {}, f"{name} fails on any sample of {len(images)} image(s) ({reason}): {way_out}")
            refused[index] = f"refused by the processor: {reason}"
    together = f"{name} cannot put these images in one batch ({problem}): use batch_size=1, or have it resize or pad"
    return Outcome(None, refused, "" if refused else together)


def _attempt(image_processor: Any, samples: list[list[Image.Image]]) -> tuple[dict[str, Any] | None, str | None]:
    """Return the model's inputs, or else transformers' complaint. A fault of the machine is raised."""
    # All of transformers' classes take a list for each sample. Older remote code takes only a flat list.
    methods = (getattr(image_processor, name, None) for name in ("__call__", "preprocess"))
    takes_lists = all(getattr(method, "__module__", "").startswith("transformers.") for method in methods)
    is_flat = not takes_lists and all(len(images) <= 1 for images in samples)
    images = [*itertools.chain(*samples)] if is_flat else samples
    try:
        return as_inputs(image_processor(images, return_tensors="pt")), None
    except Exception as error:
        if is_machine_fault(error):
            raise
        return None, first_line(error)


def as_inputs(result: Any) -> dict[str, Any]:
    """Return a class's result as a dict. The first Idefics returns its pixels bare."""
    return dict(result) if isinstance(result, Mapping) else {"pixel_values": result}


def is_machine_fault(error: BaseException) -> bool:
    """Return whether an error of transformers, or its cause, is a lack of memory, of a file or of a library."""
    is_fault = isinstance(error, OSError | ImportError) or is_out_of_memory(error)
    return is_fault or (error.__cause__ is not None and is_machine_fault(error.__cause__))


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Apply `function` to each `kind` within nested dicts, lists and tuples. A `BatchFeature` is such a dict."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict or isinstance(value, UserDict):
        return type(value)({key: mapped(function, item, kind) for key, item in value.items()})
    return type(value)(mapped(function, item, kind) for item in value) if type(value) in (list, tuple) else value


def on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Copy transformers' tensors to a device, and cast the pixels. Labels, masks and scale factors stay exact."""

    def moved(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and device.type != "cpu":
            return upload(tensor.contiguous(), device)  # An expanded tensor cannot be pinned.
        return tensor.to(device, copy=True)  # A caller may write to it, while the batch keeps the original.

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    copies = mapped(moved, inputs)
    return {key: mapped(cast, value) if _PIXEL_KEY.search(key) else value for key, value in copies.items()}
