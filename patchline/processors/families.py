"""The processor classes that patchline implements, with the defaults that transformers gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# Each kind has a file in kinds/. All but `images` are named after the family that introduced their patches and keys.
Kind = Literal["images", "qwen", "naflex", "gemma4"]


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


_HALF = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
IMAGENET_NORM = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
OPENAI_NORM = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CONVERTS = {"do_convert_rgb": True}
_BILINEAR, _BICUBIC = {"resample": 2}, {"resample": 3}
_COMMON = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True} | _HALF | _BICUBIC


def _square(side: int) -> dict[str, Any]:
    return {"size": {"height": side, "width": side}}


def _shortest(side: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": side}, "default_to_square": False}


_FIXED = _COMMON | _square(224) | {"default_to_square": True, "do_center_crop": False, "crop_size": None}
_CROPPED = _FIXED | {"do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPED | _CONVERTS | OPENAI_NORM | _shortest(224)
_MOBILENET = _CROPPED | _BILINEAR | _shortest(256)
_EFFICIENTNET = _FIXED | _square(346) | {"crop_size": 289, "include_top": True, "rescale_offset": False}
_SAPIENS = (
    _FIXED | _BILINEAR | IMAGENET_NORM | {"size": {"height": 1024, "width": 768}, "crop_size": 224, "do_pad": False}
)
_MERGED = _COMMON | _CONVERTS | OPENAI_NORM | {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_QWEN = _MERGED | {"size": {"shortest_edge": 3136, "longest_edge": 1003520}, "min_pixels": None, "max_pixels": None}
_GLM = _QWEN | {"size": {"shortest_edge": 12544, "longest_edge": 11760000}}
_SIGLIP = _FIXED | _CONVERTS | {"default_to_square": False}
_GEMMA3 = _COMMON | _CONVERTS | _BILINEAR | _square(224) | {"default_to_square": True}
_GEMMA4 = _COMMON | {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 16}

FAMILIES = {
    family.name: family
    for family in (
        Family("CLIP", "images", ("clip", "clip_vision_model"), _CLIP),
        Family("Siglip", "images", ("siglip", "siglip_vision_model", "paligemma"), _SIGLIP),
        Family("ViT", "images", ("vit", "vit_mae", "vit_msn", "ijepa", "swin", "swinv2"), _FIXED | _BILINEAR),
        Family("DeiT", "images", ("deit",), _CROPPED | _square(256)),
        Family("Bit", "images", ("bit", "dinov2", "dinov2_with_registers"), _CLIP),
        Family("DINOv3ViT", "images", ("dinov3_vit",), _FIXED | _BILINEAR | IMAGENET_NORM, resizes_in_float=True),
        Family(
            "ConvNext",
            "images",
            ("convnext", "convnextv2", "resnet", "regnet", "cvt"),
            _FIXED | _shortest(384) | {"crop_pct": 0.875},
        ),
        Family("MobileNetV1", "images", ("mobilenet_v1",), _MOBILENET),
        Family("MobileNetV2", "images", ("mobilenet_v2",), _MOBILENET),
        Family("EfficientNet", "images", ("efficientnet", "align"), _EFFICIENTNET),
        Family("Gemma3", "images", ("gemma3",), _GEMMA3, reports_crops=True),
        Family("Sapiens2", "images", ("sapiens2",), _SAPIENS),
        Family("Qwen2VL", "qwen", ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), _QWEN),
        Family("Glm4v", "qwen", ("glm4v",), _GLM, resizes_as_glm=True),
        Family("Glm46V", "qwen", ("glm46v",), _GLM, resizes_as_glm=True),
        Family("Siglip2", "naflex", ("siglip2",), _COMMON | _BILINEAR | {"patch_size": 16, "max_num_patches": 256}),
        Family(
            "Gemma4",
            "gemma4",
            ("gemma4", "embedding_gemma2"),
            _GEMMA4 | _CONVERTS | {"pooling_kernel_size": 3, "max_soft_tokens": 280},
        ),
    )
}
