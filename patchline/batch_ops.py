"""Making a batch's fields, and making other batches out of one. `Batch` itself builds on these functions."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from patchline.processors.plan import Processor

if TYPE_CHECKING:
    from patchline.batch import Batch

BLANK_SIDE = 224  # the side of the image that gives a batch its shape where there is no real one


def as_column(values: Sequence[Any]) -> Tensor | list[Any]:
    """Collate values: whole numbers and flags as int64, other numbers as float32, and anything else as a list."""
    kinds = set(map(type, values))
    if all(issubclass(kind, numbers.Integral | np.bool_) for kind in kinds):
        integers = [int(value) for value in values]
        fit = all(-(2**63) <= value < 2**63 for value in integers)  # An image's hash may not.
        return torch.tensor(integers, dtype=torch.int64) if fit else integers
    if all(issubclass(kind, numbers.Real) for kind in kinds):
        return torch.tensor([float(value) for value in values], dtype=torch.float32)
    return list(values)


def shaped(pixels: Tensor, canvases: np.ndarray, processor: Processor) -> tuple[Tensor, list[tuple[int, int]]]:
    """Make a batch's `pixels` and `grids` of the flat bytes of views, whose heights and widths are `canvases`."""
    if (patches := processor.patches) is not None:
        grids = list(zip(*(canvases // patches.size).T.tolist(), strict=True))
        return pixels.view(len(pixels) // patches.width, patches.width), grids
    height, width = canvases[0].tolist() if len(canvases) else processor.geometry(BLANK_SIDE, BLANK_SIDE).canvas
    return pixels.view(len(canvases), 3, height, width), [(1, 1)] * len(canvases)


def replaced(batch: Batch, **changes: Any) -> Batch:
    """Make a batch with some fields changed, which shares the others with `batch`."""
    return type(batch)(**{name: getattr(batch, name) for name in type(batch).__annotations__} | changes)


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Split a batch into parts of at most `count` samples each, which share its memory and have no labels."""
    first_images = [0, *itertools.accumulate(batch.image_counts)]
    first_grids = [0, *itertools.accumulate(batch.grid_counts)]
    first_rows = [0, *itertools.accumulate(rows * columns for rows, columns in batch.grids)]
    parts = []
    for start in range(0, len(batch), count):
        samples = slice(start, min(start + count, len(batch)))
        images = slice(first_images[samples.start], first_images[samples.stop])
        grids = slice(first_grids[images.start], first_grids[images.stop])
        part = type(batch)(
            ids=batch.ids[samples],
            pixels=batch.pixels[first_rows[grids.start] : first_rows[grids.stop]],
            grids=batch.grids[grids],
            sizes=batch.sizes[images],
            metadata=batch.metadata[samples],
            processor=batch.processor,
            image_counts=batch.image_counts[samples],
            grid_counts=batch.grid_counts[images],
            clips=batch.clips[images],
        )
        parts.append(part)
    return parts


def by_image(batch: Batch) -> Batch:
    """Make each image of a batch a sample of its own. The result shares the batch's memory, and may lack its labels."""
    if batch.image_counts.count(1) == len(batch):
        return batch
    samples = np.arange(len(batch)).repeat(batch.image_counts).tolist()
    return type(batch)(
        ids=[batch.ids[sample] for sample in samples],
        pixels=batch.pixels,
        grids=batch.grids,
        sizes=batch.sizes,
        metadata=[batch.metadata[sample] for sample in samples],
        processor=batch.processor,
        grid_counts=batch.grid_counts,
        clips=batch.clips,
    )


def of_medium(batch: Batch, *, clips: bool) -> Batch:
    """Keep only the clips of a batch with video, or only its still images. The other samples stay, without images."""
    is_kept = np.array([clip is not None for clip in batch.clips], bool) == clips
    if is_kept.all():
        return batch
    is_grid_kept = is_kept.repeat(batch.grid_counts)
    parts = batch.pixels.split([rows * columns for rows, columns in batch.grids])
    samples = np.arange(len(batch)).repeat(batch.image_counts)
    lists = {
        name: list(itertools.compress(getattr(batch, name), is_kept)) for name in ("sizes", "grid_counts", "clips")
    }
    return replaced(
        batch,
        pixels=torch.cat([batch.pixels[:0], *itertools.compress(parts, is_grid_kept)]),
        grids=list(itertools.compress(batch.grids, is_grid_kept)),
        image_counts=np.bincount(samples[is_kept], minlength=len(batch)).tolist(),
        **lists,
    )


def frames_as_images(batch: Batch) -> Batch:
    """Make each frame of a batch's clips an image of its sample. Every still image must have one grid."""
    counts = iter(batch.grid_counts)
    return replaced(
        batch,
        sizes=[size for size, count in zip(batch.sizes, batch.grid_counts, strict=True) for _ in range(count)],
        image_counts=[sum(itertools.islice(counts, images)) for images in batch.image_counts],
        grid_counts=None,
        clips=(),
    )
