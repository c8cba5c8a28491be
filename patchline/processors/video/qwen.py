"""Qwen's video: a pixel budget that the frames share, and patches that reach across consecutive frames."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchline.processors.families import Family
from patchline.processors.geometry import Geometry, View, ViewRule
from patchline.processors.kinds import qwen
from patchline.processors.plan import Sizing
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class ClipPixelRange(ViewRule):
    """The size of a clip's frames. Qwen2-VL's range is for one frame, and Qwen3-VL's for all of them together."""

    pixel_range: qwen.PixelRange
    frames_per_patch: int
    counts_frames: bool
    max_tokens: int | None  # With `cap_pixels_per_frame`, Qwen2-VL's cap for a clip, or Qwen3-VL's for a frame.

    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        padded = math.ceil(count / self.frames_per_patch) * self.frames_per_patch
        frames = padded if self.counts_frames else 1
        pixel_range = dataclasses.replace(self.pixel_range, max_pixels=self._max_pixels(count), frames=frames)
        return (View(Geometry.whole(*pixel_range(height, width))),)

    def _max_pixels(self, count: int) -> int:
        limits = self.pixel_range
        if self.max_tokens is None:
            return limits.max_pixels
        cap, floor = self.max_tokens * limits.step**2, int(limits.min_pixels * 1.05)
        if self.counts_frames:
            return max(min(cap, limits.max_pixels // count), floor) * count
        return max(min(limits.max_pixels, int(cap * 0.9) * self.frames_per_patch // count), floor)

    def to_dict(self) -> dict[str, Any]:
        return self.pixel_range.to_dict() | {
            "rule": "clip_pixel_range",
            "frames": self.frames_per_patch,
            "counts_frames": self.counts_frames,
            "max_tokens": self.max_tokens,
        }


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    sizing = qwen.resolve_sizing(settings, family)
    assert isinstance(sizing.rule, qwen.PixelRange)
    cap = settings.count("max_video_tokens") if settings.flag("cap_pixels_per_frame") else None
    rule = ClipPixelRange(sizing.rule, settings.count("temporal_patch_size"), family.resizes_as_glm, cap)
    return sizing._replace(rule=rule)


def temporal_rows(patches: list[int], frames: list[int], frames_per_patch: int) -> np.ndarray:
    """For each temporal patch, the `frames_per_patch` rows of packed pixels that it is made of.

    Clip `i` has `frames[i]` frames of `patches[i]` rows each. Its last frame is repeated to fill its last patches.
    """
    tables = []
    first_row = 0
    for length, count in zip(patches, frames, strict=True):
        padded = np.arange(math.ceil(count / frames_per_patch) * frames_per_patch).clip(max=count - 1)
        rows = first_row + padded.reshape(-1, 1, frames_per_patch) * length + np.arange(length)[:, None]
        tables.append(rows.reshape(-1, frames_per_patch))
        first_row += count * length
    return np.concatenate(tables)
