"""How long a source's videos are. Worker processes find out, so that a file that crashes FFmpeg costs only itself."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeGuard

from patchline.configs.job import MAX_FILE_BYTES, Media
from patchline.devices import usable_cores
from patchline.errors import BadImageError
from patchline.io.files import File
from patchline.io.locations import content_of
from patchline.io.remote_files import HttpFile, RemoteFile
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.probe.video_info import VideoInfo
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.listing import look_at_many
from patchline.loaders.sources.videos import StoredVideo, fetch_video, is_video, may_be_video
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
        due = {row: item for row, item in enumerate(items) if _may_be_whole_video(item, media)}
        each: Any = look_at_many if len(due) > 1 else map
        found: list[Duration] = [None] * len(items)
        for row, duration in zip(due, each(lambda sample: self._duration(sample, media), due.values()), strict=True):
            raise_if_stopped()
            found[row] = duration
        return found

    def index(self, image: Any, limit: int) -> VideoInfo:
        """A video's size and the times of all its frames. Raises BadImageError."""
        with self._turns:
            video = fetch_video(image, limit)
            return self._decoder.probe(video.location)

    def _duration(self, sample: Sample, media: Media) -> Duration:
        try:
            if not is_video(sample, media):
                return None
            with self._turns:
                raise_if_stopped()
                if (remote := _in_ranges(sample.image)) is not None:
                    return self._decoder.duration(remote)
                video = _fetch(sample.image)
                return self._decoder.duration(video.location)
        except BadImageError as error:
            return Reject(sample.id, str(error))


def _may_be_whole_video(item: Sample | Reject, media: Media) -> TypeGuard[Sample]:
    return isinstance(item, Sample) and not isinstance(item.image, Window) and may_be_video(item, media)


def _in_ranges(video: Any) -> File | None:
    """A remote file of which a worker process can fetch ranges. Others, as in `memory://`, may exist only here."""
    file = content_of(video)
    if isinstance(file, HttpFile) or (isinstance(file, RemoteFile) and file.filesystem.async_impl):
        return file.anew()
    return None


def _fetch(video: Any) -> StoredVideo:
    """No `max_file_bytes` is known while a source is opened, so a member that must be read whole has the default."""
    if isinstance(video, ZipMember) and video.range[2] > MAX_FILE_BYTES and video.place() is None:
        raise BadImageError(
            f"too large: a video of over {MAX_FILE_BYTES:,} bytes must be readable in ranges. "
            "Unpack the zip file, or keep it on a local disk and store its members with `zip -0`"
        )
    return fetch_video(video, MAX_FILE_BYTES)
