"""What the engine's stages hand over: a run of samples, as columns with one row for each image."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from patchline.loaders.sample import Reject, Sample

Content = bytes | np.ndarray  # an encoded file


class Route(enum.IntEnum):
    """Which decoder gets a file. The first four are also in `probe/extension/headers.h`."""

    PILLOW = 0
    FULL_CHROMA = 1  # DALI's hardware decoder: baseline JPEGs that are grey or 4:4:4
    SUBSAMPLED = 2  # DALI's hardware decoder, with libjpeg's chroma upsampling: 4:2:0 and 4:2:2
    HYBRID = 3  # DALI's decoder that undoes the Huffman code on the CPU and does the rest on the GPU
    REJECTED = 4
    IN_MEMORY = 5  # none: the sample's image is `Pixels`
    NO_IMAGE = 6  # none: the row stands for a sample without images
    VIDEO = 7  # FFmpeg. Such a row is alone in its chunk.


class Flaw(enum.IntEnum):
    """What is wrong with a JPEG's markers."""

    SOUND = 0
    NO_END = 1
    STRAY_MARKER = 2
    TOO_DEEP = 3


# `size` is the stored height and width. `flaw_at` is where the data of a flawed JPEG can no longer be trusted.
HEADER = np.dtype([("route", "i8"), ("size", "i8", 2), ("orientation", "i8"), ("flaw", "i8"), ("flaw_at", "i8")])
# `count` is how many images the row's sample has, and `place` is which of them the row holds, from 0.
POSITION = np.dtype([("place", "i8"), ("count", "i8")])
_ALONE = np.array((0, 1), POSITION)


class StepPart(NamedTuple):
    """The next so many rows of a chunk belong to this step."""

    step: Any  # the schedule's `Step`, which only collating reads
    rows: int
    ends_step: bool


def split_steps(parts: list[StepPart], rows: int) -> tuple[list[StepPart], list[StepPart]]:
    """The parts that cover the first `rows` rows, and the rest. A part that reaches across is cut in two."""
    for index, part in enumerate(parts):
        if part.rows > rows:
            head = [StepPart(part.step, rows, False)] if rows else []
            return parts[:index] + head, [part._replace(rows=part.rows - rows), *parts[index + 1 :]]
        rows -= part.rows
    return parts, []


@dataclass
class Chunk:
    """Consecutive samples: part of a step, or several steps. A sample that fails keeps its rows, as a `Reject`.

    A sample of several images has a row for each, with a copy of the sample that has only that image. A sample of
    none has one row too. A sample's rows are always in the same chunk.
    """

    samples: list[Sample | Reject]
    contents: list[Any]  # each a `Content`, or a video's `StoredVideo`. It is emptied once decoded.
    headers: np.ndarray  # of `HEADER`
    labels: list[Any]  # empty without labels
    steps: list[StepPart]  # which steps the rows belong to
    positions: np.ndarray = field(default_factory=lambda: np.empty(0, POSITION))  # by default, an image a sample
    device_pixels: int = 0  # what decoding it takes
    probed_at: float = 0.0  # by `time.perf_counter`
    targets: Any = None  # the masks and boxes that `targets.read` has found. No later stage splits a chunk.

    def __post_init__(self) -> None:
        if not len(self.positions):
            self.positions = np.full(len(self.samples), _ALONE)

    def reject(self, row: int, reason: str) -> None:
        self.samples[row] = Reject(self.samples[row].id, reason)
        self.headers["route"][row] = Route.REJECTED

    def reject_whole_samples(self) -> None:
        """Where one image of a sample is rejected, reject all of the sample's rows, with that image's reason."""
        is_rejected = self.headers["route"] == Route.REJECTED
        end = 0
        for row in np.flatnonzero(is_rejected & (self.positions["count"] > 1)).tolist():
            place, count = self.positions[row].tolist()
            if row >= end:
                start, end = row - place, row - place + count
                [culprit] = pick(self.samples, [row])
                is_shared = is_rejected[start:end].all() and len(set(self.samples[start:end])) == 1
                for sibling in range(start, end):
                    self.reject(sibling, culprit.reason + ("" if is_shared else f" (image {place + 1} of {count})"))

    def sample_end(self, rows: int) -> int:
        """The fewest first rows that hold the first `rows` rows and cut no sample."""
        place, count = self.positions[rows].tolist() if rows < len(self.positions) else (0, 0)
        return rows + count - place if place else rows

    def rows_on(self, route: Route) -> np.ndarray:
        return np.flatnonzero(self.headers["route"] == route)

    def live_rows(self) -> np.ndarray:
        """The rows that have not been rejected."""
        return np.flatnonzero(self.headers["route"] != Route.REJECTED)

    def split(self, rows: int) -> tuple["Chunk", "Chunk"]:
        """The first `rows` rows, and the rest. `sample_end` gives a place that cuts no sample."""
        first, later = split_steps(self.steps, rows)
        return self._part(slice(rows), first), self._part(slice(rows, None), later)

    def _part(self, rows: slice, steps: list[StepPart]) -> "Chunk":
        columns = self.samples[rows], self.contents[rows], self.headers[rows], self.labels[rows]
        return Chunk(*columns, steps, self.positions[rows])


class Times(NamedTuple):
    """When a chunk got past each thing that a consumer can wait for, by `time.perf_counter`."""

    probed: float
    pillow_done: float  # 0 if Pillow had none of its files
    finished: float


class Resized:
    """A chunk's views for one processor. `first` and `last` count the chunk's live rows, and `last` is left out."""

    def __init__(self, canvases: np.ndarray, pixels: Tensor, counts: np.ndarray, clips: Sequence[Any] = ()) -> None:
        self.canvases = canvases  # each view's height and width
        self.pixels = pixels  # the views' bytes, one view after the other
        self.counts = counts  # how many views each live row has
        self.clips = clips  # a `Clip` for each live row, if the chunk is a video
        self.targets: Any = None  # the masks and boxes that `targets.follow` has moved with these views
        self._views_before = np.append(0, counts.cumsum())
        self.pixels_before = np.append(0, canvases.prod(1).cumsum())[self._views_before]  # each live row, and the end

    def canvases_of(self, first: int, last: int) -> np.ndarray:
        return self.canvases[self._views_before[first] : self._views_before[last]]

    def pixels_of(self, first: int, last: int) -> Tensor:
        if last - first == len(self.counts):
            return self.pixels
        return self.pixels[3 * int(self.pixels_before[first]) : 3 * int(self.pixels_before[last])]


@dataclass
class FinishedChunk:
    """A chunk whose views are resized and complete on the device."""

    chunk: Chunk
    rows: np.ndarray  # the live rows, which all processors share
    resized: list[Resized]  # one for each processor
    times: Times

    def areas(self, first: int, last: int) -> np.ndarray:
        """The pixels in the views of each live row from `first` up to `last`, for all processors together."""
        return np.sum([np.diff(resized.pixels_before[first : last + 1]) for resized in self.resized], 0)


def pick(column: list[Any], rows: Iterable[int] | np.ndarray) -> list[Any]:
    """These rows of a column that is a list."""
    return list(map(column.__getitem__, rows.tolist() if isinstance(rows, np.ndarray) else rows))
