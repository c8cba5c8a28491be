"""From decoded images and their planned views to the bytes of a batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.geometry_table import RESAMPLES
from patchline.loaders.views import Views
from patchline.ops._resize_views import resize_views
from patchline.ops._views import ViewLayout, starts_of, upright_sizes, whole_views
from patchline.processors.geometry import ViewRule
from patchline.processors.plan import Processor

# Changes `[height, width, 3]` images that lie back to back, given their sizes and their random numbers.
Augment = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]
CHANNELS_LAST = ViewLayout(channels_first=False)


def layout_of(processor: Processor) -> ViewLayout:
    """The order of the bytes in `Batch.pixels`."""
    patches = processor.patches
    return ViewLayout(True) if patches is None else ViewLayout(patches.channels_first, patches.size, patches.merge)


def render(
    processor: Processor, decoded: Sequence[Decoded], views: Views, augment: Augment | None, device: torch.device
) -> Tensor:
    """The bytes of the output's views, one view after the other. Of two `Decoded` with a row, the later one counts."""
    if not len(views.table):
        return torch.empty(0, dtype=torch.uint8, device=device)
    table = _located(views, decoded)
    buffers = [part.pixels for part in decoded]
    if augment is None or views.numbers is None:
        return _resize_chains(processor, buffers, table, layout_of(processor))
    if isinstance(processor.size_rule, ViewRule):
        augmented = _augment_images(buffers, table, views.rows, views.numbers, augment)
        return _resize_chains(processor, [augmented], table, layout_of(processor))
    # DALI's operators need whole images with their channels last, so those are cut into patches afterwards.
    augmented = augment(_resize_chains(processor, buffers, table, CHANNELS_LAST), table["canvas"], views.numbers)
    return resize_views([augmented], whole_views(table["canvas"]), "nearest", False, layout_of(processor))


def _located(views: Views, decoded: Sequence[Decoded]) -> np.ndarray:
    """A copy of the table in which each row has the place of its decoded image."""
    places = np.empty((max(int(part.rows.max(initial=0)) for part in decoded) + 1, 2), np.int64)
    for index, part in enumerate(decoded):
        places[part.rows, 0] = index
        places[part.rows, 1] = part.starts
    table = views.table.copy()
    table["buffer"], table["at"] = places[views.rows].T
    return table


def _resize_chains(processor: Processor, buffers: Sequence[Tensor], table: np.ndarray, layout: ViewLayout) -> Tensor:
    """Make the sources, with one call for each depth and filter, and then all the outputs in one call."""
    buffers = list(buffers)
    is_source = table["depth"] > 0
    source_calls = set(zip(table["depth"][is_source].tolist(), table["resample"][is_source].tolist(), strict=True))
    for depth, resample in sorted(source_calls):
        is_made = (table["depth"] == depth) & (table["resample"] == resample)
        starts = np.zeros(len(table), np.int64)
        starts[is_made] = starts_of(3 * table["canvas"][is_made].prod(1))
        sources = np.arange(len(table)) - table["source"]
        shows_one = (table["source"] > 0) & is_made[sources]
        table["buffer"][shows_one] = len(buffers)
        table["at"][shows_one] = starts[sources[shows_one]]
        made = resize_views(buffers, table[is_made], RESAMPLES[resample], processor.resizes_in_float, CHANNELS_LAST)
        buffers.append(made)
    outputs = table[~is_source] if source_calls else table
    return resize_views(buffers, outputs, processor.resample, processor.resizes_in_float, layout)


def _augment_images(
    buffers: Sequence[Tensor], table: np.ndarray, rows: np.ndarray, numbers: np.ndarray, augment: Augment
) -> Tensor:
    """Augment each image before it is tiled or padded, and point the table at the result."""
    _, firsts, image_of_view = np.unique(rows, return_index=True, return_inverse=True)
    images = table[firsts]  # An image's first row shows the image itself.
    sizes = upright_sizes(images["stored"], images["orientation"])
    upright = whole_views(sizes)
    for field in ("buffer", "at", "stored", "orientation"):
        upright[field] = images[field]
    shows_image = table["source"] == 0
    results = whole_views(sizes)[image_of_view[shows_image]]
    for field in ("buffer", "at", "stored", "orientation"):
        table[field][shows_image] = results[field]
    return augment(resize_views(buffers, upright, "nearest", False, CHANNELS_LAST), sizes, numbers[firsts])
