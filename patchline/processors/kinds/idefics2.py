"""Idefics2: the image, after its four quarters if it is split, at sizes that vary. All are padded to the largest."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import Geometry, SizeRule, View, ViewRule
from patchline.processors.kinds.images import Exactly, Unchanged
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class SideRange:
    """The size rule that shrinks an image to `longest`, and then stretches each side that is below `shortest`."""

    shortest: int
    longest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if max(height, width) > self.longest:
            short = tiling.short_side(height, width, self.longest)
            height, width = (short, self.longest) if width >= height else (self.longest, short)
        return max(height, self.shortest), max(width, self.shortest)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "side_range", "shortest": self.shortest, "longest": self.longest}


@dataclass(frozen=True)
class Quarters(ViewRule):
    """The view rule that resizes each quarter of an image by `each`, and then the whole image."""

    each: SizeRule

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        if min(height, width) < 2:
            raise BadImageError(f"refused by the processor: {width} x {height} is too thin to be split in four")
        rows, columns = (((0, side // 2), (side // 2, side - side // 2)) for side in (height, width))
        parts = [(top, left, down, across) for top, down in rows for left, across in columns]
        return tuple(
            View(Geometry.whole(*self.each(*part[2:])), None, part) for part in (*parts, (0, 0, height, width))
        )

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "quarters", "each": self.each.to_dict()}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_pad")
    rule = _resize(settings) if settings.flag("do_resize") else Unchanged()
    return Sizing(Quarters(rule) if settings.flag("do_image_splitting") else rule, patches=Patches(1))


def _resize(settings: Settings) -> SizeRule:
    size = settings.size("size", square=False)
    if size.keys() == {"shortest_edge", "longest_edge"}:
        return SideRange(size["shortest_edge"], size["longest_edge"])
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but must have shortest_edge and longest_edge, or height and width")
    return Exactly(**size)


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values` and `pixel_attention_mask`, with the views of a sample in a row."""
    import torch

    from patchline.processors.tensors import input_norm, to_device_of

    norm = input_norm(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        is_view = tiling.real_places(tiling.group_sums(np.array(batch.grid_counts), batch.image_counts))
        sizes = np.zeros((*is_view.shape, 2), np.int64)
        sizes[is_view] = batch.grids
        rows, columns = (to_device_of(batch.pixels, tiling.real_places(sizes[..., axis])) for axis in range(2))
        mask = rows[..., None] & columns[..., None, :]
        values = mask.new_zeros(*is_view.shape, 3, *mask.shape[2:], dtype=dtype)
        values.movedim(2, -1).masked_scatter_(mask[..., None], norm(batch.pixels, dtype))
        return {"pixel_values": values, "pixel_attention_mask": mask.long()}

    return to_hf
