"""The stages that take a step's samples to a batch: read, probe, decode and collate.

Start at `Engine.run`. docs/architecture.md has a diagram of the threads, processes and queues.
"""

import functools
import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from patchline.configs.job import AugmentConfig, LoaderConfig
from patchline.devices import default_threads
from patchline.loaders.chunk import FinishedChunk
from patchline.loaders.collate import Collated, Collator
from patchline.loaders.decode.backend import Backend
from patchline.loaders.decode.decoders import DaliOps
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.labels import Labels
from patchline.loaders.probe.prober import Prober
from patchline.loaders.read import REMOTE_READS, Reader
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step
from patchline.loaders.stages import Stage, StagePipeline
from patchline.loaders.views import ViewPlanner
from patchline.processors.plan import Processor

WAITS = ("reading", "cpu_decoding", "batching")  # what a consumer can wait for, as `Loader.stats` names it
_CHUNK_SAMPLES = 256  # with a token budget and no batch size
_READ_THREADS, _PROBE_THREADS, _DECODE_THREADS = 3, 3, 6


class Engine:
    """Runs passes over steps. Its decoders outlive a pass, until `release`."""

    def __init__(
        self, processor: Processor, config: LoaderConfig, backend: Backend, dali_ops: DaliOps | None = None
    ) -> None:
        self._processor = processor
        self._config = config
        self._backend = backend
        self._threads = config.threads or default_threads()
        self._max_samples = config.batch_size or _CHUNK_SAMPLES
        self._augment = config.augment if config.augment != AugmentConfig() or dali_ops else None
        self._geometries = GeometryTable(processor, config.max_patches)
        backend.configure(processor, self._max_samples, self._threads, config.augment, dali_ops)

    def run(
        self, steps: Iterable[Step], epoch: int = 0, labels: Labels | None = None, stop: threading.Event | None = None
    ) -> "Pass":
        """Start the threads of one pass. Closing it sets `stop`, for steps that take long to make."""
        config, decoders, stream = self._config, self._backend.decoders(), self._backend.stream
        remote_threads = ThreadPoolExecutor(REMOTE_READS, "patchline-remote")
        pillow_threads = ThreadPoolExecutor(self._threads, "patchline-pillow")
        hybrid_threads = self._threads if stream.device.type == "cuda" else 0
        plan_views = ViewPlanner(self._geometries, self._augment, config.seed, epoch)

        read = Reader(self._max_samples, config.max_file_bytes, labels, remote_threads)
        probe = Prober(config, self._geometries, self._backend.name == "dali", hybrid_threads)
        decode = functools.partial(decoders.finish, plan_views=plan_views, pillow_threads=pillow_threads)

        def load_stand_ins(samples: list[Sample | Reject]) -> Iterator[FinishedChunk]:
            for piece in read.slices([Step(samples)]):
                yield from (finished for chunk in read(piece) for part in probe(chunk) for finished in decode(part))

        collate = Collator(self._processor, stream, config.max_batch_pixels, load_stand_ins)
        # Small batches need more threads, to keep as many reads in flight and as many cores busy as large ones do.
        stages = [
            Stage("read", read, max(_READ_THREADS, math.ceil(REMOTE_READS / self._max_samples))),
            Stage("probe", probe, _PROBE_THREADS),
            Stage(
                "decode",
                decode,
                max(_DECODE_THREADS, math.ceil(self._threads / self._max_samples)),
                cost=lambda chunk: chunk.device_pixels,
                budget=_DECODE_THREADS * config.max_batch_pixels,
            ),
            Stage("collate", collate),
        ]
        return Pass(
            StagePipeline(read.slices(steps), stages, stop or threading.Event()), [remote_threads, pillow_threads]
        )

    def release(self) -> None:
        """Free the decoders. The next pass starts new ones."""
        self._backend.release()


class Pass:
    """The batches of one pass, in the order of its steps. An error in any thread is raised at its place among them."""

    def __init__(self, stages: StagePipeline, executors: list[Executor]) -> None:
        self._stages = stages
        self._executors = executors
        self.waited = dict.fromkeys(WAITS, 0.0)  # in seconds

    def __iter__(self) -> Iterator[Collated]:
        asked = time.perf_counter()
        for collated in self._stages:
            # A wait counts as reading until the batch's last chunk was probed, and as CPU decoding until Pillow ended.
            probed = max(collated.probed_at, asked)
            decoded = max(collated.pillow_waited_until, probed)
            for wait, seconds in zip(
                WAITS, (probed - asked, decoded - probed, time.perf_counter() - decoded), strict=True
            ):
                self.waited[wait] += seconds
            yield collated
            asked = time.perf_counter()

    def close(self) -> None:
        self._stages.close(self._executors)
