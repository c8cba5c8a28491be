"""Whole images whose size follows their aspect ratio: DETR, Mask2Former, SAM, Pixtral, DPT and their like."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchline.processors.families import Family
from patchline.processors.geometry import SizeRule
from patchline.processors.kinds.images import (
    Exactly,
    ShortestEdge,
    Unchanged,
    centre_crop,
    cropped_and_stacked,
    read_size,
    standard_rule,
)
from patchline.processors.kinds.qwen_sizes import PixelRange
from patchline.processors.plan import Crops, Sizing
from patchline.processors.settings import Settings
from patchline.processors.stacking import Stacking, read_stacking

_YOLOS_STEP = 16


@dataclass(frozen=True)
class Multiples:
    """The size rule that rounds the sides of another rule to multiples of `step`."""

    rule: SizeRule
    step: int
    rounds_up: bool

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        slack = self.step - 1 if self.rounds_up else 0
        rows, columns = ((side + slack) // self.step for side in self.rule(height, width))
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "multiples", "of": self.rule.to_dict(), "step": self.step, "rounds_up": self.rounds_up}


@dataclass(frozen=True)
class YolosEdges:
    """`ShortestEdge` as YOLOS has it: a tall image's height is scaled even where its width stays as it is."""

    shortest: int
    longest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if height <= width:
            return ShortestEdge(self.shortest, self.longest)(height, width)
        is_capped = height / width * self.shortest > self.longest
        edge = self.longest * width / height if is_capped else self.shortest
        return int(edge * height / width), round(edge)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "yolos_edges", "shortest": self.shortest, "longest": self.longest}


@dataclass(frozen=True)
class RoundedEdges:
    """ViLT's rule: the short side becomes `shortest` unless the long one would exceed `longest`, and both round."""

    shortest: int
    longest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        long = max(height, width) * (self.shortest / min(height, width))
        sides = (self.shortest, long) if height < width else (long, self.shortest)
        shrink = min(self.longest / max(sides), 1)
        return int(sides[0] * shrink + 0.5), int(sides[1] * shrink + 0.5)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "rounded_edges", "shortest": self.shortest, "longest": self.longest}


@dataclass(frozen=True)
class RoundedShortestEdge:
    """The size rule that scales the short side to `shortest`, and rounds the long side to the nearest pixel."""

    shortest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = self.shortest / min(height, width)
        return round(height * scale), round(width * scale)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "rounded_shortest_edge", "shortest": self.shortest}


@dataclass(frozen=True)
class LongestEdge:
    """SAM's size rule, which scales the long side to `longest` and rounds half a pixel up."""

    longest: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = self.longest / max(height, width)
        return int(height * scale + 0.5), int(width * scale + 0.5)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "longest_edge", "longest": self.longest}


@dataclass(frozen=True)
class ShrinkToFit:
    """The size rule that scales an image down into a box, and leaves one that fits as it is."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        ratio = max(height / self.height, width / self.width, 1)
        return math.floor(height / ratio), math.floor(width / ratio)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "shrink_to_fit", "height": self.height, "width": self.width}


@dataclass(frozen=True)
class NearestScale:
    """DPT's size rule: sides round to multiples of `step`. To keep the aspect ratio, it takes the scale nearer to 1."""

    height: int
    width: int
    step: int
    keeps_aspect: bool

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        down, across = self.height / height, self.width / width
        if self.keeps_aspect:
            down = across = min(down, across, key=lambda scale: abs(1 - scale))
        return round(down * height / self.step) * self.step, round(across * width / self.step) * self.step

    def to_dict(self) -> dict[str, Any]:
        size = {"height": self.height, "width": self.width}
        return {"rule": "nearest_scale", **size, "step": self.step, "keeps_aspect": self.keeps_aspect}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    rule = _RESIZES[family.resize](settings) if settings.flag("do_resize") else Unchanged()
    return cropped_and_stacked(settings, rule, _crops(settings, family), _stacking(settings, family))


def _crops(settings: Settings, family: Family) -> Crops:
    if family.resize == "vilt" and settings.flag("do_center_crop"):  # BridgeTower names its square by one edge.
        side = _edge(settings, settings.size("crop_size"), "shortest_edge", "crop_size")
        return ((side, side),)
    return centre_crop(settings)


def _stacking(settings: Settings, family: Family) -> Stacking:
    if family.resize not in ("dpt", "swin2sr") or not settings.flag("do_pad"):
        return read_stacking(settings, family)
    if settings.values["size_divisor"] is None:
        raise settings.not_native("size_divisor", "but do_pad is on: give it a number, or override do_pad with false")
    return Stacking("centred" if family.resize == "dpt" else "mirrored", step=settings.count("size_divisor"))


def _edge(settings: Settings, size: dict[str, int], edge: str, key: str = "size") -> int:
    if edge not in size:
        raise settings.error(key, f"but must have the key {edge}")
    return size[edge]


def _multiples(rule: SizeRule, step: int, *, rounds_up: bool) -> SizeRule:
    """Round a rule's sides. A size that was the same for every image stays recognisable as such."""
    rounded = Multiples(rule, step, rounds_up)
    if isinstance(rule, Exactly):
        return Exactly(*rounded(rule.height, rule.width))
    return rule if step == 1 else rounded


def _divisor(settings: Settings) -> int:
    """Read a `size_divisor` that null or zero switches off."""
    return settings.count("size_divisor") if settings.values["size_divisor"] else 1


def _detr(settings: Settings) -> SizeRule:
    """Older files give the short side as a number, and the long one as `max_size`."""
    stored = settings.values["size"]
    if stored is None:
        raise settings.not_native("size", "which leaves it to the class: override it with the size that you want")
    size = read_size(settings)
    if isinstance(stored, int) and settings.family and "max_size" in settings.family.defaults:
        size = {"shortest_edge": stored, "longest_edge": settings.count("max_size")}
    if size.keys() == {"shortest_edge"}:
        raise settings.error("size", "but shortest_edge needs longest_edge beside it")
    return standard_rule(settings, size)


def _yolos(settings: Settings) -> SizeRule:
    rule = _detr(settings)
    if isinstance(rule, ShortestEdge) and rule.longest:
        return Multiples(YolosEdges(rule.shortest, rule.longest), _YOLOS_STEP, rounds_up=False)
    return rule


def _maskformer(settings: Settings) -> SizeRule:
    values = settings.values
    # `max_size` changes the default size, but not a stored one that is equal to it.
    is_default = settings.family is not None and values["size"] == settings.family.defaults["size"]
    if is_default and values["max_size"] not in (None, values["size"]["longest_edge"]):
        raise settings.not_native("max_size", "which is an older spelling: give size its longest_edge")
    return _multiples(_detr(settings), _divisor(settings), rounds_up=True)


def _vilt(settings: Settings) -> SizeRule:
    shortest = _edge(settings, read_size(settings), "shortest_edge")
    return _multiples(RoundedEdges(shortest, int(1333 / 800 * shortest)), _divisor(settings), rounds_up=False)


def _textnet(settings: Settings) -> SizeRule:
    rule = ShortestEdge(_edge(settings, read_size(settings), "shortest_edge"))
    return _multiples(rule, settings.count("size_divisor"), rounds_up=True)


def _lcnet(settings: Settings) -> SizeRule:
    if settings.values["resize_short"] is None:
        return standard_rule(settings, read_size(settings))
    return _multiples(RoundedShortestEdge(settings.count("resize_short")), _divisor(settings), rounds_up=True)


def _pixtral(settings: Settings) -> SizeRule:
    size = read_size(settings)
    box = (size["longest_edge"],) * 2 if "longest_edge" in size else settings.height_and_width("size")
    patch, patch_width = settings.height_and_width("patch_size")
    if patch != patch_width:
        raise settings.not_native("patch_size", "but only square patches are implemented")
    return _multiples(ShrinkToFit(*box), patch, rounds_up=True)


def _apertus(settings: Settings) -> SizeRule:
    size = read_size(settings)
    areas = (_edge(settings, size, key) for key in ("min_pixels", "max_pixels"))
    return PixelRange(settings.count("spatial_factor"), next(areas), next(areas))


def _dpt(settings: Settings) -> SizeRule:
    size = read_size(settings)
    height, width = _edge(settings, size, "height"), _edge(settings, size, "width")
    step = settings.count("ensure_multiple_of")
    keeps_aspect = settings.flag("keep_aspect_ratio")
    if not keeps_aspect and height % step == width % step == 0:
        return Exactly(height, width)
    return NearestScale(height, width, step, keeps_aspect)


_RESIZES: dict[str, Callable[[Settings], SizeRule]] = {
    "standard": lambda settings: standard_rule(settings, read_size(settings)),
    "detr": _detr,
    "yolos": _yolos,
    "maskformer": _maskformer,
    "sam": lambda settings: LongestEdge(_edge(settings, read_size(settings), "longest_edge")),
    "vilt": _vilt,
    "textnet": _textnet,
    "lcnet": _lcnet,
    "pixtral": _pixtral,
    "apertus": _apertus,
    "dpt": _dpt,
    "glpn": lambda settings: _multiples(Unchanged(), settings.count("size_divisor"), rounds_up=False),
}
