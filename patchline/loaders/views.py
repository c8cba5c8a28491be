"""Which views each decoded image gets: the processor's resize and crop, or a random crop, and a random flip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchline.configs.job import AugmentConfig
from patchline.loaders import draws
from patchline.loaders.chunk import Chunk, pick
from patchline.loaders.geometry_table import GEOMETRY, GeometryTable
from patchline.loaders.sources.mixture import MixedSample
from patchline.ops._views import VIEW, upright_sizes


class Views(NamedTuple):
    """A chunk's views, in the order of their samples."""

    table: np.ndarray  # of `VIEW`, without the places of the decoded images
    rows: np.ndarray  # each view's row in the chunk
    numbers: np.ndarray | None  # each view's random numbers, if there is augmentation


class ViewPlanner:
    """Call it with a chunk whose sizes and orientations are final. It rejects the sizes that the processor refuses."""

    def __init__(self, geometries: GeometryTable, augment: AugmentConfig | None, seed: int, epoch: int) -> None:
        self._geometries = geometries
        self._augment = augment
        self._seed = seed
        self._epoch = epoch

    def __call__(self, chunk: Chunk) -> Views:
        rows, table = self._processor_views(chunk)
        if self._augment is None or not len(table):
            return Views(table, rows, None)
        keys = [x.draw_key if type(x) is MixedSample else x.id for x in pick(chunk.samples, rows)]
        numbers = draws.draw_numbers(self._seed, self._epoch, keys)
        if self._augment.flip:
            table["flip"] = draws.flips(numbers)
        if self._augment.crop:  # The crop fills the canvas that the whole image would get.
            table["corner"], table["size"] = draws.crops(self._augment, numbers, table["size"], table["canvas"])
            table["resized"] = table["length"] = table["canvas"]
            table["start"] = table["offset"] = 0
        return Views(table, rows, numbers)

    def _processor_views(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """The rows that get a view, and for each the one view that shows the whole image."""
        rows = chunk.live_rows()
        table = np.zeros(len(rows), VIEW)
        table["stored"] = chunk.headers["size"][rows]
        table["orientation"] = chunk.headers["orientation"][rows]
        table["size"] = upright_sizes(table["stored"], table["orientation"])
        geometries = self._geometries.look_up(table["size"])
        for field in GEOMETRY.names or ():
            table[field] = geometries[field]
        is_refused = table["canvas"][:, 0] == 0
        for row, size in zip(rows[is_refused].tolist(), table["size"][is_refused].tolist(), strict=True):
            chunk.reject(row, self._geometries.refusal(*size) or "")
        return rows[~is_refused], table[~is_refused]


def plan_views(chunk: Chunk, planners: Sequence[ViewPlanner]) -> list[Views]:
    """Plan a chunk's views for each processor. An image that one of them refuses gets a view from none."""
    planned = [plan(chunk) for plan in planners]
    kept = len(planned[-1].rows)
    return [views if len(views.rows) == kept else plan(chunk) for views, plan in zip(planned, planners, strict=True)]
