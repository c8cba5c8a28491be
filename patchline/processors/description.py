"""A plan in words, for `patchline info` and for error messages. The words are never stored or compared."""

import json
from collections.abc import Mapping
from typing import Any


def describe_plan(plan: Mapping[str, Any]) -> dict[str, str]:
    """Describe the result of `Processor.to_dict`, which may have come from an output's manifest."""
    if plan.get("native") is False:
        return {"processor": plan["processor"], "settings": json.dumps(plan["settings"])}
    crops = [f"centre crop to {crop['width']} x {crop['height']}" for crop in plan["crops"]]
    weight, bias = (", ".join(f"{value:.6g}" for value in plan[key]) for key in ("weight", "bias"))
    options = plan.get("options", {})
    return {
        "processor": plan["processor"],
        "size": ", then ".join([_describe_size(plan["size"]), *crops, *_describe_padding(options)]),
        "resample": plan["resample"],
        "layout": _describe_layout(plan["patches"]) + (", as BGR" if options.get("bgr") else ""),
        "normalise": f"x * [{weight}] + [{bias}]",
        **(_describe_video(plan["video"]) if "video" in plan else {}),
    }


def _describe_video(plan: Mapping[str, Any]) -> dict[str, str]:
    sampling = {key: value for key, value in plan["sampling"].items() if value not in (None, False)}
    words = {f"video {name}": text for name, text in describe_plan(plan).items()}
    return words | {"video frames": _describe_size(sampling) + (", with timestamps" if "timestamps" in plan else "")}


def _describe_size(size: Mapping[str, Any]) -> str:
    name = size["rule"].title().replace("_", "")
    arguments = ", ".join(f"{key}={_describe_value(value)}" for key, value in size.items() if key != "rule")
    return f"{name}({arguments})"


def _describe_value(value: Any) -> str:
    """Describe a rule's parameter, which may be another rule or a size."""
    if isinstance(value, Mapping) and "rule" in value:
        return _describe_size(value)
    if isinstance(value, Mapping) and value.keys() == {"height", "width"}:
        return f"{value['width']} x {value['height']}"
    return str(value)


def _describe_padding(options: Mapping[str, Any]) -> list[str]:
    """Describe the padding that whole images get after the normalise, if they get any."""
    match options.get("padding"):
        case "largest":
            return ["pad to the largest of the batch"]
        case "fixed":
            return [f"pad to {_describe_value(options['pad_size'])}"]
        case "centred":
            return [f"pad all sides to multiples of {options['step']}"]
        case "mirrored":
            return [f"mirror the edges to the next multiples of {options['step']}"]
    return []


def _describe_layout(patches: Mapping[str, Any] | None) -> str:
    if patches is None:
        return "whole images, [N, 3, H, W]"
    if patches["size"] == 1:
        return "whole images of varying size, packed as [pixels, 3]"
    words = f"{patches['size']} x {patches['size']} patches, {patches['layout'].replace('_', ' ')}"
    if patches["merge"] > 1:
        words += f", in {patches['merge']} x {patches['merge']} windows"
    return words
