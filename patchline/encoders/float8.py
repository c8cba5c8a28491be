"""`dtype="float8"`: which encoders and devices have it, and how an encoder is converted and recognised."""

import warnings

import torch

from patchline.encoders.base import Encoder
from patchline.encoders.layers import Float8Weight, PreNormBlock
from patchline.encoders.models.embedding_gemma import VisionTower
from patchline.errors import PatchlineError
from patchline.ops._triton import capability, has_float8


def check_device(device: torch.device) -> None:
    """Refuse a GPU that has no FP8. The CPU has none either, but can show what the rounding does to a model."""
    if device.type == "cpu":
        warnings.warn(
            "the CPU only simulates float8's rounding, which is slower than float32: use a GPU, or drop the dtype",
            stacklevel=1,
        )
    elif not has_float8(device):
        raise PatchlineError(
            f"dtype float8 needs a GPU of compute capability 8.9 or later, such as an L4, RTX 4090 or H100, but "
            f"{device} has {capability(device) / 10}: drop the dtype"
        )


def no_float8(name: str, cause: str) -> PatchlineError:
    return PatchlineError(
        f"dtype float8 is only for the blocks of patchline's packed encoders, but {name} {cause}: drop the dtype"
    )


def to_float8(encoder: Encoder, name: str) -> None:
    """Convert the blocks of a packed encoder's vision tower, in place. A language model loses too much accuracy."""
    parts = [part for part in encoder.modules() if isinstance(part, PreNormBlock | VisionTower)]
    if not parts:
        raise no_float8(name, "runs none of them with these settings")
    for part in parts:
        part.to_float8()


def precision(encoder: Encoder) -> str:
    """Name what an encoder computes in, as `model.dtype` does. In float8, `encoder.dtype` is the other layers'."""
    is_float8 = any(isinstance(part, Float8Weight) for part in encoder.modules())
    return "float8" if is_float8 else str(encoder.dtype).removeprefix("torch.")
