"""Where the pixels of an image end up after a resize and crops, and the interface of a size rule."""

import functools
from typing import Any, NamedTuple, Protocol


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

    def centred(self, canvas: int, rounds_to_even: bool = False) -> "Span":
        """Return the span after a centre crop to `canvas`, which pads where the image is too small.

        Where the crop would start on half a pixel, transformers rounds down, and timm to the even pixel.
        """
        excess = self.canvas - canvas
        start = round(excess / 2) if rounds_to_even else excess // 2
        shift = -excess // 2 if excess < 0 else -start
        low = max(self.offset + shift, 0)
        high = min(self.offset + shift + self.length, canvas)
        return Span(self.resized, self.start + low - self.offset - shift, high - low, low, canvas)

    def in_source(self, size: int) -> tuple[float, float]:
        """Return where the kept part starts and ends in an original that is `size` long."""
        return self.start * size / self.resized, (self.start + self.length) * size / self.resized


class Geometry(NamedTuple):
    """The resize and crop of one image, along both axes."""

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
    """How a processor chooses an image's size. It agrees with transformers to the pixel, rounding included."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized height and width. Raises BadImageError where transformers refuses the image."""

    def to_dict(self) -> dict[str, Any]:
        """Return the rule's name under `rule`, then its parameters. Outputs store these keys, so they never change."""
