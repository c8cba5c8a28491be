"""Phi-4 Multimodal: each image keeps its aspect ratio in a corner of a white grid, and a mask marks its patches.

The thumbnail is resized from the normalised grid, in floats and without antialiasing. So it is no view: `to_hf` makes
it from the tiles.
"""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from patchline.errors import BadImageError
from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_SHORTEST_SIDE = 10
_THUMBNAIL_TOKENS = 16 * 16 + 16 + 1  # with an end for each row and a separator, whatever the size of a tile


@dataclass(frozen=True)
class WhiteTiles(ViewRule):
    """The view rule that fits an image into the grid that holds it, or into at most `most` tiles of a like shape."""

    tile: int
    most: int
    patch: int  # the side of the square that one entry of the mask stands for

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        grid = math.ceil(height / self.tile), math.ceil(width / self.tile)
        if math.prod(grid) > self.most:
            grid = tiling.closest_ratio(height, width, self.tile, tiling.grids_in_set_order(1, self.most))
        canvas_height, canvas_width = (side * self.tile for side in grid)
        down, across = canvas_height / height, canvas_width / width
        size = (int(height * across), canvas_width) if across < down else (canvas_height, int(width * down))
        if min(size) < _SHORTEST_SIDE:
            raise BadImageError(
                f"refused by the processor: resizing {width} x {height} leaves a side under {_SHORTEST_SIDE} pixels"
            )
        return (View(tiling.in_corner(*size, canvas_height, canvas_width), resample="bilinear", fill=(255, 255, 255)),)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "white_tiles", "tile": self.tile, "most": self.most, "patch": self.patch}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    tile, patch = tiling.square_side(settings, "size"), settings.count("patch_size")
    if tile % patch:
        raise settings.not_native("size", f"but only multiples of patch_size, which is {patch}, are implemented")
    if settings.values["resample"] not in (2, 3, "bilinear", "bicubic"):
        raise settings.not_native("resample", "but only 2 (bilinear) and 3 (bicubic) are implemented for Phi-4")
    return Sizing(WhiteTiles(tile, settings.count("dynamic_hd"), patch), patches=tiling.tiles_of(tile))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `image_pixel_values`, `image_sizes`, `image_attention_mask` and `num_img_tokens`."""
    import torch

    from patchline.processors.tensors import input_norm, pad_tiles, to_device_of

    rule = processor.size_rule
    assert isinstance(rule, WhiteTiles)
    norm = input_norm(processor)
    side = rule.tile // rule.patch

    @functools.lru_cache(maxsize=2**16)
    def filled_patches(width: int, height: int) -> list[int]:
        return [math.ceil(span.length / rule.patch) for span in processor.geometry(height, width)]

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        grids = np.array(batch.grids, np.int64)
        filled = np.array([filled_patches(*size) for size in batch.sizes], np.int64)
        is_tile = tiling.real_places(grids.prod(1) + 1)
        is_tile[:, 0] = False
        values = pad_tiles(batch.pixels, is_tile, norm, torch.float32)
        _add_thumbnails(values, grids, processor.resample)
        # The model keeps every second row and column of a tile, and ends each row with a token.
        rows, columns = (filled // side * math.ceil(side / 2) + (filled % side + 1) // 2).T
        return {
            "image_pixel_values": values.to(dtype),
            "image_sizes": to_device_of(values, grids * rule.tile),
            "image_attention_mask": to_device_of(values, _patch_mask(is_tile, grids, filled, side)).float(),
            "num_img_tokens": to_device_of(values, _THUMBNAIL_TOKENS + rows * (columns + 1)),
        }

    return to_hf


def _add_thumbnails(values: "Tensor", grids: np.ndarray, resample: str) -> None:
    """Fill the first tile of each image with its other tiles, joined and shrunk. Images of one grid go together."""
    import torch.nn.functional as F

    from patchline.processors.tensors import to_device_of

    tile = values.shape[-1]
    for rows, columns in np.unique(grids, axis=0).tolist():
        images = to_device_of(values, np.flatnonzero((grids == (rows, columns)).all(1)))
        tiles = values[images, 1 : 1 + rows * columns].unflatten(1, (rows, columns))
        joined = tiles.permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, rows * tile, columns * tile)
        values[images, 0] = F.interpolate(joined, (tile, tile), mode=resample)


def _patch_mask(is_tile: np.ndarray, grids: np.ndarray, filled: np.ndarray, side: int) -> np.ndarray:
    """Return `[images, tiles, side, side]`, which is false only for the patches of a grid that are all white."""
    row, column = np.divmod(np.arange(is_tile.shape[1]) - 1, grids[:, 1:])
    down = tiling.real_places(filled[:, :1] - row * side, side)
    across = tiling.real_places(filled[:, 1:] - column * side, side)
    return (down[..., None] & across[..., None, :]) | ~is_tile[..., None, None]
