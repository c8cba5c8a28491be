"""One image's augmentation as numbers. They come from a hash, so neither threads nor timing nor batches change them."""

import hashlib
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from patchline.configs.job import AugmentConfig

CHOICES = 24  # two for each of RandAugment's operations, and eight for the user's own
_CROP_TRIES = 10
_NUMBERS = struct.Struct(f"<{5 + CHOICES + 2 + 2 * _CROP_TRIES}H")


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Draw(NamedTuple):
    box: Box | None  # in the upright image
    flip: bool
    jitter: list[float]  # four numbers in [0, 1)
    choices: list[float]  # in [0, 1)


def draw(config: AugmentConfig, key: str, size: tuple[int, int], canvas: tuple[int, int]) -> Draw:
    digest = hashlib.shake_128(key.encode(errors="backslashreplace")).digest(_NUMBERS.size)
    numbers = [number / 65536 for number in _NUMBERS.unpack(digest)]
    box = _crop(config, iter(numbers[5 + CHOICES :]), *size, canvas[1] / canvas[0]) if config.crop else None
    return Draw(box, config.flip and numbers[0] < 0.5, numbers[1:5], numbers[5 : 5 + CHOICES])


def _crop(config: AugmentConfig, numbers: Iterator[float], height: int, width: int, output_ratio: float) -> Box:
    """torchvision's distribution: the first of ten tries that fits, or else the centre at the nearest ratio."""
    down, across = next(numbers), next(numbers)
    (smallest, largest), (narrowest, widest) = config.crop_scale, (output_ratio * r for r in config.crop_ratio)
    for _ in range(_CROP_TRIES):
        area = height * width * (smallest + next(numbers) * (largest - smallest))
        ratio = narrowest * (widest / narrowest) ** next(numbers)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return Box(int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns)
    rows, columns = min(height, max(1, round(width / narrowest))), min(width, max(1, round(height * widest)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
