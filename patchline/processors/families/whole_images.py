"""The classes whose defaults give every image the same size, with one resize and at most a centre crop."""

from patchline.processors.families.family import (
    BICUBIC,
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

_CROPS = {"do_center_crop": True, "crop_size": 224}
_RESIZED = COMMON | square(224) | {"default_to_square": True}  # for the classes that neither crop nor pad
_UNPADDED = _RESIZED | NO_CROP
_FIXED = _UNPADDED | NO_PAD  # all that transformers' base class reads
_CLIP = _FIXED | _CROPS | CONVERTS | OPENAI_NORM | shortest(224)
_MOBILENET = _UNPADDED | _CROPS | BILINEAR | shortest(256)
_EFFICIENTNET = _UNPADDED | square(346) | {"crop_size": 289, "include_top": True, "rescale_offset": False}
_SAPIENS = _UNPADDED | BILINEAR | IMAGENET_NORM | {"size": {"height": 1024, "width": 768}, "crop_size": 224}
_SIGLIP = _FIXED | CONVERTS | {"default_to_square": False}
_CHAMELEON = _CLIP | shortest(512) | {"crop_size": 512, "resample": 1, "rescale_factor": 0.0078}
_CHAMELEON |= {"image_mean": [1.0] * 3, "image_std": [1.0] * 3}
_DEPTH_PRO = _RESIZED | BILINEAR | square(1536)
_OWLVIT = _FIXED | CONVERTS | OPENAI_NORM | square(768) | {"crop_size": 768}
_LEVIT = _FIXED | _CROPS | IMAGENET_NORM | shortest(224)
_MOBILEVIT = RESCALES_ONLY | BICUBIC | shortest(224) | _CROPS | {"do_resize": True, "crop_size": 256}
_SUPERPOINT = RESCALES_ONLY | BILINEAR | {"do_resize": True, "size": {"height": 480, "width": 640}}
_TIPS = _FIXED | BILINEAR | CONVERTS | square(448) | {"do_normalize": False, "image_mean": None, "image_std": None}
_PI0 = _SIGLIP | {"size": {"max_height": 224, "max_width": 224}, "do_pad": True, "pad_size": 224}
_SAM2 = _FIXED | BILINEAR | CONVERTS | IMAGENET_NORM | square(1024)
_SAM3 = _FIXED | BILINEAR | CONVERTS | square(1008)

ROWS = (
    Family("CLIP", "images", ("clip", "clip_vision_model", "aimv2", "altclip", "git", "metaclip_2", "mlcd"), _CLIP),
    Family("Siglip", "images", ("siglip", "siglip_vision_model", "paligemma", "gemma3n"), _SIGLIP),
    Family("ViT", "images", ("vit", "vit_mae", "vit_msn", "ijepa", "swin", "swinv2", "dinat"), _FIXED | BILINEAR),
    Family("DeiT", "images", ("deit",), _FIXED | _CROPS | square(256)),
    Family("Bit", "images", ("bit", "dinov2", "dinov2_with_registers", "focalnet", "hiera", "pixio"), _CLIP),
    Family("DINOv3ViT", "images", ("dinov3_vit",), _UNPADDED | BILINEAR | IMAGENET_NORM, resizes_in_float=True),
    Family(
        "ConvNext",
        "images",
        ("convnext", "convnextv2", "resnet", "regnet", "cvt"),
        _UNPADDED | shortest(384) | {"crop_pct": 0.875},
        resize="convnext",
    ),
    Family("MobileNetV1", "images", ("mobilenet_v1",), _MOBILENET | NO_PAD),
    Family("MobileNetV2", "images", ("mobilenet_v2",), _MOBILENET),
    Family("EfficientNet", "images", ("efficientnet", "align"), _EFFICIENTNET),
    Family("Sapiens2", "images", ("sapiens2",), _SAPIENS | {"do_pad": False}, resize="sapiens"),
    Family("Beit", "images", ("beit", "data2vec-vision"), _UNPADDED | {"crop_size": 224}),
    Family("Blip", "images", ("blip", "blip-2", "instructblip"), _FIXED | CONVERTS | OPENAI_NORM | square(384)),
    Family("Chameleon", "images", ("chameleon",), _CHAMELEON),
    Family("ChineseCLIP", "images", ("chinese_clip",), _CLIP),
    Family("DepthPro", "images", ("depth_pro",), _DEPTH_PRO, own_filter="linear", resizes_in_float=True),
    Family("Flava", "images", ("flava",), _UNPADDED | _CROPS | OPENAI_NORM),
    Family("Levit", "images", ("levit",), _LEVIT, resize="levit"),
    Family("MobileViT", "images", ("mobilevit", "mobilevitv2"), _MOBILEVIT | {"do_flip_channel_order": True}),
    Family("OwlViT", "images", ("owlvit",), _OWLVIT, aliases=(("rescale", "do_rescale"),)),
    Family("PI0", "images", ("pi0", "pi05"), _PI0),
    Family("PoolFormer", "images", ("poolformer",), _LEVIT | {"crop_pct": 0.9}, resize="poolformer"),
    Family("PPChart2Table", "images", ("pp_chart2table",), _FIXED | OPENAI_NORM | square(1024)),
    Family("Pvt", "images", ("pvt", "pvt_v2"), _FIXED | IMAGENET_NORM),
    Family("Sam2", "images", ("sam2", "sam2_video", "edgetam"), _SAM2, keys=("original_sizes",)),
    Family("Sam3", "images", ("sam3", "sam3_tracker", "sam3_video"), _SAM3, keys=("original_sizes",)),
    Family("Segformer", "images", ("segformer", "upernet"), _RESIZED | BILINEAR | IMAGENET_NORM | square(512)),
    Family("SegGpt", "images", ("seggpt",), _RESIZED | CONVERTS | IMAGENET_NORM | square(448), ignores_convert=True),
    Family("SuperPoint", "images", ("superpoint",), _SUPERPOINT | {"default_to_square": False}),
    Family("Tipsv2", "images", ("tipsv2",), _TIPS),
    Family("Tipsv2Dpt", "images", ("tipsv2_dpt",), _TIPS),
)
