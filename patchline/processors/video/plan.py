"""The frozen plan of a video processor, and what a batch says of each of its clips."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from patchline.processors.plan import Processor
from patchline.processors.video.sampling import Sampling


class Clip(NamedTuple):
    """The frames that were taken from a video, or from a window of it.

    Attributes:
        frames: Each frame's index in the video.
        times: When each frame appears, in seconds after the video's first frame.
        window: The range of the video's frames that the processor chose from.
        fps: The window's number of frames over its duration.
        duration: The window's length in seconds.

    Example:
        >>> batch = next(iter(patchline.Loader("clips/", "google/embeddinggemma-2", media="video")))
        >>> seconds = batch.clips[0].times
    """

    frames: tuple[int, ...]
    times: tuple[float, ...]
    window: range
    fps: float
    duration: float

    @property
    def frames_in_window(self) -> list[int]:
        """Each frame's index in the window, which is all that the processor sees of the video."""
        return [frame - self.window.start for frame in self.frames]


@dataclass(frozen=True)
class VideoPlan:
    """A Hugging Face video processor, resolved. For a model without one, each frame goes through its image plan."""

    family: str | None  # the class's name without `VideoProcessor`, or None for a model without one
    sampling: Sampling
    frames: Processor  # Where its views depend on a sample's number of images, that is the clip's number of frames.
    pixels_key: str = "pixel_values_videos"
    adds_timestamps: bool = False  # EmbeddingGemma 2's `add_timestamps`

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as an output's manifest stores and compares it. docs/output-format.md lists the keys."""
        named = {} if self.family is None else {"processor": f"{self.family}VideoProcessor"}
        timestamps = {"timestamps": True} if self.adds_timestamps else {}
        return self.frames.to_dict() | named | {"sampling": self.sampling.to_dict()} | timestamps
