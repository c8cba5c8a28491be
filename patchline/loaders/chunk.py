"""What the engine's stages hand over: some of a step's samples, as columns with one row for each sample."""

import dataclasses
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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


class Flaw(enum.IntEnum):
    """What is wrong with a JPEG's markers."""

    SOUND = 0
    NO_END = 1
    STRAY_MARKER = 2
    TOO_DEEP = 3


# `size` is the stored height and width. `flaw_at` is where the data of a flawed JPEG can no longer be trusted.
HEADER = np.dtype([("route", "i8"), ("size", "i8", 2), ("orientation", "i8"), ("flaw", "i8"), ("flaw_at", "i8")])


@dataclass
class Chunk:
    """Consecutive samples of one step. A sample that fails keeps its row, in which a `Reject` takes its place."""

    step: Any  # the schedule's `Step`, which only collating reads
    ends_step: bool
    samples: list[Sample | Reject]
    contents: list[Content]  # emptied once decoded
    headers: np.ndarray  # of `HEADER`
    labels: list[Any]  # empty without labels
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

    def part(self, start: int, stop: int) -> "Chunk":
        columns: dict[str, Any] = {
            name: getattr(self, name)[start:stop] for name in ("samples", "contents", "headers", "labels")
        }
        return dataclasses.replace(self, ends_step=self.ends_step and stop == len(self.samples), **columns)


@dataclass
class FinishedChunk:
    """A chunk whose views are resized and complete on the device."""

    chunk: Chunk
    owners: np.ndarray  # for each view, its sample's row. A sample's views are consecutive.
    canvases: np.ndarray  # each view's height and width
    pixels: Tensor  # the views' bytes, one view after the other
    pillow_waited_until: float = 0.0  # by `time.perf_counter`, or 0 if Pillow was not waited for


def pick(column: list[Any], rows: Iterable[int] | np.ndarray) -> list[Any]:
    """These rows of a column that is a list."""
    return list(map(column.__getitem__, rows.tolist() if isinstance(rows, np.ndarray) else rows))
