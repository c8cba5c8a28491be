"""The layers that packed encoders share. They hold frozen weights and are for inference only."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.devices import upload
from patchline.encoders.checkpoint import Read
from patchline.errors import PatchlineError
from patchline.ops.kernels.activation import activate
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.float8 import ALIGNMENT, FLOAT8, Matrix, Quantized, linear, quantize
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.ops.kernels.linear_activation import linear_activation
from patchline.ops.kernels.qkv_norm_rope import rope_

# From the values of `hidden_act` in config.json to the names of the activation kernel's functions.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
}
_ROUNDING_ROOM = 1.125  # Rounding a layer's input to FP8 can enlarge it by a sixteenth, and this allows twice that.


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def segment_mean(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Average each run of `counts[i]` packed rows, in float32."""
    lengths = upload(torch.tensor(counts), values.device)
    return torch.segment_reduce(values.float(), "mean", lengths=lengths, unsafe=True)


class Float8Weight(nn.Module):
    """A weight in FP8, with a scale for each row. Both are held as integers, which `to(dtype)` leaves alone."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        if any(side % ALIGNMENT for side in weight.shape):
            raise PatchlineError(
                f"float8 needs layers whose widths are multiples of {ALIGNMENT}, but this model has one of "
                f"{list(weight.shape)}: use bfloat16"
            )
        rounded = quantize(weight, weight.dtype)
        self.value_bits = frozen(rounded.values.view(torch.uint8))
        self.scale_bits = frozen(rounded.scales.view(torch.int32))

    @classmethod
    def replace(cls, module: nn.Module, name: str) -> None:
        """Replace a module's weight with its FP8 form."""
        weight = getattr(module, name)
        delattr(module, name)
        module.add_module(name, cls(weight))


def operand(weight: Tensor | Float8Weight) -> Matrix:
    """Return a weight as the ops take it, whether or not it has been replaced with its FP8 form."""
    if isinstance(weight, Tensor):
        return weight
    return Quantized(weight.value_bits.view(FLOAT8), weight.scale_bits.view(torch.float32), torch.float32)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)

    @classmethod
    def read(cls, read: Read, name: str, rows: int, columns: int, scale: Tensor | None = None) -> "Linear":
        """Read a layer with a bias. `scale` is a per-channel factor on its output, which is folded into the weights."""
        weight = read(f"{name}.weight", rows, columns)
        bias = read(f"{name}.bias", rows)
        return cls(weight, bias) if scale is None else cls(weight * scale[:, None], bias * scale)

    def forward(self, x: Matrix) -> Tensor:
        return linear(x, operand(self.weight), self.bias)

    def add_to(self, stream: Tensor, x: Matrix) -> None:
        """Add the layer's output to a residual stream in place, without the bias: see `LayerNorm.forward`."""
        if isinstance(x, Quantized):  # PyTorch's FP8 GEMM cannot add to its output.
            stream += linear(x, operand(self.weight))
        else:
            stream.addmm_(x, self.weight.T)


class LayerNorm(nn.Module):
    def __init__(self, read: Read, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = frozen(read(f"{name}.weight", width))
        self.bias = frozen(read(f"{name}.bias", width))
        self.eps = eps

    def forward(self, x: Tensor, shift: Tensor | None = None, *, float8: bool = False) -> Matrix:
        """Normalise `x + shift`, where `shift` is the sum of the biases that `Linear.add_to` left out of `x`."""
        if shift is None:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        return layer_norm(x, shift, self.weight, self.bias, self.eps, float8=float8)


class Mlp(nn.Module):
    """Two linear layers around an `activation`. If it is `gated`, `up` makes the gates and then the values."""

    def __init__(self, up: Linear, down: Linear, activation: str, *, gated: bool = False) -> None:
        super().__init__()
        self.up = up
        self.down = down
        self.activation = activation
        self.gated = gated
        self.limit = math.inf  # No value that `up` gives is larger in size.

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.hidden(x))

    def hidden(self, x: Matrix) -> Matrix:
        """Compute the activations between the two linear layers."""
        if self.gated or self.up.bias is None:
            return activate(self.up(x), self.activation, gated=self.gated, float8=isinstance(x, Quantized))
        return linear_activation(x, operand(self.up.weight), self.up.bias, self.activation, self.limit)


class PreNormBlock(nn.Module):
    """A vision transformer's block. `norms` come before the attention and before the MLP."""

    def __init__(self, heads: int, qkv: Linear, out: Linear, mlp: Mlp, norms: Sequence[LayerNorm]) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = qkv
        self.out = out
        self.mlp = mlp
        self.attention_norm, self.mlp_norm = norms
        self.float8 = False

    def to_float8(self) -> None:
        """Run the large layers in FP8. `out` stays as it is, because rounding its input would take one more kernel."""
        for layer in (self.qkv, self.mlp.up, self.mlp.down):
            Float8Weight.replace(layer, "weight")
        self.float8 = True
        self._limit_mlp()
        self.register_load_state_dict_post_hook(PreNormBlock._limit_mlp)

    def _limit_mlp(self, *_: object) -> None:
        """Bound the MLP's hidden values for any input: before its affine, a normed row is sqrt(width) long."""
        up, norm = self.mlp.up, self.mlp_norm
        weight = cast(Quantized, operand(up.weight)).dequantize()
        limits = (weight * norm.weight).norm(dim=1) * weight.shape[1] ** 0.5 + (weight * norm.bias).abs().sum(1)
        self.mlp.limit = _ROUNDING_ROOM * float((limits if up.bias is None else limits + up.bias.abs()).max())

    def forward(
        self, stream: Tensor, shifts: Tensor, sequences: Sequences, rope: Tensor | None, *, only_first: bool = False
    ) -> Tensor:
        """Update `stream` in place, and return it.

        `shifts` are the biases that it lacks: before the attention, and before the MLP. With `only_first`, the result
        has only each sequence's first token, which saves three quarters of the work.
        """
        qkv = self.qkv(self.attention_norm(stream, shifts[0], float8=self.float8)).view(len(stream), 3 * self.heads, -1)
        if rope is not None:
            rope_(qkv, rope, self.heads)
        attended = attention(qkv, self.heads, sequences, scale=qkv.shape[2] ** -0.5).flatten(1)
        if only_first:
            stream, attended = stream[sequences.bounds[:-1]], attended[sequences.bounds[:-1]]
        self.out.add_to(stream, attended)
        self.mlp.down.add_to(stream, self.mlp.hidden(self.mlp_norm(stream, shifts[1], float8=self.float8)))
        return stream


def bias_shifts(blocks: nn.ModuleList) -> Tensor:
    """Sum the biases that `PreNormBlock`s leave out of the stream. Row `2 * i` is what it lacks before block `i`."""
    layers = (layer for block in blocks if isinstance(block, PreNormBlock) for layer in (block.out, block.mlp.down))
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    return F.pad(torch.stack(biases), (0, 0, 1, 0)).cumsum(0, dtype=torch.float32)
