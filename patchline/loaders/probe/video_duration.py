"""A video's duration, from the packets at its two ends. A header may lack it or be wrong, so none is trusted."""

import heapq
import itertools
from collections.abc import Callable, Iterator

from patchline.io.waiting import url_timeout
from patchline.loaders.probe.video import probe
from patchline.loaders.probe.video_file import Location, VideoFile, blame_the_video, open_video, stamp_of

# The index of these containers leads to the last key frame, and their time jumps back only where files were joined.
_INDEXED = ("mov", "matroska", "avi")
_REORDERED_PACKETS = 32  # The frame that is shown first is among so many of the first that are stored.
_PAST_ANY_END = 2**52


def read_duration(location: Location, timeout: float, on_packet: Callable[[], object] = lambda: None) -> float:
    """The seconds from the start of a video's first frame to the end of its last. Raises BadImageError.

    `timeout` is for a remote file's requests, and `on_packet` is called for each packet, as a sign of progress.
    """
    with url_timeout(timeout):
        with blame_the_video(), open_video(location, on_packet) as file:
            seconds = _from_both_ends(file) if file.stream.container.format.name.startswith(_INDEXED) else None
        if seconds is not None:
            return seconds
        info = probe(location, None, on_packet)
    return max(info.end, float(info.times[-1] + info.time_base))


def _from_both_ends(file: VideoFile) -> float | None:
    """Return the duration, or None if it takes a full scan: an edit list hides either end, or time jumps back."""
    key_stamps: list[int] = []

    def spans() -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each further frame, and note the key frames."""
        for packet in file.packets():
            if not packet.is_discard and (stamp := stamp_of(packet)) is not None:
                if packet.is_keyframe:
                    key_stamps.append(stamp)
                yield stamp, stamp + (packet.duration or 1)

    first = list(itertools.islice(spans(), _REORDERED_PACKETS))
    last = first
    if len(first) == _REORDERED_PACKETS and key_stamps == sorted(key_stamps):
        key_stamps.clear()
        file.seek(_PAST_ANY_END)
        last = heapq.nlargest(1, spans())
    if not (first and last) or key_stamps != sorted(key_stamps):
        return None
    start, _ = min(first)
    _, end = max(first + last)
    return float((end - start) * file.stream.time_base)
