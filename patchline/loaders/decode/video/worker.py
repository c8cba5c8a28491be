"""What a worker process does with one video. This imports no torch, so workers start fast."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.video.frames import read_frames
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import VideoInfo

_T = TypeVar("_T")


def watched(task: Callable[..., _T], seconds: float, *args: Any) -> _T:
    """Run `task`, and have the system end this process with SIGPROF once it spends `seconds` on one packet.

    The timer counts CPU time, so a slow disk, a busy machine or a suspended job is not taken for a hang.
    """

    def restart_timer() -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    restart_timer()
    try:
        return task(*args, on_packet=restart_timer)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def with_web_settings(settings: Mapping[str, Any], task: Callable[..., _T], *args: Any, **options: Any) -> _T:
    """Run `task` with fsspec's settings for HTTP as the parent has them, since its program may have set headers."""
    import fsspec

    fsspec.config.conf.update(settings)
    return task(*args, **options)


def decode_shared(
    location: Location,
    info: VideoInfo,
    indices: Sequence[int],
    max_pixels: int | None,
    shared: SharedDescriptor,
    on_packet: Callable[[], object],
) -> None:
    """Write the frames back to back into a block of shared memory."""
    with open(shared.open(os.O_WRONLY), "wb") as block:
        for pixels in read_frames(location, info, indices, max_pixels, on_packet):
            block.write(pixels.data)
