"""How whole images become transformers' `[N, 3, H, W]`: the padding after the normalise, and the keys beside it.

Images of one size lie in `Batch.pixels` in that shape already, and their plan's kind is `images`. Images of varying
size are packed as patches of one pixel, and their plan's kind is `padded`. Only `to_hf` pads them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from patchline.errors import BadImageError, PatchlineError
from patchline.processors.families import FAMILIES, Family
from patchline.processors.geometry import SizeRule, ViewRule
from patchline.processors.plan import Crops, Grids, Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

# `largest` and `fixed` add zeros below and to the right. `centred` adds zeros on all sides, up to multiples of a step.
# `mirrored` reflects the bottom and right edges up to the next multiples, even where a side is a multiple already.
Padding = Literal["none", "largest", "fixed", "centred", "mirrored"]


@dataclass(frozen=True)
class Stacking:
    """What `to_hf` does to whole images after it has normalised them."""

    padding: Padding = "none"
    size: tuple[int, int] | None = None  # for `fixed`
    step: int = 1  # for `centred` and `mirrored`
    keys: tuple[str, ...] = ()  # what the processor returns beside `pixel_values`
    bgr: bool = False

    def padded(self, height: int, width: int) -> tuple[int, int]:
        """Return the size to which an image is padded when it is alone in its batch."""
        if self.padding == "mirrored":
            return (height // self.step + 1) * self.step, (width // self.step + 1) * self.step
        return self.size or (height + -height % self.step, width + -width % self.step)

    def can_pad(self, height: int, width: int) -> bool:
        rows, columns = self.padded(height, width)
        if self.padding == "mirrored":
            return rows <= 2 * height and columns <= 2 * width
        return rows >= height and columns >= width

    def to_dict(self) -> dict[str, Any]:
        size = self.size and {"height": self.size[0], "width": self.size[1]}
        return {"padding": self.padding, "pad_size": size, "step": self.step, "keys": list(self.keys), "bgr": self.bgr}


@dataclass(frozen=True)
class Paddable:
    """A size rule that also refuses the images which transformers fails to pad."""

    rule: SizeRule
    stacking: Stacking

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        height, width = self.rule(height, width)
        if not self.stacking.can_pad(height, width):
            rows, columns = self.stacking.padded(height, width)
            raise BadImageError(f"refused by the processor: {width} x {height} cannot be padded to {columns} x {rows}")
        return height, width

    def to_dict(self) -> dict[str, Any]:
        return self.rule.to_dict()


def read_stacking(settings: Settings, family: Family) -> Stacking:
    """Read the padding and the channel order, for a class that pads as most do, or not at all."""
    bgr = family.gives_bgr or settings.flag("do_flip_channel_order")
    if not (family.always_pads or settings.flag("do_pad")):
        return Stacking(keys=tuple(key for key in family.keys if key != "pixel_mask"), bgr=bgr)
    if "pad_size" not in family.defaults or settings.values["pad_size"] is None:
        return Stacking("largest", keys=family.keys, bgr=bgr)
    return Stacking("fixed", settings.height_and_width("pad_size"), keys=family.keys, bgr=bgr)


def stacked(
    settings: Settings, rule: SizeRule | ViewRule, crops: Crops, size: tuple[int, int] | None, stacking: Stacking
) -> Sizing:
    """Finish the plan for whole images. `size` is that of every image before the padding, or None if it varies."""
    if size is not None and not stacking.can_pad(*size):
        key = "pad_size" if stacking.size else "size_divisor"
        raise settings.error(key, f"but images of {size[1]} x {size[0]} cannot be padded to that: change it")
    if size is not None and stacking.padded(*size) == size:
        options = Stacking(keys=stacking.keys, bgr=stacking.bgr)
        return Sizing(rule, crops, options=None if options == Stacking() else options, kind="images")
    if size is None and stacking.padding in ("fixed", "mirrored") and not isinstance(rule, ViewRule):
        rule = Paddable(rule, stacking)
    return Sizing(rule, crops, Patches(1), stacking, kind="padded")


def _stacking_of(processor: Processor) -> Stacking:
    return processor.options if isinstance(processor.options, Stacking) else Stacking()


def padded_size(processor: Processor, grids: Grids) -> tuple[int, int]:
    """Return the height and width of a batch's `pixel_values`, for a plan of the kind `images` or `padded`.

    `grids` are the batch's. Raises PatchlineError where the images differ in size and the processor leaves them so.
    """
    if processor.patches is None:
        return processor.geometry(224, 224).canvas
    stacking = _stacking_of(processor)
    if (misfit := next((grid for grid in grids if not stacking.can_pad(*grid)), None)) is not None:
        raise PatchlineError(
            f"{processor.family}ImageProcessor cannot pad an image of {misfit[1]} x {misfit[0]}: "
            "give the view a size that its padding allows"
        )
    sizes = {stacking.padded(*grid) for grid in grids}
    if len(sizes) > 1 and stacking.padding != "largest":
        (height, width), (other_height, other_width) = sorted(sizes)[:2]
        raise PatchlineError(
            f"{processor.family}ImageProcessor leaves images at different sizes, such as {width} x {height} and "
            f"{other_width} x {other_height}, which do not stack: use batches of one image, or give the processor "
            "a size with a height and a width"
        )
    return max((height for height, _ in sizes), default=0), max((width for _, width in sizes), default=0)


def padded_corners(processor: Processor, grids: Grids) -> list[tuple[int, int]]:
    """Return the top and left of each image in `pixel_values`. They are zero unless the padding is centred."""
    if _stacking_of(processor).padding != "centred":
        return [(0, 0)] * len(grids)
    rows, columns = padded_size(processor, grids)
    return [((rows - height) // 2, (columns - width) // 2) for height, width in grids]


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, padded where the plan says so, and the class's other keys."""
    import torch

    from patchline.processors.tensors import input_norm

    norm = input_norm(processor)
    stacking = _stacking_of(processor)
    reports_crops = processor.family in FAMILIES and FAMILIES[processor.family].reports_crops
    keys = (*stacking.keys, "num_crops") if reports_crops else stacking.keys

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Any]:
        values = norm(batch.pixels, dtype)
        if processor.patches is None:
            sizes = [(values.shape[2], values.shape[3])] * len(values)
        else:
            sizes = batch.grids
            values = _unpacked(values, processor, sizes)
        others = {key: _other_input(key, batch, sizes, values) for key in keys}
        return {"pixel_values": values.flip(1) if stacking.bgr else values, **others}

    return to_hf


def _unpacked(packed: "Tensor", processor: Processor, sizes: Grids) -> "Tensor":
    """Lay normalised `[pixels, 3]` out as `[images, 3, height, width]`, with the plan's padding."""
    rows, columns = padded_size(processor, sizes)
    if all(size == (rows, columns) for size in sizes):
        return packed.view(len(sizes), rows, columns, 3).permute(0, 3, 1, 2).contiguous()
    values = packed.new_zeros(len(sizes), 3, rows, columns)
    images = packed.split([height * width for height, width in sizes])
    places = zip(values.permute(0, 2, 3, 1), images, sizes, padded_corners(processor, sizes), strict=True)
    for canvas, image, (height, width), (top, left) in places:
        canvas[top : top + height, left : left + width] = image.view(height, width, 3)
        if _stacking_of(processor).padding == "mirrored":
            canvas[height:] = canvas[2 * height - rows : height].flip(0)
            canvas[:, width:] = canvas[:, 2 * width - columns : width].flip(1)
    return values


def _other_input(key: str, batch: Packed, sizes: Grids, values: "Tensor") -> Any:
    """Make one of the keys beside `pixel_values`. `sizes` are the images' heights and widths without the padding."""
    import torch

    from patchline.processors.tensors import to_device_of

    def on_device(numbers: Any) -> "Tensor":
        return to_device_of(values, np.array(numbers, np.int64))

    match key:
        case "pixel_mask":
            heights, widths = on_device(sizes).T[:, :, None]
            rows = (torch.arange(values.shape[2], device=values.device) < heights).long()
            columns = torch.arange(values.shape[3], device=values.device) < widths
            return rows[:, :, None] * columns[:, None]
        case "image_sizes" | "reshaped_input_sizes":
            return on_device(sizes)
        case "original_sizes":
            return on_device([(height, width) for width, height in batch.sizes])
        case "num_crops":
            return values.new_zeros(len(values), dtype=torch.int64)
        case "task_inputs":  # OneFormer's default, which it gives once however many images there are
            return ["the task is panoptic"]
        case "patch_offsets":  # EoMT has some only where it splits images.
            return []
    raise KeyError(key)
