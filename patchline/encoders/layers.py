"""The layers that packed encoders share. They hold frozen weights and are for inference only."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.devices import upload
from patchline.encoders.checkpoint import Read
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.ops.kernels.qkv_norm_rope import rope_

Activation = Callable[[Tensor], Tensor]


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def segment_mean(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Average each run of `counts[i]` packed rows, in float32."""
    lengths = upload(torch.tensor(counts), values.device)
    return torch.segment_reduce(values.float(), "mean", lengths=lengths, unsafe=True)


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def swiglu(x: Tensor) -> Tensor:
    """Gate the second half of the channels with the SiLU of the first."""
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


tanh_gelu = functools.partial(F.gelu, approximate="tanh")

# The keys are values of `hidden_act` in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "quick_gelu": quick_gelu,
    "relu": F.relu,
    "silu": F.silu,
}


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `tanh_gelu(F.linear(x, weight, bias))`. On a GPU, the GELU runs in the epilogue of cuBLAS's GEMM."""
    # PyTorch has no public name for that epilogue. On the CPU its private one computes the exact GELU instead.
    if x.is_cuda and hasattr(torch, "_addmm_activation"):
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return tanh_gelu(F.linear(x, weight, bias))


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

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """Add the layer's output to a residual stream in place, without the bias: see `LayerNorm.forward`."""
        stream.addmm_(x, self.weight.T)


class LayerNorm(nn.Module):
    def __init__(self, read: Read, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight = frozen(read(f"{name}.weight", width))
        self.bias = frozen(read(f"{name}.bias", width))
        self.eps = eps

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        """Normalise `x + shift`, where `shift` is the sum of the biases that `Linear.add_to` left out of `x`."""
        if shift is None:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        return layer_norm(x, shift, self.weight, self.bias, self.eps)


class Mlp(nn.Module):
    def __init__(self, up: Linear, down: Linear, activation: Activation) -> None:
        super().__init__()
        self.up = up
        self.down = down
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.hidden(x))

    def hidden(self, x: Tensor) -> Tensor:
        """Compute the activations between the two linear layers."""
        if self.activation is tanh_gelu and self.up.bias is not None:
            return linear_gelu(x, self.up.weight, self.up.bias)
        return self.activation(self.up(x))


class PreNormBlock(nn.Module):
    """A vision transformer's block. `norms` come before the attention and before the MLP."""

    def __init__(self, heads: int, qkv: Linear, out: Linear, mlp: Mlp, norms: Sequence[LayerNorm]) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = qkv
        self.out = out
        self.mlp = mlp
        self.attention_norm, self.mlp_norm = norms

    def forward(self, stream: Tensor, shifts: Tensor, sequences: Sequences, rope: Tensor | None) -> None:
        """Update `stream` in place. `shifts` are the biases that it lacks: before the attention, and before the MLP."""
        qkv = self.qkv(self.attention_norm(stream, shifts[0])).view(len(stream), 3 * self.heads, -1)
        if rope is not None:
            rope_(qkv, rope, self.heads)
        self.out.add_to(stream, attention(qkv, self.heads, sequences, scale=qkv.shape[2] ** -0.5).flatten(1))
        self.mlp.down.add_to(stream, self.mlp.hidden(self.mlp_norm(stream, shifts[1])))


def bias_shifts(blocks: nn.ModuleList) -> Tensor:
    """Sum the biases that `PreNormBlock`s leave out of the stream. Row `2 * i` is what it lacks before block `i`."""
    layers = (layer for block in blocks if isinstance(block, PreNormBlock) for layer in (block.out, block.mlp.down))
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    return F.pad(torch.stack(biases), (0, 0, 1, 0)).cumsum(0, dtype=torch.float32)
