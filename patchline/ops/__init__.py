"""Fused ops. Each file holds one op: its PyTorch reference, its Triton kernel and its checked entry point."""

# The encoders' ops are imported here so that `register_backend` knows their names.
from patchline.ops import _resize_views  # noqa: F401
from patchline.ops._dispatch import last_backend, register_backend
from patchline.ops._input_norm import InputNorm
from patchline.ops._qk_norm import qk_norm
from patchline.ops.kernels import (  # noqa: F401
    activation,
    attention,
    geglu,
    layer_norm,
    linear_activation,
    qkv_norm_rope,
    qkv_projection,
    residual_norm,
)

__all__ = ["InputNorm", "last_backend", "qk_norm", "register_backend"]
