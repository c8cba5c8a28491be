"""The classes of whole images that pad them, or give them a size that follows their aspect ratio."""

from typing import Any

from patchline.processors.families.family import (
    BILINEAR,
    COMMON,
    CONVERTS,
    IMAGENET_NORM,
    NO_CROP,
    NO_PAD,
    OPENAI_NORM,
    RESCALES_ONLY,
    Family,
    shortest,
    square,
)

_SQUARE = {"default_to_square": True}
_PADS = {"do_pad": True}
_IMAGENET = COMMON | BILINEAR | IMAGENET_NORM
_EDGES = _IMAGENET | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "default_to_square": False}
_DETR = _EDGES | NO_PAD | _PADS | {"max_size": 1333}
_RT_DETR = _EDGES | NO_PAD | square(640) | {"do_normalize": False}
_MASKFORMER = _EDGES | {"max_size": None, "size_divisor": 32, "pad_size": None}
_SAM = _IMAGENET | CONVERTS | _SQUARE | _PADS | {"size": {"longest_edge": 1024}, "pad_size": 1024}
_VILT = COMMON | _PADS | shortest(384) | {"size_divisor": 32}
_BRIDGETOWER = _VILT | OPENAI_NORM | shortest(288) | {"do_center_crop": True, "crop_size": {"shortest_edge": 288}}
_TEXTNET = _IMAGENET | CONVERTS | NO_CROP | shortest(640) | {"crop_size": 224, "size_divisor": 32}
_LCNET_NORM = {"image_mean": [0.406, 0.456, 0.485], "image_std": [0.225, 0.224, 0.229]}
_LCNET = COMMON | BILINEAR | _LCNET_NORM | _SQUARE | square(256) | {"do_center_crop": True, "crop_size": 224}
_PIXTRAL = COMMON | CONVERTS | OPENAI_NORM | _SQUARE | _PADS | {"size": {"longest_edge": 1024}, "patch_size": 16}
_APERTUS = COMMON | CONVERTS | _PADS | {"size": {"min_pixels": 128**2, "max_pixels": 1400**2}, "spatial_factor": 16}
_DEPTH = COMMON | _SQUARE | square(384) | {"keep_aspect_ratio": False, "ensure_multiple_of": 1}
_DEPTH |= {"do_pad": False, "size_divisor": None}
_CHM = _DEPTH | NO_CROP | _PADS | {"do_resize": False, "keep_aspect_ratio": True}
_CHM |= {"image_mean": [0.42, 0.411, 0.296], "image_std": [0.213, 0.156, 0.143]}
_CHM |= {"ensure_multiple_of": 16, "size_divisor": 16}
_GLPN = COMMON | BILINEAR | {"do_normalize": False, "image_mean": None, "image_std": None, "size_divisor": 32}

_LLAVA = COMMON | CONVERTS | OPENAI_NORM | shortest(224) | {"do_center_crop": True, "crop_size": 224, "do_pad": False}
_JANUS = COMMON | OPENAI_NORM | _PADS | square(384) | {"min_size": 14}
_EOMT = _EDGES | {"size": {"shortest_edge": 640, "longest_edge": 640}, "do_pad": False}
_PERCEIVER = COMMON | IMAGENET_NORM | _SQUARE | square(224) | {"do_center_crop": True, "crop_size": 256}
_DONUT = COMMON | BILINEAR | _PADS | {"size": {"height": 2560, "width": 1920}}
_DONUT |= {"do_thumbnail": True, "do_align_long_axis": False}
_OWLV2 = COMMON | CONVERTS | OPENAI_NORM | _PADS | square(960)
del _OWLV2["resample"]

_MASK = ("pixel_mask",)


def _detr(name: str, *model_types: str, resize: str = "detr", **traits: Any) -> Family:
    aliases = (("pad_and_return_pixel_mask", "do_pad"),)
    return Family(name, "padded", model_types, _DETR, resize=resize, keys=_MASK, aliases=aliases, **traits)


ROWS = (
    _detr("Detr", "detr", "omdet-turbo", "table-transformer"),
    _detr("ConditionalDetr", "conditional_detr"),
    _detr("DeformableDetr", "deformable_detr", "lw_detr"),
    _detr("GroundingDino", "grounding-dino", "mm-grounding-dino"),
    _detr("Yolos", "yolos", resize="yolos"),
    _detr("RfDetr", "rf_detr", own_filter="linear", resizes_in_float=True),
    Family("RTDetr", "padded", ("rt_detr", "deimv2"), _RT_DETR, resize="detr", keys=_MASK),
    Family("MaskFormer", "padded", ("maskformer",), _MASKFORMER, resize="maskformer", keys=_MASK, always_pads=True),
    Family("Mask2Former", "padded", ("mask2former",), _MASKFORMER, resize="maskformer", keys=_MASK, always_pads=True),
    Family("OneFormer", "padded", ("oneformer",), _EDGES | CONVERTS, keys=(*_MASK, "task_inputs"), always_pads=True),
    Family("Sam", "padded", ("sam", "sam_hq"), _SAM, resize="sam", keys=("original_sizes", "reshaped_input_sizes")),
    Family("Vilt", "padded", ("vilt",), _VILT, resize="vilt", keys=_MASK),
    Family("BridgeTower", "padded", ("bridgetower",), _BRIDGETOWER, resize="vilt", keys=_MASK),
    Family("TextNet", "padded", ("textnet",), _TEXTNET, resize="textnet"),
    Family(
        "PPLCNet",
        "padded",
        ("pp_lcnet",),
        _LCNET | {"resize_short": 256, "size_divisor": 1},
        resize="lcnet",
        gives_bgr=True,
    ),
    Family(
        "Pixtral", "padded", ("pixtral", "mistral3", "lighton_ocr"), _PIXTRAL, resize="pixtral", keys=("image_sizes",)
    ),
    Family("Apertus1p5", "padded", ("apertus1p5",), _APERTUS, resize="apertus", keys=("image_sizes",)),
    Family("DPT", "padded", ("dpt", "depth_anything"), _DEPTH | NO_CROP, resize="dpt"),
    Family("CHMv2", "padded", ("chmv2",), _CHM, resize="dpt"),
    Family("PromptDepthAnything", "padded", ("prompt_depth_anything",), _DEPTH, resize="dpt", ignores_convert=True),
    Family("GLPN", "padded", ("glpn",), _GLPN, resize="glpn"),
    Family(
        "Swin2SR",
        "padded",
        ("swin2sr",),
        RESCALES_ONLY | _PADS | {"size_divisor": 8},
        resize="swin2sr",
        aliases=(("pad_size", "size_divisor"),),
    ),
    Family("Llava", "framed", ("llava",), _LLAVA, resize="llava"),
    Family("Janus", "framed", ("janus",), _JANUS, resize="janus"),
    Family("DeepseekVL", "framed", ("deepseek_vl",), _JANUS, resize="janus"),
    Family("Eomt", "framed", ("eomt", "eomt_dinov3"), _EOMT, resize="eomt", keys=("patch_offsets",)),
    Family("Perceiver", "framed", ("perceiver",), _PERCEIVER, resize="perceiver"),
    Family(
        "Owlv2",
        "framed",
        ("owlv2",),
        _OWLV2,
        resize="owlv2",
        own_filter="gaussian",
        resizes_in_float=True,
        aliases=(("rescale", "do_rescale"),),
    ),
    Family("Donut", "framed", ("donut-swin",), _DONUT, resize="donut"),
)
