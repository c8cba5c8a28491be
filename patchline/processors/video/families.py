"""The video processor classes that patchline implements, with the defaults that transformers gives them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from patchline.processors.families.family import (
    BILINEAR,
    COMMON,
    IMAGENET_NORM,
    OPENAI_NORM,
    Family,
    shortest,
    square,
)
from patchline.processors.settings import Settings
from patchline.processors.video.sampling import EqualSteps, FirstToLast, FixedRate, Sampling, WholePatches


class VideoFamily(NamedTuple):
    """One of transformers' video processor classes."""

    frames: Family  # its name, its kind and its defaults
    read_sampling: Callable[[Settings], Sampling]
    pixels_key: str = "pixel_values_videos"


def _count_or_rate(settings: Settings) -> tuple[int | None, float | None]:
    """Read `num_frames` and `fps`, of which at most one is set."""
    count = None if settings.values.get("num_frames") is None else settings.count("num_frames")
    if settings.values.get("fps") is None:
        return count, None
    if settings.number("fps") <= 0:
        raise settings.error("fps", "but must be above zero")
    if count is not None:
        raise settings.error("fps", "but num_frames is set too: give only one of them")
    return None, settings.number("fps")


def _equal_steps(settings: Settings) -> Sampling:
    return EqualSteps(*_count_or_rate(settings))


def read_fixed_rate(settings: Settings) -> Sampling:
    count, rate = _count_or_rate(settings)
    strategy = settings.values["overflow_strategy"]
    if strategy not in (None, "uniform", "truncate"):
        raise settings.error("overflow_strategy", "but must be uniform, truncate or null")
    if count is not None:
        return EqualSteps(count)
    return FixedRate(None, rate, settings.count("max_frames") if strategy else None, strategy == "truncate")


def _whole_patches(settings: Settings) -> Sampling:
    limits = map(settings.count, ("min_frames", "max_frames", "temporal_patch_size"))
    return WholePatches(*_count_or_rate(settings), *limits)


def _first_to_last(settings: Settings) -> Sampling:
    return FirstToLast(*_count_or_rate(settings), settings.count("min_frames"), settings.count("max_frames"))


_EVERY_FRAME = {"do_sample_frames": False, "num_frames": None, "fps": None}
_SAMPLED = _EVERY_FRAME | {"do_sample_frames": True}
_ONE_A_SECOND = {"do_sample_frames": True, "fps": 1, "max_frames": 32, "overflow_strategy": "uniform"}
_GEMMA = COMMON | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
_GEMMA |= {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 70}
_QWEN: dict[str, Any] = COMMON | {"merge_size": 2, "temporal_patch_size": 2, "min_frames": 4, "max_frames": 768}
_QWEN |= {"min_pixels": None, "max_pixels": None, "cap_pixels_per_frame": None}
_QWEN2 = _QWEN | _EVERY_FRAME | OPENAI_NORM | {"patch_size": 14, "max_video_tokens": 128_000}
_QWEN2 |= {"size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2}}
_QWEN3 = _QWEN | _SAMPLED | {"fps": 2, "patch_size": 16, "max_video_tokens": 768}
_QWEN3 |= {"size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2}}
_FIXED = COMMON | _EVERY_FRAME | {"do_center_crop": False, "crop_size": None, "default_to_square": False}
_CROPPED = _FIXED | shortest(224) | {"do_center_crop": True, "crop_size": 224}
_VJEPA = _FIXED | BILINEAR | IMAGENET_NORM | {"do_center_crop": True, "crop_size": 256}

# The settings with which a model that has no video processor samples frames. They are EmbeddingGemma 2's.
IMAGE_MODEL_SAMPLING = _SAMPLED | _ONE_A_SECOND

_ROWS = (
    VideoFamily(
        Family("EmbeddingGemma2", "gemma4", ("embedding_gemma2",), _GEMMA | _ONE_A_SECOND | {"add_timestamps": False}),
        read_fixed_rate,
    ),
    VideoFamily(Family("Gemma4", "gemma4", ("gemma4",), _GEMMA | _SAMPLED | {"num_frames": 32}), _equal_steps),
    VideoFamily(Family("Qwen2VL", "qwen", ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni"), _QWEN2), _whole_patches),
    VideoFamily(
        Family("Qwen3VL", "qwen", ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3, resizes_as_glm=True),
        _first_to_last,
    ),
    VideoFamily(Family("VJEPA2", "images", ("vjepa2",), _VJEPA), _equal_steps),
    VideoFamily(Family("VideoMAE", "images", ("videomae",), _CROPPED | BILINEAR), _equal_steps, "pixel_values"),
    VideoFamily(
        Family("Timesformer", "images", ("timesformer",), _CROPPED | BILINEAR | IMAGENET_NORM),
        _equal_steps,
        "pixel_values",
    ),
    VideoFamily(Family("LlavaNextVideo", "images", ("llava_next_video",), _CROPPED | OPENAI_NORM), _equal_steps),
    VideoFamily(Family("VideoLlava", "images", ("video_llava",), _CROPPED | OPENAI_NORM), _equal_steps),
    VideoFamily(
        Family("LlavaOnevision", "images", ("llava_onevision",), _FIXED | OPENAI_NORM | square(384)), _equal_steps
    ),
)
VIDEO_FAMILIES = {row.frames.name: row for row in _ROWS}
