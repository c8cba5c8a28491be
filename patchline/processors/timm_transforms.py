"""timm's and open_clip's evaluation transforms as plans. Reading them needs neither library."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import OPEN_CLIP_CONFIG, ModelFiles
from patchline.processors.affine import resolve_affine
from patchline.processors.families import IMAGENET_NORM, OPENAI_NORM
from patchline.processors.geometry import SizeRule
from patchline.processors.kinds.images import Cover, Exactly, ShortestEdge
from patchline.processors.origin import Origin
from patchline.processors.plan import Processor, Sizing
from patchline.processors.settings import Settings

_TIMM_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": IMAGENET_NORM["image_mean"],
    "std": IMAGENET_NORM["image_std"],
}
_OPEN_CLIP_DEFAULTS = {
    "size": 224,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
    "mean": OPENAI_NORM["image_mean"],
    "std": OPENAI_NORM["image_std"],
}
TRANSFORM_KEYS = (*_TIMM_DEFAULTS, *_OPEN_CLIP_DEFAULTS)
_MIN_CROP_PCT = 0.01


def stored_transform(files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """Return the name of the file that describes the transform, and its settings under its own library's keys."""
    is_timm = files.library == "timm"
    filename = "config.json" if is_timm else OPEN_CLIP_CONFIG
    config = files.json(filename) or {}
    try:
        if is_timm:
            return filename, timm_transform(_timm_settings(config))
        return filename, _with_defaults(_open_clip_settings(config), _OPEN_CLIP_DEFAULTS)
    except (AttributeError, KeyError, TypeError) as error:
        raise PatchlineError(
            f"{files.name}/{filename} is not that of an image model of {files.library}: save it again"
        ) from error


def timm_transform(data_config: Mapping[str, Any]) -> dict[str, Any]:
    return _with_defaults(data_config, _TIMM_DEFAULTS)


def _with_defaults(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: stored.get(key) or default for key, default in defaults.items()}


def transform_settings(origin: Origin) -> Settings:
    """Apply the overrides to the transform's settings."""
    stored = origin.stored
    if unknown := [key for key in origin.overrides if key not in stored]:
        raise PatchlineError(
            f"{unknown[0]} is not a setting of {origin.library}'s transform. These are: {', '.join(sorted(stored))}"
        )
    return Settings(origin.label, None, None, stored | origin.overrides)


def _timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    stored = {**config.get("pretrained_cfg", config)}  # An old file is flat.
    arguments = config.get("model_args") or {}
    is_dynamic = arguments.get("dynamic_img_size") or arguments.get("strict_img_size") is False
    if (size := arguments.get("img_size")) and stored.get("fixed_input_size") and not is_dynamic:
        stored["input_size"] = [3, *(size if isinstance(size, list) else [size, size])]
    return stored


def _open_clip_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**(config.get("preprocess_cfg") or {}), "size": config["model_cfg"]["vision_cfg"].get("image_size")}


def transform_processor(origin: Origin) -> Processor:
    """Resolve the transform of a timm or an open_clip model."""
    settings = transform_settings(origin)
    is_timm = origin.library == "timm"
    sizing = _timm_sizing(settings) if is_timm else _open_clip_sizing(settings)
    filters = ("bilinear", "bicubic", "nearest", "lanczos") if is_timm else ("bilinear", "bicubic")
    if settings.values["interpolation"] not in filters:
        raise settings.error("interpolation", f"but must be one of {', '.join(filters)}")
    norm = {f"image_{key}": settings.rgb(key) for key in ("mean", "std")}
    return Processor(
        family="Timm" if is_timm else "OpenClip",
        kind="images",
        size_rule=sizing.rule,
        crops=sizing.crops,
        resample=settings.values["interpolation"],
        resizes_in_float=False,
        patches=None,
        affine=resolve_affine(dataclasses.replace(settings, values=norm)),
        rounds_crops_to_even=True,
        origin=origin,
    )


def _timm_sizing(settings: Settings) -> Sizing:
    shape = settings.values["input_size"]
    is_rgb = isinstance(shape, list | tuple) and len(shape) == 3 and shape[0] == 3
    if not (is_rgb and all(type(side) is int and side > 0 for side in shape)):
        raise settings.error("input_size", "but must be three channels, a height and a width, such as [3, 224, 224]")
    crop_pct = settings.number("crop_pct")
    if not _MIN_CROP_PCT <= crop_pct <= min(shape[1:]):
        raise settings.error("crop_pct", "but must be a fraction such as 0.875")
    height, width = (math.floor(side / crop_pct) for side in shape[1:])
    mode = settings.values["crop_mode"]
    if mode not in ("center", "squash"):
        raise settings.error("crop_mode", "which is not implemented: override it with center or squash")
    return Sizing(Exactly(height, width) if mode == "squash" else _covering(height, width), ((shape[1], shape[2]),))


def _open_clip_sizing(settings: Settings) -> Sizing:
    size = settings.size("size")
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but must be a number, or a height and a width")
    mode = settings.values["resize_mode"]
    if mode not in ("shortest", "squash"):
        raise settings.error("resize_mode", "which is not implemented: override it with shortest or squash")
    if mode == "squash":
        return Sizing(Exactly(**size))
    return Sizing(_covering(**size), ((size["height"], size["width"]),))


def _covering(height: int, width: int) -> SizeRule:
    """Both libraries leave a square to torchvision, which rounds the long side down, and round it themselves if not."""
    return ShortestEdge(height) if height == width else Cover(height, width)
