"""Which rows of a chunk are videos, and where each can be decoded from."""

import os
import time
from collections.abc import Callable, Iterator

import numpy as np

from patchline.configs.job import Media
from patchline.io.files import Blob, local_path
from patchline.loaders.chunk import Chunk, Route
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.formats import has_image_extension
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_formats import VIDEO_EXTENSIONS, VIDEO_HEAD_BYTES, is_video
from patchline.loaders.window import Window

_LARGE_MEMBER_BYTES = 2**22


def video_in_place(image: object, media: Media) -> Location | None:
    """Where a video lies on a local disk, from which the decoder reads only what it needs. Anything else is None.

    Under `all`, a small member of an archive is None too, since reading it is cheaper than a look at its first bytes.
    """
    is_certain = media == "video" or isinstance(image, Window)
    stored = image.video if isinstance(image, Window) else image
    if (path := local_path(stored)) is not None:
        return path if is_certain or has_image_extension(path, VIDEO_EXTENSIONS) else None
    place = stored.place() if isinstance(stored, Blob) else None
    if place is None or is_certain:
        return place
    return place if place[2] >= _LARGE_MEMBER_BYTES and _starts_as_video(*place[:2]) else None


def _starts_as_video(path: str, offset: int) -> bool:
    try:
        with open(path, "rb") as file:
            return is_video(os.pread(file.fileno(), VIDEO_HEAD_BYTES, offset))
    except OSError:  # Reading it whole then gives the reject.
        return False


class VideoProber:
    """The probe stage of a source with videos. Each video becomes a chunk of its own, and `probe_images` gets the rest.

    Indexing a video takes a worker process, so the decode stage does that.
    """

    def __init__(self, media: Media, probe_images: Callable[[Chunk], Iterator[Chunk]]) -> None:
        self._media = media
        self._probe_images = probe_images

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        done = 0
        for row in self._video_rows(chunk):
            if row > done:
                images, chunk = chunk.split(row - done)
                yield from self._probe_images(images)
            video, chunk = chunk.split(1)
            video.headers["route"] = Route.VIDEO
            video.probed_at = time.perf_counter()
            yield video
            done = row + 1
        if chunk.steps:
            yield from self._probe_images(chunk)

    def _video_rows(self, chunk: Chunk) -> list[int]:
        rows = []
        for row in np.flatnonzero((chunk.headers["route"] != Route.REJECTED) & (chunk.positions["count"] > 0)).tolist():
            image = getattr(chunk.samples[row], "image", None)
            content = chunk.contents[row]
            is_named = self._media == "video" or isinstance(image, Window)
            if not len(content):
                is_named = is_named or video_in_place(image, self._media) is not None
            if not (is_named or is_video(bytes(content[:VIDEO_HEAD_BYTES]))):
                continue
            if chunk.positions["count"][row] > 1:
                chunk.reject(row, "unsupported: a video must be alone in its sample. Make each video a sample")
            elif isinstance(image, Pixels):
                chunk.reject(row, "not a video: it is a decoded image. Set media to all to take both")
            else:
                rows.append(row)
        return rows
