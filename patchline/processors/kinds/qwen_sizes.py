"""The size rules of Qwen-VL and its like, all of which make an image's sides multiples of a window of patches."""

import math
from dataclasses import dataclass
from typing import Any

from patchline.errors import BadImageError
from patchline.processors.geometry import Geometry, Span, View, ViewRule

_MAX_ASPECT = 200


def _in_range(height: int, width: int, step: int, low: int, high: int, frames: int = 1) -> tuple[int, int]:
    """Return the rows and columns of windows that bring the area of `frames` copies into a range. One may be zero."""
    sides = height, width
    area = frames * height * width
    rows, columns = (round(side / step) for side in sides)
    rounded_area = frames * rows * columns * step**2
    if rounded_area > high:
        shrink = math.sqrt(area / high)
        rows, columns = (math.floor(side / shrink / step) for side in sides)
    elif rounded_area < low:
        grow = math.sqrt(low / area)
        rows, columns = (math.ceil(side * grow / step) for side in sides)
    return rows, columns


@dataclass(frozen=True)
class PixelRange:
    """The size rule whose sides are multiples of `step`, with the area of `frames` copies inside a range."""

    step: int
    min_pixels: int
    max_pixels: int
    frames: int = 1
    enlarge_thin: bool = False  # whether an image with a side below `step` is enlarged first

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if self.enlarge_thin and min(height, width) < self.step:
            scale = self.step / min(height, width)
            height, width = int(height * scale), int(width * scale)
        if max(height, width) / min(height, width) > _MAX_ASPECT:
            raise BadImageError(f"refused by the processor: one side is more than {_MAX_ASPECT} times the other")
        rows, columns = _in_range(height, width, self.step, self.min_pixels, self.max_pixels, self.frames)
        return max(rows, 1) * self.step, max(columns, 1) * self.step

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "pixel_range",
            "step": self.step,
            "min_pixels": self.min_pixels,
            "max_pixels": self.max_pixels,
            "frames": self.frames,
            "enlarge_thin": self.enlarge_thin,
        }


@dataclass(frozen=True)
class _Range:
    """The parameters that the variants of `PixelRange` share."""

    step: int
    min_pixels: int
    max_pixels: int

    def _bounds(self) -> dict[str, Any]:
        return {"step": self.step, "min_pixels": self.min_pixels, "max_pixels": self.max_pixels}


class PaddleRange(_Range):
    """`PixelRange`, after a side below `step` is enlarged to that, with the other side rounded."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if height < self.step:
            height, width = self.step, round(width * self.step / height)
        if width < self.step:
            height, width = round(height * self.step / width), self.step
        return PixelRange(self.step, self.min_pixels, self.max_pixels)(height, width)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "paddle_range", **self._bounds()}


class OvisRange(_Range):
    """`PixelRange`, except that a thin image is enlarged and a very long one is squeezed, not refused."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        if short < self.step:
            short, long = self.step, round(self.step / short * long)
        else:
            long = min(long, _MAX_ASPECT * short)
        sides = (short, long) if height < width else (long, short)
        rows, columns = _in_range(*sides, self.step, self.min_pixels, self.max_pixels)
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "ovis_range", **self._bounds()}


class GlmImageRange(_Range):
    """GLM-Image's rule: bring the sides between the square roots of the two areas, then halve them."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        if short < self.step or long / short > 4:
            raise BadImageError(
                f"refused by the processor: a side is under {self.step} pixels, or more than 4 times the other"
            )
        shortest, longest = round(math.sqrt(self.min_pixels)), round(math.sqrt(self.max_pixels))
        scale = max(shortest / short, 1)
        if long * scale > longest:
            scale = longest / long
        sides = [max(1, round(side // 2 * scale / self.step)) * self.step for side in (height, width)]
        excess = max(max(sides) / longest, 1)
        rows, columns = (max(1, math.floor(side / excess / self.step)) for side in sides)
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "glm_image_range", **self._bounds()}


@dataclass(frozen=True)
class KimiBudget(ViewRule):
    """Kimi's rule: shrink an image to a budget of patches, in all and on a side, then pad it with black to windows."""

    patch: int
    merge: int
    max_patches: int
    max_patches_on_side: int

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        patches = max(1, height // self.patch) * max(1, width // self.patch)
        longest = self.max_patches_on_side * self.patch
        scale = min(1, math.sqrt(self.max_patches / patches), longest / max(height, width))
        sides = (min(max(1, int(side * scale)), longest) for side in (height, width))
        spans = (Span.whole(side).padded(side + -side % (self.patch * self.merge)) for side in sides)
        return (View(Geometry(*spans)),)

    def to_dict(self) -> dict[str, Any]:
        budgets = {"max_patches": self.max_patches, "max_patches_on_side": self.max_patches_on_side}
        return {"rule": "kimi_budget", "patch": self.patch, "merge": self.merge, **budgets}
