"""Where the pixels of an image end up after resizes and crops, and the interfaces of the rules that decide it."""

import abc
import functools
from typing import Any, Literal, NamedTuple, Protocol

# The last two are bilinear without antialiasing, and that after a Gaussian blur.
Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "linear", "gaussian"]


class Span(NamedTuple):
    """One axis of an image: resized to `resized`, then `length` pixels from `start` land at `offset` in `canvas`.

    The rest of the canvas is padding.
    """

    resized: int
    start: int
    length: int
    offset: int
    canvas: int

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, 0, size, 0, size)

    def padded(self, canvas: int, before: int = 0) -> "Span":
        """Return the span on a larger canvas, on which the present one starts at `before`."""
        return self._replace(offset=self.offset + before, canvas=canvas)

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


class View(NamedTuple):
    """One picture that a processor makes of an image: a region of `source`, resized, cropped and padded.

    A view whose source is another view is a chained resize. That source is rounded to 8 bits, and is made only once
    however many views have it.
    """

    geometry: Geometry
    source: "View | None" = None  # None for the upright image itself
    region: tuple[int, int, int, int] | None = None  # its top, left, height and width; None for all of the source
    resample: Resample | None = None  # None for the processor's
    fill: tuple[int, int, int] = (0, 0, 0)  # the colour of the padding
    orientation: int = 1  # As in EXIF, how the source is turned before the region is taken.


class SizeRule(Protocol):
    """How a processor chooses an image's size. It agrees with transformers to the pixel, rounding included."""

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized height and width. Raises BadImageError where transformers refuses the image."""

    def to_dict(self) -> dict[str, Any]:
        """Return the rule's name under `rule`, then its parameters. Outputs store these keys, so they never change."""


class ViewRule(abc.ABC):
    """How a processor makes views of an image, where one resize with centre crops does not describe that.

    Tiles, a thumbnail, chained resizes and padding all need such a rule. A subclass is a frozen dataclass.
    """

    @abc.abstractmethod
    def views(self, height: int, width: int, count: int) -> tuple[View, ...]:
        """Return an upright image's views in the order of the output. `count` is the number of images in its sample.

        Raises BadImageError where transformers refuses the image.
        """

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the rule's name under `rule`, then its parameters. Outputs store these keys, so they never change."""
