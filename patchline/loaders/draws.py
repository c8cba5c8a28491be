"""One image's augmentation as numbers. They come from a hash, so neither threads nor timing nor batches change them."""

import hashlib
import math
import struct
from typing import NamedTuple

from patchline.configs.job import AugmentConfig

# An image gets whole numbers below ONE: one for the flip, then these.
ONE = 65536
JITTER = slice(1, 5)
CHOICES = slice(5, 29)  # two for each of RandAugment's operations, and eight for the user's own
_CROP_TRIES = range(CHOICES.stop + 2, CHOICES.stop + 22, 2)  # After two for the crop's place, two for each try.
_NUMBERS = struct.Struct(f"<{_CROP_TRIES.stop}H")


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Draw(NamedTuple):
    box: Box | None  # in the upright image
    flip: bool
    numbers: tuple[int, ...]


def draw(config: AugmentConfig, key: str, size: tuple[int, int], canvas: tuple[int, int]) -> Draw:
    numbers = _NUMBERS.unpack(hashlib.shake_128(key.encode("utf-8", "backslashreplace")).digest(_NUMBERS.size))
    box = _crop(config, numbers, size[0], size[1], canvas[1] / canvas[0]) if config.crop else None
    return Draw(box, config.flip and numbers[0] < ONE // 2, numbers)


def _crop(config: AugmentConfig, numbers: tuple[int, ...], height: int, width: int, output_ratio: float) -> Box:
    """torchvision's distribution: the first of ten tries that fits, or else the centre at the nearest ratio."""
    (smallest, largest), (narrowest, widest) = config.crop_scale, config.crop_ratio
    narrowest, widest = output_ratio * narrowest, output_ratio * widest
    for at in _CROP_TRIES:
        area = height * width * (smallest + numbers[at] / ONE * (largest - smallest))
        ratio = narrowest * (widest / narrowest) ** (numbers[at + 1] / ONE)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            down, across = numbers[CHOICES.stop], numbers[CHOICES.stop + 1]
            return Box(down * (height - rows + 1) // ONE, across * (width - columns + 1) // ONE, rows, columns)
    rows, columns = min(height, max(1, round(width / narrowest))), min(width, max(1, round(height * widest)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
