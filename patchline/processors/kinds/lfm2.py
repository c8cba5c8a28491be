"""LFM2-VL: a large image becomes tiles and a thumbnail, and each of those is cut into patches and padded."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class TilesIfLarge(ViewRule):
    """The view rule that resizes an image into a range of areas, or tiles it if it is far above that range."""

    patch: int
    step: int  # The sides of an image that is not tiled, and of a thumbnail, are multiples of this.
    min_pixels: int
    max_pixels: int
    tolerance: float  # An image of more than this many times `max_pixels` is tiled.
    tile: int
    least: int
    most: int  # 1 if no image is tiled
    has_thumbnail: bool
    max_patches: int  # the length to which every view is padded

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        whole = tiling.stretched(*self.whole_size(height, width))
        grid = self.grid(height, width)
        tiles = () if grid is None else tiling.sliced(grid, self.tile, self.tile)
        if tiles and (len(tiles) == 1 or not self.has_thumbnail):
            return tiles
        if whole.geometry.area > self.max_patches * self.patch**2:
            raise BadImageError(
                f"refused by the processor: {width} x {height} is so thin that it has more than "
                f"{self.max_patches:,} patches. Crop or pad it first"
            )
        return *tiles, whole

    def grid(self, height: int, width: int) -> tiling.Grid | None:
        """Return the image's grid, or None if it is not tiled."""
        area = math.prod(max(self.patch, round(side / self.step) * self.step) for side in (height, width))
        if self.most == 1 or area <= self.max_pixels * self.tolerance:
            return None
        return tiling.closest_ratio(height, width, self.tile, tiling.grids_in_set_order(self.least, self.most))

    def whole_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of the thumbnail, or of the image if it is not tiled."""
        sides = height, width
        rows, columns = (max(1, round(side / self.step)) for side in sides)
        if rows * columns * self.step**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / self.step)) for side in sides)
        elif rows * columns * self.step**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / self.step) for side in sides)
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "tiles_if_large",
            "patch": self.patch,
            "step": self.step,
            "min_pixels": self.min_pixels,
            "max_pixels": self.max_pixels,
            "tolerance": self.tolerance,
            "tile": self.tile,
            "least": self.least,
            "most": self.most,
            "has_thumbnail": self.has_thumbnail,
            "max_patches": self.max_patches,
        }


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize", "do_pad")
    patch = settings.count("encoder_patch_size")
    step = patch * settings.count("downsample_factor")
    tile = settings.count("tile_size")
    max_pixels = settings.count("max_image_tokens") * step**2
    splits = settings.flag("do_image_splitting")
    least, most = tiling.read_tile_range(settings, "min_tiles", "max_tiles") if splits else (1, 1)
    if most > 1 and tile % patch:
        raise settings.error("tile_size", f"but must be a multiple of encoder_patch_size, which is {patch}")
    rule = TilesIfLarge(
        patch=patch,
        step=step,
        min_pixels=settings.count("min_image_tokens") * step**2,
        max_pixels=max_pixels,
        tolerance=settings.number("max_pixels_tolerance"),
        tile=tile,
        least=least,
        most=most,
        has_thumbnail=settings.flag("use_thumbnail"),
        max_patches=max(max_pixels // patch**2, (tile // patch) ** 2 if splits else 0),
    )
    return Sizing(rule, patches=Patches(patch, limit=rule.max_patches), options=tiling.RowColInfo.of(settings))


@functools.lru_cache(maxsize=2**16)
def _layout(rule: TilesIfLarge, width: int, height: int) -> tuple[int, ...]:
    return *(rule.grid(height, width) or (1, 1)), *rule.whole_size(height, width)


def row_col_info(processor: Processor, batch: Packed) -> dict[str, Any]:
    """Return each image's `image_rows` and `image_cols`, and its thumbnail's height and width as `image_sizes`."""
    from patchline.processors.tensors import to_device_of

    assert isinstance(processor.size_rule, TilesIfLarge)
    table = np.array([_layout(processor.size_rule, *size) for size in batch.sizes], np.int64)
    columns = {"image_rows": table[:, 0], "image_cols": table[:, 1], "image_sizes": table[:, 2:]}
    return {key: to_device_of(batch.pixels, values) for key, values in columns.items()}


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives NaFlex's tensors, with a row for each tile and each thumbnail."""
    import torch

    from patchline.processors.kinds import naflex

    pad = naflex.hf_converter(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        return pad(batch, dtype) | (row_col_info(processor, batch) if processor.options else {})

    return to_hf
