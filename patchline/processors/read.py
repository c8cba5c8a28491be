"""Find a model's image settings in its files, and merge them with its class's defaults and the user's overrides."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.families import FAMILIES
from patchline.processors.kinds import KINDS
from patchline.processors.settings import NORM_KEYS, Settings, overridden

_IMAGE_KEYS = {"image_processor_type", "image_mean", "image_std", "size", "do_resize", "do_rescale", "rescale_factor"}


def read_settings(files: ModelFiles, overrides: Mapping[str, Any]) -> Settings:
    filename, stored = _locate(files, overrides)
    origin = f"{files.name}/{filename}" + (" with overrides" if overrides else "")
    class_name = overrides.get("image_processor_type") or _class_name(files, stored)
    family = FAMILIES.get(re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(class_name)))
    defaults = family.defaults if family else {}
    valid = sorted({*defaults, *NORM_KEYS, "image_processor_type"})
    for key, value in overrides.items():
        # A stored option that we do not implement can be switched off.
        if key not in valid and (value or key not in stored):
            hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(key, valid, 1))
            raise PatchlineError(
                f"{key} is not a setting that patchline implements for {class_name or files.name}{hint}. "
                f"These are: {', '.join(valid)}"
            )
    values = {**defaults, **stored}
    apply_overrides = KINDS[family.kind].apply_overrides if family else None
    values = apply_overrides(family, values, overrides) if family and apply_overrides else overridden(values, overrides)
    return Settings(origin, class_name, family, values)


def _locate(files: ModelFiles, overrides: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name of the file that holds the image settings, and those settings."""
    combined = files.json("processor_config.json") or {}
    if isinstance(combined.get("image_processor"), dict):
        return "processor_config.json", combined["image_processor"]
    # In a multimodal model, preprocessor_config.json can be the audio extractor's.
    flat = files.json("preprocessor_config.json") or {}
    for filename, content in (("preprocessor_config.json", flat), ("processor_config.json", combined)):
        if _IMAGE_KEYS & content.keys():
            return filename, content
    if overrides.get("image_processor_type") and files.find("config.json"):
        return "config.json", {}  # A pipeline's image encoder, for one, is saved apart from its processor.
    raise files.missing("image settings (processor_config.json or preprocessor_config.json)")


def _class_name(files: ModelFiles, stored: Mapping[str, Any]) -> str | None:
    if name := stored.get("image_processor_type") or stored.get("feature_extractor_type"):
        return str(name)
    config = files.json("config.json") or {}
    implied = (f"{f.name}ImageProcessor" for f in FAMILIES.values() if config.get("model_type") in f.model_types)
    return config.get("image_processor_type") or next(implied, None)
