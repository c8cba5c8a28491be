"""Masks and boxes through the views that were planned for their images, and from there into a batch."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from patchline.batch import Batch
from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.loaders.chunk import Chunk, Resized
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.render import render
from patchline.loaders.geometry_table import RESAMPLES
from patchline.loaders.targets.boxes import through_chains
from patchline.loaders.targets.masks import PADDING, Mask, class_ids, misfit_reason
from patchline.loaders.targets.read import Targets
from patchline.loaders.views import Views
from patchline.ops._views import MIRRORED, starts_of, upright_sizes
from patchline.processors.plan import Patches, Processor
from patchline.processors.stacking import padded_corners, padded_size


class Boxes(NamedTuple):
    """The boxes that are left in a chunk's views, image after image."""

    corners: np.ndarray  # float32 `[boxes, 4]`: left, top, right and bottom
    indices: np.ndarray  # each one's place in its sample's list
    starts: np.ndarray  # where those of each live row start, and then where the last end


class MovedTargets(NamedTuple):
    """The masks and boxes that go with a `Resized`."""

    masks: Resized | None
    boxes: Boxes | None


class TargetFollower:
    """Moves a chunk's masks and boxes as its images are moved.

    A mask or a list of boxes has a stored size and an orientation, as an image has, and takes its image's place in the
    table of views. Make the follower after the images are decoded, when their orientations are final, and before their
    views are planned, since it rejects a sample whose mask has another size.
    """

    def __init__(self, chunk: Chunk, device: torch.device) -> None:
        targets: Targets = chunk.targets
        chunk.targets = None  # The chunk may wait long for the next stage, and keeps only what is resized.
        self._chunk = chunk
        self._device = device
        self._boxes = targets.boxes
        self._image_sizes = upright_sizes(chunk.headers["size"], chunk.headers["orientation"])
        turns = np.where(targets.turns_in_decoder == 1, chunk.headers["orientation"], targets.turns_in_decoder)
        self._is_image_turned = turns != 1
        if targets.are_upright is None and self._is_image_turned[chunk.live_rows()].any():
            warnings.warn(
                "some images have an EXIF orientation, and their masks and boxes are turned with them. If those were "
                "drawn on the upright images, set upright_targets=True. Otherwise set it to False",
                stacklevel=1,
            )
        self._orientations = np.ones_like(turns) if targets.are_upright else turns
        self._stored = upright_sizes(self._image_sizes, self._orientations)  # Swapping the sides twice undoes it.
        self._mask_sizes = self._stored.copy()
        self._mask_orientations = self._orientations.copy()
        self._masks = None if targets.masks is None else self._upload(targets.masks)

    def _upload(self, masks: dict[int, Mask]) -> Decoded:
        """Reject the samples whose mask does not fit, and put the other masks on the device."""
        chunk = self._chunk
        for row in chunk.live_rows().tolist():
            self._mask_sizes[row] = masks[row].pixels.shape[:2]
            self._mask_orientations[row] = masks[row].orientation or self._orientations[row]
        sizes = upright_sizes(self._mask_sizes, self._mask_orientations)
        for row in np.intersect1d(np.flatnonzero((sizes != self._image_sizes).any(1)), chunk.live_rows()).tolist():
            hint = " once both are upright. Check upright_targets" if self._is_image_turned[row] else ""
            chunk.reject(row, f"bad mask: {misfit_reason(sizes[row], self._image_sizes[row])}{hint}")
        rows = chunk.live_rows()
        pixels = np.concatenate([np.empty(0, np.uint8), *(masks[row].pixels.reshape(-1) for row in rows.tolist())])
        return Decoded(rows, starts_of(3 * sizes[rows].prod(1)), torch.from_numpy(pixels).to(self._device))

    def __call__(self, processor: Processor, views: Views) -> MovedTargets:
        """Move the masks and the boxes as `views` move the images of the live rows."""
        masks = None if self._masks is None else self._moved_masks(self._masks, processor, views)
        return MovedTargets(masks, None if self._boxes is None else self._moved_boxes(self._boxes, views))

    def _table(self, views: Views, stored: np.ndarray, orientations: np.ndarray) -> np.ndarray:
        """A copy of the table of `views`, in which each image has this stored size and orientation instead of its own.

        The planner flips a tiled or padded image by changing its orientation, so that change is carried over.
        """
        table = views.table.copy()
        shows_image = table["source"] == 0
        rows = views.rows[shows_image]
        is_flipped = table["orientation"][shows_image] != self._chunk.headers["orientation"][rows]
        table["stored"][shows_image] = stored[rows]
        table["orientation"][shows_image] = np.where(is_flipped, MIRRORED[orientations[rows]], orientations[rows])
        return table

    def _moved_masks(self, masks: Decoded, processor: Processor, views: Views) -> Resized:
        table = self._table(views, self._mask_sizes, self._mask_orientations)
        table["resample"] = RESAMPLES.index("nearest")
        table["fill"] = PADDING
        nearest = dataclasses.replace(processor, resample="nearest", resizes_in_float=False, patches=Patches(1))
        pixels = render(nearest, [masks], Views(table, views.rows, None), None, self._device)
        canvases = table["canvas"][views.is_output]
        return Resized(canvases, pixels, np.ones(len(canvases), np.int64))

    def _moved_boxes(self, boxes: dict[int, np.ndarray], views: Views) -> Boxes:
        outputs = np.flatnonzero(views.is_output)
        lists = [boxes[row] for row in views.rows[outputs].tolist()]
        counts = np.fromiter(map(len, lists), np.int64, len(lists))
        table = self._table(views, self._stored, self._orientations)
        moved = through_chains(np.concatenate([np.empty((0, 2, 2)), *lists]), table, outputs.repeat(counts))
        corners = moved[..., ::-1].reshape(-1, 4).astype(np.float32)
        kept = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(1))
        indices = kept - starts_of(counts).repeat(counts)[kept]
        return Boxes(corners[kept], indices, kept.searchsorted(np.append(0, counts.cumsum())))


def _padding(batch: Batch) -> tuple[tuple[int, ...] | None, np.ndarray]:
    """The size to which `to_hf` pads whole images, if it does, and each image's top and left within that."""
    if batch.processor.kind == "padded":
        with contextlib.suppress(PatchlineError):  # Such images do not stack, which `to_hf` will say if it is called.
            return padded_size(batch.processor, batch.grids), np.array(padded_corners(batch.processor, batch.grids))
    return None, np.zeros((len(batch), 2), np.int64)


def add_targets(batch: Batch, parts: Sequence[tuple[MovedTargets, int, int]]) -> None:
    """Give a batch its masks and boxes. Each part has a chunk's, and the first and the end of the batch's live rows."""
    size, places = _padding(batch)
    masks = [(moved.masks, first, last) for moved, first, last in parts if moved.masks is not None]
    if masks:
        canvases = np.concatenate([resized.canvases_of(first, last) for resized, first, last in masks])
        pixels = torch.cat([resized.pixels_of(first, last) for resized, first, last in masks])
        batch.masks = class_ids(pixels, canvases, places, size or tuple(canvases.max(0).tolist()))
    boxes = [(moved.boxes, moved.boxes.starts[first : last + 1]) for moved, first, last in parts if moved.boxes]
    if boxes:
        counts = np.concatenate([np.diff(starts) for _, starts in boxes]).tolist()
        corners = np.concatenate([some.corners[starts[0] : starts[-1]] for some, starts in boxes])
        corners += np.tile(places[:, ::-1], 2).repeat(counts, 0)
        indices = np.concatenate([some.indices[starts[0] : starts[-1]] for some, starts in boxes])
        batch.boxes = list(upload(torch.from_numpy(corners), batch.pixels.device).split(counts))
        batch.box_indices = list(upload(torch.from_numpy(indices), batch.pixels.device).split(counts))
