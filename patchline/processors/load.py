"""From a model's image settings to a `Processor` or an `InputNorm`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from patchline.errors import NoNativePlanError, PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.ops import InputNorm
from patchline.processors.affine import resolve_affine
from patchline.processors.fallback import fallback_processor
from patchline.processors.families import Family
from patchline.processors.kinds import KINDS
from patchline.processors.native import native_plan
from patchline.processors.origin import Origin
from patchline.processors.plan import Layout, Processor
from patchline.processors.read import given_origin, native_settings, read_origin
from patchline.processors.settings import Settings
from patchline.processors.timm_transforms import transform_processor
from patchline.processors.video.load import video_only_processor, with_video

ProcessorSource = str | os.PathLike[str] | Mapping[str, Any] | Any  # Any stands for transformers' classes.
# Every class has the first, and the others concern only label maps and annotations.
_HARMLESS_FLAGS = {"do_convert_rgb", "do_reduce_labels", "do_convert_annotations"}
# The options that change a processor's output, beside those that start with `do_`
_OTHER_OPTIONS = {
    "crop_to_patches", "image_grid_pinpoints", "use_square_size", "input_data_format", "return_image_mask",
    "return_codebook_pixels",
}  # fmt: skip


def load_processor(
    model: ProcessorSource, *, revision: str | None = None, trust_remote_code: bool = False, **overrides: Any
) -> Processor:
    """Load an image processor. One that has no native plan works too, with transformers doing its work.

    Args:
        model: A Hugging Face model id, a local folder, a dict of processor JSON, timm's data config, or an image
            processor or full processor of transformers. A `Processor` gives a copy with the further overrides.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Whether a processor class from the model's repository may run.
        **overrides: Keys of the processor's JSON, such as `max_pixels`. One that the class does not have is an error.
            `video` holds those of the video processor, as in `video={"fps": 2}`.

    Returns:
        The processor, which you can call on images or give to a `Loader`.

    Raises:
        PatchlineError: If the model has no image settings, if neither patchline nor transformers can use them, or
            if an override is no setting of the class.

    Example:
        >>> processor = patchline.load_processor("Qwen/Qwen2.5-VL-3B-Instruct", max_pixels=200_000)
        >>> loader = patchline.Loader("samples/", processor)
    """
    if isinstance(model, str | os.PathLike):
        return resolve_processor(ModelFiles(model, revision), overrides, trust_remote_code)
    if revision is not None:
        raise PatchlineError(f"a {type(model).__name__} has no revision {revision!r}: drop it")
    if isinstance(model, Processor):
        return _resolve(model.origin.overridden(overrides)) if overrides else model
    return _resolve(given_origin(model, overrides, trust_remote_code))


def load_input_norm(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    layout: Layout | None = None,
    enabled: bool = True,
    **overrides: Any,
) -> InputNorm:
    """Load the rescale and normalise of a model's processor, as one fused op.

    Args:
        model: A Hugging Face model id, or a local folder. Its processor may be of any class.
        revision: A branch, tag or commit on the Hub.
        layout: Where the channels are: `images`, `channels_first` or `channels_last`. The default is the layout of
            the processor's `pixel_values`, or `images` for a class that is not native.
        enabled: With False, the op takes normalised floats and only casts them.
        **overrides: Keys of the processor's JSON, such as `image_mean`.

    Returns:
        An `ops.InputNorm`, which is a module that maps raw pixels to the model's input.

    Raises:
        PatchlineError: If the model has no image settings, or if they or an override cannot be used.

    Example:
        >>> norm = patchline.load_input_norm("facebook/dinov2-small")
        >>> pixel_values = norm(torch.zeros(1, 3, 224, 224, dtype=torch.uint8), torch.bfloat16)
    """
    origin = read_origin(ModelFiles(model, revision), overrides)
    if origin.library != "transformers":
        return InputNorm(*transform_processor(origin).affine, layout or "images", enabled=enabled)
    settings = native_settings(origin)
    kind = KINDS[settings.family.kind if settings.family else "images"]
    return InputNorm(*resolve_affine(settings), layout or kind.layout, enabled=enabled)


def resolve_processor(files: ModelFiles, overrides: Mapping[str, Any], trust_remote_code: bool = False) -> Processor:
    """Resolve a model's image settings. A model that has only video settings gets its processor from those."""
    try:
        origin = read_origin(files, overrides, trust_remote_code)
    except PatchlineError:
        if (processor := video_only_processor(files, overrides)) is None:
            raise
        return processor
    return _resolve(origin)


def _resolve(origin: Origin) -> Processor:
    """Resolve the settings into a native plan, or else into one that leaves the work to transformers."""
    processor = None
    with contextlib.suppress(NoNativePlanError):
        processor = resolve_native(origin)
    processor = processor or fallback_processor(origin)
    if origin.video_overrides:  # A wrong one is an error now, and not only once there is a video.
        with_video(processor, "video")
    return processor


def resolve_native(origin: Origin) -> Processor:
    """Resolve the settings into a native plan, or raise NoNativePlanError."""
    if origin.library != "transformers":
        return transform_processor(origin)
    if origin.is_remote_code or origin.own_class is not None:
        raise NoNativePlanError(f"{origin.name}: {origin.class_name} is no class of transformers")
    settings = native_settings(origin)
    family = _supported_family(settings)
    sizing = KINDS[family.kind].resolve_sizing(settings, family)
    return native_plan(settings, family, sizing, origin)


def _supported_family(settings: Settings) -> Family:
    """Return the settings' family, or refuse a class or an option that patchline does not implement."""
    if settings.family is None:
        raise NoNativePlanError(f"{settings.origin}: {settings.class_name} has no native plan")
    _check_options(settings, settings.family)
    return settings.family


def _check_options(settings: Settings, family: Family) -> None:
    """Raise NoNativePlanError for a setting that may change transformers' output, but that the plan would not read."""
    for key, value in settings.values.items():
        changes_output = key in _OTHER_OPTIONS or (key.startswith("do_") and key not in _HARMLESS_FLAGS)
        if changes_output and value and key not in family.defaults:
            raise settings.not_native(key, "which no native plan reads")
    for alias, key in family.aliases:
        if settings.values.get(alias, settings.values[key]) != settings.values[key]:
            raise settings.not_native(alias, f"but its newer name {key} is {settings.values[key]!r}: make them equal")
    if settings.values.get("data_format") not in (None, "channels_first"):
        raise settings.not_native("data_format", "but only channels_first is implemented")
