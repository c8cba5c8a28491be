"""Which frames of a video a sample stands for, and which of those a processor takes."""

import numpy as np

from patchline.errors import BadImageError
from patchline.loaders import draws
from patchline.loaders.probe.video_info import VideoInfo
from patchline.loaders.window import Window
from patchline.processors.video.plan import Clip
from patchline.processors.video.sampling import Sampling


def frames_of(image: object, info: VideoInfo) -> range:
    """The frames of a sample whose image is a whole video or a `Window`. Raises BadImageError."""
    if not isinstance(image, Window):
        return range(info.num_frames)
    if image.start > info.end + 1 / info.fps:
        raise BadImageError(
            f"empty: the window starts at {image.start:g} s, but the video ends at {info.end:g} s. "
            "If the file has changed, open the source again"
        )
    return info.frames_between(image.start, image.end)


def random_window(frames: range, info: VideoInfo, seconds: float, seed: int, epoch: int, key: str) -> range:
    """A stretch of `seconds` within `frames`, which starts at any frame that leaves room for it with equal chance."""
    starts = info.times_of(slice(frames.start, frames.stop))
    end = min(starts[0] + _duration(frames, info), info.end)
    choices = max(int(np.count_nonzero(np.round(end - starts - seconds, 6) >= 0)), 1)
    high, low = draws.draw_numbers(seed, epoch, [key])[0, draws.WINDOW].tolist()
    first = (high * draws.ONE + low) * choices // draws.ONE**2
    stop = info.frames_between(starts[first], starts[first] + seconds).stop
    return range(frames.start + first, max(min(stop, frames.stop), frames.start + first + 1))


def sample_clip(window: range, info: VideoInfo, sampling: Sampling) -> Clip:
    """Sample a window as transformers would sample a file that holds only its frames."""
    duration = _duration(window, info)
    fps = info.fps if len(window) == info.num_frames else len(window) / duration
    frames = window.start + sampling(len(window), fps, duration)
    return Clip(tuple(frames.tolist()), tuple(info.times_of(frames).tolist()), window, fps, duration)


def _duration(window: range, info: VideoInfo) -> float:
    """The seconds from the start of the window's first frame to the end of its last."""
    if len(window) == info.num_frames:
        return info.duration
    if window.stop < info.num_frames:
        seconds = float(int(info.stamps[window.stop] - info.stamps[window.start]) * info.time_base)
    else:  # Rounding takes away the error of the subtraction, which could cost a whole second its frame.
        seconds = round(info.end - float(info.times_of(np.array(window.start))), 9)
    return seconds if seconds > 0 else len(window) / info.fps
