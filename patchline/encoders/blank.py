"""A batch of black images, on which a model shows what it returns."""

import numpy as np
import torch

from patchline.batch import Batch
from patchline.batch_ops import BLANK_SIDE, shaped
from patchline.processors.plan import Processor


def blank_batch(processor: Processor, device: torch.device, count: int = 1) -> Batch:
    """Make a batch of `count` black images, laid out as `processor` lays out real ones."""
    views = processor.views(BLANK_SIDE, BLANK_SIDE)
    canvases = np.array([view.geometry.canvas for view in views] * count)
    black = torch.zeros(3 * int(canvases.prod(1).sum()), dtype=torch.uint8, device=device)
    pixels, grids = shaped(black, canvases, processor)
    return Batch(
        ids=[""] * count,
        pixels=pixels,
        grids=grids,
        sizes=[(BLANK_SIDE, BLANK_SIDE)] * count,
        metadata=[{}] * count,
        processor=processor,
        grid_counts=[len(views)] * count,
    )
