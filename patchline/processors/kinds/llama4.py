"""Llama 4: each image keeps its aspect ratio in a corner of its grid, and gets a thumbnail. Pixels are bfloat16."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class CornerTilesWithThumbnail(ViewRule):
    """The view rule that fits an image into a grid's corner. Two or more tiles get a thumbnail."""

    tile: int
    most: int
    enlarges: bool  # whether the image fills the largest grid. Otherwise it is enlarged only up to one tile.

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        grid = tiling.smallest_holding(height, width, self.tile, self.most, dtype=np.float32, enlarges=self.enlarges)
        canvas_height, canvas_width = (side * self.tile for side in grid)
        box_height, down = self._box(height, canvas_height)
        box_width, across = self._box(width, canvas_width)
        precision = np.float32 if np.float32 in (type(down), type(across)) else np.float64
        if precision(across) < precision(down):
            box_height = min(math.floor(type(across)(height) * across) or 1, box_height)
        else:
            box_width = min(math.floor(type(down)(width) * down) or 1, box_width)
        tiles = View(tiling.in_corner(box_height, box_width, canvas_height, canvas_width))
        return (tiles,) if grid == (1, 1) else (tiles, tiling.stretched(self.tile, self.tile))

    def _box(self, side: int, canvas: int) -> tuple[int, np.floating]:
        """Return the room that one side has, and the scale that fills it.

        In transformers the canvas is a tensor, so a scale that comes from it has only float32's precision.
        """
        wanted = max(side, self.tile)
        if self.enlarges or canvas < wanted:
            return canvas, np.float32(canvas) / np.float32(side)
        return wanted, np.float64(wanted / side)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "corner_tiles_thumbnail", "tile": self.tile, "most": self.most, "enlarges": self.enlarges}


@dataclass(frozen=True)
class RoundedNorm:
    """A rescale and a normalise whose every step is rounded to bfloat16, so that they do not fold into an affine."""

    factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"bfloat16_factor": self.factor, "bfloat16_mean": list(self.mean), "bfloat16_std": list(self.std)}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize", "do_rescale", "do_normalize")
    tile = tiling.square_side(settings, "size")
    rule = CornerTilesWithThumbnail(tile, settings.count("max_patches"), settings.flag("resize_to_max_canvas"))
    norm = RoundedNorm(settings.number("rescale_factor"), settings.rgb("image_mean"), settings.rgb("image_std"))
    return Sizing(rule, patches=tiling.tiles_of(tile), options=norm)


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives all tiles in a row, and each image's grid as `aspect_ratios`."""
    import torch

    from patchline.devices import upload
    from patchline.processors.tensors import as_tiles, to_device_of

    norm = processor.options
    assert isinstance(norm, RoundedNorm)
    mean, std = (torch.tensor(values, dtype=torch.bfloat16, device="cpu") for values in (norm.mean, norm.std))

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        values = as_tiles(batch.pixels).bfloat16().mul_(norm.factor)
        values.sub_(upload(mean, values.device)[:, None, None])
        values.div_(upload(std, values.device)[:, None, None])
        if dtype != torch.float32:  # That is the default, which must give what transformers gives.
            values = values.to(dtype)
        return {"pixel_values": values, "aspect_ratios": to_device_of(values, tiling.grid_per_image(batch))}

    return to_hf
