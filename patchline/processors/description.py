"""A plan in words, for `patchline info` and for error messages. The words are never stored or compared."""

from collections.abc import Mapping
from typing import Any


def describe_plan(plan: Mapping[str, Any]) -> dict[str, str]:
    """Describe the result of `Processor.to_dict`, which may have come from an output's manifest."""
    crops = [f"centre crop to {crop['width']} x {crop['height']}" for crop in plan["crops"]]
    weight, bias = (", ".join(f"{value:.6g}" for value in plan[key]) for key in ("weight", "bias"))
    return {
        "processor": plan["processor"],
        "size": ", then ".join([_describe_size(plan["size"]), *crops]),
        "resample": plan["resample"],
        "layout": _describe_layout(plan["patches"]),
        "normalise": f"x * [{weight}] + [{bias}]",
    }


def _describe_size(size: Mapping[str, Any]) -> str:
    name = size["rule"].title().replace("_", "")
    arguments = ", ".join(f"{key}={value}" for key, value in size.items() if key != "rule")
    return f"{name}({arguments})"


def _describe_layout(patches: Mapping[str, Any] | None) -> str:
    if patches is None:
        return "whole images, [N, 3, H, W]"
    words = f"{patches['size']} x {patches['size']} patches, {patches['layout'].replace('_', ' ')}"
    if patches["merge"] > 1:
        words += f", in {patches['merge']} x {patches['merge']} windows"
    return words
