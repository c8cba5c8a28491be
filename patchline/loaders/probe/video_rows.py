"""The probe stage of a source with videos."""

import time
from collections.abc import Callable, Iterator

from patchline.loaders.chunk import Chunk, Route


class VideoProber:
    """Makes each video a chunk of its own, which costs `video_pixels` to decode, and gives `probe_images` the rest.

    Indexing a video takes a worker process, so the decode stage does that.
    """

    def __init__(self, probe_images: Callable[[Chunk], Iterator[Chunk]], video_pixels: int) -> None:
        self._probe_images = probe_images
        self._video_pixels = video_pixels

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        done = 0
        for row in _lone_videos(chunk):
            if row > done:
                images, chunk = chunk.split(row - done)
                yield from self._probe_images(images)
            video, chunk = chunk.split(1)
            video.device_pixels = self._video_pixels
            video.probed_at = time.perf_counter()
            yield video
            done = row + 1
        if chunk.steps:
            yield from self._probe_images(chunk)


def _lone_videos(chunk: Chunk) -> list[int]:
    """The rows that the read stage has found to be videos. One in a sample of several is rejected instead."""
    for row in chunk.rows_on(Route.VIDEO).tolist():
        if chunk.positions["count"][row] > 1:
            chunk.contents[row] = b""
            chunk.reject(row, "unsupported: a video must be alone in its sample. Make each video a sample")
    return list(chunk.rows_on(Route.VIDEO).tolist())
