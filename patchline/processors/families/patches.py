"""The classes that keep an image's aspect ratio and cut it into patches."""

from typing import Any

from patchline.processors.families.family import BILINEAR, COMMON, CONVERTS, HALF_NORM, OPENAI_NORM, Family


def _areas(smallest: int, largest: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": smallest, "longest_edge": largest}}


_MERGED = COMMON | CONVERTS | OPENAI_NORM | {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_QWEN = _MERGED | {"size": {"shortest_edge": 3136, "longest_edge": 1003520}, "min_pixels": None, "max_pixels": None}
_GLM = _QWEN | {"size": {"shortest_edge": 12544, "longest_edge": 11760000}}
_GEMMA4 = COMMON | {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 16}
_GEMMA4 |= CONVERTS | {"pooling_kernel_size": 3, "max_soft_tokens": 280}
_STILL = _QWEN | {"temporal_patch_size": 1}
_HUNYUAN = _STILL | _areas(512**2, 2048**2) | {"patch_size": 16}
del _HUNYUAN["resample"]  # It resizes with the bicubic filter, whatever its file says.
_COSMOS = _STILL | HALF_NORM | _areas(256**2, 4096**2) | {"patch_size": 16}
_OVIS = _STILL | HALF_NORM | BILINEAR | _areas(448**2, 1344 * 1792) | {"patch_size": 16}
_KIMI = COMMON | CONVERTS | {"size": {"max_height": 512, "max_width": 512}, "max_patches": 16384}
_KIMI |= {"patch_size": 14, "merge_size": 2}

ROWS = (
    Family("Qwen2VL", "qwen", ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), _QWEN),
    Family("Glm4v", "qwen", ("glm4v",), _GLM, resizes_as_glm=True),
    Family("Glm46V", "qwen", ("glm46v",), _GLM, resizes_as_glm=True),
    Family("Siglip2", "naflex", ("siglip2",), COMMON | BILINEAR | {"patch_size": 16, "max_num_patches": 256}),
    Family("Gemma4", "gemma4", ("gemma4", "embedding_gemma2"), _GEMMA4),
    Family("Gemma4Unified", "gemma4", ("gemma4_unified",), _GEMMA4, resize="unified"),
    Family("CohereCompass", "qwen", ("cohere_compass",), _QWEN),
    Family("Ernie4_5_VLMoe", "qwen", ("ernie4_5_vl_moe",), _STILL | _areas(3136, 4842768), reads_stored_areas=False),
    Family("Glmga", "qwen", ("glmga",), _GLM | {"patch_expand_factor": 1}, resizes_as_glm=True),
    Family("GlmImage", "qwen", ("glm_image",), _QWEN, resize="glm_image"),
    Family("HunYuanVL", "qwen", ("hunyuan_vl",), _HUNYUAN, merges_in_model=True),
    Family("HYV4VL", "qwen", ("hy_v4_vl",), _HUNYUAN, merges_in_model=True),
    Family("MiniMaxM3VL", "qwen", ("minimax_m3_vl",), _QWEN | _areas(3136, 451584)),
    Family("Ovis2_5", "qwen", ("ovis2_5",), _OVIS, resize="ovis", reads_stored_areas=False),
    Family(
        "VideoLlama3", "qwen", ("video_llama_3",), _STILL | HALF_NORM | {"merge_size": 1}, keys=("image_merge_sizes",)
    ),
    Family("Cosmos3Edge", "cosmos", ("cosmos3_edge",), _COSMOS, resizes_as_glm=True),
    Family(
        "PaddleOCRVL",
        "paddle",
        ("paddleocr_vl",),
        _STILL | _areas(384**2, 1536**2),
        resize="paddle",
        merges_in_model=True,
    ),
    Family("Kimi_K25", "paddle", ("kimi_k25",), _KIMI, resize="kimi", merges_in_model=True),
)
