"""Qwen-VL and GLM-4V: any number of patches for each image, concatenated in the windows that the model merges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.processors.families import Family
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings, overridden

_AREA_KEYS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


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
        if max(height, width) / min(height, width) > 200:
            raise BadImageError("refused by the processor: one side is more than 200 times the other")
        sides = height, width
        area = self.frames * height * width
        rows, columns = (round(side / self.step) for side in sides)
        rounded_area = self.frames * rows * columns * self.step**2
        if rounded_area > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / self.step)) for side in sides)
        elif rounded_area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            rows, columns = (math.ceil(side * grow / self.step) for side in sides)
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "pixel_range",
            "step": self.step,
            "min_pixels": self.min_pixels,
            "max_pixels": self.max_pixels,
            "frames": self.frames,
            "enlarge_thin": self.enlarge_thin,
        }


def apply_overrides(family: Family, values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides so that each wins over every stored spelling of the pixel range."""
    values = values | {"size": values["size"] or family.defaults["size"]}
    # GLM's class reads no top-level min_pixels or max_pixels from its file; Qwen's prefers them to `size`.
    values = _fold_areas(values, {} if family.resizes_as_glm else values)
    return _fold_areas(overridden(values, overrides), overrides)


def _fold_areas(values: dict[str, Any], preferred: Mapping[str, Any]) -> dict[str, Any]:
    """Move every spelling of the pixel range into `size`."""
    size = values["size"]
    if isinstance(size, dict):
        size = {_AREA_KEYS.get(key, key): value for key, value in size.items() if value is not None}
        size |= {edge: preferred[key] for key, edge in _AREA_KEYS.items() if preferred.get(key) is not None}
    return values | {"size": size}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_resize()
    patch = settings.count("patch_size")
    size = settings.size("size")
    if size.keys() != {"shortest_edge", "longest_edge"}:
        raise settings.error("size", "but needs shortest_edge and longest_edge, or min_pixels and max_pixels")
    merge = settings.count("merge_size")
    frames = settings.count("temporal_patch_size")
    rule = PixelRange(
        step=patch * merge,
        min_pixels=size["shortest_edge"],
        max_pixels=size["longest_edge"],
        frames=frames if family.resizes_as_glm else 1,
        enlarge_thin=family.resizes_as_glm,
    )
    return Sizing(rule, patches=Patches(patch, channels_first=True, merge=merge, frames=frames))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, with each patch repeated for its frames, and `image_grid_thw`."""
    import torch

    from patchline.devices import upload
    from patchline.processors.tensors import input_norm

    assert processor.patches is not None
    norm = input_norm(processor)
    frames = processor.patches.frames

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        pixels, grids = batch.pixels, batch.grids
        copies = pixels.view(len(pixels), 3, 1, -1).expand(-1, -1, frames, -1)
        grid_thw = upload(torch.from_numpy(np.array([(1, *grid) for grid in grids], np.int64)), pixels.device)
        return {"pixel_values": norm(copies.reshape(len(pixels), -1), dtype), "image_grid_thw": grid_thw}

    return to_hf
