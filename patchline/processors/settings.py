"""Finding a model's image settings, and reading single values from them with errors that name the key."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.families import FAMILIES, Family

_IMAGE_KEYS = {"image_processor_type", "image_mean", "image_std", "size", "do_resize", "do_rescale", "rescale_factor"}
NORM_KEYS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_AREA_KEYS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


@dataclass(frozen=True)
class Settings:
    """A processor's JSON over its class's defaults, under the user's overrides."""

    origin: str
    class_name: str | None
    family: Family | None
    values: Mapping[str, Any]

    def error(self, key: str, problem: str) -> PatchlineError:
        return PatchlineError(f"{self.origin}: {key} is {self.values.get(key)!r}, {problem}")

    def flag(self, key: str) -> bool:
        """An explicit null is off, as in transformers."""
        if self.values.get(key) not in (None, True, False):
            raise self.error(key, "but must be true or false")
        return bool(self.values.get(key))

    def count(self, key: str) -> int:
        if not is_count(self.values.get(key)):
            raise self.error(key, "but must be a whole number above zero")
        return int(self.values[key])

    def number(self, key: str) -> float:
        if not _is_number(self.values.get(key)):
            raise self.error(key, "but must be a finite number")
        return float(self.values[key])

    def per_channel(self, key: str) -> float | tuple[float, ...]:
        value = self.values.get(key)
        if isinstance(value, list | tuple) and value and all(map(_is_number, value)):
            return tuple(map(float, value))
        if not _is_number(value):
            raise self.error(key, "but must be a number, or a list with one for each channel")
        return self.number(key)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_count(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def read_settings(files: ModelFiles, overrides: Mapping[str, Any]) -> Settings:
    filename, stored = _locate(files)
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
    if family and family.kind == "qwen":
        values["size"] = values["size"] or defaults["size"]
        # GLM's class reads no top-level min_pixels or max_pixels from its file; Qwen's prefers them to `size`.
        values = _fold_areas(values, values if family.name == "Qwen2VL" else {})
    for key, value in overrides.items():
        old = values.get(key)
        partial = isinstance(value, dict) and isinstance(old, dict) and value.keys() <= old.keys()
        values[key] = {**values[key], **value} if partial else value
    if family and family.kind == "qwen":
        values = _fold_areas(values, overrides)
    return Settings(origin, class_name, family, values)


def _fold_areas(values: dict[str, Any], preferred: Mapping[str, Any]) -> dict[str, Any]:
    """Move every spelling of the pixel range into `size`."""
    size = values["size"]
    if isinstance(size, dict):
        size = {_AREA_KEYS.get(key, key): value for key, value in size.items() if value is not None}
        size |= {edge: preferred[key] for key, edge in _AREA_KEYS.items() if preferred.get(key) is not None}
    return values | {"size": size}


def _locate(files: ModelFiles) -> tuple[str, dict[str, Any]]:
    combined = files.json("processor_config.json") or {}
    if isinstance(combined.get("image_processor"), dict):
        return "processor_config.json", combined["image_processor"]
    # In a multimodal model, preprocessor_config.json can be the audio extractor's.
    flat = files.json("preprocessor_config.json") or {}
    for filename, content in (("preprocessor_config.json", flat), ("processor_config.json", combined)):
        if _IMAGE_KEYS & content.keys():
            return filename, content
    raise files.missing("image settings (processor_config.json or preprocessor_config.json)")


def _class_name(files: ModelFiles, stored: Mapping[str, Any]) -> str | None:
    if name := stored.get("image_processor_type") or stored.get("feature_extractor_type"):
        return str(name)
    config = files.json("config.json") or {}
    implied = (f"{f.name}ImageProcessor" for f in FAMILIES.values() if config.get("model_type") in f.model_types)
    return config.get("image_processor_type") or next(implied, None)
