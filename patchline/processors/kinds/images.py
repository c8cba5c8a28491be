"""Whole images of one size, as `[N, 3, H, W]`: CLIP, SigLIP, ViT and most other processors."""

from dataclasses import dataclass
from typing import Any

from patchline.processors.families import FAMILIES, Family
from patchline.processors.geometry import SizeRule
from patchline.processors.plan import Crops, Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

_CONVNEXT_UNCROPPED_SIDE = 384  # From this side up, ConvNext resizes to a square and does not crop.


@dataclass(frozen=True)
class Unchanged:
    """The size rule that leaves an image as it is."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return height, width

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "unchanged"}


@dataclass(frozen=True)
class Exactly:
    """The size rule that resizes to one height and width, whatever the aspect ratio."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return self.height, self.width

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "exactly", "height": self.height, "width": self.width}


@dataclass(frozen=True)
class ShortestEdge:
    """The size rule that scales the short side to `shortest`, or to less if the long side would exceed `longest`."""

    shortest: int
    longest: int | None = None

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        edge: float = self.shortest
        if self.longest is not None and long / short * edge > self.longest:
            edge = self.longest * short / long
        if round(edge) != short:
            short, long = round(edge), int(edge * long / short)
        return (long, short) if width < height else (short, long)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "shortest_edge", "shortest": self.shortest, "longest": self.longest}


@dataclass(frozen=True)
class FitInside:
    """The size rule that scales an image to the largest size that fits a box."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.height / height, self.width / width)
        return int(height * scale), int(width * scale)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "fit_inside", "height": self.height, "width": self.width}


@dataclass(frozen=True)
class Cover:
    """The size rule that scales an image to the smallest size that covers a box."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        ratio = min(height / self.height, width / self.width)
        return round(height / ratio), round(width / ratio)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "cover", "height": self.height, "width": self.width}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    """Choose the resize and the centre crops, which together must give every image the same size."""
    rule: SizeRule = Unchanged()
    crops: Crops = ()
    if settings.flag("do_resize"):
        rule, crops = _convnext_resize(settings) if "crop_pct" in family.defaults else _resize(settings)
    if settings.flag("do_center_crop"):
        crop = settings.size("crop_size")
        if crop.keys() != {"height", "width"}:
            raise settings.error("crop_size", "but must have the keys height and width")
        crops += ((crop["height"], crop["width"]),)
    if not crops and not isinstance(rule, Exactly):
        raise settings.error(
            "size" if settings.flag("do_resize") else "do_resize",
            "so images would differ in size and not stack: resize to a height and a width, or set do_center_crop",
        )
    return Sizing(rule, crops)


def _resize(settings: Settings) -> tuple[SizeRule, Crops]:
    size = settings.size("size", square=settings.flag("default_to_square"))
    if size.keys() == {"height", "width"}:
        if settings.flag("do_pad"):
            return FitInside(**size), ((size["height"], size["width"]),)
        return Exactly(**size), ()
    if settings.flag("do_pad"):
        raise settings.error("size", "but do_pad needs a height and a width")
    if size.keys() in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
        return ShortestEdge(size["shortest_edge"], size.get("longest_edge")), ()
    if size.keys() == {"max_height", "max_width"}:
        return FitInside(size["max_height"], size["max_width"]), ()
    raise settings.error("size", "but must have height and width, shortest_edge, or max_height and max_width")


def _convnext_resize(settings: Settings) -> tuple[SizeRule, Crops]:
    size = settings.size("size", square=settings.flag("default_to_square"))
    if size.keys() != {"shortest_edge"}:
        raise settings.error("size", "but ConvNext takes only shortest_edge")
    side = size["shortest_edge"]
    if side >= _CONVNEXT_UNCROPPED_SIDE:
        return Exactly(side, side), ()
    if not 0 < settings.number("crop_pct") <= side:
        raise settings.error("crop_pct", "but must be a fraction such as 0.875")
    return ShortestEdge(int(side / settings.number("crop_pct"))), ((side, side),)


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, and `num_crops` for a class that reports it."""
    import torch

    from patchline.processors.tensors import input_norm

    norm = input_norm(processor)
    reports_crops = processor.family in FAMILIES and FAMILIES[processor.family].reports_crops

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        inputs = {"pixel_values": norm(batch.pixels, dtype)}
        if reports_crops:
            inputs["num_crops"] = batch.pixels.new_zeros(len(batch.grids), dtype=torch.int64)
        return inputs

    return to_hf
