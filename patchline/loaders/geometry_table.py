"""The views that a processor makes of images of given sizes, as columns. Each size is worked out only once."""

import struct
import typing

import numpy as np

from patchline.errors import BadImageError
from patchline.ops._views import TRANSPOSED, VIEW
from patchline.processors.geometry import Geometry, Resample, View
from patchline.processors.plan import Processor

RESAMPLES: tuple[Resample, ...] = typing.get_args(Resample)
# A row of `VIEW`, and its part in a chain of resizes. An image's rows have every source before the views of it.
PLANNED = np.dtype(
    [
        *VIEW.descr,
        ("source", np.int64),  # how many rows earlier the view that it shows is, or 0 if it shows the image
        ("depth", np.int64),  # 0 for a view in the output. For a source, its place in its chain, from 1.
        ("resample", np.int64),  # an index into `RESAMPLES`
    ]
)
_ROW = struct.Struct(f"{PLANNED.itemsize // 8}q")
_REMEMBERED_SIZES = 2**16
# The resize kernels count in int32. Only a line of tens of thousands of pixels by one comes near these.
_MAX_RESIZED_SIDE, _MAX_PASS_PIXELS = 2**24, 2**30


def peak_pixels(table: np.ndarray) -> np.ndarray:
    """Each view's pixels at its largest, which is either between the resize's two passes or after them."""
    return np.maximum(table["size"][:, 0], table["canvas"][:, 0]) * table["canvas"][:, 1]


class GeometryTable(dict[tuple[int, int, int], bytes]):
    """Maps an upright height and width, and the number of images in the sample, to rows of `PLANNED`.

    A size that is refused has no rows.
    """

    def __init__(self, processor: Processor, max_patches: int | None) -> None:
        self.processor = processor
        self.max_patches = max_patches

    def look_up(self, sizes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows for these `[images, 2]` sizes, and how many of them each image has."""
        found = list(map(self.__getitem__, zip(*sizes.T.tolist(), counts.tolist(), strict=True)))
        lengths = np.fromiter(map(len, found), np.int64, len(found)) // PLANNED.itemsize
        return np.frombuffer(bytearray().join(found), PLANNED), lengths

    def refusal(self, height: int, width: int, count: int) -> str | None:
        """Why an image of this size is a reject, if it is one."""
        try:
            self._rows(height, width, count)
        except BadImageError as error:
            return str(error)
        return None

    def __missing__(self, key: tuple[int, int, int]) -> bytes:
        try:
            rows = self._rows(*key) if key[2] else b""
        except BadImageError:
            rows = b""
        if len(self) < _REMEMBERED_SIZES:
            self[key] = rows
        return rows

    def _rows(self, height: int, width: int, count: int) -> bytes:
        chains = _Chains(height, width, self.processor.resample)
        for view in self.processor.views(height, width, count):
            chains.add_output(view)
        return b"".join(chains.rows)


class _Chains:
    """Lays out the views of one image, and their sources, as packed rows of `PLANNED`."""

    def __init__(self, height: int, width: int, resample: Resample) -> None:
        self._size = height, width
        self._resample = resample
        self._sources: dict[View, tuple[int, int]] = {}  # the row and the depth of each
        self.rows: list[bytes] = []

    def add_output(self, view: View) -> None:
        """All outputs are resized in one call, so one with a filter of its own is made first and then copied."""
        if view.resample not in (None, self._resample):
            view = View(Geometry.whole(*view.geometry.canvas), view)
        self._add(view, is_output=True)

    def _add(self, view: View, *, is_output: bool) -> tuple[int, int]:
        source = view.source
        if source is None and view.orientation != 1:  # The image's own row takes the file's orientation.
            source = View(Geometry.whole(*self._size))
        if source is not None and source not in self._sources:
            self._sources[source] = self._add(source, is_output=False)
        row = len(self.rows)
        source_row, source_depth = (row, 0) if source is None else self._sources[source]
        stored = self._size if source is None else source.geometry.canvas
        region = view.region or (0, 0, *(stored[::-1] if TRANSPOSED[view.orientation] else stored))
        self._check(view.geometry, region)
        placement = (value for pair in zip(*view.geometry, strict=True) for value in pair)
        fill = int.from_bytes(bytes(view.fill), "little")
        depth = 0 if is_output else source_depth + 1
        chain = row - source_row, depth, RESAMPLES.index(view.resample or self._resample)
        self.rows.append(_ROW.pack(0, 0, *stored, view.orientation, *region, *placement, 0, fill, *chain))
        return row, depth

    def _check(self, geometry: Geometry, region: tuple[int, ...]) -> None:
        height, width = self._size
        vertical, horizontal = geometry
        if min(vertical.length, horizontal.length, *region[2:]) < 1:
            raise BadImageError(f"refused by the processor: resizing {width} x {height} leaves no pixels")
        pass_pixels = max(region[2], vertical.canvas) * horizontal.canvas
        if max(vertical.resized, horizontal.resized) > _MAX_RESIZED_SIDE or pass_pixels > _MAX_PASS_PIXELS:
            raise BadImageError(
                f"too large: {width} x {height} would be resized to {horizontal.resized:,} x {vertical.resized:,}, "
                "which takes gigabytes. Crop or pad it first"
            )
