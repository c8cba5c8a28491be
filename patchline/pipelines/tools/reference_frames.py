"""The reference's frames: FFmpeg decodes a video from its start, with no seeking, and holds one frame at a time."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from patchline.loaders.probe.video_file import Location, has_guessed_stamps, open_video, stamp_of

_REORDERED_FRAMES = 16  # Where a file has only decoding times, a frame's may be off by so many frames.


class Stretch(NamedTuple):
    """The frames of a video that a processor chooses from."""

    frames: range
    duration: float


def find_stretch(location: Location, start: float = 0.0, end: float | None = None) -> Stretch:
    """Count the frames that appear from `start` to before `end`, in seconds. If none does, it is the one on screen."""
    first = Fraction(str(start))
    last = None if end is None else Fraction(str(end))
    times: list[Fraction] = []
    ends: list[Fraction] = []
    with contextlib.closing(_decoded(location)) as frames:
        for time, length, _ in frames:
            times.append(time)
            ends.append(time + length)
            if last is not None and len(times) > _REORDERED_FRAMES and times[-_REORDERED_FRAMES] - times[0] > last:
                break
    _, last_frames_end = max(zip(times, ends, strict=True))
    times.sort()
    inside = [at for at, time in enumerate(times) if time - times[0] >= first]
    inside = [at for at in inside if last is None or times[at] - times[0] < last]
    inside = inside or [sum(time - times[0] <= first for time in times) - 1]
    stop = inside[-1] + 1
    opens, closes = times[inside[0]], [*times, last_frames_end][stop]
    # TorchCodec subtracts two rounded times. A file of only a window's frames would start at zero.
    duration = float(max(ends)) - float(opens) if len(inside) == len(times) else float(closes - opens)
    return Stretch(range(inside[0], stop), duration)


def upright_frames(location: Location, indices: Sequence[int]) -> np.ndarray:
    """Return the frames at ascending `indices`, as uint8 `[frames, height, width, 3]` in the first frame's size."""
    found = {}
    with contextlib.closing(_decoded(location)) as frames:
        for index, (_, _, frame) in enumerate(frames):
            if not index:
                size = {"width": frame.width, "height": frame.height}
                matrix = frame.side_data.get("DISPLAYMATRIX")
                turn = None if matrix is None else np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
            if index in indices:
                found[index] = _upright(frame.to_ndarray(format="rgb24", interpolation="BICUBIC", **size), turn)
            if index == indices[-1]:
                break
    return np.stack([found[index] for index in indices])


def _upright(pixels: np.ndarray, turn: np.ndarray | None) -> np.ndarray:
    """A display matrix takes the row vector (x, y) to its place on the screen."""
    if turn is None:
        return pixels
    if abs(turn[0, 1]) > abs(turn[0, 0]):
        pixels, turn = pixels.swapaxes(0, 1), turn[::-1]
    return pixels[:: -1 if turn[1, 1] < 0 else 1, :: -1 if turn[0, 0] < 0 else 1]


def _decoded(location: Location) -> Generator[tuple[Fraction, Fraction, Any], None, None]:
    """Yield each frame, after its time and its length in seconds."""
    with open_video(location, lambda: None) as file:
        tick = file.stream.time_base
        stamp = length = 0
        for given, frame in _frames_of(file):
            stamp = stamp + length if given is None or has_guessed_stamps(file) else given
            length = frame.duration or length
            yield stamp * tick, length * tick, frame


def _frames_of(file: Any) -> Iterator[tuple[int | None, Any]]:
    frame = None
    for packet in file.packets():
        packet.pts = stamp_of(packet)
        if packet.size:
            for frame in file.codec.decode(packet):
                yield frame.pts, frame
        elif frame is not None:  # An empty packet repeats the frame before it.
            yield packet.pts, frame
    for frame in file.codec.decode(None):
        yield frame.pts, frame
