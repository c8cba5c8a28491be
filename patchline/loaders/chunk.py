"""What the engine's stages hand over: a run of samples, as columns with one row for each sample."""

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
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


class Flaw(enum.IntEnum):
    """What is wrong with a JPEG's markers."""

    SOUND = 0
    NO_END = 1
    STRAY_MARKER = 2
    TOO_DEEP = 3


# `size` is the stored height and width. `flaw_at` is where the data of a flawed JPEG can no longer be trusted.
HEADER = np.dtype([("route", "i8"), ("size", "i8", 2), ("orientation", "i8"), ("flaw", "i8"), ("flaw_at", "i8")])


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
    """Consecutive samples: part of a step, or several steps. A sample that fails keeps its row, as a `Reject`."""

    samples: list[Sample | Reject]
    contents: list[Content]  # emptied once decoded
    headers: np.ndarray  # of `HEADER`
    labels: list[Any]  # empty without labels
    steps: list[StepPart]  # which steps the rows belong to
    device_pixels: int = 0  # what decoding it takes
    probed_at: float = 0.0  # by `time.perf_counter`

    def reject(self, row: int, reason: str) -> None:
        self.samples[row] = Reject(self.samples[row].id, reason)
        self.headers["route"][row] = Route.REJECTED

    def rows_on(self, route: Route) -> np.ndarray:
        return np.flatnonzero(self.headers["route"] == route)

    def live_rows(self) -> np.ndarray:
        """The rows that have not been rejected."""
        return np.flatnonzero(self.headers["route"] != Route.REJECTED)

    def split(self, rows: int) -> tuple["Chunk", "Chunk"]:
        """The first `rows` rows, and the rest."""
        first, later = split_steps(self.steps, rows)
        head = Chunk(self.samples[:rows], self.contents[:rows], self.headers[:rows], self.labels[:rows], first)
        return head, Chunk(self.samples[rows:], self.contents[rows:], self.headers[rows:], self.labels[rows:], later)


class Times(NamedTuple):
    """When a chunk got past each thing that a consumer can wait for, by `time.perf_counter`."""

    probed: float
    pillow_done: float  # 0 if Pillow had none of its files
    finished: float


class Resized(NamedTuple):
    """A chunk's views for one processor."""

    canvases: np.ndarray  # each view's height and width
    pixels: Tensor  # the views' bytes, one view after the other


@dataclass
class FinishedChunk:
    """A chunk whose views are resized and complete on the device."""

    chunk: Chunk
    rows: np.ndarray  # for each view, its sample's row, which all processors share. A sample's views are consecutive.
    resized: list[Resized]  # one for each processor
    times: Times

    def areas(self, first: int, last: int) -> np.ndarray:
        """The pixels in each of the views from `first` up to `last`, for all processors together."""
        return functools.reduce(np.add, [canvases[first:last].prod(1) for canvases, _ in self.resized])


def pick(column: list[Any], rows: Iterable[int] | np.ndarray) -> list[Any]:
    """These rows of a column that is a list."""
    return list(map(column.__getitem__, rows.tolist() if isinstance(rows, np.ndarray) else rows))
