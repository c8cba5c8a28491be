"""From a model's video settings to a `VideoPlan`."""

import dataclasses
import difflib
import json
import re
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.kinds import KINDS
from patchline.processors.native import native_plan
from patchline.processors.origin import Origin
from patchline.processors.plan import Processor
from patchline.processors.read import has_image_settings
from patchline.processors.settings import Settings, overridden
from patchline.processors.video import qwen
from patchline.processors.video.families import IMAGE_MODEL_SAMPLING, VIDEO_FAMILIES, VideoFamily, read_fixed_rate
from patchline.processors.video.plan import VideoPlan
from patchline.processors.video.sampling import EqualSteps

_CLASS_KEY = "video_processor_type"
_OWN_FILE = "video_preprocessor_config.json"
_TYPICAL_SIZE = (480, 640)


def with_video(processor: Processor, media: str) -> Processor:
    """Return the processor with its plan for video, unless `media` is `images`.

    A batch has one layout. Where a model's frames have another than its images, the frames' plan takes the place of
    the images', and `all` is refused.
    """
    if media == "images":
        return processor
    plan = processor.video or _resolve_video(processor.origin) or _plan_for_image_model(processor)
    if _layout(plan.frames) == _layout(processor):
        return dataclasses.replace(processor, video=plan)
    if media == "all":
        raise PatchlineError(
            f"{plan.family}VideoProcessor lays out frames differently from this model's images, so they cannot share "
            "a batch: load them apart, with media images and media video"
        )
    return dataclasses.replace(plan.frames, video=plan)


def video_only_processor(files: ModelFiles, overrides: Mapping[str, Any]) -> Processor | None:
    """Return the processor of a model with only video settings, such as V-JEPA 2. For any other model, return None.

    Such a model's overrides need not be under `video`.
    """
    if files.library != "transformers" or has_image_settings(files) or not files.find(_OWN_FILE):
        return None
    loose = {key: value for key, value in overrides.items() if key != "video"}
    origin = Origin(f"{files.name}/{_OWN_FILE}", None, "{}").in_model(files)
    plan = _resolve_video(origin.overridden({"video": loose}).overridden({"video": overrides.get("video")}))
    return None if plan is None else dataclasses.replace(plan.frames, video=plan)


def _resolve_video(origin: Origin) -> VideoPlan | None:
    """Resolve a model's video processor. Returns None if it has none."""
    settings = video_settings(origin)
    if settings is None or settings.family is None:
        return None
    row = VIDEO_FAMILIES[settings.family.name]
    resolve_sizing = qwen.resolve_sizing if row.frames.kind == "qwen" else KINDS[row.frames.kind].resolve_sizing
    return VideoPlan(
        family=row.frames.name,
        sampling=row.read_sampling(settings) if settings.flag("do_sample_frames") else EqualSteps(),
        frames=native_plan(settings, row.frames, resolve_sizing(settings, row.frames), origin),
        pixels_key=row.pixels_key,
        adds_timestamps=settings.flag("add_timestamps"),
    )


def video_settings(origin: Origin) -> Settings | None:
    """Merge the class's defaults, the model's JSON and the overrides. Returns None without a video processor."""
    if origin.library != "transformers":
        return None
    files, overrides = origin.files(), origin.video_overrides
    label, stored = _locate(origin, files)
    name = _class_name(files, stored, overrides)
    if name is None:
        return None
    if name not in VIDEO_FAMILIES:
        raise PatchlineError(
            f"{label}: {name}VideoProcessor is not implemented, so this model can load only images. "
            f"These video processors are: {', '.join(VIDEO_FAMILIES)}"
        )
    row = VIDEO_FAMILIES[name]
    changes = checked_overrides(
        {key: value for key, value in overrides.items() if key != _CLASS_KEY}, row.frames.defaults
    )
    values = _merged(row, stored, changes)
    settings = Settings(label + (" with overrides" if overrides else ""), f"{name}VideoProcessor", row.frames, values)
    if name == "VJEPA2":  # Its class derives the resize from the crop, whatever the JSON says.
        values["size"] = {"shortest_edge": int(settings.size("crop_size").get("height", 0) * 256 / 224)}
    return settings


def _merged(row: VideoFamily, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the settings that the class reads. A file that was written for the image processor has others too."""
    family = row.frames
    values = {**family.defaults, **{key: value for key, value in stored.items() if key in family.defaults}}
    apply_overrides = KINDS[family.kind].apply_overrides
    return apply_overrides(family, values, overrides) if apply_overrides else overridden(values, overrides)


def checked_overrides(overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse an unknown key. Overriding `fps` or `num_frames` switches sampling on, and the other of the two off."""
    valid = sorted({*defaults, "num_frames", "fps"})
    for key in overrides.keys() - valid:
        hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(str(key), valid, 1))
        raise PatchlineError(f"video.{key} is no video setting of this model{hint}. These are: {', '.join(valid)}")
    samples = overrides.get("fps") is not None or overrides.get("num_frames") is not None
    return ({"do_sample_frames": True, "fps": None, "num_frames": None} if samples else {}) | dict(overrides)


def _locate(origin: Origin, files: ModelFiles | None) -> tuple[str, dict[str, Any]]:
    """Return where transformers reads the video settings, and those settings. The last resort is the images'."""
    if files is None:
        return origin.name, json.loads(origin.given_video_json or origin.stored_json)
    combined = files.json("processor_config.json") or {}
    if isinstance(combined.get("video_processor"), dict):
        return f"{files.name}/processor_config.json", combined["video_processor"]
    if (own := files.json(_OWN_FILE)) is not None:
        return f"{files.name}/{_OWN_FILE}", own
    return origin.name, {} if "image_processor" in combined else origin.stored


def _class_name(files: ModelFiles | None, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> str | None:
    """Return the class without `VideoProcessor`: the named one, that of the image processor, or that of the model."""
    if named := overrides.get(_CLASS_KEY) or stored.get(_CLASS_KEY):
        return str(named).removesuffix("VideoProcessor")
    image_class = str(stored.get("image_processor_type") or stored.get("feature_extractor_type"))
    model_type = ((files and files.json("config.json")) or {}).get("model_type")
    candidates = [
        image_class.removesuffix("ImageProcessor"),
        *(name for name, row in VIDEO_FAMILIES.items() if model_type in row.frames.model_types),
        re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", image_class),
    ]
    return next(filter(VIDEO_FAMILIES.__contains__, candidates), None)


def _plan_for_image_model(processor: Processor) -> VideoPlan:
    """Treat each frame as an image."""
    if not processor.is_native or len(processor.views(*_TYPICAL_SIZE)) > 1:
        raise PatchlineError(
            f"this model has no video processor, and {processor.family}ImageProcessor cannot stand in for one, "
            "as only a native processor without tiles can: choose another model for video"
        )
    values = IMAGE_MODEL_SAMPLING | checked_overrides(processor.origin.video_overrides, IMAGE_MODEL_SAMPLING)
    settings = Settings("video", None, None, values)
    return VideoPlan(None, read_fixed_rate(settings) if settings.flag("do_sample_frames") else EqualSteps(), processor)


def _layout(processor: Processor) -> tuple[Any, ...]:
    """What two plans must share for their pixels to lie in one tensor."""
    if (patches := processor.patches) is None:
        return processor.geometry(*_TYPICAL_SIZE).canvas
    return processor.is_native, processor.layout, patches.size, patches.merge
