"""The frozen plan that DALI, the Pillow path and the encoders all read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from patchline.errors import BadImageError
from patchline.processors.affine import Affine
from patchline.processors.families import Kind
from patchline.processors.geometry import Geometry, SizeRule, Span

Resample = Literal["nearest", "lanczos", "bilinear", "bicubic"]
_REMEMBERED_SIZES = 65536


@dataclass(frozen=True)
class Patches:
    """How an image is cut up. Patches come in row-major windows of `merge` x `merge`, row-major within each."""

    size: int
    channels_first: bool = False
    merge: int = 1
    frames: int = 1  # copies of each patch in transformers' tensor
    pool: int = 1  # the side of the square of patches that becomes one soft token
    limit: int | None = None  # the length to which transformers pads

    @property
    def width(self) -> int:
        return 3 * self.size**2

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation from `split`'s axes to patch order."""
        return (0, 3, 1, 4, 6, 2, 5) if self.channels_first else (0, 3, 1, 4, 2, 5, 6)

    def split(self, height: int, width: int) -> tuple[int, ...]:
        """A `[height, width, 3]` image's shape, with each side split into windows, patches and pixels."""
        window = self.merge * self.size
        return height // window, self.merge, self.size, width // window, self.merge, self.size, 3


@dataclass(frozen=True)
class Processor:
    """A Hugging Face image processor, resolved. Get one from `load_processor` or `encoder.processor`."""

    family: str
    kind: Kind
    size_rule: SizeRule
    crops: tuple[tuple[int, int], ...]  # centre crops, in order
    resample: Resample
    resizes_in_float: bool
    patches: Patches | None
    affine: Affine

    @property
    def layout(self) -> Literal["images", "channels_first", "channels_last"]:
        if self.patches is None:
            return "images"
        return "channels_first" if self.patches.channels_first else "channels_last"

    @cached_property
    def _geometries(self) -> dict[tuple[int, int], Geometry]:
        return {}

    def geometry(self, height: int, width: int) -> Geometry:
        """What happens to an upright image of this size. Raises BadImageError where transformers refuses it."""
        geometry = self._geometries.get((height, width))
        if geometry is None:
            rows, columns = map(Span.whole, self.size_rule(height, width))
            if not (rows.resized and columns.resized):
                raise BadImageError(f"refused by the processor: resizing {width} x {height} leaves no pixels")
            for crop_height, crop_width in self.crops:
                rows, columns = rows.centred(crop_height), columns.centred(crop_width)
            geometry = Geometry(rows, columns)
            if len(self._geometries) < _REMEMBERED_SIZES:
                self._geometries[height, width] = geometry
        return geometry

    def patch_count(self, geometry: Geometry) -> int:
        """An image's rows in `Batch.pixels`."""
        return geometry.area // self.patches.size**2 if self.patches else 1

    def describe(self) -> dict[str, str]:
        """The plan in words."""
        steps = [str(self.size_rule), *(f"centre crop to {width} x {height}" for height, width in self.crops)]
        cut = "whole images, [N, 3, H, W]"
        if self.patches is not None:
            cut = f"{self.patches.size} x {self.patches.size} patches, {self.layout.replace('_', ' ')}"
            cut += f", in {self.patches.merge} x {self.patches.merge} windows" if self.patches.merge > 1 else ""
        weight, bias = (", ".join(f"{value + 0.0:.6g}" for value in values) for values in self.affine)
        return {
            "processor": f"{self.family}ImageProcessor",
            "size": ", then ".join(steps),
            "resample": self.resample,
            "layout": cut,
            "normalise": f"x * [{weight}] + [{bias}]",
        }
