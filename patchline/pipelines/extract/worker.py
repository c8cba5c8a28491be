"""One device's loader, encoders and writer, working through tasks without a pause between them."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from patchline.configs.job import Job
from patchline.encoders.float8 import precision
from patchline.errors import PatchlineError, first_line
from patchline.loaders.collate import Collated
from patchline.loaders.decode.backend import Backend
from patchline.loaders.engine import Engine
from patchline.loaders.sample import strict_error
from patchline.loaders.schedule.steps import Step
from patchline.loaders.sources import UserStream
from patchline.memory import is_out_of_memory
from patchline.pipelines.extract.budgets import halved, with_budgets
from patchline.pipelines.extract.encoding import Encoding, ShrinkingEncoder
from patchline.pipelines.extract.extractor import make_extractors
from patchline.pipelines.extract.models import PinnedModel
from patchline.pipelines.extract.planning import Task, embeddable
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.parts import part_name
from patchline.pipelines.store.rows import no_rows
from patchline.pipelines.store.writer import Writer
from patchline.processors.video.load import with_video

STAGES = ("reading", "decoding", "encoder", "writing")
_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True)
class Setup:
    """What a worker made of the job's `auto`s."""

    dims: dict[str | None, int]  # by each model's key, as are the dtypes
    dtypes: dict[str | None, str]
    device: str
    backend: str
    batch_size: int


@dataclass
class Tally:
    """What workers have done in a run, and the seconds that each stage took."""

    rows: int = 0
    skipped_videos: int = 0  # members of shards
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    shrunk: bool = False
    overtaken: bool = False  # by another run, in some unit
    failures: list[tuple[Task, str]] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.skipped_videos += other.skipped_videos
        self.shrunk |= other.shrunk
        self.seconds = {stage: self.seconds[stage] + other.seconds[stage] for stage in STAGES}
        self.failures += other.failures

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started


class Worker:
    """Embeds tasks on one device, and writes their parts to `folder`."""

    def __init__(self, job: Job, models: Sequence[PinnedModel], device: torch.device, folder: Folder) -> None:
        self._backend = Backend(job.loader.backend, device)  # This comes first, so that it starts beside the weights.
        with contextlib.ExitStack() as held:
            held.callback(self._backend.release)
            encoders = {model.key: held.enter_context(model.loaded(device)) for model in models}
            extractors = make_extractors(job, models, list(encoders.values()))
            self._media = job.source.media
            wanted = [with_video(encoder.processor, self._media) for encoder in encoders.values()]
            for encoder, processor in zip(encoders.values(), wanted, strict=True):
                if self._media != "images" and processor.video is not None:
                    encoder._check_video(processor.video)
            self._processors = list(dict.fromkeys(wanted))  # Models with equal processors share a view.
            self._batch_indices = list(map(self._processors.index, wanted))
            self._config = with_budgets(job.loader, self._processors, device)
            self._engine = Engine(self._processors, self._config, self._backend, media=self._media)
            self._held = held.pop_all()
        self._encoder = ShrinkingEncoder(extractors)
        self._decoding_shrunk = False
        self._folder = folder
        self._stores_tokens = any(model.job.features.pooling == "tokens" for model in models)
        self._no_rows = no_rows([extractor.columns for extractor in extractors])
        self._depth = _BATCHES_IN_FLIGHT if device.type == "cuda" else 0
        dims = {key: encoder.dim for key, encoder in encoders.items()}
        dtypes = {key: precision(encoder) for key, encoder in encoders.items()}
        self.setup = Setup(dims, dtypes, str(device), self._backend.name, self._config.batch_size or 1)

    def run(self, tasks: Sequence[Task], advance: Callable[[int], None]) -> Tally:
        """Do `tasks`, queueing work for the device and collecting it later. `advance` gets the inputs done."""
        tally = Tally()
        writer = Writer(self._folder, self._no_rows)
        smaller = None
        try:
            self._run(tasks, advance, writer, tally)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # The encoder splits its own batches, so this was the loader. The tasks stay pending for the next round.
            smaller = halved(self._config)
            if smaller is None or any(isinstance(task.source, UserStream) for task in tasks):
                raise PatchlineError(
                    f"memory ran out while decoding ({first_line(error)}): free the device, or lower "
                    "loader.batch_size and loader.max_batch_pixels, and run again"
                ) from error
        if smaller is not None:  # Past the block above, the traceback no longer holds the attempt's tensors.
            self._decoding_shrunk = True
            self._engine.release()
            torch.cuda.empty_cache()
            self._config = smaller
            self._engine = Engine(self._processors, self._config, self._backend, media=self._media)
        tally.rows = writer.rows
        tally.shrunk = smaller is not None or self._encoder.shrunk
        tally.overtaken = bool(writer.given_up)
        return tally

    def _run(self, tasks: Sequence[Task], advance: Callable[[int], None], writer: Writer, tally: Tally) -> None:
        in_flight: deque[tuple[Collated, list[Encoding]]] = deque()
        work = (step for task in tasks for step in self._steps(task, writer))
        join_steps = not (self._decoding_shrunk or any(isinstance(task.source, UserStream) for task in tasks))
        with contextlib.closing(writer), contextlib.closing(self._engine.run(work, join_steps=join_steps)) as batches:
            for collated in batches:
                with tally.timing("encoder"):
                    in_flight.append((collated, self._start(collated)))
                while len(in_flight) > self._depth:
                    advance(self._collect(*in_flight.popleft(), writer, tally))
            while in_flight:
                advance(self._collect(*in_flight.popleft(), writer, tally))
            with tally.timing("writing"):
                writer.close()
        tally.seconds |= {"reading": batches.waited["reading"]}
        tally.seconds |= {"decoding": batches.waited["cpu_decoding"] + batches.waited["batching"]}

    def close(self) -> None:
        """Free the decoders, and give back the modules of the user's."""
        self._held.close()

    def _start(self, collated: Collated) -> list[Encoding]:
        if not collated.batches:
            return []
        return self._encoder.start([collated.batches[index] for index in self._batch_indices])

    def _steps(self, task: Task, writer: Writer) -> Iterator[Step]:
        """Yield a task's steps. One without inputs follows and marks the unit's end, unless a limit cuts it short."""
        unit, piece = task.target.unit, task.target.piece
        if not isinstance(task.source, UserStream) and self._folder.file(part_name(unit, piece)).exists():
            return  # Another run got here first.
        items = (embeddable(item, self._stores_tokens) for item in task.items())
        taken = 0
        while unit not in writer.given_up and (chunk := list(itertools.islice(items, self._config.batch_size))):
            taken += len(chunk)
            yield Step(chunk, task, tag_within=lambda count: task)
        if (taken or not task.is_finished) and taken != task.limit:
            yield Step([], task)

    def _collect(self, collated: Collated, encodings: list[Encoding], writer: Writer, tally: Tally) -> int:
        """Wait for a batch's features and hand them to the writer. Returns how many inputs that has done."""
        task: Task = collated.tag
        with tally.timing("encoder"):
            outcomes = [*(encoding.wait() for encoding in encodings), (None, [], collated.rejects)]
        with tally.timing("writing"):
            for rows, metadata, bad in outcomes:
                # Under strict, a bad file stays due, so that the next run tries it again.
                writer.add(task.target, rows, metadata, [] if self._config.strict else bad)
            if self._config.strict and (first := next((bad[0] for _, _, bad in outcomes if bad), None)):
                raise strict_error(first)
            if not collated.inputs:
                writer.finish(task.target, task.source.skipped)
                tally.skipped_videos += task.source.skipped_videos
        return collated.inputs
