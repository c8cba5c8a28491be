"""Idefics3 and SmolVLM: a resize, a second one to whole tiles, and a thumbnail of that. Each sample is padded."""

import math
from dataclasses import dataclass
from typing import Any

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import SizeRule, View, ViewRule
from patchline.processors.kinds.images import Exactly, Unchanged
from patchline.processors.plan import Packed, Processor, Sizing, ToHf, by_sample
from patchline.processors.settings import Settings

_LARGEST_SIDE = 4096  # transformers shrinks the first resize to this, whatever the settings ask for.


@dataclass(frozen=True)
class EvenLongestEdge:
    """The size rule that scales the long side to `longest`, and rounds the short side up to an even number."""

    longest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        short = tiling.short_side(height, width, self.longest)
        short = max(short + short % 2, 1)
        height, width = (short, self.longest) if width >= height else (self.longest, short)
        if max(height, width) <= _LARGEST_SIDE:
            return height, width
        short = max(tiling.short_side(height, width, _LARGEST_SIDE), 1)
        return (short, _LARGEST_SIDE) if width >= height else (_LARGEST_SIDE, short)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "even_longest_edge", "longest": self.longest}


@dataclass(frozen=True)
class RoundedUpTiles(ViewRule):
    """The view rule that resizes by `first`, and then stretches both sides to the next whole tile."""

    first: SizeRule
    tile: int
    splits: bool  # Without it, each image becomes one tile.

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        size = self.first(height, width)
        resized = None if size == (height, width) else tiling.stretched(*size)
        rows, columns = self._grid(*size)
        canvas = rows * self.tile, columns * self.tile
        whole = resized if size == canvas else tiling.stretched(*canvas, resized)
        if rows * columns == 1:
            return (whole or tiling.stretched(*canvas),)
        return tiling.stretched(*canvas, whole), tiling.stretched(self.tile, self.tile, whole)

    def _grid(self, height: int, width: int) -> tiling.Grid:
        if not self.splits:
            return 1, 1
        along = math.ceil(max(height, width) / self.tile)
        across = math.ceil(tiling.short_side(height, width, along * self.tile) / self.tile)
        return (across, along) if width >= height else (along, across)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "rounded_up_tiles", "first": self.first.to_dict(), "tile": self.tile, "splits": self.splits}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_pad")
    tile = settings.size("max_image_size").get("longest_edge")
    if tile is None:
        raise settings.error("max_image_size", 'but must have longest_edge, such as {"longest_edge": 512}')
    rule = RoundedUpTiles(_first_resize(settings), tile, settings.flag("do_image_splitting"))
    return Sizing(rule, patches=tiling.tiles_of(tile), options=tiling.RowColInfo.of(settings))


def _first_resize(settings: Settings) -> SizeRule:
    if not settings.flag("do_resize"):
        return Unchanged()
    size = settings.size("size")
    if "longest_edge" in size:
        return EvenLongestEdge(size["longest_edge"])
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but must have longest_edge, or height and width")
    return Exactly(**size)


def row_col_info(processor: Processor, batch: Packed) -> dict[str, Any]:
    """Return `rows` and `cols`, with a list for each sample. Both are 0 for an image of one tile."""
    grids = tiling.grid_per_image(batch)
    grids[grids.prod(1) == 1] = 0
    rows, columns = grids.T.tolist()
    return {"rows": by_sample(rows, batch.image_counts), "cols": by_sample(columns, batch.image_counts)}


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values` and `pixel_attention_mask`, with the tiles of a sample in a row."""
    import torch

    from patchline.processors.tensors import input_norm, pad_tiles, to_device_of

    norm = input_norm(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        is_real = tiling.real_places(tiling.group_sums(tiling.tiles_per_image(batch), batch.image_counts))
        values = pad_tiles(batch.pixels, is_real, norm, dtype)
        mask = to_device_of(values, is_real[..., None, None].astype("int64")).expand(-1, -1, *values.shape[-2:])
        requested = row_col_info(processor, batch) if processor.options else {}
        return {"pixel_values": values, "pixel_attention_mask": mask.contiguous(), **requested}

    return to_hf
