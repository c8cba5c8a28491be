"""The Triton kernels of `resize_views`: one tabulates the filters, and one applies them along an axis.

They repeat the arithmetic of torch's uint8 resize on the CPU, weights rounded to 16 bits included, so they give
transformers' pixels exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from patchline.devices import upload
from patchline.ops._linear_filters import LINEAR_FILTERS, filter_table
from patchline.ops._triton import cdiv, jit, tl
from patchline.ops._views import REVERSED, TRANSPOSED, Resample, ViewLayout, starts_of

_RADIUS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
_FILTER_BLOCK = 256
_PIXEL_BLOCK = 512
_MAX_PROGRAMS = 2**15  # Past this, each program takes several blocks of pixels.


@jit()
def _filter(distance: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    x = tl.abs(distance)
    if RADIUS == 1:
        weight = 1 - x
    elif RADIUS == 2:  # Catmull-Rom
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    else:
        angle = tl.maximum(x, 1e-9) * 3.141592653589793
        weight = 3 * tl.sin(angle) * tl.sin(angle / 3) / (angle * angle)
    return tl.where(x < RADIUS, weight, 0)


@jit()
def _tap_weight(position: tl.tensor, tap: tl.tensor, size: tl.tensor, step: tl.tensor, RADIUS: tl.constexpr) -> tuple:
    """The first source pixel that a resized position reads, and the raw weight of the one `tap` further on."""
    centre = step * (position.to(tl.float64) + 0.5)
    stretch = tl.maximum(step, 1)
    first = tl.maximum((centre - RADIUS * stretch + 0.5).to(tl.int32), 0)
    weight = _filter(((first + tap).to(tl.float64) - centre + 0.5) * (1 / stretch), RADIUS)
    return first, tl.where(first + tap < size, weight, 0)


@jit()
def _weight_totals(
    position: tl.tensor, taps: tl.tensor, size: tl.tensor, step: tl.tensor, RADIUS: tl.constexpr
) -> tuple:
    """The sum and the largest of each resized position's raw weights."""
    total = tl.zeros(position.shape, tl.float64)
    peak = tl.zeros(position.shape, tl.float64)
    for tap in range(taps):
        _, weight = _tap_weight(position, tap, size, step, RADIUS)
        total += weight
        peak = tl.maximum(peak, weight)
    return total, peak


@jit()
def _tabulate_kernel(
    axes: tl.tensor, filters: tl.tensor, RADIUS: tl.constexpr, IN_FLOAT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write one axis's filter as int32 `[1 + taps, canvas]`: each position's first source pixel, then its weights.

    Weights have 22 fractional bits. Those of the padding are zero, and a flip reverses the positions.
    """
    axis = axes + 9 * tl.program_id(0)
    size, resized = tl.load(axis).to(tl.int32), tl.load(axis + 1).to(tl.int32)
    start, length = tl.load(axis + 2).to(tl.int32), tl.load(axis + 3).to(tl.int32)
    offset, canvas = tl.load(axis + 4).to(tl.int32), tl.load(axis + 5).to(tl.int32)
    flip, taps = tl.load(axis + 6), tl.load(axis + 7).to(tl.int32)
    table = filters + tl.load(axis + 8)
    step = size.to(tl.float64) / resized.to(tl.float64)

    # torch keeps as many fractional bits as leave the largest weight of the whole axis within int16.
    unit = tl.full((), 1 << 22, tl.int32)
    if RADIUS > 0 and not IN_FLOAT:
        largest = tl.zeros((BLOCK,), tl.float64)
        for block in range(0, resized, BLOCK):
            position = tl.minimum(block + tl.arange(0, BLOCK), resized - 1)
            total, peak = _weight_totals(position, taps, size, step, RADIUS)
            largest = tl.maximum(largest, peak / total)
        limit = tl.max(largest, 0)
        while limit * unit.to(tl.float64) + 0.5 >= 32768:
            unit = unit // 2

    for block in range(0, canvas, BLOCK):
        place = block + tl.arange(0, BLOCK)
        kept = tl.where(flip != 0, canvas - 1 - place, place) - offset
        is_image = (kept >= 0) & (kept < length)
        position = start + tl.where(is_image, kept, 0)
        if RADIUS == 0:
            first = ((position.to(tl.float32) + 0.5) * step.to(tl.float32)).to(tl.int32)
            tl.store(table + canvas + place, tl.where(is_image, unit, 0), mask=place < canvas)
        else:
            first, _ = _tap_weight(position, 0, size, step, RADIUS)
            total, _ = _weight_totals(position, taps, size, step, RADIUS)
            for tap in range(taps):
                scaled = _tap_weight(position, tap, size, step, RADIUS)[1] / total * unit.to(tl.float64)
                rounded = (scaled + tl.where(scaled < 0, -0.5, 0.5)).to(tl.int32) * ((1 << 22) // unit)
                tl.store(table + (1 + tap) * canvas + place, tl.where(is_image, rounded, 0), mask=place < canvas)
        tl.store(table + place, first, mask=place < canvas)


@jit()
def _store_level(pointer: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    """Store a weighted sum: unrounded where the pointer is to float32, and otherwise rounded to uint8."""
    if pointer.dtype.element_ty == tl.float32:
        tl.store(pointer, total.to(tl.float32) / (1 << 22), mask=mask)
    else:
        level = (total.to(tl.int32) + (1 << 21)) >> 22
        tl.store(pointer, tl.minimum(tl.maximum(level, 0), 255).to(tl.uint8), mask=mask)


@jit("passes")
def _resample_kernel(
    passes: tl.tensor, filters: tl.tensor, out: tl.tensor, VERTICAL: tl.constexpr, SOURCE: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr, PATCH: tl.constexpr, MERGE: tl.constexpr, FILLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Resize one axis of a view. The source is an address and two strides, which say how it is cropped and turned.

    Padding is black, because its weights are zero. With `FILLS`, a second table follows `passes` and gives its colour.
    """
    row = passes + 9 * tl.program_id(0)
    source = tl.load(row).to(tl.pointer_type(SOURCE))
    along, across = tl.load(row + 1), tl.load(row + 2)
    last, taps = tl.load(row + 3).to(tl.int32) - 1, tl.load(row + 4).to(tl.int32)
    table = filters + tl.load(row + 5)
    height, width = tl.load(row + 6).to(tl.int32), tl.load(row + 7).to(tl.int32)
    target = out + tl.load(row + 8)

    for block in range(tl.program_id(1) * BLOCK, height * width, tl.num_programs(1) * BLOCK):
        present = block + tl.arange(0, BLOCK) < height * width
        pixel = tl.minimum(block + tl.arange(0, BLOCK), height * width - 1)
        y, x = pixel // width, pixel % width
        if VERTICAL:
            position, other, positions = y, x, height
        else:
            if tl.abs(along) > tl.abs(across):  # A transposed source is read in the order of its own memory.
                y, x = pixel % height, pixel // height
            position, other, positions = x, y, width
        line, first = source + other * across, tl.load(table + position)
        red = tl.zeros((BLOCK,), tl.float32 if SOURCE == tl.float32 else tl.int32)  # noqa: SIM300
        green, blue = red, red
        for tap in range(taps):
            weight = tl.load(table + (1 + tap) * positions + position).to(red.dtype)
            read = line + tl.minimum(first + tap, last) * along
            red += weight * tl.load(read).to(red.dtype)
            green += weight * tl.load(read + 1).to(red.dtype)
            blue += weight * tl.load(read + 2).to(red.dtype)

        if FILLS:
            fill = row + 9 * tl.num_programs(0)
            is_image = (y >= tl.load(fill)) & (x >= tl.load(fill + 1))
            is_image &= (y < tl.load(fill + 2)) & (x < tl.load(fill + 3))
            red = tl.where(is_image, red, tl.load(fill + 4).to(red.dtype))
            green = tl.where(is_image, green, tl.load(fill + 5).to(red.dtype))
            blue = tl.where(is_image, blue, tl.load(fill + 6).to(red.dtype))

        if PATCH:
            window = (y // (MERGE * PATCH)) * (width // (MERGE * PATCH)) + x // (MERGE * PATCH)
            patch = (window * MERGE + y // PATCH % MERGE) * MERGE + x // PATCH % MERGE
            plane_start = target + patch.to(tl.int64) * (3 * PATCH * PATCH)
            within, plane = y % PATCH * PATCH + x % PATCH, PATCH * PATCH
        else:
            plane_start = target
            within, plane = (y * width + x).to(tl.int64), (height * width).to(tl.int64)
        if CHANNELS_FIRST:
            write, channel = plane_start + within, plane
        else:
            write, channel = plane_start + 3 * within, 1
        _store_level(write, red, present)
        _store_level(write + channel, green, present)
        _store_level(write + 2 * channel, blue, present)


def _regions(buffers: Sequence[Tensor], views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The address of each view's first pixel, and its `[views, 2]` steps in bytes down and across the upright image."""
    stored, transposed = views["stored"], TRANSPOSED[views["orientation"], None]
    strides = np.full_like(stored, 3)
    strides[:, 0] *= stored[:, 1]
    strides = np.where(transposed, strides[:, ::-1], strides)
    is_reversed = REVERSED[views["orientation"]]
    far_corner = np.where(transposed, stored[:, ::-1], stored) - 1 - views["corner"]
    first_pixel = (np.where(is_reversed, far_corner, views["corner"]) * strides).sum(1)
    addresses = np.array([buffer.data_ptr() for buffer in buffers])[views["buffer"]] + views["at"]
    return addresses + first_pixel, np.where(is_reversed, -strides, strides)


def _fills(views: np.ndarray) -> np.ndarray:
    """For each view, where the image starts and ends on the finished canvas, and the padding's colour as a sum."""
    first = views["offset"].copy()
    is_flipped = views["flip"] != 0
    first[is_flipped, 1] = (views["canvas"] - first - views["length"])[is_flipped, 1]
    colour = (views["fill"][:, None] >> [0, 8, 16]) & 255
    return np.hstack([first, first + views["length"], colour << 22, np.zeros_like(first)])


def launch(
    buffers: Sequence[Tensor], views: np.ndarray, resample: Resample, in_float: bool, layout: ViewLayout
) -> Tensor:
    device, count = buffers[0].device, len(views)
    size, canvas = views["size"], views["canvas"]
    is_linear = resample in LINEAR_FILTERS
    if is_linear:
        in_float = True
        on_host = [filter_table(view, axis, resample == "gaussian") for view in views for axis in (0, 1)]
        taps = np.array([len(axis) - 1 for axis in on_host]).reshape(count, 2)
        filters = upload(torch.from_numpy(np.concatenate(on_host, axis=None)), device)
    else:
        reach = 2 * _RADIUS[resample] * np.maximum(size / views["resized"], 1)
        taps = np.ceil(reach).astype(np.int64).clip(1, size)
        filters = torch.empty(int(((1 + taps) * canvas).sum()), dtype=torch.int32, device=device)
    filter_starts = starts_of(((1 + taps) * canvas).ravel()).reshape(count, 2)
    # Between the two passes, a view has the region's rows and the canvas's columns.
    interim_areas, areas = size[:, 0] * canvas[:, 1], canvas.prod(1)
    interim_starts = starts_of(3 * interim_areas)
    between = torch.float32 if in_float else torch.uint8
    interim = torch.empty(3 * int(interim_areas.sum()), dtype=between, device=device)
    out = torch.empty(3 * int(areas.sum()), dtype=torch.uint8, device=device)

    # The columns of these three tables are in the order in which the kernels load them.
    placement = [views[field] for field in ("size", "resized", "start", "length", "offset", "canvas")]
    axes = np.stack([*placement, views["flip"][:, None] * [0, 1], taps, filter_starts], -1)
    addresses, strides = _regions(buffers, views)
    horizontal = [addresses, strides[:, 1], strides[:, 0], size[:, 1], taps[:, 1], filter_starts[:, 1]]
    horizontal += [size[:, 0], canvas[:, 1], interim_starts]
    vertical = [interim.data_ptr() + interim_starts * interim.itemsize, 3 * canvas[:, 1], np.full(count, 3)]
    vertical += [size[:, 0], taps[:, 0], filter_starts[:, 0], canvas[:, 0], canvas[:, 1], starts_of(3 * areas)]
    has_fills = bool(views["fill"].any())
    tables = [axes.reshape(-1, 9), np.transpose(horizontal), np.transpose(vertical)]
    table = np.ascontiguousarray(np.concatenate([*tables, _fills(views)] if has_fills else tables))
    on_device = upload(torch.from_numpy(table), device).tensor_split([2 * count, 3 * count])

    def grid(pixels: np.ndarray) -> tuple[int, int]:
        return count, min(cdiv(int(pixels.max()), _PIXEL_BLOCK), cdiv(_MAX_PROGRAMS, count))

    if not is_linear:
        _tabulate_kernel[(2 * count,)](on_device[0], filters, _RADIUS[resample], in_float, _FILTER_BLOCK)
    _resample_kernel[grid(interim_areas)](
        on_device[1], filters, interim, False, tl.uint8, False, 0, 1, False, _PIXEL_BLOCK
    )
    source_type = tl.float32 if in_float else tl.uint8
    _resample_kernel[grid(areas)](on_device[2], filters, out, True, source_type, *layout, has_fills, _PIXEL_BLOCK)
    return out
