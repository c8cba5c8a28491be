"""Gemma 4 and EmbeddingGemma 2: each image fills a budget of soft tokens, each pooled from a square of patches."""

import math
from dataclasses import dataclass
from typing import Any

from patchline.processors.families import Family
from patchline.processors.plan import Packed, Patches, Processor, Sizing, ToHf
from patchline.processors.settings import Settings

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class TokenBudget:
    """The size rule that fits as many squares of side `step` as the budget allows, at the image's aspect ratio."""

    step: int
    max_tokens: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = math.sqrt(self.max_tokens * self.step**2 / (height * width))
        rows, columns = math.floor(scale * height / self.step), math.floor(scale * width / self.step)
        if rows == 0:
            rows, columns = 1, min(width // height, self.max_tokens)
        elif columns == 0:
            rows, columns = min(height // width, self.max_tokens), 1
        return rows * self.step, columns * self.step

    def to_dict(self) -> dict[str, Any]:
        return {"rule": "token_budget", "step": self.step, "max_tokens": self.max_tokens}


def resolve_sizing(settings: Settings, family: Family) -> Sizing:
    settings.require_flags("do_resize")
    patch = settings.count("patch_size")
    if settings.values["max_soft_tokens"] not in _TOKEN_BUDGETS:
        raise settings.error("max_soft_tokens", f"but must be one of {', '.join(map(str, _TOKEN_BUDGETS))}")
    tokens = settings.count("max_soft_tokens")
    pool = settings.count("pooling_kernel_size")
    if settings.values["resample"] in (0, "nearest"):
        raise settings.not_native("resample", "for which this class takes other pixels than the rest of transformers")
    if family.resize == "unified":  # Each soft token is one large patch.
        patch, pool = patch * pool, 1
    return Sizing(TokenBudget(patch * pool, tokens), patches=Patches(patch, pool=pool, limit=tokens * pool**2))


def hf_converter(processor: Processor) -> ToHf:
    """Build the `to_hf` that gives padded `pixel_values`, `image_position_ids` and `num_soft_tokens_per_image`."""
    import torch

    from patchline.processors.tensors import input_norm, pad_patches

    assert processor.patches is not None
    norm = input_norm(processor)
    patches = processor.patches

    def to_hf(batch: Packed, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        padded = pad_patches(batch.pixels, batch.grids, patches, norm, dtype)
        x_and_y = torch.stack([padded.places % padded.columns, padded.places // padded.columns], -1)
        return {
            "pixel_values": padded.values,
            "image_position_ids": torch.where(padded.is_real[..., None], x_and_y, -1),
            "num_soft_tokens_per_image": padded.tokens.view(-1),
        }

    return to_hf
