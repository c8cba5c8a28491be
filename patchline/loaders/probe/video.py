"""Scanning a video's packets for its true frame count, its times and its key frames. Only one frame is decoded."""

import contextlib
from array import array
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.loaders.probe.video_file import (
    TRUNCATED,
    Location,
    VideoFile,
    blame_the_video,
    check_size,
    has_guessed_stamps,
    import_av,
    open_video,
    stamp_of,
)
from patchline.loaders.probe.video_info import KEY_FRAME, StreamFormat, VideoInfo

MAX_FRAMES = 10_000_000
_PACKETS_FOR_FIRST_FRAME = 1000  # A stream that refreshes its picture in strips shows nothing for a few hundred.
_DEFAULT_FPS = 25  # FFmpeg's, for a stream that states neither a rate nor a duration
# EXIF's code, by whether a display matrix swaps the axes, and whether it then mirrors the x and the y axis.
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}


def probe(
    location: Location, max_pixels: int | None = None, on_packet: Callable[[], object] = lambda: None
) -> VideoInfo:
    """Index a video in this process. The file is read in small pieces, once.

    Args:
        location: A local path, `(path, offset, length)` for a member of an archive, or the encoded bytes.
        max_pixels: The most pixels that a frame may have.
        on_packet: Called for each packet, as a sign of progress.

    Returns:
        The video's size, frame count, rate and index.

    Raises:
        BadImageError: If the file is missing, no video, truncated, damaged or too large.
        JobError: If PyAV is not installed, or the machine has run out of file handles.

    Example:
        >>> info = probe("clip.mp4")
        >>> info.frames_between(2.0, 4.0)
        range(50, 100)
    """
    with blame_the_video(), open_video(location, on_packet) as file:
        check_size(file.codec.width, file.codec.height, max_pixels)
        scan = _Scan(file)
        frame = scan.run()
        check_size(frame.width, frame.height, max_pixels)
        return _describe(file, scan, frame)


class _Scan:
    """One pass over the packets. It counts as TorchCodec does, without those that an edit list hides."""

    def __init__(self, file: VideoFile) -> None:
        self._file = file
        self.stamps = array("q")  # in decoding order
        self.keys = array("q")  # for each key frame: the frames before it, its timestamp and its size
        self.end = -(2**63)  # the latest that any packet ends
        self.last_shown = (self.end, self.end)  # the start and the end of the frame that is shown last
        self.total_length = 0  # the sum of the frames' lengths
        self.last_stamp: int | None = None
        self.lacks_pts = False
        self.restarts = False  # whether time jumps back, as in recordings that were joined byte for byte
        self.changes_parameters = False
        self._latest_dts = -(2**63)

    def run(self) -> Any:
        """Read every packet, and return the first frame."""
        frames: list[Any] = []
        packet = None
        for count, packet in enumerate(self._file.packets()):
            if count == MAX_FRAMES:
                raise BadImageError(f"too large: it has over {MAX_FRAMES:,} frames. Cut it into several files")
            self._add(packet)
            if self.keys and not frames and packet.size and len(self.stamps) < self.keys[0] + _PACKETS_FOR_FIRST_FRAME:
                frames = self._decode(packet)
        entries = self._file.stream.index_entries
        last_entry = entries[len(entries) - 1] if len(entries) else None
        if last_entry is not None and last_entry.pos + last_entry.size > self._file.length:
            raise BadImageError(TRUNCATED)
        if packet is None or not self.stamps:
            raise BadImageError("empty: the video has no frames, or keeps them in another file, which is never opened")
        if packet.is_corrupt:
            raise BadImageError(TRUNCATED)
        frames = frames or self._decode(None)
        if not frames:
            raise BadImageError("damaged: the video's first frames do not decode")
        return frames[0]

    def _add(self, packet: Any) -> None:
        stamp = self.last_stamp = stamp_of(packet)
        self.lacks_pts |= packet.pts is None
        if stamp is None:
            stamp = self.end if self.stamps else 0
        if packet.is_keyframe:
            self.changes_parameters |= bool(self.keys) and packet.has_sidedata("new_extradata")
            self.restarts |= stamp < self._latest_dts and not packet.is_discard
            self.keys.extend((len(self.stamps), stamp, packet.size))
        if not packet.is_discard:
            self.stamps.append(stamp)
            end = stamp + (packet.duration or 0)
            self.total_length += end - stamp
            self.end = max(self.end, end)
            self.last_shown = max(self.last_shown, (stamp, end))
            self._latest_dts = max(self._latest_dts, stamp if packet.dts is None else packet.dts)

    def _decode(self, packet: Any) -> list[Any]:
        with contextlib.suppress(import_av().InvalidDataError):
            return list(self._file.codec.decode(packet))
        return []


def _describe(file: VideoFile, scan: _Scan, frame: Any) -> VideoInfo:
    time_base = file.stream.time_base
    stated_fps = Fraction(file.stream.guessed_rate or _DEFAULT_FPS)
    in_file_order = np.frombuffer(scan.stamps, np.int64)
    stamps = np.sort(in_file_order)
    end = scan.end
    overhang = end - scan.last_shown[1]  # how far an earlier frame's packet claims to outlast the last frame
    is_retimed = scan.restarts or has_guessed_stamps(file)
    if is_retimed:  # The timestamps are of no use, so the frames get equal lengths.
        has_lengths = has_guessed_stamps(file) and scan.total_length > 0
        time_base = time_base * Fraction(scan.total_length, len(stamps)) if has_lengths else 1 / stated_fps
        overhang = 0
        end = len(stamps)
        stamps = np.arange(end)

    # Some muxers number B-frames in the order in which they are stored, which shows as an order that never changes.
    is_order_known = not file.codec.has_b_frames or bool((np.diff(in_file_order) < 0).any())
    has_true_stamps = is_order_known and not scan.lacks_pts and not is_retimed and bool(np.diff(stamps).all())
    keys = np.frombuffer(scan.keys, KEY_FRAME).copy()
    if has_true_stamps:
        keys["index"] = stamps.searchsorted(keys["stamp"])
    if scan.restarts or scan.changes_parameters or (np.diff(keys["stamp"]) <= 0).any():
        keys = keys[:1]

    # The order of these operations is TorchCodec's. A last bit of the rate can change how many frames are sampled.
    duration = _seconds(end, time_base) - _seconds(int(stamps[0]), time_base)
    fps = len(stamps) / duration if duration else float(stated_fps)
    duration = duration or float(len(stamps) / stated_fps)
    return VideoInfo(
        height=frame.height,
        width=frame.width,
        orientation=_orientation_of(frame),
        fps=fps,
        duration=duration,
        end=duration - _seconds(overhang, time_base),
        time_base=time_base,
        stamps=stamps,
        key_frames=keys,
        has_true_stamps=has_true_stamps,
        has_droppable_frames=has_true_stamps and _has_droppable_frames(file.codec, frame),
        last_stamp=scan.last_stamp,
        format=_format_of(file.codec, frame),
    )


def _format_of(codec: Any, frame: Any) -> StreamFormat:
    return StreamFormat(
        codec=codec.name,
        parameter_sets=codec.extradata or b"",
        height=frame.height,
        width=frame.width,
        pixel_format=frame.format.name,
        matrix=int(frame.colorspace),
        color_range=int(frame.color_range),
        is_interlaced=bool(frame.interlaced_frame),
    )


def _seconds(stamp: int, time_base: Fraction) -> float:
    return float(stamp) * time_base.numerator / time_base.denominator


def _orientation_of(frame: Any) -> int:
    """The quarter turn and mirror nearest to the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return _ORIENTATIONS[True, c < 0, b < 0]
    return _ORIENTATIONS[False, a < 0, d < 0]


def _has_droppable_frames(codec: Any, frame: Any) -> bool:
    if frame.interlaced_frame:  # A frame may be two packets, one for each field.
        return False
    if codec.name == "hevc":
        # A higher temporal layer may refer to a "non-reference" frame. An `hvcC` record says how many there are.
        record = codec.extradata or b""
        return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return bool(codec.name == "h264")
