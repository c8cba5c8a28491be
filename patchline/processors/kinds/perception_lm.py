"""PerceptionLM: a thumbnail, then the image stretched to a large grid of tiles. Nothing is padded."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from patchline.errors import PatchlineError
from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.kinds.images import Exactly
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class LargestTiles(ViewRule):
    """The view rule that takes the grid which enlarges an image most, or else the largest near its aspect ratio."""

    tile: int
    most: int

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        rows, columns = self._grid(height, width)
        return tiling.stretched(self.tile, self.tile), tiling.stretched(rows * self.tile, columns * self.tile)

    def _grid(self, height: int, width: int) -> tiling.Grid:
        by_ratio = _grids_by_ratio(self.most)
        grids = (grid for alike in by_ratio.values() for grid in alike)
        holding = [grid for grid in grids if grid[0] * self.tile >= height and grid[1] * self.tile >= width]
        if holding:
            return max(reversed(holding), key=functools.partial(self._short_side, height, width))
        if width >= height:
            return by_ratio[max(ratio for ratio in by_ratio if ratio <= width / height)][0]
        return by_ratio[min(ratio for ratio in by_ratio if ratio > width / height)][0]

    def _short_side(self, height: int, width: int, grid: tiling.Grid) -> float:
        """Return the image's short side once it is fitted into the grid."""
        scale = min(grid[0] * self.tile / height, grid[1] * self.tile / width)
        if width == height:
            return scale * height
        return math.floor(scale * width / (width / height) if width > height else scale * height * (width / height))

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "largest_tiles", "tile": self.tile, "most": self.most}


@functools.cache
def _grids_by_ratio(most: int) -> dict[float, list[tiling.Grid]]:
    """Group the grids by their aspect ratio, the larger first. This order decides ties."""
    groups: dict[float, list[tiling.Grid]] = {}
    for rows, columns in sorted(tiling.grids_between(1, most), key=math.prod, reverse=True):
        groups.setdefault(columns / rows, []).append((rows, columns))
    return groups


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    tile = settings.count("tile_size")
    has_tiles = settings.values["vision_input_type"] == "thumb+tile"
    rule = LargestTiles(tile, settings.count("max_num_tiles")) if has_tiles else Exactly(tile, tile)
    return Sizing(rule, patches=tiling.tiles_of(tile))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that stacks each image's tiles. As in transformers, the images must have equally many."""
    import torch

    from patchline.processors.tensors import as_tiles, input_norm

    norm = input_norm(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        counts = tiling.tiles_per_image(batch)
        if counts.min() != counts.max():
            raise PatchlineError(
                f"PerceptionLMImageProcessor does not pad, and this batch's images have {counts.min()} to "
                f"{counts.max()} tiles, which do not stack: use batches of one image"
            )
        return {"pixel_values": as_tiles(norm(batch.pixels, dtype)).unflatten(0, (len(counts), -1))}

    return to_hf
