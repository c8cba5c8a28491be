"""Getting frames by their index: seeking to key frames, decoding from there, and converting to RGB."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.loaders.probe.video_file import (
    Location,
    VideoFile,
    blame_the_video,
    check_size,
    import_av,
    open_video,
    stamp_of,
)
from patchline.loaders.probe.video_info import StreamFormat, VideoInfo

_FEWEST_FRAMES_TO_SEEK_OVER = 8  # A seek throws away the frames that the decoder has under way.
_KEY_FRAMES_BACK = (0, 1, 4)  # how far before a key frame to aim, each time that a seek has passed it
_MOST_MISSING_FRAMES = 4  # in a row, for which the frame before them stands in

_Run = Iterator[tuple[int, Any]]  # decoded frames in order, each after its index


def read_frames(
    location: Location,
    info: VideoInfo,
    indices: Sequence[int],
    max_pixels: int | None = None,
    on_packet: Callable[[], object] = lambda: None,
    decoder: Any = None,
) -> Iterator[np.ndarray]:
    """Yield a uint8 array of [height, width, 3] for each of the ascending `indices`. Raises BadImageError.

    `decoder` is one of NVDEC's for the video's format. Without it, the CPU decodes.
    """
    reformatter, downloader = (import_av().video.reformatter.VideoReformatter() for _ in range(2))
    wanted = set(info.stamps[list(indices)].tolist())
    reader = _Reader(location, info, wanted, max_pixels, on_packet, decoder)
    with blame_the_video(), contextlib.closing(reader):
        for index, repeats in itertools.groupby(indices):
            frame = reader.frame(index)
            if decoder is not None:
                frame = _as_from_the_cpu(frame, info.format, downloader)
            # The frame's tags give the matrix and the range. Bicubic is FFmpeg's default and TorchCodec's, not PyAV's.
            rgb = reformatter.reformat(frame, info.width, info.height, "rgb24", interpolation="BICUBIC", threads=1)
            pixels = np.ascontiguousarray(rgb.to_ndarray())
            for _ in repeats:
                yield pixels


def _as_from_the_cpu(frame: Any, stream: StreamFormat, downloader: Any) -> Any:
    """Download a frame and part its interleaved chroma planes, which FFmpeg would convert with another rounding."""
    found = (frame.height, frame.width, frame.colorspace, frame.color_range, frame.interlaced_frame)
    if found != (stream.height, stream.width, stream.matrix, stream.color_range, stream.is_interlaced):
        raise BadImageError("unsupported: a frame from NVDEC is not of the video's format")
    return downloader.reformat(frame, format=stream.pixel_format, interpolation="POINT", threads=1)


class _Reader:
    """Gives frames in ascending order. It never trusts a seek, but finds the key frame's own packet after each."""

    def __init__(
        self,
        location: Location,
        info: VideoInfo,
        wanted_stamps: set[int],
        max_pixels: int | None,
        on_packet: Callable[[], object],
        decoder: Any = None,
    ) -> None:
        self._location = location
        self._info = info
        self._wanted_stamps = wanted_stamps
        self._max_pixels = max_pixels
        self._on_packet = on_packet
        self._decoder = decoder
        self._key_indices = np.ascontiguousarray(info.key_frames["index"])
        self._opened = contextlib.ExitStack()
        self._file: VideoFile | None = None
        self._run: _Run | None = None
        self._position = -1  # the last frame that the run has given
        self._seeks = True  # until a try has failed, since each further one might read the file from its start

    def close(self) -> None:
        self._run = self._file = None
        self._opened.close()

    def frame(self, index: int) -> Any:
        key = self._key_before(index)
        is_far = self._key_indices[key] > self._position + _FEWEST_FRAMES_TO_SEEK_OVER
        if self._run is None or (is_far and self._seeks):
            if self._can_start_at(key):
                self._run = self._decode_from(key, self._info.has_droppable_frames)
            elif self._run is None:
                self._run = self._decode_from(0, False)
        with contextlib.suppress(import_av().InvalidDataError, _DamagedFrameError):
            for position, frame in self._run:
                if position == index:
                    self._position = position
                    return frame
                if position > index:
                    break
        if self._decoder is not None:
            raise BadImageError(f"damaged: NVDEC does not give frame {index}")
        self._run = None
        return self._frame_on_screen(index)

    def _frame_on_screen(self, index: int) -> Any:
        """Decode with no short cut and from further back. If the frame is still missing, give what a player shows."""
        key = max(self._key_before(index - _MOST_MISSING_FRAMES) - 1, 0)
        shown = None
        for position, frame in self._decode_from(key if self._can_start_at(key) else 0, False):
            if position > index:
                if shown is None and index <= self._key_indices[0] + _MOST_MISSING_FRAMES:
                    return frame  # The recording starts with frames that need earlier ones.
                break
            if position == index:
                return frame
            if position >= index - _MOST_MISSING_FRAMES:
                shown = frame
        if shown is None:
            raise BadImageError(f"damaged: frame {index} of the video does not decode")
        return shown

    def _key_before(self, index: int) -> int:
        return max(int(self._key_indices.searchsorted(index, "right")) - 1, 0)

    def _can_start_at(self, key: int) -> bool:
        """Frames can be counted from a key frame only if the frame stored after it is also shown after it."""
        if key == 0 or self._info.has_true_stamps:
            return True
        with contextlib.closing(_Reader(self._location, self._info, set(), None, self._on_packet)) as other:
            file, packets = other._packets_from(key)
            order: list[int] = []
            with contextlib.suppress(import_av().InvalidDataError):
                for number, packet in enumerate(itertools.islice((each for each in packets if each.size), 2)):
                    packet.pts = number
                    order += (frame.pts for frame in file.codec.decode(packet))
                order += (frame.pts for frame in file.codec.decode(None))
        is_closed = order == [0, 1]
        self._seeks &= is_closed
        return is_closed

    def _packets_from(self, key: int) -> tuple[VideoFile, Iterator[Any]]:
        """The packets from a key frame on. Where no seek gets there, the file is read from its start."""
        _, stamp, size = self._info.key_frames[key].tolist()
        for back in _KEY_FRAMES_BACK if key else ():
            file = self._file or self._reopen()
            file.seek(int(self._info.key_frames["stamp"][max(key - back, 0)]))
            packets = file.packets()
            for packet in packets:
                found = stamp_of(packet)
                if packet.is_keyframe and found is not None and found >= stamp:
                    if (found, packet.size) == (stamp, size):
                        return file, itertools.chain([packet], packets)
                    break
        self._seeks &= key == 0
        file = self._reopen()
        packets = file.packets()
        for packet in itertools.islice((each for each in packets if each.is_keyframe), key, key + 1):
            if packet.size == size:
                return file, itertools.chain([packet], packets)
        raise BadImageError("unreadable: the video has changed since it was indexed")

    def _reopen(self) -> VideoFile:
        self._opened.close()
        self._file = self._opened.enter_context(open_video(self._location, self._on_packet))
        if self._decoder is not None:
            self._file.use_decoder(self._decoder)
        return self._file

    def _decode_from(self, key: int, drops_frames: bool) -> _Run:
        info = self._info
        first, key_stamp, _ = info.key_frames[key].tolist()

        def may_fail(stamp: int | None) -> bool:
            """Frames shown before the key frame need earlier ones, and a recorder may stop inside its last frame."""
            is_leading = info.has_true_stamps and stamp is not None and stamp < key_stamp
            return stamp is not None and (is_leading or stamp == info.last_stamp)

        position = first - 1
        for stamp, frame in self._decode(key, drops_frames, may_fail):
            check_size(frame.width, frame.height, self._max_pixels)
            position = int(info.stamps.searchsorted(stamp or 0)) if info.has_true_stamps else position + 1
            if not frame.is_corrupt:
                yield position, frame
            elif not may_fail(stamp):
                raise _DamagedFrameError(f"damaged: frame {position} of the video has errors")

    def _decode(
        self, key: int, drops_frames: bool, may_fail: Callable[[int | None], bool]
    ) -> Iterator[tuple[int | None, Any]]:
        """Each frame that the decoder gives from a key frame on, after the timestamp of its packet."""
        file, packets = self._packets_from(key)
        frame = None
        for packet in packets:
            stamp = packet.pts = stamp_of(packet)
            if not packet.size:  # It repeats the frame before it. The decoder would take it for the end.
                if frame is not None:
                    yield stamp, frame
                continue
            file.codec.skip_frame = "NONREF" if drops_frames and stamp not in self._wanted_stamps else "DEFAULT"
            try:
                frames = file.decode(packet)
            except import_av().FFmpegError:
                if may_fail(stamp):
                    continue
                raise
            for frame in frames:
                yield frame.pts, frame
        with contextlib.suppress(import_av().InvalidDataError):  # Frames that this costs are missed by the caller.
            for frame in file.codec.decode(None):
                yield frame.pts, frame


class _DamagedFrameError(BadImageError):
    """The decoder has painted over errors in a frame."""
