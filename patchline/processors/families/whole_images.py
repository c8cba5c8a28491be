"""The classes that give every image the same size."""

from patchline.processors.families.family import (
    BILINEAR,
    COMMON,
    CONVERTS,
    IMAGENET_NORM,
    OPENAI_NORM,
    Family,
    shortest,
    square,
)

_FIXED = COMMON | square(224) | {"default_to_square": True, "do_center_crop": False, "crop_size": None}
_CROPPED = _FIXED | {"do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPED | CONVERTS | OPENAI_NORM | shortest(224)
_MOBILENET = _CROPPED | BILINEAR | shortest(256)
_EFFICIENTNET = _FIXED | square(346) | {"crop_size": 289, "include_top": True, "rescale_offset": False}
_SAPIENS = (
    _FIXED | BILINEAR | IMAGENET_NORM | {"size": {"height": 1024, "width": 768}, "crop_size": 224, "do_pad": False}
)
_SIGLIP = _FIXED | CONVERTS | {"default_to_square": False}

ROWS = (
    Family("CLIP", "images", ("clip", "clip_vision_model"), _CLIP),
    Family("Siglip", "images", ("siglip", "siglip_vision_model", "paligemma"), _SIGLIP),
    Family("ViT", "images", ("vit", "vit_mae", "vit_msn", "ijepa", "swin", "swinv2"), _FIXED | BILINEAR),
    Family("DeiT", "images", ("deit",), _CROPPED | square(256)),
    Family("Bit", "images", ("bit", "dinov2", "dinov2_with_registers"), _CLIP),
    Family("DINOv3ViT", "images", ("dinov3_vit",), _FIXED | BILINEAR | IMAGENET_NORM, resizes_in_float=True),
    Family(
        "ConvNext",
        "images",
        ("convnext", "convnextv2", "resnet", "regnet", "cvt"),
        _FIXED | shortest(384) | {"crop_pct": 0.875},
    ),
    Family("MobileNetV1", "images", ("mobilenet_v1",), _MOBILENET),
    Family("MobileNetV2", "images", ("mobilenet_v2",), _MOBILENET),
    Family("EfficientNet", "images", ("efficientnet", "align"), _EFFICIENTNET),
    Family("Sapiens2", "images", ("sapiens2",), _SAPIENS),
)
