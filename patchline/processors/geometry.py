"""Size rules: where an image of a given size ends up. They agree with transformers to the pixel, rounding included."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from patchline.errors import BadImageError


class Span(NamedTuple):
    """One axis of an image: resized to `resized`, then `length` pixels from `start` land at `offset` in `canvas`.

    The rest of the canvas is black.
    """

    resized: int
    start: int
    length: int
    offset: int
    canvas: int

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, 0, size, 0, size)

    def centred(self, canvas: int) -> "Span":
        """After a centre crop, which pads where the image is too small."""
        shift = (canvas - self.canvas) // 2 if canvas > self.canvas else -((self.canvas - canvas) // 2)
        low, high = max(self.offset + shift, 0), min(self.offset + shift + self.length, canvas)
        return Span(self.resized, self.start + low - self.offset - shift, high - low, low, canvas)

    def in_source(self, size: int) -> tuple[float, float]:
        """The kept part, in the coordinates of an original that is `size` long."""
        return self.start * size / self.resized, (self.start + self.length) * size / self.resized


class Geometry(NamedTuple):
    rows: Span
    columns: Span

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(height: int, width: int) -> "Geometry":
        return Geometry(Span.whole(height), Span.whole(width))

    @property
    def canvas(self) -> tuple[int, int]:
        return self.rows.canvas, self.columns.canvas

    @property
    def area(self) -> int:
        return self.rows.canvas * self.columns.canvas


class SizeRule(Protocol):
    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """The resized height and width. Raises BadImageError where transformers refuses the image."""


@dataclass(frozen=True)
class Unchanged:
    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return height, width


@dataclass(frozen=True)
class Exactly:
    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return self.height, self.width


@dataclass(frozen=True)
class ShortestEdge:
    shortest: int
    longest: int | None = None

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        short, long = sorted((height, width))
        edge: float = self.shortest
        if self.longest is not None and long / short * edge > self.longest:
            edge = self.longest * short / long
        if round(edge) != short:
            short, long = round(edge), int(edge * long / short)
        return (long, short) if width < height else (short, long)


@dataclass(frozen=True)
class FitInside:
    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.height / height, self.width / width)
        return int(height * scale), int(width * scale)


@dataclass(frozen=True)
class PixelRange:
    """Qwen-VL and GLM-4V: sides are multiples of `step`, and the area of `frames` copies lies in a range."""

    step: int
    min_pixels: int
    max_pixels: int
    frames: int = 1
    enlarge_thin: bool = False

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if self.enlarge_thin and min(height, width) < self.step:
            scale = self.step / min(height, width)
            height, width = int(height * scale), int(width * scale)
        if max(height, width) / min(height, width) > 200:
            raise BadImageError("refused by the processor: one side is more than 200 times the other")
        sides, area = (height, width), self.frames * height * width
        rows, columns = (round(side / self.step) for side in sides)
        rounded_area = self.frames * rows * columns * self.step**2
        if rounded_area > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / self.step)) for side in sides)
        elif rounded_area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            rows, columns = (math.ceil(side * grow / self.step) for side in sides)
        return rows * self.step, columns * self.step


@dataclass(frozen=True)
class PatchBudget:
    """SigLIP 2 NaFlex: the largest scale at which the patches fit. The bisection's bounds decide borderline sizes."""

    patch: int
    max_patches: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        def patches(side: int, scale: float) -> int:
            return max(1, math.ceil(side * scale / self.patch))

        fits, too_large = 1e-5 / 10, 100.0
        while too_large - fits >= 1e-5:
            middle = (fits + too_large) / 2
            if patches(height, middle) * patches(width, middle) <= self.max_patches:
                fits = middle
            else:
                too_large = middle
        return patches(height, fits) * self.patch, patches(width, fits) * self.patch


@dataclass(frozen=True)
class TokenBudget:
    """Gemma 4: as many squares of side `step` as fit the budget at the image's aspect ratio."""

    step: int
    max_tokens: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = math.sqrt(self.max_tokens * self.step**2 / (height * width))
        rows, columns = math.floor(scale * height / self.step), math.floor(scale * width / self.step)
        if rows == 0:
            rows, columns = 1, min(width // height, self.max_tokens)
        elif columns == 0:
            rows, columns = min(height // width, self.max_tokens), 1
        return rows * self.step, columns * self.step
