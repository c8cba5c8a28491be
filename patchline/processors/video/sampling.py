"""Which frames a video processor takes. Each rule gives transformers' indices, rounding included.

transformers refuses a video with fewer frames than its rule asks for. Here the same formula repeats frames instead.
"""

import abc
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True)
class Sampling(abc.ABC):
    """A rule that takes `num_frames` frames, or `fps` frames a second, or with neither, every frame."""

    rule: ClassVar[str]  # Outputs store this name and the fields' names, so they never change.
    num_frames: int | None = None
    fps: float | None = None

    @abc.abstractmethod
    def __call__(self, total: int, rate: float, duration: float) -> np.ndarray:
        """Return ascending indices into `total` frames, which come `rate` a second and last `duration` seconds."""

    def to_dict(self) -> dict[str, Any]:
        return {"rule": self.rule, **dataclasses.asdict(self)}


@dataclass(frozen=True)
class EqualSteps(Sampling):
    """transformers' default: the first frame of each of some equal stretches."""

    rule = "equal_steps"

    def __call__(self, total: int, rate: float, duration: float) -> np.ndarray:
        count = self.num_frames or (total if self.fps is None else max(1, int(total / rate * self.fps)))
        return np.arange(count) * total // count


@dataclass(frozen=True)
class FixedRate(Sampling):
    """EmbeddingGemma 2's: a frame at each tick of `fps`. Past `max_frames`, the first or an even choice stay."""

    rule = "fixed_rate"
    max_frames: int | None = None
    truncates: bool = False

    def __call__(self, total: int, rate: float, duration: float) -> np.ndarray:
        ticks = total if self.fps is None else max(1, int(duration * self.fps))
        kept = min(ticks, self.max_frames or ticks)
        chosen = np.arange(kept) if self.truncates or kept == ticks else np.linspace(0, ticks - 1, kept, dtype=int)
        step = 1 if self.fps is None else rate / self.fps
        return np.minimum((chosen * step).astype(int), total - 1)


@dataclass(frozen=True)
class WholePatches(Sampling):
    """Qwen2-VL's: equal steps, with a count that is within limits and a multiple of the frames in a patch."""

    rule = "whole_patches"
    min_frames: int = 1
    max_frames: int = 1
    multiple: int = 1

    def __call__(self, total: int, rate: float, duration: float) -> np.ndarray:
        import torch

        if self.num_frames is not None:
            patches = round(self.num_frames / self.multiple)
        elif self.fps is not None:
            wanted = max(total / rate * self.fps, self.min_frames)
            patches = math.floor(min(wanted, self.max_frames, total) / self.multiple)
        else:
            return np.arange(total)
        # torch's rounding to float32 decides some of the indices, and even whether there is one more.
        steps = torch.arange(0, total, total / (max(patches, 1) * self.multiple), dtype=torch.float32)
        return np.minimum(steps.numpy().astype(int), total - 1)


@dataclass(frozen=True)
class FirstToLast(Sampling):
    """Qwen3-VL's: frames spread evenly from the first to the last, with a count that is within limits."""

    rule = "first_to_last"
    min_frames: int = 1
    max_frames: int = 1

    def __call__(self, total: int, rate: float, duration: float) -> np.ndarray:
        if self.num_frames is not None:
            count = self.num_frames
        elif self.fps is not None:
            count = min(max(int(total / rate * self.fps), self.min_frames), self.max_frames, total)
        else:
            count = min(max(total, self.min_frames), self.max_frames)
        return np.linspace(0, total - 1, count).round().astype(int)
