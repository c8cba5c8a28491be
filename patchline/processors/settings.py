"""A processor's settings, and reading single values from them with errors that name the key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchline.errors import NoNativePlanError, PatchlineError
from patchline.processors.families import Family

NORM_KEYS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


@dataclass(frozen=True)
class Settings:
    """A processor's settings: the user's overrides, then its JSON, then its class's defaults."""

    origin: str  # the file's name, for error messages
    class_name: str | None
    family: Family | None
    values: Mapping[str, Any]

    def error(self, key: str, problem: str) -> PatchlineError:
        return PatchlineError(f"{self.origin}: {key} is {self.values.get(key)!r}, {problem}")

    def not_native(self, key: str, problem: str) -> NoNativePlanError:
        """The error for a value that is valid in transformers, but that no native plan covers."""
        return NoNativePlanError(str(self.error(key, problem)))

    def flag(self, key: str) -> bool:
        """Read a boolean. An explicit null counts as false, as in transformers."""
        if self.values.get(key) not in (None, True, False):
            raise self.error(key, "but must be true or false")
        return bool(self.values.get(key))

    def count(self, key: str) -> int:
        if not _is_count(self.values.get(key)):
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

    def rgb(self, key: str) -> tuple[float, ...]:
        """Read a number for each of the three channels. A single one stands for all."""
        value = self.per_channel(key)
        values = value if isinstance(value, tuple) else (value,)
        if len(values) not in (1, 3):
            raise self.error(key, "but images are loaded as RGB: give it one value or three")
        return values * (3 // len(values))

    def mean_colour(self) -> tuple[int, int, int]:
        """Read `image_mean` as the 8-bit colour with which some classes pad."""
        mean = self.values["image_mean"] and self.per_channel("image_mean")
        if not isinstance(mean, tuple) or len(mean) != 3 or not all(0 <= value <= 1 for value in mean):
            raise self.not_native("image_mean", "but it is also the padding's colour: give three numbers from 0 to 1")
        red, green, blue = (int(value * 255) for value in mean)
        return red, green, blue

    def size(self, key: str, *, square: bool = True) -> dict[str, int]:
        """Read a size in any spelling, as a dict. A single number is a square, or else the shortest edge."""
        size = self.values.get(key)
        if _is_count(size):
            size = {"height": size, "width": size} if square else {"shortest_edge": size}
        elif isinstance(size, list | tuple) and len(size) == 2:
            size = {"height": size[0], "width": size[1]}
        if not isinstance(size, dict) or not all(value is None or _is_count(value) for value in size.values()):
            raise self.error(key, 'but must be whole numbers above zero, such as {"height": 224, "width": 224}')
        return {name: int(value) for name, value in size.items() if value is not None}

    def height_and_width(self, key: str) -> tuple[int, int]:
        size = self.size(key)
        if size.keys() != {"height", "width"}:
            raise self.error(key, "but must have the keys height and width")
        return size["height"], size["width"]

    def require_flags(self, *keys: str) -> None:
        """Raise NoNativePlanError if one of these steps is switched off, for the kinds that cannot leave it out."""
        for key in keys:
            if not self.flag(key):
                name = self.family.name if self.family else self.class_name
                raise self.not_native(key, f"which is not implemented for {name}: override it with true")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. One that gives some of a dict's keys, such as one edge of `size`, keeps the other keys."""
    result = dict(values)
    for key, value in overrides.items():
        old = values.get(key)
        is_partial = isinstance(value, dict) and isinstance(old, dict) and value.keys() <= old.keys()
        result[key] = {**values[key], **value} if is_partial else value
    return result
