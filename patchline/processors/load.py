"""From a model's image settings to a `Processor`. What cannot be reproduced is refused by name."""

import os
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors import geometry
from patchline.processors.affine import Affine, resolve_affine
from patchline.processors.families import FAMILIES, Family
from patchline.processors.geometry import SizeRule
from patchline.processors.plan import Patches, Processor, Resample
from patchline.processors.settings import Settings, is_count, read_settings

_SUPPORTED = f"Supported processors: {', '.join(FAMILIES)}"
_RESAMPLE: tuple[Resample, ...] = ("nearest", "lanczos", "bilinear", "bicubic")  # by Pillow's numbers
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_HARMLESS_FLAGS = {"do_convert_rgb", "do_reduce_labels"}  # Images are always RGB here, and there are no label maps.
_OTHER_PIXEL_OPTIONS = {"crop_to_patches", "image_grid_pinpoints", "use_square_size", "input_data_format"}

Crops = tuple[tuple[int, int], ...]


def load_processor(model: str | os.PathLike[str], *, revision: str | None = None, **overrides: Any) -> Processor:
    """The image processor of a Hub model or a local folder. `overrides` are keys of its JSON, such as `max_pixels`."""
    return resolve_processor(ModelFiles(model, revision), overrides)


def resolve_processor(files: ModelFiles, overrides: Mapping[str, Any]) -> Processor:
    settings = read_settings(files, overrides)
    family = _supported_family(settings)
    crops: Crops = ()
    patches = None
    if family.kind == "images":
        rule, crops = _fixed_size(settings, family)
    else:
        rule, patches = _native_size(settings, family)
    affine = _for_rgb(settings, resolve_affine(settings))
    return Processor(
        family.name, family.kind, rule, crops, _resample(settings), family.resizes_in_float, patches, affine
    )


def _supported_family(settings: Settings) -> Family:
    if {"AutoImageProcessor", "AutoFeatureExtractor"} & set(settings.values.get("auto_map") or ()):
        raise PatchlineError(f"{settings.origin}: {settings.class_name} is remote code (auto_map). {_SUPPORTED}")
    if settings.class_name is None:
        raise PatchlineError(
            f"{settings.origin} names no processor class, and config.json implies none: "
            f"override image_processor_type. {_SUPPORTED}"
        )
    if settings.family is None:
        raise PatchlineError(f"{settings.origin}: {settings.class_name} is not implemented. {_SUPPORTED}")
    for key, value in settings.values.items():
        changes_pixels = key in _OTHER_PIXEL_OPTIONS or (key.startswith("do_") and key not in _HARMLESS_FLAGS)
        if changes_pixels and value and key not in settings.family.defaults:
            raise settings.error(
                key,
                f"which is not implemented: override it with false to go without. "
                f"Supported settings: {', '.join(sorted(settings.family.defaults))}",
            )
    if settings.values.get("data_format") not in (None, "channels_first"):
        raise settings.error("data_format", "but only channels_first is implemented")
    return settings.family


def _for_rgb(settings: Settings, affine: Affine) -> Affine:
    if len(affine.weight) not in (1, 3):
        raise settings.error("image_mean", "but images are loaded as RGB: give it and image_std one value or three")
    return Affine(*(values * (3 // len(values)) for values in affine))


def _resample(settings: Settings) -> Resample:
    value = settings.values["resample"]
    for number, name in enumerate(_RESAMPLE):
        if value in (number, name) and not isinstance(value, bool):
            return name
    raise settings.error("resample", "but must be 0 (nearest), 1 (lanczos), 2 (bilinear) or 3 (bicubic)")


def _size(settings: Settings, key: str, *, square: bool = True) -> dict[str, int]:
    """A size in its dict spelling."""
    size = settings.values.get(key)
    if is_count(size):
        size = {"height": size, "width": size} if square else {"shortest_edge": size}
    elif isinstance(size, list | tuple) and len(size) == 2:
        size = {"height": size[0], "width": size[1]}
    if not isinstance(size, dict) or not all(value is None or is_count(value) for value in size.values()):
        raise settings.error(key, 'but must be whole numbers above zero, such as {"height": 224, "width": 224}')
    return {name: int(value) for name, value in size.items() if value is not None}


def _fixed_size(settings: Settings, family: Family) -> tuple[SizeRule, Crops]:
    rule: SizeRule = geometry.Unchanged()
    crops: Crops = ()
    if settings.flag("do_resize"):
        rule, crops = _resize(settings, family)
    if settings.flag("do_center_crop"):
        crop = _size(settings, "crop_size")
        if crop.keys() != {"height", "width"}:
            raise settings.error("crop_size", "but must have the keys height and width")
        crops += ((crop["height"], crop["width"]),)
    if not crops and not isinstance(rule, geometry.Exactly):
        raise settings.error(
            "size" if settings.flag("do_resize") else "do_resize",
            "so images would differ in size and not stack: resize to a height and a width, or set do_center_crop",
        )
    return rule, crops


def _resize(settings: Settings, family: Family) -> tuple[SizeRule, Crops]:
    size = _size(settings, "size", square=settings.flag("default_to_square"))
    if family.name == "ConvNext":
        if size.keys() != {"shortest_edge"}:
            raise settings.error("size", "but ConvNext takes only shortest_edge")
        side = size["shortest_edge"]
        if side >= 384:
            return geometry.Exactly(side, side), ()
        if not 0 < settings.number("crop_pct") <= side:
            raise settings.error("crop_pct", "but must be a fraction such as 0.875")
        return geometry.ShortestEdge(int(side / settings.number("crop_pct"))), ((side, side),)
    if size.keys() == {"height", "width"}:
        if settings.flag("do_pad"):
            return geometry.FitInside(**size), ((size["height"], size["width"]),)
        return geometry.Exactly(**size), ()
    if settings.flag("do_pad"):
        raise settings.error("size", "but do_pad needs a height and a width")
    if size.keys() in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
        return geometry.ShortestEdge(size["shortest_edge"], size.get("longest_edge")), ()
    if size.keys() == {"max_height", "max_width"}:
        return geometry.FitInside(size["max_height"], size["max_width"]), ()
    raise settings.error("size", "but must have height and width, shortest_edge, or max_height and max_width")


def _native_size(settings: Settings, family: Family) -> tuple[SizeRule, Patches]:
    if not settings.flag("do_resize"):
        raise settings.error("do_resize", f"which is not implemented for {family.name}: override it with true")
    patch = settings.count("patch_size")
    if family.kind == "naflex":
        limit = settings.count("max_num_patches")
        return geometry.PatchBudget(patch, limit), Patches(patch, limit=limit)
    if family.kind == "gemma4":
        if settings.values["max_soft_tokens"] not in _TOKEN_BUDGETS:
            raise settings.error("max_soft_tokens", f"but must be one of {', '.join(map(str, _TOKEN_BUDGETS))}")
        tokens, pool = settings.count("max_soft_tokens"), settings.count("pooling_kernel_size")
        return geometry.TokenBudget(patch * pool, tokens), Patches(patch, pool=pool, limit=tokens * pool**2)

    size = _size(settings, "size")
    if size.keys() != {"shortest_edge", "longest_edge"}:
        raise settings.error("size", "but needs shortest_edge and longest_edge, or min_pixels and max_pixels")
    merge, frames = settings.count("merge_size"), settings.count("temporal_patch_size")
    glm = family.name != "Qwen2VL"
    rule = geometry.PixelRange(patch * merge, size["shortest_edge"], size["longest_edge"], frames if glm else 1, glm)
    return rule, Patches(patch, channels_first=True, merge=merge, frames=frames)
