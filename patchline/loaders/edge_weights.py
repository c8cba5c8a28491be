"""The correction that makes DALI's resize treat an image's edges as Pillow and torchvision do.

Where a filter reaches past the edge, they drop that part and renormalise the rest; DALI repeats the edge pixel. The
difference is a few levels in the outer two pixels, and can move a ViT's embedding by more than the rest together.
So the image gets a black frame, which DALI repeats instead, and each result is divided by the weight that fell inside.
"""

import numpy as np

from patchline.processors.geometry import Span
from patchline.processors.plan import Resample

_RADIUS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def _filter(distance: np.ndarray, resample: Resample) -> np.ndarray:
    if resample == "bilinear":
        weights = 1 - distance
    elif resample == "lanczos":
        weights = np.sinc(distance) * np.sinc(distance / 3)
    else:  # Catmull-Rom
        near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance < 1, near, far)
    return np.where(distance < _RADIUS[resample], weights, 0)


def weight_inside(size: int, span: Span, resample: Resample) -> np.ndarray:
    """For each kept row or column, the share of its filter that lies within the `size` pixels of the original."""
    step = size / span.resized
    stretch = max(step, 1.0)
    reach = int(_RADIUS[resample] * stretch) + 1
    centres = (np.arange(span.start, span.start + span.length) + 0.5) * step - 0.5
    shares = np.ones(span.length, np.float32)
    at_edge = (centres < reach) | (centres > size - 1 - reach)
    taps = np.floor(centres[at_edge, None]) + np.arange(-reach, reach + 1)
    weights = _filter(np.abs(taps - centres[at_edge, None]) / stretch, resample)
    shares[at_edge] = (weights * ((taps >= 0) & (taps < size))).sum(1) / weights.sum(1)
    return shares
