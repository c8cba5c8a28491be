"""Find a model's image settings in its files, and merge them with its class's defaults and the user's overrides."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

from patchline.errors import NoNativePlanError, PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.families import FAMILIES
from patchline.processors.kinds import KINDS
from patchline.processors.origin import Origin, as_json
from patchline.processors.settings import NORM_KEYS, Settings, overridden
from patchline.processors.timm_transforms import stored_transform, timm_transform

_IMAGE_KEYS = {"image_processor_type", "image_mean", "image_std", "size", "do_resize", "do_rescale", "rescale_factor"}


def read_origin(files: ModelFiles, overrides: Mapping[str, Any], trust_remote_code: bool = False) -> Origin:
    """Find the image settings in a model's files, in whichever library's format those are."""
    if files.library == "transformers":
        filename, stored = _locate(files, overrides)
        class_name = _class_name(stored) or (None if _names_remote_code(stored) else _implied_class_name(files))
    else:
        filename, stored = stored_transform(files)
        class_name = None
    name = f"{files.name}/{filename}"
    origin = Origin(name, class_name, as_json(stored), library=files.library, trust_remote_code=trust_remote_code)
    return origin.in_model(files).overridden(overrides)


def given_origin(given: Any, overrides: Mapping[str, Any], trust_remote_code: bool = False) -> Origin:
    """Take the image settings from processor JSON, timm's data config, or a processor of transformers."""
    origin = _dict_origin(given) if isinstance(given, Mapping) else _object_origin(given)
    return dataclasses.replace(origin, trust_remote_code=trust_remote_code).overridden(overrides)


def _dict_origin(given: Mapping[str, Any]) -> Origin:
    if "input_size" in given and "mean" in given:
        return Origin("the data config", None, as_json(timm_transform(given)), library="timm")
    stored = given["image_processor"] if isinstance(given.get("image_processor"), Mapping) else given
    video = as_json(given["video_processor"]) if isinstance(given.get("video_processor"), Mapping) else None
    return Origin("the dict of settings", _class_name(stored), as_json(stored), given_video_json=video)


def _object_origin(given: Any) -> Origin:
    from transformers import ImageProcessingMixin, ProcessorMixin

    is_full = isinstance(given, ProcessorMixin)
    image_processor = getattr(given, "image_processor", None) if is_full else given
    if not isinstance(image_processor, ImageProcessingMixin):
        raise PatchlineError(
            f"the processor is a {type(given).__name__}, but must be a Hub id, a folder, a dict of processor JSON, "
            "timm's data config, or a transformers processor that takes images"
        )
    image_class = type(image_processor)
    if image_class.__name__ == "TimmWrapperImageProcessor":
        return _dict_origin(image_processor.data_config)
    name, stored = f"the {type(given).__name__}", as_json(image_processor.to_dict())
    video = getattr(given, "video_processor", None)
    return Origin(
        name,
        image_class.__name__,
        stored,
        given_class=image_class,
        given_processor=given if is_full else None,
        given_video_json=None if video is None else as_json(video.to_dict()),
    )


def merged_settings(origin: Origin) -> Settings:
    """Merge the overrides, the stored settings and, if patchline has a row for the class, its defaults."""
    family = FAMILIES.get(re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(origin.class_name)))
    values = {**(family.defaults if family else {}), **origin.stored}
    overrides = origin.overrides
    apply_overrides = KINDS[family.kind].apply_overrides if family else None
    values = apply_overrides(family, values, overrides) if family and apply_overrides else overridden(values, overrides)
    return Settings(origin.label, origin.class_name, family, values)


def native_settings(origin: Origin) -> Settings:
    """Merge the settings. Raises NoNativePlanError for an override that patchline itself does not read."""
    settings = merged_settings(origin)
    valid = sorted({*(settings.family.defaults if settings.family else ()), *NORM_KEYS, "image_processor_type"})
    for key, value in origin.overrides.items():
        # A stored option that we do not implement can be switched off.
        if key not in valid and (value or key not in origin.stored):
            hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(key, valid, 1))
            raise NoNativePlanError(
                f"{key} is not a setting that patchline implements for {origin.class_name or origin.name}{hint}. "
                f"These are: {', '.join(valid)}"
            )
    return settings


def has_image_settings(files: ModelFiles) -> bool:
    return _find(files) is not None


def _locate(files: ModelFiles, overrides: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name of the file that holds the image settings, and those settings."""
    if (found := _find(files)) is not None:
        return found
    if overrides.get("image_processor_type") and files.find("config.json"):
        return "config.json", {}  # A pipeline's image encoder, for one, is saved apart from its processor.
    raise files.missing("image settings (processor_config.json or preprocessor_config.json)")


def _find(files: ModelFiles) -> tuple[str, dict[str, Any]] | None:
    combined = files.json("processor_config.json") or {}
    if isinstance(combined.get("image_processor"), dict):
        return "processor_config.json", combined["image_processor"]
    # In a multimodal model, preprocessor_config.json can be the audio extractor's.
    flat = files.json("preprocessor_config.json") or {}
    for filename, content in (("preprocessor_config.json", flat), ("processor_config.json", combined)):
        if _IMAGE_KEYS & content.keys() or _names_remote_code(content):
            return filename, content
    return None


def _names_remote_code(stored: Mapping[str, Any]) -> bool:
    return "AutoImageProcessor" in (stored.get("auto_map") or ())


def _class_name(stored: Mapping[str, Any]) -> str | None:
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    return str(name) if name else None


def _implied_class_name(files: ModelFiles) -> str | None:
    config = files.json("config.json") or {}
    implied = (f"{f.name}ImageProcessor" for f in FAMILIES.values() if config.get("model_type") in f.model_types)
    return config.get("image_processor_type") or next(implied, None)
