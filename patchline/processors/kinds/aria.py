"""Aria: the image, or each part of it, is fitted into the corner of a tile, and a mask marks its pixels."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import Geometry, View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

_TILE_SIDES = (490, 980)


@dataclass(frozen=True)
class MaskedTiles(ViewRule):
    """The view rule that scales each part's long side to a tile, and stretches its short side to `min_side`."""

    tile: int
    min_side: int
    pinpoints: tiling.Pinpoints  # empty if the image is not split

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        if not self.pinpoints:
            return (View(self._in_a_tile(height, width)),)
        canvas = View(tiling.on_best_pinpoint(height, width, self.pinpoints))
        parts = tiling.regions(*canvas.geometry.canvas, self.tile, self.tile)
        return tuple(View(self._in_a_tile(*part[2:]), canvas, part) for part in parts)

    def _in_a_tile(self, height: int, width: int) -> Geometry:
        short = max(int(min(height, width) * (self.tile / max(height, width))), self.min_side)
        size = (short, self.tile) if width >= height else (self.tile, short)
        return tiling.in_corner(*size, self.tile, self.tile)

    def to_dict(self) -> dict[str, Any]:
        pinpoints = [list(canvas) for canvas in self.pinpoints]
        return {"rule": "masked_tiles", "tile": self.tile, "min_side": self.min_side, "pinpoints": pinpoints}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    tile, min_side = settings.count("max_image_size"), settings.count("min_image_size")
    if tile not in _TILE_SIDES:
        raise settings.error("max_image_size", "but must be 490 or 980")
    if min_side > tile:
        raise settings.not_native("min_image_size", f"but must not be more than max_image_size, which is {tile}")
    pinpoints: tiling.Pinpoints = ()
    if settings.flag("split_image"):
        if settings.values["split_resolutions"] is None:
            settings = replace(settings, values=family.defaults)
        pinpoints = tiling.read_pinpoints(settings, "split_resolutions")
    return Sizing(MaskedTiles(tile, min_side, pinpoints), patches=tiling.tiles_of(tile))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives all tiles in a row, `pixel_mask`, and the most tiles of an image as `num_crops`."""
    import torch

    from patchline.processors.tensors import as_tiles, input_norm, to_device_of

    norm = input_norm(processor)

    @functools.lru_cache(maxsize=2**16)
    def filled(width: int, height: int) -> list[tuple[int, int]]:
        return [(view.geometry.rows.length, view.geometry.columns.length) for view in processor.views(height, width)]

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        values = as_tiles(norm(batch.pixels, dtype))
        sizes = np.array([part for size in batch.sizes for part in filled(*size)])
        rows, columns = to_device_of(values, tiling.real_places(sizes.T, values.shape[-1]))
        return {
            "pixel_values": values,
            "pixel_mask": rows[:, :, None] & columns[:, None, :],
            "num_crops": values.new_full((), max(batch.grid_counts), dtype=torch.int64),
        }

    return to_hf
