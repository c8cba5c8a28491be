"""SigLIP 2 NaFlex: each image keeps its aspect ratio within a budget of patches, and is padded to that budget."""

import math
from dataclasses import dataclass
from typing import Any

from patchline.processors.families import Family
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


@dataclass(frozen=True)
class PatchBudget:
    """The size rule that takes the largest scale at which an image has at most `max_patches` patches."""

    patch: int
    max_patches: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        def patches(side: int, scale: float) -> int:
            return max(1, math.ceil(side * scale / self.patch))

        # The bisection has transformers' bounds and tolerance, because they decide borderline sizes.
        fits, too_large = 1e-5 / 10, 100.0
        while too_large - fits >= 1e-5:
            middle = (fits + too_large) / 2
            if patches(height, middle) * patches(width, middle) <= self.max_patches:
                fits = middle
            else:
                too_large = middle
        return patches(height, fits) * self.patch, patches(width, fits) * self.patch

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "patch_budget", "patch": self.patch, "max_patches": self.max_patches}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    patch = settings.count("patch_size")
    limit = settings.count("max_num_patches")
    return Sizing(PatchBudget(patch, limit), patches=Patches(patch, limit=limit))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives padded `pixel_values`, `pixel_attention_mask` and `spatial_shapes`."""
    import torch

    from patchline.processors.tensors import input_norm, pad_patches, to_device_of

    assert processor.patches is not None
    norm = input_norm(processor)
    patches = processor.patches

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        padded = pad_patches(batch.pixels, batch.grids, patches, norm, dtype)
        return {
            "pixel_values": padded.values,
            "pixel_attention_mask": padded.is_real.int(),
            "spatial_shapes": to_device_of(batch.pixels, padded.grids),
        }

    return to_hf
