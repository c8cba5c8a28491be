"""InternVL's class GotOcr2 and its variations: the image is stretched to a grid of tiles, and gets a thumbnail."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf, by_sample
from patchline.processors.settings import Settings

Choice = Literal["closest_ratio", "smallest_holding", "covering_area"]

_OVIS, _COHERE, _DOCLING = "Ovis2", "Cohere2Vision", "GraniteDocling"
_DOCLING_TILES_IN_LINE = 16
_ENOUGH_COVERAGE = 0.9


@dataclass(frozen=True)
class StretchedTiles(ViewRule):
    """The view rule that stretches an image to a grid of `least` to `most` tiles. Two or more get a thumbnail."""

    tile: int
    least: int
    most: int
    choice: Choice
    thumbnail_first: bool = False
    most_in_line: int | None = None  # a limit to the rows and to the columns, for `closest_ratio`

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        rows, columns = self._grid(height, width)
        tiles = tiling.stretched(rows * self.tile, columns * self.tile)
        if rows * columns == 1:
            return (tiles,)
        thumbnail = tiling.stretched(self.tile, self.tile)
        return (thumbnail, tiles) if self.thumbnail_first else (tiles, thumbnail)

    def _grid(self, height: int, width: int) -> tiling.Grid:
        if self.choice == "smallest_holding":
            return tiling.smallest_holding(height, width, self.tile, self.most)
        grids = tiling.grids_between(self.least, self.most)
        if self.choice == "closest_ratio":
            allowed = (grid for grid in grids if max(grid) <= (self.most_in_line or self.most))
            return tiling.closest_ratio(height, width, self.tile, allowed)
        # Ovis2 measures each grid with its rows and columns swapped.
        coverage = {grid: _coverage(height, width, self.tile, grid[::-1]) for grid in grids}
        if enough := [grid for grid in grids if coverage[grid] > _ENOUGH_COVERAGE]:
            return min(enough, key=lambda grid: (grid[0] * grid[1], -coverage[grid]))
        return max(grids, key=coverage.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "stretched_tiles",
            "tile": self.tile,
            "least": self.least,
            "most": self.most,
            "choice": self.choice,
            "thumbnail_first": self.thumbnail_first,
            "most_in_line": self.most_in_line,
        }


def _coverage(height: int, width: int, tile: int, grid: tiling.Grid) -> float:
    """Return the share of an image's pixels that remain if each cell of the grid is shrunk to fit a tile."""
    heights, widths = (
        [side // parts] * (parts - 1) + [side // parts + side % parts]
        for side, parts in zip((height, width), grid, strict=True)
    )
    cells = map(sorted, itertools.product(heights, widths))
    return sum(short / long * tile * tile if long > tile else short * long for short, long in cells) / (height * width)


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    tile = tiling.square_side(settings, "size")
    rule = StretchedTiles(tile, 1, 1, "closest_ratio")
    if settings.flag("crop_to_patches"):
        rule = _grid_rule(settings, family, tile)
    return Sizing(rule, patches=tiling.tiles_of(tile))


def _grid_rule(settings: Settings, family: Family, tile: int) -> StretchedTiles:
    least, most = tiling.read_tile_range(settings, "min_patches", "max_patches")
    if family.name == _COHERE:
        return StretchedTiles(tile, 1, most, "smallest_holding")
    if family.name == _OVIS and settings.flag("use_covering_area_grid"):
        return StretchedTiles(tile, 1, most, "covering_area", thumbnail_first=True)
    if family.name != _DOCLING:
        return StretchedTiles(tile, least, most, "closest_ratio", thumbnail_first=family.name == _OVIS)
    if settings.values["dense_max_patches"]:
        raise settings.not_native("dense_max_patches", "which is not implemented: override it with 0 to go without")
    return StretchedTiles(tile, least, most, "closest_ratio", most_in_line=_DOCLING_TILES_IN_LINE)


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives all tiles in a row, with `num_patches` or Ovis2's `grids`.

    GraniteDocling's pads each sample instead, and gives `pixel_attention_mask`, `rows` and `cols`.
    """
    import torch

    from patchline.processors.tensors import as_tiles, input_norm, pad_tiles, to_device_of

    norm = input_norm(processor)

    def in_a_row(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        values = as_tiles(norm(batch.pixels, dtype))
        if processor.family == _OVIS:
            return {"pixel_values": values, "grids": to_device_of(values, tiling.grid_per_image(batch, last=True))}
        return {"pixel_values": values, "num_patches": to_device_of(values, tiling.tiles_per_image(batch))}

    def padded_by_sample(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        is_real = tiling.real_places(tiling.group_sums(tiling.tiles_per_image(batch), batch.image_counts))
        rows, columns = tiling.grid_per_image(batch).T.tolist()
        return {
            "pixel_values": pad_tiles(batch.pixels, is_real, norm, dtype),
            "pixel_attention_mask": to_device_of(batch.pixels, is_real),
            "rows": by_sample(rows, batch.image_counts),
            "cols": by_sample(columns, batch.image_counts),
        }

    return padded_by_sample if processor.family == _DOCLING else in_a_row
