"""Whole images that are padded or cropped before the resize or the normalise: LLaVA, OWLv2, Donut and others.

Such padding is a colour among the pixels, so it is part of the image's one view.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchline.processors.families import Family
from patchline.processors.geometry import Geometry, SizeRule, Span, View, ViewRule
from patchline.processors.kinds import images
from patchline.processors.kinds.images import ShortestEdge, Unchanged, read_size, standard_rule
from patchline.processors.plan import Sizing
from patchline.processors.settings import Settings
from patchline.processors.stacking import Stacking, stacked

Colour = tuple[int, int, int]

_CLOCKWISE = 6  # EXIF's orientation for a quarter turn


def _in_square(height: int, width: int, fill: Colour) -> View:
    """The view that resizes to this size, in the centre of the smallest square that holds it."""
    side = max(height, width)
    return View(Geometry(*(Span.whole(n).padded(side, (side - n) // 2) for n in (height, width))), fill=fill)


def _size_dict(size: tuple[int, int] | None) -> dict[str, int] | None:
    return size and {"height": size[0], "width": size[1]}


@dataclass(frozen=True)
class SquareThenResize(ViewRule):
    """LLaVA with `do_pad`: pad to a square, then resize and crop that."""

    rule: SizeRule
    crop: tuple[int, int] | None
    fill: Colour

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        square = _in_square(height, width, self.fill)
        rows, columns = map(Span.whole, self.rule(*square.geometry.canvas))
        if self.crop:
            rows, columns = rows.centred(self.crop[0]), columns.centred(self.crop[1])
        return (View(Geometry(rows, columns), None if height == width else square),)

    def to_dict(self) -> dict[str, Any]:
        resize = {"resize": self.rule.to_dict(), "crop": _size_dict(self.crop)}
        return {"rule": "square_then_resize", **resize, "fill": list(self.fill)}


@dataclass(frozen=True)
class CornerOfSquare(ViewRule):
    """OWLv2: add black below or to the right to make a square, then resize that to `side`."""

    side: int

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        square = View(Geometry(*(Span.whole(length).padded(max(height, width)) for length in (height, width))))
        return (View(Geometry.whole(self.side, self.side), None if height == width else square),)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "corner_of_square", "side": self.side}


@dataclass(frozen=True)
class ResizeThenSquare(ViewRule):
    """Janus: scale the long side to `side`, keep both at `min_side` or more, then pad to a square."""

    side: int | None  # None leaves the size as it is
    min_side: int
    fill: Colour | None  # None leaves the padding out

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        if self.side is not None:
            scale = self.side / max(height, width)
            height, width = (max(round(length * scale), self.min_side) for length in (height, width))
        return (View(Geometry.whole(height, width)) if self.fill is None else _in_square(height, width, self.fill),)

    def to_dict(self) -> dict[str, Any]:
        fill = self.fill and list(self.fill)
        return {"rule": "resize_then_square", "side": self.side, "min_side": self.min_side, "fill": fill}


@dataclass(frozen=True)
class ResizeThenPad(ViewRule):
    """EoMT with `do_pad`: resize, then add black below and to the right, up to at least a height and a width."""

    rule: SizeRule
    height: int
    width: int

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        sides = zip(self.rule(height, width), (self.height, self.width), strict=True)
        return (View(Geometry(*(Span.whole(side).padded(max(side, least)) for side, least in sides))),)

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "resize_then_pad", "resize": self.rule.to_dict(), "height": self.height, "width": self.width}


@dataclass(frozen=True)
class CropThenResize(ViewRule):
    """Perceiver: crop the centre, to the share of the short side that `size` is of `crop`, then resize to `size`."""

    size: tuple[int, int]
    crop: tuple[int, int]
    resizes: bool

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        kept = [int(size / crop * min(height, width)) for size, crop in zip(self.size, self.crop, strict=True)]
        cropped = View(Geometry(Span.whole(height).centred(kept[0]), Span.whole(width).centred(kept[1])))
        return (View(Geometry.whole(*self.size), cropped) if self.resizes else cropped,)

    def to_dict(self) -> dict[str, Any]:
        sizes = {"size": _size_dict(self.size), "crop": _size_dict(self.crop)}
        return {"rule": "crop_then_resize", **sizes, "resizes": self.resizes}


@dataclass(frozen=True)
class Page(ViewRule):
    """Donut: turn the image to lie as the page does, resize it, shrink it again, and centre it on the black page."""

    height: int
    width: int
    turns: bool
    resizes: bool
    shrinks: bool
    pads: bool

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        is_turned = self.turns and (self.height - self.width) * (height - width) < 0
        if is_turned:
            height, width = width, height
        if self.resizes:
            height, width = ShortestEdge(min(self.height, self.width))(height, width)
        view = View(Geometry.whole(height, width), orientation=_CLOCKWISE if is_turned else 1)
        if self.shrinks and (height > self.height or width > self.width):
            view = View(Geometry.whole(*self._shrunk(height, width)), view)
        if self.pads:
            spans = map(_on_page, view.geometry.canvas, (self.height, self.width))
            view = view._replace(geometry=Geometry(*spans))
        return (view,)

    def _shrunk(self, height: int, width: int) -> tuple[int, int]:
        """Only the long side is sure to fit the page afterwards."""
        rows, columns = min(height, self.height), min(width, self.width)
        if height > width:
            columns = int(width * rows / height)
        elif width > height:
            rows = int(height * columns / width)
        return rows, columns

    def to_dict(self) -> dict[str, Any]:
        steps = {"turns": self.turns, "resizes": self.resizes, "shrinks": self.shrinks, "pads": self.pads}
        return {"rule": "page", "height": self.height, "width": self.width, **steps}


def _on_page(length: int, page: int) -> Span:
    """Centre one axis on the page. Unlike a centre crop, this cuts the odd pixel of an excess from the start."""
    before = (page - length) // 2
    return Span(length, max(-before, 0), min(length, page), max(before, 0), page)


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    return _RESIZES[family.resize](settings, family)


def _standard(settings: Settings) -> SizeRule:
    return standard_rule(settings, read_size(settings)) if settings.flag("do_resize") else Unchanged()


def _llava(settings: Settings, family: Family) -> Sizing:
    rule, crops = _standard(settings), images.centre_crop(settings)
    if not settings.flag("do_pad"):
        return images.cropped_and_stacked(settings, rule, crops, Stacking())
    size = images.fixed_size(rule, crops)
    if size is None and isinstance(rule, ShortestEdge) and rule.longest is None:
        size = rule.shortest, rule.shortest
    framed = SquareThenResize(rule, crops[0] if crops else None, settings.mean_colour())
    return stacked(settings, framed, (), size, Stacking())


def _owlv2(settings: Settings, family: Family) -> Sizing:
    """Only squares are native: where the two axes shrink unequally, the class takes each one's blur from both."""
    settings.require_flags("do_resize", "do_pad")
    height, width = settings.height_and_width("size")
    if height != width:
        raise settings.not_native("size", "but only a square is implemented for Owlv2")
    return stacked(settings, CornerOfSquare(height), (), (height, width), Stacking())


def _janus(settings: Settings, family: Family) -> Sizing:
    fill = settings.mean_colour() if settings.flag("do_pad") else None
    if not settings.flag("do_resize"):
        return stacked(settings, ResizeThenSquare(None, 1, fill), (), None, Stacking())
    side, width = settings.height_and_width("size")
    if side != width:
        raise settings.error("size", "but must be a square")
    min_side = settings.count("min_size")
    size = fill and (max(side, min_side), max(side, min_side))
    return stacked(settings, ResizeThenSquare(side, min_side, fill), (), size, Stacking())


def _eomt(settings: Settings, family: Family) -> Sizing:
    rule, stacking = _standard(settings), Stacking(keys=family.keys)
    if not settings.flag("do_pad"):
        return images.cropped_and_stacked(settings, rule, (), stacking)
    size = read_size(settings)
    if "shortest_edge" not in size:
        raise settings.error("size", "but do_pad needs shortest_edge")
    height = size["shortest_edge"]
    return stacked(settings, ResizeThenPad(rule, height, size.get("longest_edge", height)), (), None, stacking)


def _perceiver(settings: Settings, family: Family) -> Sizing:
    if not settings.flag("do_center_crop"):
        return images.cropped_and_stacked(settings, _standard(settings), (), Stacking())
    size, resizes = settings.height_and_width("size"), settings.flag("do_resize")
    rule = CropThenResize(size, settings.height_and_width("crop_size"), resizes)
    return stacked(settings, rule, (), size if resizes else None, Stacking())


def _donut(settings: Settings, family: Family) -> Sizing:
    if settings.values["size"] is None:
        raise settings.not_native("size", "which leaves it to the class: override it with the size that you want")
    size = settings.height_and_width("size")
    if isinstance(settings.values["size"], list | tuple):  # Older files list the width first.
        size = size[1], size[0]
    steps = map(settings.flag, ("do_align_long_axis", "do_resize", "do_thumbnail", "do_pad"))
    rule = Page(*size, *steps)
    return stacked(settings, rule, (), size if rule.pads else None, Stacking())


_RESIZES: dict[str, Callable[[Settings, Family], Sizing]] = {
    "llava": _llava,
    "owlv2": _owlv2,
    "janus": _janus,
    "eomt": _eomt,
    "perceiver": _perceiver,
    "donut": _donut,
}
