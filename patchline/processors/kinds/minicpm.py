"""MiniCPM-V: a thumbnail and a grid of slices, each near its own aspect ratio, with all their patches side by side."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class Slices(ViewRule):
    """The view rule whose thumbnail and slices each have about the area of a square of `side`."""

    side: int
    step: int  # Every view's sides are multiples of this.
    most: int  # 1 if no image is sliced

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        thumbnail = tiling.stretched(*self._with_the_area(height, width))
        grid = self.grid(height, width)
        if grid is None:
            return (thumbnail,)
        cell = (max(round(side / parts), 1) for side, parts in zip((height, width), grid, strict=True))
        return thumbnail, *tiling.sliced(grid, *self._with_the_area(*cell))

    def grid(self, height: int, width: int) -> tiling.Grid | None:
        """Return the grid of about enough slices that is nearest to the image's aspect ratio, or None for no slices."""
        enough = min(math.ceil(height * width / self.side**2), self.most)
        if enough <= 1:
            return None
        ratio = math.log(width / height)
        grids = tiling.grids_between(max(enough - 1, 2), min(enough + 1, self.most))
        return min(grids, key=lambda grid: (abs(ratio - math.log(grid[1] / grid[0])), -grid[0]))

    def _with_the_area(self, height: int, width: int) -> tuple[int, int]:
        ratio = width / height
        height = int(self.side / math.sqrt(ratio))
        rows, columns = (max(round(side / self.step), 1) for side in (height, int(height * ratio)))
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "slices", "side": self.side, "step": self.step, "most": self.most}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    patch = settings.count("patch_size")
    step = patch * (2 if settings.values["downsample_mode"] == "4x" else 4)
    most = settings.count("max_slice_nums") if settings.flag("slice_mode") else 1
    return Sizing(Slices(settings.count("scale_resolution"), step, most), patches=Patches(patch, channels_first=True))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, `target_sizes`, `grids` and `num_patches_per_image`."""
    import torch

    from patchline.ops import InputNorm
    from patchline.processors.tensors import as_tiles, to_device_of

    assert isinstance(processor.size_rule, Slices)
    norm = InputNorm(*processor.affine)
    grid_of = functools.lru_cache(maxsize=2**16)(processor.size_rule.grid)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        side_by_side = as_tiles(batch.pixels).permute(1, 2, 0, 3).flatten(2)
        return {
            "pixel_values": norm(side_by_side[None], dtype),
            "target_sizes": to_device_of(batch.pixels, np.array(batch.grids, np.int32)),
            "grids": [list(grid_of(height, width) or (0, 0)) for width, height in batch.sizes],
            "num_patches_per_image": list(batch.grid_counts),
        }

    return to_hf
