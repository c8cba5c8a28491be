"""Where a processor puts images of given sizes, as columns. Each size is worked out only once."""

import struct

import numpy as np

from patchline.errors import BadImageError
from patchline.processors.plan import Processor

# Each field is a pair, as in the table of views: the vertical axis, then the horizontal one.
GEOMETRY = np.dtype([(field, "i8", 2) for field in ("resized", "start", "length", "offset", "canvas")])
_ROW = struct.Struct("10q")
_REMEMBERED_SIZES = 2**17
# The resize kernels count in int32. Only a line of tens of thousands of pixels by one comes near these.
_MAX_RESIZED_SIDE, _MAX_PASS_PIXELS = 2**24, 2**30


class GeometryTable(dict[tuple[int, int], bytes]):
    """Maps an upright height and width to a row of `GEOMETRY`, which is all zeros for a size that is refused."""

    def __init__(self, processor: Processor, max_patches: int | None) -> None:
        self._processor = processor
        self._max_patches = max_patches

    def look_up(self, sizes: np.ndarray) -> np.ndarray:
        """The rows for these `[images, 2]` sizes."""
        return np.frombuffer(b"".join(map(self.__getitem__, zip(*sizes.T.tolist(), strict=True))), GEOMETRY)

    def refusal(self, height: int, width: int) -> str | None:
        """Why an image of this size is a reject, if it is one."""
        try:
            geometry = self._processor.geometry(height, width)
        except BadImageError as error:
            return str(error)
        vertical, horizontal = geometry
        pass_pixels = max(height, vertical.canvas) * horizontal.canvas
        if max(vertical.resized, horizontal.resized) > _MAX_RESIZED_SIDE or pass_pixels > _MAX_PASS_PIXELS:
            return (
                f"too large: {width} x {height} would be resized to {horizontal.resized:,} x {vertical.resized:,}, "
                "which takes gigabytes. Crop or pad it first"
            )
        patches = self._processor.patch_count(geometry)
        if self._max_patches and patches > self._max_patches:
            return (
                f"too large: its {patches:,} patches are more than a batch holds (max_patches is "
                f"{self._max_patches:,}). Raise that, or lower the processor's resolution"
            )
        return None

    def __missing__(self, size: tuple[int, int]) -> bytes:
        row = bytes(_ROW.size)
        if self.refusal(*size) is None:
            row = _ROW.pack(*(value for pair in zip(*self._processor.geometry(*size), strict=True) for value in pair))
        if len(self) < _REMEMBERED_SIZES:
            self[size] = row
        return row
