"""RMSNorm over the last axis, in float32: the arithmetic that the ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from patchline.ops._triton import jit, tl


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The result stays in float32."""
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x if weight is None else x * weight.float()


@jit()
def inverse_rms(rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[n, 1]` factors for float32 `rows` that hold zeros beyond WIDTH."""
    return tl.rsqrt(tl.sum(rows * rows, 1) / WIDTH + eps)[:, None]
