"""Read the plans of patchline 0.1.0, which stored them as sentences.

This file describes text that is already on users' disks. It imports nothing from patchline, and does not change when a
class or the wording of `patchline info` does.
"""

import re
from collections.abc import Mapping
from typing import Any

_RULES = {
    "Unchanged": "unchanged",
    "Exactly": "exactly",
    "ShortestEdge": "shortest_edge",
    "FitInside": "fit_inside",
    "PixelRange": "pixel_range",
    "PatchBudget": "patch_budget",
    "TokenBudget": "token_budget",
}
_CONSTANTS = {"None": None, "True": True, "False": False}


def migrate_plan(plan: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a manifest's plan with explicit keys. Raises ValueError or KeyError for text that 0.1.0 did not write."""
    if not isinstance(plan.get("size"), str):
        return plan
    rule, *crops = plan["size"].split(", then ")
    weight, bias = _groups(r"x \* \[(.+)\] \+ \[(.+)\]", plan["normalise"])
    return {
        "processor": plan["processor"],
        "size": _size(rule),
        "crops": [_crop(text) for text in crops],
        "resample": plan["resample"],
        "patches": _patches(plan["layout"]),
        "weight": [float(value) for value in weight.split(", ")],
        "bias": [float(value) for value in bias.split(", ")],
    }


def _size(text: str) -> dict[str, Any]:
    name, arguments = _groups(r"(\w+)\((.*)\)", text)
    size: dict[str, Any] = {"rule": _RULES[name]}
    for key, value in re.findall(r"(\w+)=([^,]+)", arguments):
        size[key] = _CONSTANTS[value] if value in _CONSTANTS else int(value)
    return size


def _crop(text: str) -> dict[str, int]:
    width, height = _groups(r"centre crop to (\d+) x (\d+)", text)
    return {"height": int(height), "width": int(width)}


def _patches(text: str) -> dict[str, Any] | None:
    if text == "whole images, [N, 3, H, W]":
        return None
    size, channels, merge = _groups(r"(\d+) x \1 patches, channels (first|last)(?:, in (\d+) x \3 windows)?", text)
    return {"size": int(size), "layout": f"channels_{channels}", "merge": int(merge or 1)}


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    match = re.fullmatch(pattern, text)
    if match is None:
        raise ValueError(f"{text!r} is not part of a plan")
    return match.groups()
