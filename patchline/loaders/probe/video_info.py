"""What probing finds out about a video. This needs neither PyAV nor torch."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

KEY_FRAME = np.dtype([("index", np.int64), ("stamp", np.int64), ("size", np.int64)])
_ROUNDING_SECONDS = 1e-7  # Less than any container's tick, and more than the error of a time such as 3 * 0.1.


class StreamFormat(NamedTuple):
    """How a video is encoded, in FFmpeg's terms. Videos of one format can take turns on one decoder."""

    codec: str
    parameter_sets: bytes  # the codec's `extradata`
    height: int
    width: int
    pixel_format: str
    matrix: int
    color_range: int
    is_interlaced: bool


@dataclass(frozen=True, eq=False)
class VideoInfo:
    """A video's size, its frames and their times. Frames are numbered from 0, in the order in which they are shown.

    Attributes:
        height: The first frame's height as stored, before `orientation` is applied.
        width: Its width as stored.
        orientation: How to turn the frames upright, as one of EXIF's codes from 1 to 8.
        fps: The number of frames over the duration, as transformers reports it with TorchCodec.
        duration: The seconds from the start of the first frame to the latest end of any packet, likewise.
        end: When the last frame ends, in seconds after the first appears. It is less than `duration` only where a
            packet's length belongs to another frame, as after a pause in an MP4 file with B-frames.
        time_base: The seconds in one tick of a timestamp.
        stamps: Each frame's timestamp, in ascending order.
        key_frames: Where decoding can start: each such frame's index, and its packet's timestamp and size.
        has_true_stamps: Whether a decoded frame's timestamp tells which frame it is. If not, frames are counted.
        has_droppable_frames: Whether the frames that the codec calls non-reference can be left undecoded.
        last_stamp: The timestamp of the file's last packet.
        format: The codec and the pixel format of the first frame.
    """

    height: int
    width: int
    orientation: int
    fps: float
    duration: float
    end: float
    time_base: Fraction
    stamps: np.ndarray
    key_frames: np.ndarray
    has_true_stamps: bool
    has_droppable_frames: bool
    last_stamp: int | None
    format: StreamFormat

    @property
    def num_frames(self) -> int:
        """The number of frames in the file, whatever its header says."""
        return len(self.stamps)

    @property
    def times(self) -> np.ndarray:
        """When each frame appears, in seconds after the first."""
        return self.times_of(slice(None))

    def times_of(self, frames: slice | np.ndarray) -> np.ndarray:
        """When some of the frames appear, without the work of timing all."""
        ticks = (self.stamps[frames] - self.stamps[0]).astype(np.float64)
        return ticks * self.time_base.numerator / self.time_base.denominator

    def index_at(self, seconds: float) -> int:
        """The frame that is on screen `seconds` after the first appears. Outside the video, it is the nearest one."""
        return max(self._frames_before(seconds + _ROUNDING_SECONDS) - 1, 0)

    def frames_between(self, start: float, end: float) -> range:
        """The frames that appear from `start` to before `end`, in seconds, or the one on screen if none does."""
        first = self._frames_before(start - _ROUNDING_SECONDS)
        stop = self._frames_before(end - _ROUNDING_SECONDS)
        on_screen = self.index_at(start)
        return range(first, stop) or range(on_screen, on_screen + 1)

    def _frames_before(self, seconds: float) -> int:
        ticks = np.ceil(np.clip(seconds / self.time_base, -1, self.stamps[-1] - self.stamps[0] + 1))
        return int(self.stamps.searchsorted(self.stamps[0] + int(ticks)))
