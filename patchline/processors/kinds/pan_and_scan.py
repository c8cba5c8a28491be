"""Gemma 3's pan-and-scan: the whole image, and then crops along its long side, each resized to the model's input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.families.tiles import PAN_AND_SCAN
from patchline.processors.geometry import View, ViewRule
from patchline.processors.kinds import images
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings, overridden


@dataclass(frozen=True)
class PanAndScan(ViewRule):
    """The view rule that adds up to `max_crops` nearly square crops to an image that is long enough."""

    side: int
    min_crop: int  # An image whose crops would have a shorter side than this gets none.
    max_crops: int
    min_ratio: float

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        whole = tiling.stretched(self.side, self.side)
        short, long = sorted((height, width))
        crops = min(max(min(math.floor(long / short + 0.5), long // self.min_crop), 2), self.max_crops)
        length = math.ceil(long / crops)
        if long / short < self.min_ratio or min(short, length) < self.min_crop:
            return (whole,)
        parts = tiling.regions(height, width, *((height, length) if width >= height else (length, width)))
        return whole, *(whole._replace(region=part) for part in parts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "pan_and_scan",
            "side": self.side,
            "min_crop": self.min_crop,
            "max_crops": self.max_crops,
            "min_ratio": self.min_ratio,
        }


def apply_overrides(family: Family, values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. The released files store the limits as null, and Gemma 3's full processor fills them in."""
    values = overridden(values, overrides)
    return values | {key: limit for key, limit in PAN_AND_SCAN.items() if values[key] is None}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    """Choose the crops. Without `do_pan_and_scan`, the plan is one of whole images."""
    if not settings.flag("do_pan_and_scan"):
        return images.resolve_sizing(settings, family)
    settings.require_flags("do_resize")
    rule = PanAndScan(
        side=tiling.square_side(settings, "size"),
        min_crop=settings.count("pan_and_scan_min_crop_size"),
        max_crops=settings.count("pan_and_scan_max_num_crops"),
        min_ratio=settings.number("pan_and_scan_min_ratio_to_activate"),
    )
    return Sizing(rule, patches=tiling.tiles_of(rule.side))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives every image and its crops in a row, and `num_crops`."""
    import torch

    from patchline.processors.tensors import as_tiles, input_norm, to_device_of

    norm = input_norm(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        values = as_tiles(norm(batch.pixels, dtype))
        return {"pixel_values": values, "num_crops": to_device_of(values, tiling.tiles_per_image(batch) - 1)}

    return to_hf
