"""How long a source's videos are. Worker processes find out, so that a file that crashes FFmpeg costs only itself."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from patchline.configs.job import MAX_FILE_BYTES, Media
from patchline.devices import usable_cores
from patchline.errors import BadImageError
from patchline.io.files import File, local_path
from patchline.io.locations import content_of
from patchline.io.remote_files import HttpFile, RemoteFile
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import VideoInfo
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.listing import look_at_many
from patchline.loaders.sources.media import KINDS
from patchline.loaders.sources.members import Member, MemoryRange, head_of
from patchline.loaders.sources.zip_member import ZipMember
from patchline.loaders.window import Window

Duration = float | Reject | None  # None for an input that is no video

_MAX_WORKERS = 16
_in_use: "weakref.WeakValueDictionary[int, Prober]" = weakref.WeakValueDictionary()  # by process id


class Prober:
    """Probes videos. Its worker processes start when they are needed, and end when it is dropped."""

    def __init__(self) -> None:
        workers = min(usable_cores(), _MAX_WORKERS)
        self._decoder = VideoDecoder(workers)
        self._turns = threading.Semaphore(workers)  # A video that must be read whole waits for its turn unread.
        weakref.finalize(self, self._decoder.close)

    @classmethod
    def shared(cls) -> "Prober":
        """The prober that is in use, or else a new one. Shards that are read at the same time share its workers."""
        return _in_use.setdefault(os.getpid(), cls())

    def durations(self, items: Sequence[Sample | Reject], media: Media) -> list[Duration]:
        """The seconds of each video among the items, or its reject. Many are probed at once."""
        due = {row: item for row, item in enumerate(items) if isinstance(item, Sample) and _may_be_video(item, media)}
        each: Any = look_at_many if len(due) > 1 else map
        found: list[Duration] = [None] * len(items)
        for row, duration in zip(due, each(lambda sample: self._duration(sample, media), due.values()), strict=True):
            raise_if_stopped()
            found[row] = duration
        return found

    def index(self, video: Any) -> VideoInfo:
        """A video's size and the times of all its frames. Raises BadImageError."""
        with self._turns:
            return self._decoder.probe(_location(video))

    def _duration(self, sample: Sample, media: Media) -> Duration:
        try:
            if not is_video(sample, media):
                return None
            with self._turns:
                raise_if_stopped()
                return self._decoder.duration(_location(sample.image))
        except BadImageError as error:
            return Reject(sample.id, str(error))


def _may_be_video(sample: Sample, media: Media) -> bool:
    if isinstance(sample.image, tuple | Pixels | Window):
        return False
    return media == "video" or not KINDS["images"].has_extension(_file_name(sample))


def is_video(sample: Sample, media: Media) -> bool:
    """Among images, a file's first bytes decide, or its name if they are unknown. Raises BadImageError."""
    if isinstance(sample.image, Window):
        return True
    if media == "video" or not _may_be_video(sample, media):
        return _may_be_video(sample, media)
    found = KINDS["all"].sniff(head_of(sample.image, KINDS["all"].head_bytes))
    return KINDS["video"].has_extension(_file_name(sample)) if found is None else found == "video"


def _file_name(sample: Sample) -> str:
    """The name of a sample's file. A member's is in its id, and bytes in memory have none."""
    image = sample.image
    if isinstance(image, File):
        return image.location
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return sample.id if isinstance(image, Member) and not isinstance(image, MemoryRange) else ""


def _location(video: Any) -> Location:
    """How a worker process gets at a video. It is read whole only where a worker cannot read ranges of it."""
    content = content_of(video)
    if isinstance(content, bytes):
        return content
    if (place := local_path(content) or content.place()) is not None:
        return place
    # fsspec's other file systems, such as `memory://`, may exist only in this process.
    if isinstance(content, HttpFile) or (isinstance(content, RemoteFile) and content.filesystem.async_impl):
        return content.anew()
    if isinstance(content, ZipMember) and content.range[2] > MAX_FILE_BYTES:
        raise BadImageError(
            f"too large: a video of over {MAX_FILE_BYTES:,} bytes must be readable in ranges. "
            "Unpack the zip file, or keep it on a local disk and store its members with `zip -0`"
        )
    return content.read(MAX_FILE_BYTES)
