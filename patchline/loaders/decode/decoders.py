"""The decode stage: a probed chunk through its decoders, and on to its finished views on the device."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from patchline.configs.job import Augmentation, AugmentConfig
from patchline.loaders.chunk import Chunk, FinishedChunk, Resized, Route, Times
from patchline.loaders.decode.cpu.decoder import PillowDecoder
from patchline.loaders.decode.dali.driver import NvjpegHandle
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.in_memory import gather_pixels
from patchline.loaders.decode.render import Augment, render
from patchline.loaders.decode.transformers_runner import TransformersRunner
from patchline.loaders.decode.transparency import Whitener
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.side_stream import SideStream
from patchline.loaders.views import ViewPlanner, Views, plan_views
from patchline.processors.plan import Processor

DaliOps = Callable[[Any, Any], Any]
Follower = Callable[[Chunk], Callable[[Processor, Views], Any]]  # `targets.follow.TargetFollower`
_SUSPICIOUS_REFUSALS = 16  # in one chunk. DALI refuses a sound file now and then, but so many point to a fault.


class Decoders:
    """DALI's pipelines and Pillow's worker processes, which start on first use and outlive a pass."""

    def __init__(
        self,
        processors: Sequence[Processor],
        stream: SideStream,
        nvjpeg: NvjpegHandle,
        *,
        use_dali: bool,
        use_nvdec: bool,
        max_samples: int,
        threads: int,
        augment: AugmentConfig,
        dali_ops: DaliOps | None,
    ) -> None:
        self._processors = processors
        self._stream = stream
        whitens = [processor.whitens_transparency for processor in processors]
        self._whitens = all(whitens)
        self._pillow = PillowDecoder(stream.device, threads, self._whitens)
        self._whitener = Whitener(stream.device, threads) if any(whitens) and not self._whitens else None
        self.transformers = TransformersRunner(stream, threads)
        self._threads = threads
        self._video: VideoDecoder | None = None
        self._nvdec_gpu = stream.device.index if use_nvdec and stream.cuda else None
        self._dali = None
        self.augmenters: dict[Augmentation | None, Augment] = {}
        if use_dali:
            from patchline.loaders.decode.dali.decoder import DaliDecoder

            self._dali = DaliDecoder(stream, max_samples, threads, nvjpeg)
        if changing := [settings for settings in augment.in_use if settings.needs_dali or dali_ops]:
            from patchline.loaders.decode.dali.augment import Augmenter

            self.augmenters = {x: Augmenter(x, dali_ops, stream, max_samples, threads) for x in changing}

    def finish(
        self, chunk: Chunk, planners: Sequence[ViewPlanner], thread_pool: Executor, follower: Follower | None = None
    ) -> Iterator[FinishedChunk]:
        """Decode a chunk and resize each processor's views. `thread_pool` does what runs beside the calling thread."""
        with self._stream.completed():
            decoded, pillow_done = self._decode(chunk, thread_pool)
            whitened = decoded + self._whitener.decode(chunk, thread_pool) if self._whitener else decoded
            follow = follower(chunk) if follower else None
            planned = plan_views(chunk, planners)
            rows = chunk.live_rows()
            resized = []
            for processor, planner, views in zip(self._processors, planners, planned, strict=True):
                images = whitened if processor.whitens_transparency else decoded
                pixels = render(processor, images, views, self.augmenters.get(planner.augment), self._stream.device)
                count = len(planner.view_numbers)
                for part, part_pixels in zip(views.split(count), pixels.tensor_split(count), strict=True):
                    counts = np.bincount(part.rows[part.is_output], minlength=len(chunk.samples))[rows]
                    resized.append(Resized(part.table["canvas"][part.is_output], part_pixels, counts))
                    resized[-1].targets = follow(processor, part) if follow else None
            del (
                decoded,
                whitened,
                images,
                follow,
            )  # The chunk may wait long for the next stage, and keeps only its views.
        chunk.contents = []
        times = Times(chunk.probed_at, pillow_done, time.perf_counter())
        yield FinishedChunk(chunk, rows, resized, times)

    def video(self, max_pixels: int) -> VideoDecoder:
        """The worker processes for video, whose frames may have up to `max_pixels`."""
        self._video = self._video or VideoDecoder(self._threads, max_pixels, self._nvdec_gpu)
        return self._video

    def close(self) -> None:
        if self._video is not None:
            self._video.close()
        self._pillow.close()
        self.transformers.close()
        if self._whitener is not None:
            self._whitener.close()
        self.augmenters = {}
        if self._dali is not None:
            self._dali.close()

    def _decode(self, chunk: Chunk, thread_pool: Executor) -> tuple[list[Decoded], float]:
        """Pillow and DALI work side by side. What DALI refuses then goes to Pillow, which decodes or rejects it."""
        with self._pillow.decoding(chunk, chunk.rows_on(Route.PILLOW), thread_pool) as wait_for_pillow:
            decoded, refused = self._dali.decode(chunk, thread_pool) if self._dali else ([], np.empty(0, np.int64))
            decoded += gather_pixels(chunk, self._stream.device, self._whitens, thread_pool)
            by_pillow = wait_for_pillow()
        pillow_done = time.perf_counter() if by_pillow else 0.0
        if len(refused):
            with self._pillow.decoding(chunk, refused, thread_pool) as wait_for_pillow:
                by_pillow += wait_for_pillow()
            if np.count_nonzero(chunk.headers["route"][refused] != Route.REJECTED) >= _SUSPICIOUS_REFUSALS:
                warnings.warn(
                    "DALI refuses many JPEGs that Pillow can read. Pillow decodes them instead, which is much slower: "
                    "check the GPU's free memory and driver, or use the backend pillow",
                    stacklevel=1,
                )
        return decoded + by_pillow, pillow_done
