"""The public iterator over batches."""

import atexit
import functools
import numbers
import os
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self

import torch

from patchline.batch import Batch
from patchline.configs.build import build_job
from patchline.configs.job import MAX_BATCH_PIXELS, MAX_FILE_BYTES, MAX_IMAGE_PIXELS, SHUFFLE_BUFFER, Backend
from patchline.configs.job_file import load_job
from patchline.devices import resolve_device, resolve_ranks
from patchline.errors import PatchlineError
from patchline.loaders.engine import DaliOps, Engine
from patchline.loaders.labels import Labels
from patchline.loaders.prefetch import STAGES, Prefetcher
from patchline.loaders.sample import Reject, no_usable_image, strict_error
from patchline.loaders.schedule.order import Order, Position
from patchline.loaders.schedule.state import DataSet, State, read_state
from patchline.loaders.sources import SourceSpec, open_configured, open_source
from patchline.processors.load import load_processor
from patchline.processors.plan import Processor

_BATCH_SIZE = 64
_OPEN_PASSES: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()


@atexit.register
def _close_open_passes() -> None:
    """Any later, their threads could no longer be stopped."""
    for batches in list(_OPEN_PASSES):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()


class Loader:
    """Iterates over a source as uint8 batches on `device`. Each iteration is this rank's share of one epoch.

    A file that gives no image goes to `rejects`, or raises with `strict=True`. docs/loading.md and docs/training.md
    have the options.
    """

    batch_sampler = None  # Lightning asks for it wherever there is a `sampler`.

    def __init__(
        self,
        source: SourceSpec,
        processor: str | os.PathLike[str] | Processor,
        *,
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        labels: str | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        augment: Mapping[str, Any] | None = None,
        dali_ops: DaliOps | None = None,
        max_patches: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_steps: bool | None = None,
        shuffle_buffer: int = SHUFFLE_BUFFER,
        backend: Backend = "auto",
        strict: bool = False,
        threads: int | None = None,
        max_image_pixels: int = MAX_IMAGE_PIXELS,
        max_file_bytes: int = MAX_FILE_BYTES,
        max_batch_pixels: int = MAX_BATCH_PIXELS,
    ) -> None:
        batch_size = _BATCH_SIZE if batch_size is None and max_patches is None else batch_size
        batching = {"batch_size": batch_size, "max_patches": max_patches, "drop_last": drop_last, "labels": labels}
        order = {"shuffle": shuffle, "seed": seed, "even_steps": even_steps, "shuffle_buffer": shuffle_buffer}
        decoding = {"backend": backend, "strict": strict, "threads": threads, "augment": augment}
        limits = {"image_pixels": max_image_pixels, "file_bytes": max_file_bytes, "batch_pixels": max_batch_pixels}
        options = batching | order | decoding | {f"max_{name}": value for name, value in limits.items()}
        self._config = config = build_job({"loader": options}).loader
        self._ranks = functools.partial(resolve_ranks, rank, world_size)
        self._ranks()
        self.device = resolve_device(device)
        self._source = open_source(source)
        self.processor = processor if isinstance(processor, Processor) else load_processor(processor)
        if max_patches and self.processor.patches is None:
            raise PatchlineError(
                f"max_patches is for native-resolution processors, and {self.processor.family} gives whole images "
                "of one size: use batch_size"
            )
        self._labels = None if labels is None else Labels(labels, self._source)
        self._order = Order(self._source, self.processor, config)
        self._engine = Engine(self.processor, config, self.device, dali_ops)
        self.backend = self._engine.backend
        self.rejects: list[Reject] = []
        self._at = 0, Position()  # the epoch and position that were reached
        self._next = self._at  # where the next pass starts
        self._was_peek = False
        self._passes: set[Prefetcher] = set()
        self._latest: Prefetcher | None = None  # the pass that moves the state
        self._counts: Counter[str] = Counter()
        self._seconds = dict.fromkeys(("consumer", *STAGES), 0.0)

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """The loader of a job's YAML file. `settings` are dotted keys, and `options` are the constructor's."""
        job = load_job(path, settings or {})
        source = open_configured(job.source.paths, job.source)
        processor = load_processor(job.model.name, revision=job.model.revision, **job.processor)
        from_file: dict[str, Any] = {"processor": processor, "device": job.run.device, **job.loader.model_dump()}
        return cls(source, **from_file | options)

    @property
    def skipped(self) -> int:
        """How many entries of the source were passed over as not being images."""
        return self._source.skipped

    @property
    def classes(self) -> list[str] | None:
        """With `labels="folders"`, each label's folder."""
        return self._labels.classes if self._labels else None

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the one that comes next."""
        return (self._at if self._latest in self._passes else self._next)[0]

    @property
    def sampler(self) -> Self:
        """Where Lightning, and loops written for `DistributedSampler`, look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch: from the start, unless a state within it has just been loaded."""
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise PatchlineError(f"epoch is {epoch!r}, but must be a whole number from 0")
        if epoch != self._next[0]:
            self._next = int(epoch), Position()
        # Lightning sets the epoch of a stream after it has taken the first batch.
        if not (self._latest in self._passes and epoch == self._at[0]):
            self._at, self._latest = self._next, None

    def state_dict(self) -> dict[str, Any]:
        """Where the last batch that was handed out ended. It is small, and JSON."""
        (epoch, position), terms = self._at, self._order.terms(self._ranks()[1])
        return State(
            format_version=1, data_set=self._data_set, order=terms, epoch=epoch, **position._asdict()
        ).model_dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there."""
        saved = read_state(state, self._source.name, self._data_set, self._order.terms(self._ranks()[1]))
        self._at = self._next = saved.epoch, Position(saved.consumed, saved.last_id, saved.within)
        self._latest, self._was_peek = None, False

    @functools.cached_property
    def _data_set(self) -> DataSet:
        return DataSet.of(self._source, self._config.max_file_bytes)

    def stats(self) -> dict[str, Any]:
        """Counts over all passes, and their time: spent by the consumer, or waiting for one of the stages."""
        seconds = dict(self._seconds)
        for running in self._passes:
            seconds |= {stage: seconds[stage] + waited for stage, waited in running.waited.items()}
        counts = {name: self._counts[name] for name in ("batches", "images", "rejects", "repeats")}
        return {**counts, "seconds": seconds, "limited_by": max(seconds, key=seconds.__getitem__)}

    def __len__(self) -> int:
        length = self._order.length(self.epoch, *self._ranks())
        if length is None:
            raise TypeError(f"{self._source.name} is a stream whose number of batches is not known")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        _OPEN_PASSES.add(batches := self._one_pass())
        return batches

    def _one_pass(self) -> Generator[Batch, None, None]:
        self._at = epoch, start = self._next
        self.rejects = rejects = []
        delivered, completed, ranks, stop = 0, False, self._ranks(), threading.Event()
        steps = self._order.steps(epoch, start, *ranks, stop)
        self._latest = run = self._engine.run(steps, epoch, self._labels, stop)
        self._passes.add(run)
        try:
            for step, batch, new_rejects in run:
                rejects += new_rejects
                self._counts["rejects"] += len(new_rejects)
                if rejects and self._config.strict:
                    raise strict_error(rejects[0])
                completed, delivered = step.tag.is_last, delivered + (batch is not None)
                if self._latest is run:
                    self._at = epoch, step.tag
                    # One look at a first batch uses up no epoch. A loop that takes each batch that way must get on.
                    if delivered > 1 or completed or self._was_peek:
                        self._next = epoch + 1, Position()
                if batch is not None:
                    handed_out = self._hand_out(batch)
                    try:
                        yield batch
                    finally:
                        self._seconds["consumer"] += time.perf_counter() - handed_out
            if stop.is_set():
                raise PatchlineError("the loader was closed in the middle of this pass: start a new one")
            completed = True
        finally:
            batch, self._was_peek = None, delivered == 1 and not completed
            self._stop(run)
            if not (completed or self._passes):
                self._engine.release()
        if self._latest is run:
            self._at = self._next = epoch + 1, Position()
        if not (delivered or start != Position()) and (rejects or (ranks[1] == 1 and not self._config.drop_last)):
            if ranks[1] == 1:
                raise PatchlineError(no_usable_image(f"{self._source.name} gave", rejects))
            # The other ranks may have images, and an error here would leave them waiting.
            warnings.warn(no_usable_image(f"{self._source.name} gave rank {ranks[0]}", rejects), stacklevel=2)

    def _hand_out(self, batch: Batch) -> float:
        self._counts.update(batches=1, images=len(batch), repeats=batch.repeats)
        for tensor in (batch.pixels, batch.labels):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:  # It is reused only after this stream's work.
                tensor.record_stream(torch.cuda.current_stream(self.device))
        return time.perf_counter()

    def _stop(self, run: Prefetcher) -> None:
        if run in self._passes:
            run.close()
            self._passes.discard(run)
            for stage, waited in run.waited.items():
                self._seconds[stage] += waited

    def close(self) -> None:
        """Stop all threads and free the decoders. It can be repeated, and a later pass starts them again."""
        for run in list(self._passes):
            self._stop(run)
        self._engine.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
