"""What patchline knows of a processor class, and the defaults that many classes share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from patchline.processors.geometry import Resample

# Each kind has a file in kinds/. `images`, `padded` and `framed` give whole images, and their settings decide between
# the first two for the plan. The others are named after the family that introduced their patches and keys.
TileKind = Literal[
    "anyres", "aria", "idefics2", "idefics3", "internvl", "lfm2", "llama4", "minicpm",
    "mllama", "pan_and_scan", "perception_lm", "phi4",
]  # fmt: skip
Kind = Literal["images", "padded", "framed", "qwen", "paddle", "cosmos", "naflex", "gemma4", TileKind]


@dataclass(frozen=True)
class Family:
    """One of transformers' processor classes, named without `ImageProcessor`."""

    name: str
    kind: Kind
    model_types: tuple[str, ...]  # config.json values that imply this class where no file names one
    defaults: Mapping[str, Any]  # every setting that is read for this class
    resizes_in_float: bool = False  # It rescales first, so the resize is not rounded to 8 bits.
    reports_crops: bool = False  # Its output has `num_crops`.
    resizes_as_glm: bool = False  # Its pixel range counts every frame, and it enlarges thin images.
    own_filter: Resample | None = None  # what it resizes with where its `resample` says bilinear, or is not read
    resize: str = "standard"  # which of its kind's ways to resize it has
    reads_stored_areas: bool = True  # It prefers its file's top-level `min_pixels` and `max_pixels` to `size`.
    merges_in_model: bool = False  # Its patches come row by row, and the model finds the windows that it merges.
    keys: tuple[str, ...] = ()  # what it returns beside the keys that all of its kind have
    always_pads: bool = False  # It pads a batch without reading `do_pad`.
    gives_bgr: bool = False  # It reverses the channels after the normalise.
    ignores_convert: bool = False  # Its `do_convert_rgb` does not apply to images.
    aliases: tuple[tuple[str, str], ...] = ()  # each older name that it also reads, with the setting's present name


HALF_NORM = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
IMAGENET_NORM = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
OPENAI_NORM = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
CONVERTS = {"do_convert_rgb": True}
BILINEAR, BICUBIC = {"resample": 2}, {"resample": 3}
COMMON = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True} | HALF_NORM | BICUBIC
NO_CROP = {"do_center_crop": False, "crop_size": None}
NO_PAD = {"do_pad": False, "pad_size": None}
RESCALES_ONLY = {"do_rescale": True, "rescale_factor": 1 / 255}


def square(side: int) -> dict[str, Any]:
    return {"size": {"height": side, "width": side}}


def shortest(side: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": side}, "default_to_square": False}
