"""The stages that take a step's samples to a batch: read, probe, decode and collate.

Start at `Engine.run`. docs/architecture.md has a diagram of the threads, processes and queues.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from patchline.configs.job import AugmentConfig, LoaderConfig, Media
from patchline.devices import default_threads
from patchline.io.waiting import DaemonThreads
from patchline.loaders.chunk import Chunk, FinishedChunk, Times
from patchline.loaders.collate import Collated, Collator, Load
from patchline.loaders.decode.backend import Backend
from patchline.loaders.decode.decoders import DaliOps
from patchline.loaders.decode.video.clips import ClipDecoder, run_pixels
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.labels import Labels
from patchline.loaders.probe.prober import Prober
from patchline.loaders.probe.video_file import import_av
from patchline.loaders.probe.video_rows import VideoProber
from patchline.loaders.read import REMOTE_READS, REMOTE_VIDEO_READS, Reader
from patchline.loaders.schedule.steps import Step
from patchline.loaders.stages import Stage, StagePipeline
from patchline.loaders.targets.follow import TargetFollower
from patchline.loaders.targets.read import TargetReader, check_targets
from patchline.loaders.transformers_stage import held_pixels, with_transformers
from patchline.loaders.view_groups import view_groups
from patchline.loaders.views import ViewPlanner
from patchline.processors.plan import Processor

WAITS = ("reading", "cpu_decoding", "batching")  # what a consumer can wait for, as `Loader.stats` names it
_BUDGETED_SAMPLES = 256  # in a chunk, with a token budget and no batch size
_JOINED_STEPS, _JOINED_SAMPLES, _JOINED_PIXELS = 8, 512, 2**25  # the limits of a chunk that holds several steps
_READ_THREADS, _PROBE_THREADS, _DECODE_THREADS = 3, 3, 8
_NVDEC_THREADS = 16  # further ones, which wait for the videos on NVDEC. A GPU has up to eight engines.
_MIN_READS = 32  # The read stage holds at least this many samples, however short the chunks are.
_DECODING_BATCHES = 6  # The chunks in the decode stage have at most this many times `max_batch_pixels` together.


@dataclass(frozen=True)
class StageFunctions:
    """What each stage does to a chunk, and the threads to which the stages hand work. Any thread may call them.

    `decode` is `Decoders.finish`, which also plans the views and resizes them. `collator` makes a `Collator` from a
    function that loads stand-ins, the samples that fill a training batch in place of rejects.
    """

    read: Reader
    probe: Callable[[Chunk], Iterator[Chunk]]
    decode: Callable[[Chunk], Iterator[FinishedChunk]]
    collator: Callable[[Load], Collator]
    remote_threads: DaemonThreads
    thread_pool: ThreadPoolExecutor
    video_threads: DaemonThreads
    targets: TargetReader | None  # only with masks or boxes

    def new_collator(self) -> Collator:
        return self.collator(lambda stand_ins: self._up_to_collate(Step(stand_ins)))

    def load(self, step: Step) -> Collated:
        """Take a step that makes one batch through the stages, in the calling thread."""
        collate = self.new_collator()
        [collated] = (collated for finished in self._up_to_collate(step) for collated in collate(finished))
        return collated

    def _up_to_collate(self, step: Step) -> Iterator[FinishedChunk]:
        for unread in self.read.unread_chunks([step], join=False):
            for chunk in self.read(unread):
                for part in self.probe(chunk):
                    for annotated in self.targets(part) if self.targets else [part]:
                        yield from self.decode(annotated)


class Engine:
    """Runs passes over steps. Its decoders outlive a pass, until `release`.

    Each file is read and decoded once, and each of `processors` gets a view of it in a batch of its own. So does
    each view that `config.augment.views` asks for.
    """

    def __init__(
        self,
        processors: Sequence[Processor],
        config: LoaderConfig,
        backend: Backend,
        dali_ops: DaliOps | None = None,
        media: Media = "images",
    ) -> None:
        """Unless `media` is `images`, each processor needs its plan for video."""
        self._media = media
        if media != "images":
            import_av()
        if config.has_targets:
            check_targets(processors, config)
        self._groups = view_groups(processors, config)
        self._processors = [group.processor for group in self._groups for _ in group.numbers]  # one for each batch
        self._config = config
        self._backend = backend
        self._threads = config.threads or default_threads()
        self._video_thread_count = 2 * self._threads + (_NVDEC_THREADS if backend.stream.cuda else 0)
        self._batch_size = config.batch_size or _BUDGETED_SAMPLES
        typical_area = sum(processor.area(480, 640) for processor in self._processors)
        joined = min(_JOINED_STEPS * self._batch_size, _JOINED_SAMPLES, _JOINED_PIXELS // typical_area)
        self._chunk_samples = max(self._batch_size, joined)
        self._augments = config.augment != AugmentConfig() or dali_ops is not None
        of_groups = [group.processor for group in self._groups]
        self._geometries = [GeometryTable(processor, config.max_patches) for processor in of_groups]
        backend.configure(of_groups, self._chunk_samples, self._threads, config.augment, dali_ops)

    def run(
        self,
        steps: Iterable[Step],
        epoch: int = 0,
        labels: Labels | None = None,
        stop: threading.Event | None = None,
        *,
        join_steps: bool = False,
    ) -> "Pass":
        """Start the threads of one pass. Closing it sets `stop`, for steps that take long to make.

        `join_steps` is faster, but lets a step wait for the next ones, which in a live stream it must not.
        """
        config = self._config
        functions = self.stage_functions(epoch, labels)
        # Short chunks need more threads, to keep as many reads in flight and as many cores busy as long ones do.
        length = self._chunk_samples if join_steps else self._batch_size
        read_threads = max(_READ_THREADS, math.ceil((config.url_concurrency or _MIN_READS) / length))
        # A finished video keeps its thread until the videos before it are done, so there are more threads than cores.
        decode_threads = math.ceil(self._threads / length) if self._media == "images" else self._video_thread_count
        stages = [
            Stage("read", functions.read, read_threads, may_stall=True, executors=[functions.remote_threads]),
            Stage("probe", functions.probe, _PROBE_THREADS),
            *([Stage("targets", functions.targets, read_threads, may_stall=True)] if functions.targets else []),
            Stage(
                "decode",
                functions.decode,
                max(_DECODE_THREADS, decode_threads),
                cost=lambda chunk: chunk.device_pixels,
                budget=_DECODING_BATCHES * config.max_batch_pixels,
                executors=[functions.thread_pool, functions.video_threads],
            ),
            Stage("collate", functions.new_collator()),
        ]
        if not all(processor.is_native for processor in self._processors):
            process = functools.partial(with_transformers, self._backend.decoders().transformers, functions.load)
            budget = _DECODING_BATCHES * config.max_batch_pixels
            stages.append(Stage("transformers", process, self._threads, cost=held_pixels, budget=budget))
        chunks = functions.read.unread_chunks(steps, join=join_steps)
        return Pass(StagePipeline(chunks, stages, stop or threading.Event()))

    def stage_functions(self, epoch: int = 0, labels: Labels | None = None) -> StageFunctions:
        """Set the stages up for one epoch. This starts no thread."""
        config, decoders, stream = self._config, self._backend.decoders(), self._backend.stream
        remote_reads = config.url_concurrency or (REMOTE_READS if self._media == "images" else REMOTE_VIDEO_READS)
        remote_threads = DaemonThreads(remote_reads, "patchline-remote")
        thread_pool = ThreadPoolExecutor(self._threads, "patchline-pool")
        groups = list(zip(self._geometries, self._groups, strict=True))
        planners = [
            ViewPlanner(table, group.augment if self._augments else None, config.seed, epoch, group.numbers)
            for table, group in groups
        ]
        geometries = [table for table, group in groups for _ in group.numbers]

        read = Reader(
            self._chunk_samples,
            config.max_file_bytes,
            labels,
            remote_threads,
            remote_reads,
            config.url_timeout,
            self._media,
        )
        probe = Prober(config, geometries, self._backend.uses_dali, self._threads if stream.cuda else 0)
        targets = TargetReader(config, thread_pool, remote_threads) if config.has_targets else None
        follower = functools.partial(TargetFollower, device=stream.device) if targets else None
        decode = functools.partial(decoders.finish, planners=planners, thread_pool=thread_pool, follower=follower)
        collator = functools.partial(Collator, self._processors, stream, config.max_batch_pixels)
        video_threads = DaemonThreads(self._video_thread_count, "patchline-video")
        functions = StageFunctions(read, probe, decode, collator, remote_threads, thread_pool, video_threads, targets)
        return functions if self._media == "images" else self._with_video(functions, epoch)

    def _with_video(self, functions: StageFunctions, epoch: int) -> StageFunctions:
        """Let the probe and decode stages take videos, and pass the images on to `functions`."""
        config, decoders = self._config, self._backend.decoders()
        plans = [processor.video for processor in self._processors if processor.video is not None]
        video, augment = decoders.video(config.max_image_pixels), decoders.augmenters.get(config.augment)
        threads, stream = functions.video_threads, self._backend.stream
        decode = ClipDecoder(plans, config, epoch, video, threads, augment, stream, functions.decode)
        return replace(functions, probe=VideoProber(functions.probe, run_pixels(config)), decode=decode)

    def release(self) -> None:
        """Free the decoders. The next pass starts new ones."""
        self._backend.release()


class Pass:
    """The batches of one pass, in the order of its steps. An error in any thread is raised at its place among them."""

    def __init__(self, stages: StagePipeline) -> None:
        self._stages = stages
        self.waited = dict.fromkeys(WAITS, 0.0)  # in seconds

    def __iter__(self) -> Iterator[Collated]:
        asked = time.perf_counter()
        for collated in self._stages:
            self._count_wait(asked, collated.times)
            yield collated
            asked = time.perf_counter()

    def close(self) -> None:
        self._stages.close()

    def _count_wait(self, since: float, times: list[Times]) -> None:
        """Split the consumer's wait for a batch by what each of the batch's chunks, in turn, was still doing."""
        for chunk_times in times:
            for wait, until in zip(WAITS, chunk_times, strict=True):
                self.waited[wait] += max(until - since, 0.0)
                since = max(since, until)
        self.waited["batching"] += time.perf_counter() - since
