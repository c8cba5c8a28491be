"""The collate stage: finished chunks to batches. This is the one place where a batch's images are settled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from patchline.batch import Batch
from patchline.batch_ops import as_column, replaced, shaped
from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.loaders.chunk import FinishedChunk, Route, StepPart, Times, pick
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step
from patchline.loaders.side_stream import SideStream
from patchline.loaders.targets.follow import add_targets
from patchline.ops._views import upright_sizes
from patchline.processors.plan import Processor
from patchline.processors.video.plan import Clip

Load = Callable[[list[Sample | Reject]], Iterable[FinishedChunk]]
_MAX_FAILED_SPARES = 10_000


class Collated(NamedTuple):
    """What came of a step, or of the part of one that fits a batch."""

    tag: Any  # the step's, or the one for the place where it was cut
    inputs: int  # how many of the step's samples this covers
    batches: list[Batch]  # the same samples for each processor, or no batch if all of them are rejects
    rejects: list[Reject]
    times: list[Times]  # of its chunks
    step: Step  # these inputs as a step of their own, from which a later stage can have the batch made again

    @property
    def batch(self) -> Batch | None:
        """The first processor's batch."""
        return self.batches[0] if self.batches else None


class _Span(NamedTuple):
    """Whole samples of a chunk: its live rows from `first` up to, but without, `last`."""

    finished: FinishedChunk
    first: int
    last: int

    @property
    def rows(self) -> np.ndarray:
        return self.finished.rows[self.first : self.last]

    def pixels(self, index: int) -> torch.Tensor:
        """The views' bytes, for the processor at `index`."""
        return self.finished.resized[index].pixels_of(self.first, self.last)

    def samples(self) -> list["_Span"]:
        """A span for each of its samples."""
        starts = self.first + np.flatnonzero(self.finished.chunk.positions["place"][self.rows] == 0)
        return [_Span(self.finished, *ends) for ends in itertools.pairwise([*starts.tolist(), self.last])]


@dataclass
class _OpenBatch:
    spans: list[_Span] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    times: list[Times] = field(default_factory=list)
    inputs: int = 0
    samples: int = 0  # the inputs that are no rejects
    pixels: int = 0

    def add(self, finished: FinishedChunk, start: int, stop: int) -> None:
        """Take the chunk's rows from `start` to `stop`."""
        chunk = finished.chunk
        first, last = finished.rows.searchsorted([start, stop]).tolist()
        if first < last:
            self.spans.append(_Span(finished, first, last))
        starts_sample = chunk.positions["place"][start:stop] == 0
        is_rejected = chunk.headers["route"][start:stop] == Route.REJECTED
        self.rejects += pick(chunk.samples, start + np.flatnonzero(starts_sample & is_rejected))
        self.times.append(finished.times)
        self.inputs += int(starts_sample.sum())
        self.samples = self.inputs - len(self.rejects)
        self.pixels += int(finished.areas(first, last).sum())


class Collator:
    """Call it with each finished chunk in order, from one thread.

    `load` takes stand-ins through the earlier stages' functions in this thread. They are rare, and are known to be
    needed only here.
    """

    def __init__(self, processors: Sequence[Processor], stream: SideStream, max_pixels: int, load: Load) -> None:
        self._processors = processors
        self._stream = stream
        self._max_pixels = max_pixels
        self._load = load
        self._open = _OpenBatch()
        self._inputs_done = 0  # of the current step, in batches that were cut short

    def __call__(self, finished: FinishedChunk) -> Iterator[Collated]:
        start = 0
        for part in finished.chunk.steps:
            yield from self._take(finished, part, start)
            start += part.rows

    def _take(self, finished: FinishedChunk, part: StepPart, start: int) -> Iterator[Collated]:
        """Add one step's rows, from `start` on. A batch ends with its step, or earlier if it may and is too large."""
        step: Step = part.step
        stop = start + part.rows
        while step.tag_within is not None and (cut := self._first_row_past_limit(finished, start, stop)) is not None:
            self._open.add(finished, start, cut)
            first, self._inputs_done = self._inputs_done, self._inputs_done + self._open.inputs
            yield self._close(Step(step.samples[first : self._inputs_done], step.tag_within(self._inputs_done)), 0)
            start = cut
        self._open.add(finished, start, stop)
        if part.ends_step:
            rest = Step(step.samples[self._inputs_done :], step.tag, step.min_images, step.spares)
            self._inputs_done = 0
            repeats = max(step.min_images - self._open.samples, 0)
            if repeats:
                self._open.spans += self._stand_ins(step, repeats)
            yield self._close(rest, repeats)

    def _first_row_past_limit(self, finished: FinishedChunk, start: int, stop: int) -> int | None:
        """Where the first of these samples starts that no longer fits the open batch. A batch's first always fits."""
        first, last = finished.rows.searchsorted([start, stop]).tolist()
        totals = self._open.pixels + finished.areas(first, last).cumsum()
        starts = np.flatnonzero(finished.chunk.positions["place"][finished.rows[first:last]] == 0)
        is_past_limit = totals[np.append(starts, len(totals))[1:] - 1] > self._max_pixels
        is_past_limit[: 0 if self._open.samples else 1] = False
        return int(finished.rows[first + starts[is_past_limit.argmax()]]) if is_past_limit.any() else None

    def _stand_ins(self, step: Step, wanted: int) -> list[_Span]:
        """`wanted` other samples. A spare that fails is reported in its own step, not here."""
        spares, found = iter(step.spares()), _OpenBatch()
        while len(found.rejects) < _MAX_FAILED_SPARES and (
            some := list(itertools.islice(spares, wanted - found.samples))
        ):
            for finished in self._load(some):
                found.add(finished, 0, len(finished.chunk.samples))
        if not found.samples:
            example = "".join(f", such as {x.id} ({x.reason})" for x in (self._open.rejects + found.rejects)[:1])
            raise PatchlineError(f"there is no usable image for this step: all that were tried are rejects{example}")
        singles = [single for span in found.spans for single in span.samples()]
        return found.spans + list(itertools.islice(itertools.cycle(singles), wanted - found.samples))

    def _close(self, step: Step, repeats: int) -> Collated:
        closed, self._open = self._open, _OpenBatch()
        batches = [self._batch(closed.spans, repeats)] if closed.spans else []
        batches += [self._like(batches[0], index, closed.spans) for index in range(1, len(self._processors)) if batches]
        if batches and closed.spans[0].finished.resized[0].targets is not None:
            with self._stream.completed():
                for index, batch in enumerate(batches):
                    add_targets(batch, [(x.finished.resized[index].targets, x.first, x.last) for x in closed.spans])
        return Collated(step.tag, closed.inputs, batches, closed.rejects, closed.times, step)

    def _like(self, first: Batch, index: int, spans: list[_Span]) -> Batch:
        """The batch for the processor at `index`, which shares its samples' lists and labels with the first one's."""
        processor = self._processors[index]
        canvases = [span.finished.resized[index].canvases_of(span.first, span.last) for span in spans]
        counts = np.concatenate([span.finished.resized[index].counts[span.first : span.last] for span in spans])
        pixels, grids = shaped(self._on_device(index, spans, None)[0], np.concatenate(canvases), processor)
        own = {"grid_counts": counts[counts > 0].tolist(), "clips": self._clips(index, spans)}
        return replaced(first, pixels=pixels, grids=grids, processor=processor, **own)

    def _clips(self, index: int, spans: list[_Span]) -> list[Clip | None]:
        """`Batch.clips` for the processor at `index`."""
        clips: list[Clip | None] = []
        for span in spans if self._processors[index].video else ():
            resized = span.finished.resized[index]
            clips += resized.clips or [None] * int(np.count_nonzero(resized.counts[span.first : span.last]))
        return clips

    def _batch(self, spans: list[_Span], repeats: int) -> Batch:
        """The first processor's batch."""
        processor = self._processors[0]
        samples: list[Sample] = []
        label_values: list[Any] = []
        sizes: list[tuple[int, int]] = []
        image_counts: list[int] = []
        grid_counts: list[int] = []
        canvases = []
        for span in spans:
            chunk, resized = span.finished.chunk, span.finished.resized[0]
            positions = chunk.positions[span.rows]
            sample_rows = span.rows[positions["place"] == 0]
            samples += pick(chunk.samples, sample_rows)
            label_values += pick(chunk.labels, sample_rows) if chunk.labels else []
            image_counts += chunk.positions["count"][sample_rows].tolist()
            is_image = positions["count"] > 0
            headers = chunk.headers[span.rows[is_image]]
            heights, widths = upright_sizes(headers["size"], headers["orientation"]).T.tolist()
            sizes += zip(widths, heights, strict=True)
            grid_counts += resized.counts[span.first : span.last][is_image].tolist()
            canvases.append(resized.canvases_of(span.first, span.last))
        pixels, labels = self._on_device(0, spans, as_column(label_values) if label_values else None)
        pixels, grids = shaped(pixels, np.concatenate(canvases), processor)
        return Batch(
            ids=[sample.id for sample in samples],
            pixels=pixels,
            grids=grids,
            sizes=sizes,
            metadata=[dict(sample.metadata) for sample in samples],
            processor=processor,
            labels=labels,
            repeats=repeats,
            image_counts=image_counts,
            grid_counts=grid_counts,
            clips=self._clips(0, spans),
        )

    def _on_device(self, index: int, spans: list[_Span], labels: Any) -> tuple[torch.Tensor, Any]:
        """The pixels in one piece, and the labels.

        On a GPU, a batch from a single chunk keeps the chunk's memory, which saves a copy.
        """
        pixels = spans[0].pixels(index)
        needs_copy = len(spans) > 1 or not (pixels.is_cuda or pixels is spans[0].finished.resized[index].pixels)
        if not needs_copy and not isinstance(labels, torch.Tensor):
            return pixels, labels
        with self._stream.completed():
            pixels = torch.cat([span.pixels(index) for span in spans]) if needs_copy else pixels
            return pixels, upload(labels, self._stream.device) if isinstance(labels, torch.Tensor) else labels
