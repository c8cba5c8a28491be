"""Mllama (Llama 3.2 Vision): each image keeps its aspect ratio in a corner of its grid. Tiles and images are padded."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf, by_sample
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class CornerTiles(ViewRule):
    """The view rule that fits an image into the smallest grid that holds it, and enlarges it up to one tile."""

    tile: int
    most: int

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        canvas = [side * self.tile for side in tiling.smallest_holding(height, width, self.tile, self.most)]
        box_height = min(max(height, self.tile), canvas[0])
        box_width = min(max(width, self.tile), canvas[1])
        down, across = box_height / height, box_width / width
        if across < down:
            box_height = min(math.floor(height * across) or 1, box_height)
        else:
            box_width = min(math.floor(width * down) or 1, box_width)
        return (View(tiling.in_corner(box_height, box_width, *canvas)),)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "corner_tiles", "tile": self.tile, "most": self.most}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    for key in ("do_resize", "do_pad"):
        if not settings.flag(key):
            raise settings.error(key, "which Mllama does not allow: override it with true")
    tile = tiling.square_side(settings, "size")
    return Sizing(CornerTiles(tile, settings.count("max_image_tiles")), patches=tiling.tiles_of(tile))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, `aspect_ratio_ids`, `aspect_ratio_mask` and `num_tiles`."""
    import torch

    from patchline.processors.tensors import input_norm, pad_tiles, to_device_of

    assert isinstance(processor.size_rule, CornerTiles)
    norm = input_norm(processor)
    most = processor.size_rule.most
    id_of_grid = {grid: number for number, grid in enumerate(sorted(tiling.grids_between(1, most)), 1)}

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        tiles = tiling.tiles_per_image(batch)
        is_image = tiling.real_places(np.array(batch.image_counts))
        counts, ids = np.zeros((2, *is_image.shape), np.int64)
        counts[is_image] = tiles
        ids[is_image] = [id_of_grid[grid] for grid in batch.grids]
        mask = tiling.real_places(counts.clip(min=1), most)  # An image that is only padding has one tile marked.
        return {
            "pixel_values": pad_tiles(batch.pixels, tiling.real_places(counts, most), norm, dtype),
            "aspect_ratio_ids": to_device_of(batch.pixels, ids),
            "aspect_ratio_mask": to_device_of(batch.pixels, mask.astype(np.int64)),
            "num_tiles": by_sample(tiles.tolist(), batch.image_counts),
        }

    return to_hf
