"""The classes that cut an image into tiles, most of them with a thumbnail."""

from patchline.processors.families.family import BILINEAR, COMMON, CONVERTS, OPENAI_NORM, Family, shortest, square

_RGB = COMMON | CONVERTS
_IDEFICS3 = _RGB | {
    "resample": 1,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "do_pad": True,
    "return_row_col_info": False,
}
_LLAVA = _RGB | OPENAI_NORM | {"do_pad": True, "default_to_square": False}
_LLAVA_NEXT = (
    _LLAVA
    | shortest(224)
    | {
        "do_center_crop": True,
        "crop_size": 224,
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
    }
)
_ONEVISION = (
    _LLAVA
    | square(384)
    | {
        "do_center_crop": None,
        "crop_size": None,
        "image_grid_pinpoints": [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)],
    }
)
_GOT_OCR2 = _RGB | OPENAI_NORM | square(384) | {"crop_to_patches": False, "min_patches": 1, "max_patches": 12}
_COHERE = _GOT_OCR2 | square(512) | {"crop_to_patches": True}
_LLAMA4 = _RGB | BILINEAR | square(336) | {"max_patches": 16, "resize_to_max_canvas": False}
_LFM2 = (
    COMMON
    | BILINEAR
    | {
        "do_image_splitting": True,
        "do_pad": True,
        "downsample_factor": 2,
        "encoder_patch_size": 16,
        "min_image_tokens": 64,
        "max_image_tokens": 256,
        "max_pixels_tolerance": 2.0,
        "tile_size": 512,
        "min_tiles": 2,
        "max_tiles": 10,
        "use_thumbnail": True,
        "return_row_col_info": False,
    }
)
# These limits are those of Gemma 3's full processor. Its image processor has none of its own.
PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_GEMMA3 = _RGB | BILINEAR | square(224) | PAN_AND_SCAN | {"default_to_square": True, "do_pan_and_scan": False}
_MINICPM = _RGB | {
    "slice_mode": True,
    "max_slice_nums": 9,
    "scale_resolution": 448,
    "patch_size": 14,
    "downsample_mode": "16x",
}
_ARIA_GRIDS = (
    *((1, columns) for columns in range(2, 9)),
    *((2, 4), (2, 3), (2, 2), (2, 1), (3, 1), (3, 2), (4, 1), (4, 2)),
    *((rows, 1) for rows in range(5, 9)),
)
_ARIA = _RGB | {
    "max_image_size": 980,
    "min_image_size": 336,
    "split_image": False,
    "split_resolutions": [[490 * rows, 490 * columns] for rows, columns in _ARIA_GRIDS],
}
_IDEFICS2 = (
    _RGB | BILINEAR | {"size": {"shortest_edge": 378, "longest_edge": 980}, "do_image_splitting": False, "do_pad": True}
)
_PERCEPTION = _RGB | {"vision_input_type": "thumb+tile", "tile_size": 448, "max_num_tiles": 36}

ROWS = (
    Family("LlavaNext", "anyres", ("llava_next", "llava_next_video", "granite4_vision"), _LLAVA_NEXT),
    Family("LlavaOnevision", "anyres", ("llava_onevision",), _ONEVISION),
    Family("GotOcr2", "internvl", ("got_ocr2", "internvl", "aya_vision", "qianfan_ocr"), _GOT_OCR2),
    Family("Cohere2Vision", "internvl", ("cohere2_vision",), _COHERE),
    Family("Ovis2", "internvl", ("ovis2",), _GOT_OCR2 | {"use_covering_area_grid": True}),
    Family("GraniteDocling", "internvl", ("granite_docling",), _COHERE | {"max_patches": 32, "dense_max_patches": 0}),
    Family("Mllama", "mllama", ("mllama",), _RGB | BILINEAR | square(224) | {"do_pad": True, "max_image_tiles": 4}),
    Family("Llama4", "llama4", ("llama4",), _LLAMA4),
    Family("Lfm2Vl", "lfm2", ("lfm2_vl",), _LFM2),
    Family("Gemma3", "pan_and_scan", ("gemma3",), _GEMMA3, reports_crops=True),
    Family("MiniCPMV4_6", "minicpm", ("minicpmv4_6", "minicpmv4_7"), _MINICPM),
    Family("Aria", "aria", ("aria",), _ARIA),
    Family("PerceptionLM", "perception_lm", ("perception_lm",), _PERCEPTION),
    Family("Phi4Multimodal", "phi4", ("phi4_multimodal",), _RGB | square(448) | {"patch_size": 14, "dynamic_hd": 36}),
    Family("Idefics2", "idefics2", ("idefics2",), _IDEFICS2),
    Family("Idefics3", "idefics3", ("idefics3",), _IDEFICS3),
    Family("SmolVLM", "idefics3", ("smolvlm",), _IDEFICS3),
)
