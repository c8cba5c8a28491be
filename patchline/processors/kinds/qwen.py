"""Qwen-VL, GLM-4V and their like: any number of patches for each image, concatenated, and a table of their grids.

Three kinds share this file. They differ in the layout of a patch: `qwen` has it flat with its channels first, `cosmos`
flat with its channels last, and `paddle` as a small `[3, side, side]` image.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from patchline.processors.families import FAMILIES, Family
from patchline.processors.geometry import SizeRule, ViewRule
from patchline.processors.kinds.qwen_sizes import GlmImageRange, KimiBudget, OvisRange, PaddleRange, PixelRange
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings, overridden

_AREA_KEYS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_RANGES: dict[str, Callable[[int, int, int], SizeRule]] = {
    "standard": PixelRange,
    "paddle": PaddleRange,
    "ovis": OvisRange,
    "glm_image": GlmImageRange,
}


def apply_overrides(family: Family, values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides so that each wins over every stored spelling of the pixel range."""
    values = values | {"size": values["size"] or family.defaults["size"]}
    # GLM's class reads no top-level min_pixels or max_pixels from its file; Qwen's prefers them to `size`.
    reads_areas = family.reads_stored_areas and not family.resizes_as_glm and "min_pixels" in family.defaults
    values = _fold_areas(values, values if reads_areas else {})
    return _fold_areas(overridden(values, overrides), overrides)


def _fold_areas(values: dict[str, Any], preferred: Mapping[str, Any]) -> dict[str, Any]:
    """Move every spelling of the pixel range into `size`."""
    size = values["size"]
    if isinstance(size, dict):
        size = {_AREA_KEYS.get(key, key): value for key, value in size.items() if value is not None}
        size |= {edge: preferred[key] for key, edge in _AREA_KEYS.items() if preferred.get(key) is not None}
    return values | {"size": size}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    patch = settings.count("patch_size")
    merge = settings.count("merge_size")
    frames = settings.count("temporal_patch_size") if "temporal_patch_size" in family.defaults else 1
    if frames > 1 and family.kind != "qwen":
        raise settings.not_native("temporal_patch_size", f"but only 1 is implemented for {family.name}")
    window, pool = (1, merge) if family.merges_in_model else (merge, 1)
    patches = Patches(patch, channels_first=family.kind != "cosmos", merge=window, frames=frames, pool=pool)
    return Sizing(_rule(settings, family, patch, merge, frames), patches=patches)


def _rule(settings: Settings, family: Family, patch: int, merge: int, frames: int) -> SizeRule | ViewRule:
    size = settings.size("size")
    if family.resize == "kimi":
        if size.keys() != {"max_height", "max_width"} or size["max_height"] != size["max_width"]:
            raise settings.error("size", "but needs max_height and max_width, and they must be equal")
        return KimiBudget(patch, merge, settings.count("max_patches"), size["max_height"])
    if size.keys() != {"shortest_edge", "longest_edge"}:
        refusal = settings.not_native if isinstance(settings.values["size"], list) else settings.error
        raise refusal("size", "but needs shortest_edge and longest_edge, or min_pixels and max_pixels")
    expansion = settings.count("patch_expand_factor") if "patch_expand_factor" in family.defaults else 1
    bounds = patch * merge * expansion, size["shortest_edge"], size["longest_edge"]
    if family.resizes_as_glm:
        return PixelRange(*bounds, frames, enlarge_thin=True)
    return _RANGES[family.resize](*bounds)


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives `pixel_values`, with each patch repeated for its frames, and `image_grid_thw`."""
    import torch

    from patchline.processors.tensors import input_norm, to_device_of

    assert processor.patches is not None
    norm = input_norm(processor)
    frames = processor.patches.frames
    side, merge = processor.patches.size, processor.patches.merge
    shape = (-1, 3, side, side) if processor.kind == "paddle" else (-1, frames * processor.patches.width)
    reports_merges = "image_merge_sizes" in FAMILIES[processor.family].keys

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        pixels, grids = batch.pixels, batch.grids
        copies = pixels.view(len(pixels), 3, 1, -1).expand(-1, -1, frames, -1)
        grid_thw = to_device_of(pixels, np.array([(1, *grid) for grid in grids], np.int64))
        inputs = {"pixel_values": norm(copies.reshape(len(pixels), -1), dtype).view(shape), "image_grid_thw": grid_thw}
        if reports_merges:
            inputs["image_merge_sizes"] = grid_thw.new_full((len(grids),), merge)
        return inputs

    return to_hf
