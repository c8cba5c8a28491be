"""The classes that keep an image's aspect ratio and cut it into patches."""

from patchline.processors.families.family import BILINEAR, COMMON, CONVERTS, OPENAI_NORM, Family

_MERGED = COMMON | CONVERTS | OPENAI_NORM | {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
_QWEN = _MERGED | {"size": {"shortest_edge": 3136, "longest_edge": 1003520}, "min_pixels": None, "max_pixels": None}
_GLM = _QWEN | {"size": {"shortest_edge": 12544, "longest_edge": 11760000}}
_GEMMA4 = COMMON | {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 16}

ROWS = (
    Family("Qwen2VL", "qwen", ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), _QWEN),
    Family("Glm4v", "qwen", ("glm4v",), _GLM, resizes_as_glm=True),
    Family("Glm46V", "qwen", ("glm46v",), _GLM, resizes_as_glm=True),
    Family("Siglip2", "naflex", ("siglip2",), COMMON | BILINEAR | {"patch_size": 16, "max_num_patches": 256}),
    Family(
        "Gemma4",
        "gemma4",
        ("gemma4", "embedding_gemma2"),
        _GEMMA4 | CONVERTS | {"pooling_kernel_size": 3, "max_soft_tokens": 280},
    ),
)
