"""From a batch of clips to the tensors of transformers' video processor."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.processors.kinds import KINDS
from patchline.processors.plan import Grids, Packed, ToHf
from patchline.processors.tensors import input_norm
from patchline.processors.video.plan import VideoPlan
from patchline.processors.video.qwen import temporal_rows


def hf_converter(plan: VideoPlan) -> ToHf:
    """Build the `to_hf` for a batch that has only clips."""
    return {"gemma4": _gemma4_converter, "qwen": _qwen_converter, "images": _stack_converter}[plan.frames.kind](plan)


def _first_frames(batch: Packed) -> np.ndarray:
    """Where in `grids` each clip starts."""
    return np.cumsum([0, *batch.grid_counts[:-1]])


def _clip_grids(batch: Packed) -> Grids:
    """The grid that all frames of each clip have."""
    return [batch.grids[first] for first in _first_frames(batch)]


def temporal_patches(batch: Packed, frames_per_patch: int) -> Tensor:
    """Qwen's uint8 patches of a batch's clips, as `[patches, channels * frames * patch_size**2]`."""
    lengths = [rows * columns for rows, columns in _clip_grids(batch)]
    table = upload(torch.from_numpy(temporal_rows(lengths, batch.grid_counts, frames_per_patch)), batch.pixels.device)
    return batch.pixels.view(len(batch.pixels), 3, -1)[table].transpose(1, 2).flatten(1)


def temporal_grids(batch: Packed, frames_per_patch: int) -> list[tuple[int, int, int]]:
    """How many of Qwen's patches each clip has in time, in rows and in columns."""
    grids = zip(batch.grid_counts, _clip_grids(batch), strict=True)
    return [(math.ceil(count / frames_per_patch), *grid) for count, grid in grids]


def _qwen_converter(plan: VideoPlan) -> ToHf:
    assert plan.frames.patches is not None
    norm, frames = input_norm(plan.frames), plan.frames.patches.frames

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            plan.pixels_key: norm(temporal_patches(batch, frames), dtype),
            "video_grid_thw": upload(torch.tensor(temporal_grids(batch, frames)), batch.pixels.device),
        }

    return to_hf


def _gemma4_converter(plan: VideoPlan) -> ToHf:
    of_images = KINDS["gemma4"].hf_converter(plan.frames)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Tensor]:
        frames = of_images(batch, dtype)
        on_device = functools.partial(upload, device=batch.pixels.device)
        firsts = on_device(torch.from_numpy(_first_frames(batch)))
        return {
            plan.pixels_key: frames["pixel_values"],
            "video_position_ids": frames["image_position_ids"],
            "num_frames_per_video": on_device(torch.tensor(batch.grid_counts)),
            "num_soft_tokens_per_video": frames["num_soft_tokens_per_image"][firsts],
        }

    return to_hf


def _stack_converter(plan: VideoPlan) -> ToHf:
    norm = input_norm(plan.frames)

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, Tensor]:
        if len(counts := set(batch.grid_counts)) > 1:
            raise PatchlineError(
                f"the batch's clips have {min(counts)} to {max(counts)} frames, so they do not stack: "
                "give them all the same number, as with load_processor(model, video={'num_frames': 16})"
            )
        return {plan.pixels_key: norm(batch.pixels, dtype).unflatten(0, (len(batch.grid_counts), -1))}

    return to_hf
