"""Whole images that are resized and cropped in the centre: CLIP, SigLIP, ViT and most other processors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchline.processors.families import Family
from patchline.processors.geometry import SizeRule
from patchline.processors.plan import Crops, Sizing
from patchline.processors.settings import Settings
from patchline.processors.stacking import Stacking, read_stacking, stacked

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
    """Choose the resize, the centre crops and the padding."""
    rule: SizeRule = Unchanged()
    crops: Crops = ()
    if settings.flag("do_resize"):
        rule, crops = _RESIZES[family.resize](settings)
    # Sapiens 2's `do_pad` is a part of its resize.
    stacking = Stacking() if family.resize == "sapiens" else read_stacking(settings, family)
    return cropped_and_stacked(settings, rule, (*crops, *centre_crop(settings)), stacking)


def centre_crop(settings: Settings) -> Crops:
    return (settings.height_and_width("crop_size"),) if settings.flag("do_center_crop") else ()


def fixed_size(rule: SizeRule, crops: Crops) -> tuple[int, int] | None:
    """Return the size that a resize and its crops give every image, or None if it varies."""
    if crops:
        return crops[-1]
    return (rule.height, rule.width) if isinstance(rule, Exactly) else None


def cropped_and_stacked(settings: Settings, rule: SizeRule, crops: Crops, stacking: Stacking) -> Sizing:
    return stacked(settings, rule, crops, fixed_size(rule, crops), stacking)


def read_size(settings: Settings) -> dict[str, int]:
    """Read `size`, in which a single number means what the class's `default_to_square` says."""
    return settings.size("size", square=settings.flag("default_to_square"))


def standard_rule(settings: Settings, size: dict[str, int]) -> SizeRule:
    """Choose the resize as transformers' base class does, by the keys of `size`."""
    if size.keys() == {"height", "width"}:
        return Exactly(**size)
    if size.keys() in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
        return ShortestEdge(size["shortest_edge"], size.get("longest_edge"))
    if size.keys() == {"max_height", "max_width"}:
        return FitInside(size["max_height"], size["max_width"])
    raise settings.error("size", "but must have height and width, shortest_edge, or max_height and max_width")


def _standard(settings: Settings) -> tuple[SizeRule, Crops]:
    return standard_rule(settings, read_size(settings)), ()


def _sapiens(settings: Settings) -> tuple[SizeRule, Crops]:
    if not settings.flag("do_pad"):
        return _standard(settings)
    size = read_size(settings)
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but do_pad needs a height and a width")
    return FitInside(**size), ((size["height"], size["width"]),)


def _convnext(settings: Settings) -> tuple[SizeRule, Crops]:
    size = read_size(settings)
    if "shortest_edge" not in size:
        raise settings.error("size", "but ConvNext takes only shortest_edge")
    side = size["shortest_edge"]
    if side >= _CONVNEXT_UNCROPPED_SIDE:
        return Exactly(side, side), ()
    return ShortestEdge(_before_crop(settings, side)), ((side, side),)


def _before_crop(settings: Settings, side: int) -> int:
    """Return the length of which `side` is the share `crop_pct`."""
    if not 0 < settings.number("crop_pct") <= side:
        raise settings.error("crop_pct", "but must be a fraction such as 0.875")
    return int(side / settings.number("crop_pct"))


def _poolformer(settings: Settings) -> tuple[SizeRule, Crops]:
    if settings.values["crop_pct"] is None:
        return _standard(settings)
    size = read_size(settings)
    if "shortest_edge" in size:
        return ShortestEdge(_before_crop(settings, size["shortest_edge"])), ()
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but with crop_pct it must have shortest_edge, or height and width")
    height, width = (_before_crop(settings, size[key]) for key in ("height", "width"))
    return ShortestEdge(height) if size["height"] == size["width"] else Exactly(height, width), ()


def _levit(settings: Settings) -> tuple[SizeRule, Crops]:
    size = read_size(settings)
    if "shortest_edge" in size:
        return ShortestEdge(int(256 / 224 * size["shortest_edge"])), ()
    if size.keys() != {"height", "width"}:
        raise settings.error("size", "but must have shortest_edge, or height and width")
    return Exactly(**size), ()


_RESIZES: dict[str, Callable[[Settings], tuple[SizeRule, Crops]]] = {
    "standard": _standard,
    "sapiens": _sapiens,
    "convnext": _convnext,
    "poolformer": _poolformer,
    "levit": _levit,
}
