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
from patchline.ops._triton import cdiv, constant, jit, tl
from patchline.ops._views import VIEW, Resample, ViewLayout

_RADIUS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
_FILTER_BLOCK = 256
_PIXEL_BLOCK = 512
_MAX_PROGRAMS = 2**15  # Past this, each program takes several blocks of pixels.

# The kernels read a table with a row for each view. They work out the rest themselves, which spares the host's time.
_ROW = np.dtype(
    [
        *VIEW.descr,
        ("address", np.int64),  # of the image
        ("taps", np.int64, 2),  # how many source pixels each resized one reads
        ("filters", np.int64, 2),  # where each axis's filter starts
        ("interim", np.int64),  # the first pixel of the view between the two passes
        ("out", np.int64),  # its first pixel in the output
    ]
)


def _columns(*names: str) -> list[int]:
    """Where these fields start in a row, counted in int64 values."""
    assert _ROW.fields is not None
    return [constant(_ROW.fields[name][1] // 8) for name in names]


_WIDTH = constant(_ROW.itemsize // 8)
_STORED, _ORIENTATION, _CORNER, _SIZE, _RESIZED = _columns("stored", "orientation", "corner", "size", "resized")
_START, _LENGTH, _OFFSET, _CANVAS, _FLIP, _FILL = _columns("start", "length", "offset", "canvas", "flip", "fill")
_ADDRESS, _TAPS, _FILTERS, _INTERIM, _OUT = _columns("address", "taps", "filters", "interim", "out")


@jit()
def _int32(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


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
    views: tl.tensor, filters: tl.tensor, RADIUS: tl.constexpr, IN_FLOAT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write one axis's filter as int32 `[1 + taps, canvas]`: each position's first source pixel, then its weights.

    Weights have 22 fractional bits. Those of the padding are zero, and a flip reverses the positions.
    """
    view = views + _WIDTH * tl.program_id(0)
    axis = view + tl.program_id(1)  # From here, a pair's column gives the value for this program's axis.
    size, resized, taps = _int32(axis + _SIZE), _int32(axis + _RESIZED), _int32(axis + _TAPS)
    start, length = _int32(axis + _START), _int32(axis + _LENGTH)
    offset, canvas = _int32(axis + _OFFSET), _int32(axis + _CANVAS)
    flip = _int32(view + _FLIP) * tl.program_id(1)
    table = filters + tl.load(axis + _FILTERS)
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


@jit()
def _region(view: tl.tensor) -> tuple:
    """The view's first pixel, and the steps in bytes down and to the right in the upright image.

    The three tests of the orientation are those that `_views.TRANSPOSED` and `_views.REVERSED` tabulate.
    """
    orientation, rows, columns = tl.load(view + _ORIENTATION), tl.load(view + _STORED), tl.load(view + _STORED + 1)
    is_transposed = orientation > 4
    is_upside_down, is_mirrored = ((orientation - 1) & 2) != 0, (orientation & 2) != 0
    down, right = tl.where(is_transposed, 3, 3 * columns), tl.where(is_transposed, 3 * columns, 3)
    top, left = tl.load(view + _CORNER), tl.load(view + _CORNER + 1)
    top = tl.where(is_upside_down, tl.where(is_transposed, columns, rows) - 1 - top, top)
    left = tl.where(is_mirrored, tl.where(is_transposed, rows, columns) - 1 - left, left)
    first = tl.load(view + _ADDRESS).to(tl.pointer_type(tl.uint8)) + top * down + left * right
    return first, tl.where(is_upside_down, -down, down), tl.where(is_mirrored, -right, right)


@jit()
def _is_image(view: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Which places of the finished canvas are no padding."""
    row = y - _int32(view + _OFFSET)
    column = tl.where(_int32(view + _FLIP) != 0, _int32(view + _CANVAS + 1) - 1 - x, x) - _int32(view + _OFFSET + 1)
    return (row >= 0) & (column >= 0) & (row < _int32(view + _LENGTH)) & (column < _int32(view + _LENGTH + 1))


@jit()
def _resample_kernel(
    views: tl.tensor, filters: tl.tensor, interim: tl.tensor, out: tl.tensor, VERTICAL: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr, PATCH: tl.constexpr, MERGE: tl.constexpr, FILLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Resize a view's width from its image into `interim`, or with `VERTICAL` its height from there into `out`.

    Padding is black, because its weights are zero. With `FILLS`, it gets the view's colour.
    """
    view = views + _WIDTH * tl.program_id(0)
    width = _int32(view + _CANVAS + 1)
    # `along` is the source's step on the axis that is resized, and `across` its step on the other one.
    if VERTICAL:
        axis, height = view, _int32(view + _CANVAS)
        source, along, across = interim + 3 * tl.load(view + _INTERIM), 3 * width.to(tl.int64), 3
        target = out + 3 * tl.load(view + _OUT)
    else:
        axis, height = view + 1, _int32(view + _SIZE)
        source, down, right = _region(view)
        along, across = right, down
        target = interim + 3 * tl.load(view + _INTERIM)
    last, taps, table = _int32(axis + _SIZE) - 1, _int32(axis + _TAPS), filters + tl.load(axis + _FILTERS)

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
        red = tl.zeros((BLOCK,), tl.float32 if source.dtype.element_ty == tl.float32 else tl.int32)
        green, blue = red, red
        for tap in range(taps):
            weight = tl.load(table + (1 + tap) * positions + position).to(red.dtype)
            read = line + tl.minimum(first + tap, last) * along
            red += weight * tl.load(read).to(red.dtype)
            green += weight * tl.load(read + 1).to(red.dtype)
            blue += weight * tl.load(read + 2).to(red.dtype)

        if FILLS:
            is_image, fill = _is_image(view, y, x), _int32(view + _FILL)
            red = tl.where(is_image, red, ((fill & 255) << 22).to(red.dtype))
            green = tl.where(is_image, green, ((fill >> 8 & 255) << 22).to(red.dtype))
            blue = tl.where(is_image, blue, ((fill >> 16) << 22).to(red.dtype))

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


def launch(
    buffers: Sequence[Tensor], views: np.ndarray, resample: Resample, in_float: bool, layout: ViewLayout
) -> Tensor:
    device, count = buffers[0].device, len(views)
    size, canvas = views["size"], views["canvas"]
    is_linear = resample in LINEAR_FILTERS
    if is_linear:
        in_float = True
        on_host = [filter_table(view, axis, resample == "gaussian") for axis in (0, 1) for view in views]
        taps = np.array([len(axis) - 1 for axis in on_host]).reshape(2, count).T
    else:
        reach = 2 * _RADIUS[resample] * np.maximum(size / views["resized"], 1)
        taps = np.minimum(np.maximum(np.ceil(reach).astype(np.int64), 1), size)

    # The room that each view takes among the vertical filters, the horizontal ones, the interim and the output.
    # Between the two passes, a view has the region's rows and the canvas's columns.
    filter_lengths = (1 + taps) * canvas
    interim_areas, areas = size[:, :1] * canvas[:, 1:], canvas[:, :1] * canvas[:, 1:]
    lengths = np.concatenate([filter_lengths, interim_areas, areas], 1)
    ends = lengths.cumsum(0)
    ends[:, 1] += ends[-1, 0]  # The horizontal filters follow the vertical ones.
    _, filter_length, interim_area, area = ends[-1].tolist()
    addresses = np.array([buffer.data_ptr() for buffer in buffers])[views["buffer"]] + views["at"]
    given = np.ascontiguousarray(views).view(np.int64).reshape(count, -1)[:, : VIEW.itemsize // 8]
    rows = np.concatenate([given, addresses[:, None], taps, ends - lengths], 1)  # in the order of `_ROW`
    table = upload(torch.from_numpy(rows), device)

    if is_linear:
        filters = upload(torch.from_numpy(np.concatenate(on_host, axis=None)), device)
    else:
        filters = torch.empty(filter_length, dtype=torch.int32, device=device)
        _tabulate_kernel[count, 2](table, filters, _RADIUS[resample], in_float, _FILTER_BLOCK)
    interim = torch.empty(3 * interim_area, dtype=torch.float32 if in_float else torch.uint8, device=device)
    out = torch.empty(3 * area, dtype=torch.uint8, device=device)
    horizontal, vertical = (
        (count, min(cdiv(pixels, _PIXEL_BLOCK), cdiv(_MAX_PROGRAMS, count))) for pixels in lengths.max(0)[2:].tolist()
    )
    _resample_kernel[horizontal](table, filters, interim, out, False, False, 0, 1, False, _PIXEL_BLOCK)
    has_fills = bool(views["fill"].any())
    _resample_kernel[vertical](table, filters, interim, out, True, *layout, has_fills, _PIXEL_BLOCK)
    return out
