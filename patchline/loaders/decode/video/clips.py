"""The decode stage for a video: index it, sample its frames, and decode and resize those a few at a time."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import torch

from patchline.configs.job import LoaderConfig
from patchline.devices import upload_bytes
from patchline.errors import BadImageError
from patchline.loaders.chunk import POSITION, Chunk, FinishedChunk, Resized, Route, Times
from patchline.loaders.clip_frames import frames_of, random_window, sample_clip
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.render import Augment, render
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import VideoInfo
from patchline.loaders.recent import REMEMBERED_INDEXES, RecentResults
from patchline.loaders.side_stream import SideStream
from patchline.loaders.views import ViewPlanner, Views, draw_keys
from patchline.ops._views import upright_sizes
from patchline.processors.video.plan import Clip, VideoPlan

_RUN_PIXELS = 2**25  # 16 frames of 1080p


def run_pixels(config: LoaderConfig) -> int:
    """How many pixels of one video are decoded at a time."""
    return min(_RUN_PIXELS, config.max_batch_pixels)


class _Planned(NamedTuple):
    """What one processor wants of a video. `views.rows` counts the clip's frames."""

    clip: Clip
    views: Views


@dataclasses.dataclass
class ClipDecoder:
    """Call it with each probed chunk, from any thread. One that is not a video goes to `decode_images`."""

    plans: Sequence[VideoPlan]
    config: LoaderConfig
    epoch: int
    decoder: VideoDecoder
    threads: Executor  # They wait for the decoder, so that closing a pass need not.
    augment: Augment | None
    stream: SideStream
    decode_images: Callable[[Chunk], Iterator[FinishedChunk]]

    def __post_init__(self) -> None:
        config = self.config
        self._tables = [GeometryTable(plan.frames, None) for plan in self.plans]
        self._planners = [ViewPlanner(table, config.augment, config.seed, self.epoch) for table in self._tables]
        self._indexes: RecentResults[VideoInfo] = RecentResults(REMEMBERED_INDEXES)

    def __call__(self, chunk: Chunk) -> Iterator[FinishedChunk]:
        if not len(chunk.rows_on(Route.VIDEO)):
            yield from self.decode_images(chunk)
            return
        try:
            resized = self._finish(chunk)
        except BadImageError as error:
            chunk.reject(0, str(error))
            nothing = torch.empty(0, dtype=torch.uint8, device=self.stream.device)
            resized = [Resized(np.empty((0, 2), np.int64), nothing, np.empty(0, np.int64))] * len(self.plans)
        chunk.contents = []
        now = time.perf_counter()
        yield FinishedChunk(chunk, chunk.live_rows(), resized, Times(chunk.probed_at, now, now))

    def _finish(self, chunk: Chunk) -> list[Resized]:
        image = getattr(chunk.samples[0], "image", None)
        location = chunk.contents[0].location
        info = self._indexes.get(image, lambda: self.threads.submit(self.decoder.probe, location).result())
        chunk.headers["size"], chunk.headers["orientation"] = (info.height, info.width), info.orientation
        window = frames_of(image, info)
        if seconds := self.config.augment.window_seconds:
            [key] = draw_keys(chunk, np.arange(1))
            window = random_window(window, info, seconds, self.config.seed, self.epoch, key)
        clips = [sample_clip(window, info, plan.sampling) for plan in self.plans]
        planned = [self._plan(chunk, index, clip) for index, clip in enumerate(clips)]
        with self.stream.completed():
            runs = zip(*self._render_runs(location, info, planned), strict=True)
            pixels = [torch.cat(parts) for parts in runs]
        return [
            Resized(views.table["canvas"][views.is_output], flat, np.array([len(clip.frames)]), [clip])
            for (clip, views), flat in zip(planned, pixels, strict=True)
        ]

    def _plan(self, chunk: Chunk, index: int, clip: Clip) -> _Planned:
        """Plan one frame and repeat it, so that all frames get the same size, crop and flip."""
        count = len(clip.frames)
        [size] = upright_sizes(chunk.headers["size"], chunk.headers["orientation"]).tolist()
        if reason := self._tables[index].refusal(size[0], size[1], count):
            raise BadImageError(reason)
        views = self._planners[index](dataclasses.replace(chunk, positions=np.array([(0, count)], POSITION)))
        self._check_size(index, count, count * int(views.table["canvas"][views.is_output].prod(1).sum()))
        rows = np.arange(count).repeat(len(views.table))
        numbers = None if views.numbers is None else np.tile(views.numbers, (count, 1))
        return _Planned(clip, Views(np.tile(views.table, count), rows, numbers))

    def _check_size(self, index: int, frames: int, pixels: int) -> None:
        way_out = "Take fewer frames with processor.video.num_frames or fps, or cut it with source.clip_seconds"
        if pixels > self.config.max_image_pixels:
            raise BadImageError(
                f"too large: its {frames:,} resized frames have {pixels:,} pixels, over the limit of "
                f"{self.config.max_image_pixels:,} (loader.max_image_pixels). {way_out}"
            )
        patches, limit = self.plans[index].frames.patches, self.config.max_patches
        if patches and limit and pixels // patches.size**2 > limit:
            raise BadImageError(
                f"too large: its {pixels // patches.size**2:,} patches are more than a batch holds "
                f"(max_patches is {limit:,}). {way_out}"
            )

    def _render_runs(
        self, location: Location, info: VideoInfo, planned: Sequence[_Planned]
    ) -> Iterator[list[torch.Tensor]]:
        """Decode each frame that any processor wants once, and yield each processor's bytes for a run of them."""
        wanted = np.unique(np.concatenate([clip.frames for clip, _ in planned]))
        frame_pixels = info.height * info.width
        length = max(run_pixels(self.config) // frame_pixels, 1)
        for run in np.split(wanted, range(length, len(wanted), length)):
            frames = self.threads.submit(self.decoder.decode, location, info, run).result()
            pixels = upload_bytes(frames.reshape(-1), self.stream.device)
            rendered = []
            for plan, (clip, views) in zip(self.plans, planned, strict=True):
                rows = np.flatnonzero(np.isin(clip.frames, run))
                decoded = Decoded(rows, 3 * frame_pixels * run.searchsorted(np.take(clip.frames, rows)), pixels)
                is_in_run = np.isin(views.rows, rows)
                numbers = None if views.numbers is None else views.numbers[is_in_run]
                part = Views(views.table[is_in_run], views.rows[is_in_run], numbers)
                rendered.append(render(plan.frames, [decoded], part, self.augment, self.stream.device))
            del frames, pixels, decoded  # They would stay while the next run is decoded.
            yield rendered
