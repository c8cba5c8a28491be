"""What the encoders share whose model reads a whole clip."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from patchline.batch import Batch
from patchline.batch_ops import replaced, split_batch
from patchline.processors.video.plan import Clip, VideoPlan

_STILL = (16, 16.0, 1.0)  # the frames, the rate and the seconds of the video that a still image stands for


def as_clips(stills: Batch, plan: VideoPlan) -> Batch:
    """Make each image, which has one grid, a clip in which nothing moves."""
    total, rate, seconds = _STILL
    frames = plan.sampling(total, rate, seconds)
    clip = Clip(tuple(frames.tolist()), tuple((frames / rate).tolist()), range(total), rate, seconds)
    images = stills.pixels.split([rows * columns for rows, columns in stills.grids])
    return replaced(
        stills,
        pixels=torch.cat([image for image in images for _ in frames]),
        grids=[grid for grid in stills.grids for _ in frames],
        grid_counts=[len(frames)] * len(stills),
        clips=[clip] * len(stills),
        processor=dataclasses.replace(stills.processor, video=plan),
    )


def in_stacks(encode: Callable[[Batch], Tensor], clips: Batch) -> Tensor:
    """Encode clips together, or one by one if they are whole images and their numbers of frames differ."""
    if clips.processor.patches is not None or len(set(clips.grid_counts)) == 1:
        return encode(clips)
    return torch.cat([encode(single) for single in split_batch(clips, 1)])
