"""Which views each decoded image gets: the processor's, with a random crop and a random flip in training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchline.configs.job import Augmentation
from patchline.loaders import draws
from patchline.loaders.chunk import Chunk, pick
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.sources.mixture import MixedSample
from patchline.ops._views import MIRRORED, upright_sizes
from patchline.processors.geometry import ViewRule


class Views(NamedTuple):
    """A chunk's views and their sources, in the order of their images."""

    table: np.ndarray  # of `PLANNED`, without the places of the decoded images
    rows: np.ndarray  # for each row of the table, its image's row in the chunk
    numbers: np.ndarray | None  # for each row of the table, its image's random numbers, if there is augmentation

    @property
    def is_output(self) -> np.ndarray:
        """Which rows of the table are in the batch, and not only the source of another."""
        return self.table["depth"] == 0

    def set_stored(self, stored: np.ndarray, orientations: np.ndarray) -> None:
        """Fill in how the images lie in memory, from their sizes and orientations by the chunk's rows."""
        shows_image = self.table["source"] == 0  # The other rows resize an earlier view.
        rows = self.rows[shows_image]
        self.table["stored"][shows_image] = stored[rows]
        self.table["orientation"][shows_image] = orientations[rows]

    def split(self, count: int) -> list["Views"]:
        """Undo a planner's repeating: the views for each of its `count` view numbers, without their random numbers."""
        return [
            Views(*part, None) for part in zip(np.split(self.table, count), np.split(self.rows, count), strict=True)
        ]


class ViewPlanner:
    """Call it with a chunk whose sizes and orientations are final. It rejects the sizes that the processor refuses.

    All of the chunk's views are repeated for each of `view_numbers`, with other random numbers each time.
    """

    def __init__(
        self,
        geometries: GeometryTable,
        augment: Augmentation | None,
        seed: int,
        epoch: int,
        view_numbers: Sequence[int] = (0,),
    ) -> None:
        self.view_numbers = view_numbers
        self._geometries = geometries
        self.augment = augment
        self._seed = seed
        self._epoch = epoch

    def __call__(self, chunk: Chunk) -> Views:
        views = self._processor_views(chunk)
        if self.augment is None or not len(views.table):
            return views
        rows, image_of_view = np.unique(views.rows, return_inverse=True)
        keys = draw_keys(chunk, rows)
        drawn = [draws.draw_numbers(self._seed, self._epoch, keys, view)[image_of_view] for view in self.view_numbers]
        numbers = np.concatenate(drawn)
        views = Views(np.tile(views.table, len(drawn)), np.tile(views.rows, len(drawn)), numbers)
        has_plain_plan = not isinstance(self._geometries.processor.size_rule, ViewRule)
        (_replace_by_crops if has_plain_plan else _crop_beneath)(views.table, self.augment, numbers)
        return views

    def _processor_views(self, chunk: Chunk) -> Views:
        """The views of the whole images, for the samples that are not rejected."""
        rows = chunk.live_rows()
        headers, counts = chunk.headers[rows], chunk.positions["count"][rows]
        sizes = upright_sizes(headers["size"], headers["orientation"])
        table, lengths = self._geometries.look_up(sizes, counts)
        views = Views(table, rows.repeat(lengths), None)
        refused = np.flatnonzero((lengths == 0) & (counts > 0)).tolist()
        keys = np.column_stack([sizes, counts])[refused].tolist() if refused else []
        reasons = {int(rows[at]): self._geometries.refusal(*key) for at, key in zip(refused, keys, strict=True)}
        if reasons := reasons or self._over_budget(chunk, views):
            for row, reason in reasons.items():
                chunk.reject(row, reason or "")
            chunk.reject_whole_samples()
            return self._processor_views(chunk)
        views.set_stored(chunk.headers["size"], chunk.headers["orientation"])
        return views

    def _over_budget(self, chunk: Chunk, views: Views) -> dict[int, str | None]:
        """The reason for each row of a sample that has more patches than a whole batch may."""
        limit, patches = self._geometries.max_patches, self._geometries.processor.patches
        if limit is None or patches is None:
            return {}
        first_rows = np.arange(len(chunk.samples)) - chunk.positions["place"]
        in_view = views.table["canvas"].prod(1) // patches.size**2 * views.is_output
        totals = np.bincount(first_rows[views.rows], in_view, len(first_rows)).astype(np.int64)[first_rows]
        return {
            row: f"too large: its {totals[row]:,} patches are more than a batch holds (max_patches is {limit:,}). "
            "Raise that, or lower the processor's resolution"
            for row in np.flatnonzero(totals > limit).tolist()
        }


def draw_keys(chunk: Chunk, rows: np.ndarray) -> list[str]:
    """What the augmentation of each of these rows is drawn from. Each image of a sample gets its own."""
    keys = [x.draw_key if type(x) is MixedSample else x.id for x in pick(chunk.samples, rows)]
    places = chunk.positions["place"][rows]
    for at in np.flatnonzero(places).tolist():
        keys[at] += f"\0{places[at]}"
    return keys


def _replace_by_crops(table: np.ndarray, augment: Augmentation, numbers: np.ndarray) -> None:
    """Augment a plan of one resize. The crop fills the canvas that the whole image would get."""
    if augment.flip:
        table["flip"] = draws.flips(numbers)
    if augment.crop:
        table["corner"], table["size"] = draws.crops(augment, numbers, table["size"], table["canvas"])
        table["resized"] = table["length"] = table["canvas"]
        table["start"] = table["offset"] = 0


def _crop_beneath(table: np.ndarray, augment: Augmentation, numbers: np.ndarray) -> None:
    """Augment tiles, padding or chained resizes: the views keep their layout, and show a crop of the image."""
    shows_image = table["source"] == 0
    roots, numbers = table[shows_image], numbers[shows_image]
    if augment.crop:
        sizes = upright_sizes(roots["stored"], roots["orientation"])
        corners, crop_sizes = draws.crops(augment, numbers, sizes, sizes)
        first = roots["corner"] * crop_sizes // sizes
        end = -(-(roots["corner"] + roots["size"]) * crop_sizes // sizes)
        roots["corner"], roots["size"] = corners + first, end - first
    if augment.flip:
        roots["orientation"] = np.where(draws.flips(numbers), MIRRORED[roots["orientation"]], roots["orientation"])
    table[shows_image] = roots


def plan_views(chunk: Chunk, planners: Sequence[ViewPlanner]) -> list[Views]:
    """Plan a chunk's views for each processor. A sample that one of them refuses gets a view from none."""
    chunk.reject_whole_samples()
    planned = [plan(chunk) for plan in planners]
    live = chunk.live_rows()
    return [
        views if views is planned[-1] or np.isin(views.rows, live).all() else plan(chunk)
        for views, plan in zip(planned, planners, strict=True)
    ]
