"""What each decoder returns."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Decoded(NamedTuple):
    """Some of a chunk's images on the device, as `[height, width, 3]` at their stored size and orientation."""

    rows: np.ndarray  # in the chunk
    starts: np.ndarray  # where each image starts in `pixels`
    pixels: Tensor  # flat uint8
