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
    else:
        _check_gpu(device)


def _check_gpu(device: torch.device) -> None:
    if not has_float8(device):
        raise PatchlineError(
            f"dtype float8 needs a GPU of compute capability 8.9 or later, such as an L4, RTX 4090 or H100, but "
            f"{device} has {capability(device) / 10}: drop the dtype"
        )


def _check_placement(encoder: Encoder, inputs: object) -> None:
    """Refuse to run an encoder that has since been moved or cast to where PyTorch has no FP8 matrix product."""
    if encoder.device.type == "cpu":
        return
    _check_gpu(encoder.device)
    if encoder.dtype != torch.bfloat16:
        raise PatchlineError(
            f"on a GPU, a float8 encoder needs its other layers in bfloat16, but they are in {encoder.dtype}: "
            "load it with device='cuda', and do not cast it"
        )


def no_float8(name: str, cause: str) -> PatchlineError:
    return PatchlineError(
        f"dtype float8 is only for the blocks of patchline's packed encoders, but {name} {cause}: drop the dtype"
    )


def to_float8(encoder: Encoder, name: str) -> None:
    """Convert the blocks of a packed encoder's vision tower, in place.

    Its language model stays as it is, because FP8 would cost too much accuracy there.
    """
    parts = [part for part in encoder.modules() if isinstance(part, PreNormBlock | VisionTower)]
    if not parts:
        raise no_float8(name, "runs no block with this features.layer")
    for part in parts:
        part.to_float8()
    encoder.register_forward_pre_hook(_check_placement)


def precision(encoder: Encoder) -> str:
    """Return the value of `model.dtype` that describes an encoder. `encoder.dtype` alone does not show float8."""
    is_float8 = any(isinstance(part, Float8Weight) for part in encoder.modules())
    return "float8" if is_float8 else str(encoder.dtype).removeprefix("torch.")
