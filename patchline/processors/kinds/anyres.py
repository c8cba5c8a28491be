"""LLaVA-NeXT and LLaVA-OneVision: a thumbnail, then the tiles of the best of a list of canvases. Images are padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.errors import PatchlineError
from patchline.processors import tiling
from patchline.processors.families import Family
from patchline.processors.geometry import Geometry, Span, View, ViewRule
from patchline.processors.plan import Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

_ONEVISION = "LlavaOnevision"


@dataclass(frozen=True)
class AnyRes(ViewRule):
    """The view rule that centres an image on the best of `pinpoints`, after a thumbnail."""

    tile: int
    pinpoints: tiling.Pinpoints
    # Where a canvas is no whole number of tiles, what is left over is enlarged and cropped. Otherwise it is stretched.
    crops_leftovers: bool
    # With a colour, an image that shares its sample becomes one tile, padded with that colour.
    shared_fill: tuple[int, int, int] | None

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        if count > 1 and self.shared_fill is not None:
            side = max(height, width)
            squared = View(tiling.centred(height, width, side, side), fill=self.shared_fill)
            return (tiling.stretched(self.tile, self.tile, squared),)
        thumbnail = tiling.stretched(self.tile, self.tile)
        canvas = View(tiling.on_best_pinpoint(height, width, self.pinpoints))
        if not any(side % self.tile for side in canvas.geometry.canvas):
            return thumbnail, canvas
        parts = tiling.regions(*canvas.geometry.canvas, self.tile, self.tile)
        return thumbnail, *(View(self._filling_a_tile(*part[2:]), canvas, part) for part in parts)

    def _filling_a_tile(self, height: int, width: int) -> Geometry:
        if not self.crops_leftovers:
            return Geometry.whole(self.tile, self.tile)
        sides = (int(self.tile * side / min(height, width)) for side in (height, width))
        return Geometry(*(Span.whole(side).centred(self.tile) for side in sides))

    def to_dict(self) -> dict[str, Any]:
        return {
            "rule": "any_res",
            "tile": self.tile,
            "pinpoints": [list(canvas) for canvas in self.pinpoints],
            "crops_leftovers": self.crops_leftovers,
            "shared_fill": None if self.shared_fill is None else list(self.shared_fill),
        }


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize", "do_pad")
    size = settings.size("size", square=False)
    keeps_ratio = size.keys() == {"shortest_edge"}
    tile = size["shortest_edge"] if keeps_ratio else tiling.square_side(settings, "size")
    crops = settings.flag("do_center_crop")
    # transformers cuts by crop_size even where it does not crop.
    if (crops or settings.values["crop_size"]) and tiling.square_side(settings, "crop_size") != tile:
        raise settings.not_native("crop_size", f"but only one that equals size, which is {tile}, is implemented")
    pinpoints = tiling.read_pinpoints(settings, "image_grid_pinpoints")
    has_leftovers = any(side % tile for canvas in pinpoints for side in canvas)
    if has_leftovers and keeps_ratio and not crops:
        raise settings.error("image_grid_pinpoints", f"but without do_center_crop they must be multiples of {tile}")
    fill = settings.mean_colour() if family.name == _ONEVISION else None
    return Sizing(AnyRes(tile, pinpoints, has_leftovers and keeps_ratio, fill), patches=tiling.tiles_of(tile))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, `image_sizes`, and OneVision's `batch_num_images`."""
    import torch

    from patchline.processors.tensors import input_norm, pad_tiles, to_device_of

    norm = input_norm(processor)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        inputs = {
            "pixel_values": pad_tiles(batch.pixels, tiling.real_places(tiling.tiles_per_image(batch)), norm, dtype),
            "image_sizes": to_device_of(
                batch.pixels, np.array([(height, width) for width, height in batch.sizes], np.int64)
            ),
        }
        if processor.family == _ONEVISION:
            counts = np.array(batch.image_counts, np.int64)
            if (counts.repeat(counts) == 1)[np.equal(batch.grid_counts, 1)].any():
                raise PatchlineError(
                    "LLaVA-OneVision does not tile the images of a sample that has several, so its model cannot "
                    "take them apart from that sample: give each image a sample of its own"
                )
            inputs["batch_num_images"] = to_device_of(batch.pixels, counts[counts > 0])
        return inputs

    return to_hf
