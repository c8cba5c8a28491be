"""One packed encoder for SigLIP, CLIP, DINOv2 and ViT. `vit_variants` holds what differs between them."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.encoders.base import Encoder, PatchTokens, TextTower, check_features, frozen
from patchline.encoders.checkpoint import Checkpoint, Read
from patchline.encoders.models.vit_variants import Variant, VitConfig
from patchline.errors import PatchlineError
from patchline.ops._input_norm import InputNorm
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.processors.plan import Processor


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


_TANH_GELU = functools.partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "quick_gelu": _quick_gelu,
}


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = frozen(weight), None if bias is None else frozen(bias)

    @classmethod
    def read(cls, read: Read, name: str, rows: int, columns: int, scale: Tensor | None = None) -> "Linear":
        """`scale` is a per-channel factor on the output, folded into the weights."""
        weight, bias = read(f"{name}.weight", rows, columns), read(f"{name}.bias", rows)
        return cls(weight, bias) if scale is None else cls(weight * scale[:, None], bias * scale)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """Without the bias, which is left to the norms that read the stream."""
        stream.addmm_(x, self.weight.T)


class Norm(nn.Module):
    def __init__(self, read: Read, name: str, config: VitConfig) -> None:
        super().__init__()
        self.weight, self.bias = (frozen(read(f"{name}.{part}", config.hidden_size)) for part in ("weight", "bias"))
        self.eps = config.layer_norm_eps

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        if shift is None:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        return layer_norm(x, shift, self.weight, self.bias, self.eps)


class Mlp(nn.Module):
    def __init__(self, read: Read, names: tuple[str, str], config: VitConfig, scale: Tensor | None = None) -> None:
        super().__init__()
        gated, width, inner = config.use_swiglu_ffn, config.hidden_size, config.mlp_width
        names = ("mlp.weights_in", "mlp.weights_out") if gated else names
        self.up = Linear.read(read, names[0], 2 * inner if gated else inner, width)
        self.down = Linear.read(read, names[1], width, inner, scale)
        self.activation = _swiglu if gated else _ACTIVATIONS[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.hidden(x))

    def hidden(self, x: Tensor) -> Tensor:
        if self.activation is _TANH_GELU and x.is_cuda and self.up.bias is not None:  # in cuBLAS's epilogue
            return torch._addmm_activation(self.up.bias, x, self.up.weight.T, use_gelu=True)
        return self.activation(self.up(x))


class Block(nn.Module):
    def __init__(self, read: Read, variant: Variant, config: VitConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        scales = [read(name, width) for name in variant.layer_scales] if variant.layer_scales else [None, None]
        bias = torch.cat([read(f"{name}.bias", width) for name in variant.qkv]) if config.qkv_bias else None
        self.qkv = Linear(torch.cat([read(f"{name}.weight", width, width) for name in variant.qkv]), bias)
        self.out = Linear.read(read, variant.attention_out, width, width, scales[0])
        self.mlp = Mlp(read, variant.mlp, config, scales[1])
        self.attention_norm, self.mlp_norm = (Norm(read, name, config) for name in variant.norms)

    def forward(self, stream: Tensor, shifts: Tensor, sequences: Sequences) -> None:
        """Update `stream` in place. `shifts` are the biases that it lacks: before the attention, and before the MLP."""
        qkv = self.qkv(self.attention_norm(stream, shifts[0])).view(len(stream), 3 * self.heads, -1)
        self.out.add_to(stream, attention(qkv, self.heads, sequences, scale=qkv.shape[2] ** -0.5).flatten(1))
        self.mlp.down.add_to(stream, self.mlp.hidden(self.mlp_norm(stream, shifts[1])))


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query attends to an image's tokens."""

    def __init__(self, read: Read, config: VitConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        weight, bias = (
            read("head.attention.in_proj_weight", 3 * width, width),
            read("head.attention.in_proj_bias", 3 * width),
        )
        self.query = frozen(F.linear(read("head.probe", 1, 1, width), weight[:width], bias[:width]))
        self.kv = Linear(weight[width:].clone(), bias[width:].clone())
        self.out = Linear.read(read, "head.attention.out_proj", width, width)
        self.norm, self.mlp = Norm(read, "head.layernorm", config), Mlp(read, ("head.mlp.fc1", "head.mlp.fc2"), config)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        kv, images, longest, mask = self.kv(tokens), len(sequences.lengths), max(sequences.lengths), None
        if len(tokens) < images * longest:  # A short image repeats its last token, hidden, so no other can reach it.
            rows = sequences.bounds[:-1, None] + torch.arange(longest, device=tokens.device)
            last = sequences.bounds[1:, None] - 1
            kv, mask = kv[rows.minimum(last)], (rows <= last)[:, None, None]
        k, v = kv.view(images, longest, 2, self.heads, -1).permute(2, 0, 3, 1, 4)
        query = self.query.view(1, self.heads, 1, -1).expand(images, -1, -1, -1)
        pooled = self.out(F.scaled_dot_product_attention(query, k, v, mask).flatten(1))
        return pooled + self.mlp(self.norm(pooled))


class Embeddings(nn.Module):
    """uint8 patches to tokens: the fused normalise, one GEMM, positions, and the class and register tokens."""

    def __init__(self, read: Read, variant: Variant, config: VitConfig, processor: Processor) -> None:
        super().__init__()
        self.variant, self.patch, width = variant, config.patch_size, config.hidden_size
        native, is_clip_like = variant.native_resolution, variant.positions.endswith(".weight")
        self.input_norm = InputNorm(*processor.affine, "channels_last" if native else "channels_first")
        shape = (3 * self.patch**2,) if native else (3, self.patch, self.patch)
        bias = read(f"{variant.patch_embedding}.bias", width) if variant.patch_bias else None
        self.projection = Linear(read(f"{variant.patch_embedding}.weight", width, *shape).flatten(1), bias)
        self.side = math.isqrt(config.num_patches) if native else config.image_size // self.patch
        count = self.side**2 + (variant.cls_token is not None)
        table = read(variant.positions, *(() if is_clip_like else (1,)), count, width).view(count, width)
        self.positions = frozen(table[count - self.side**2 :].clone())
        leading = [table[:0]]
        if variant.cls_token is not None:
            leading.append(table[:1] + read(variant.cls_token, *(() if is_clip_like else (1, 1)), width).view(1, width))
        if config.num_register_tokens:
            leading.append(read("embeddings.register_tokens", 1, config.num_register_tokens, width)[0])
        self.leading = frozen(torch.cat(leading))

    def forward(self, batch: Batch) -> tuple[Tensor, list[tuple[int, int]]]:
        if self.variant.native_resolution:
            tables = {grid: self._positions(grid) for grid in set(batch.grids)}
            tokens = self.projection(self.input_norm(batch.pixels, self.positions.dtype))
            return tokens.add_(torch.cat([tables[grid] for grid in batch.grids])), batch.grids
        # Like the convolution that it stands for, this drops a remainder narrower than a patch.
        patches = batch.pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        grid = patches.shape[2], patches.shape[3]
        patches = patches.permute(0, 2, 3, 1, 4, 5).reshape(len(batch), math.prod(grid), -1)
        tokens = self.projection(self.input_norm(patches, self.positions.dtype)).add_(self._positions(grid))
        if len(self.leading):
            tokens = torch.cat([self.leading.expand(len(batch), -1, -1), tokens], 1)
        return tokens.flatten(0, 1), [grid] * len(batch)

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        if grid == (self.side, self.side):
            return self.positions
        square = self.positions.float().T.reshape(1, -1, self.side, self.side)
        resized = F.interpolate(square, grid, mode=str(self.variant.resize_positions), antialias=self.variant.antialias)
        return resized[0].flatten(1).T.to(self.positions.dtype)


class Vit(Encoder):
    def __init__(
        self,
        weights: Checkpoint,
        variant: Variant,
        config: VitConfig,
        processor: Processor,
        features: FeaturesConfig,
        text: TextTower | None,
    ) -> None:
        ending, width = f"{variant.patch_embedding}.weight", config.hidden_size
        prefix = next((name.removesuffix(ending) for name in weights.names if name.endswith(ending)), "")

        def under(start: str) -> Read:
            return lambda name, *shape: weights.read(prefix + start + name, *shape)

        # A checkpoint saved without its head has the class token, or else the mean, as its embedding.
        read, head = under(""), None
        if variant.head == "projection" and "visual_projection.weight" in weights.names:
            head = Linear(weights.read("visual_projection.weight", config.projection_dim, width), None)
        elif variant.head == "pooler" and f"{prefix}pooler.dense.weight" in weights.names:
            head = Linear.read(read, "pooler.dense", config.pooler_output_size or width, width)
        widths: dict[Pooling, int] = {"model": len(head.weight) if head else width, "mean": width, "tokens": width}
        if variant.cls_token is not None:
            widths["cls"] = width
        super().__init__(processor, features, check_features(features, widths), text)
        self.variant, self.head = variant, head
        self.embeddings = Embeddings(read, variant, config, processor)
        self.first_norm = Norm(read, variant.first_norm, config) if variant.first_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(under(f"{variant.layer}.{index}."), variant, config) for index in range(config.num_hidden_layers)
        )
        self.last_norm = Norm(read, variant.last_norm, config)
        self.pool = AttentionPool(read, config) if variant.head == "attention" and config.vision_use_head else None

    @staticmethod
    def check(variant: Variant, config: VitConfig, processor: Processor) -> None:
        """Refuse a processor whose output this model cannot take, before any weights are fetched."""
        patch = config.patch_size
        if variant.native_resolution:
            if processor.kind != "naflex" or processor.patches is None or processor.patches.size != patch:
                raise PatchlineError(f"this model needs a Siglip2ImageProcessor whose patch_size is {patch}")
            return
        if processor.patches is not None:
            raise PatchlineError(f"{variant.name} needs whole images, but {processor.family} cuts them into patches")
        height, width = processor.geometry(512, 512).canvas
        trained = (height // patch, width // patch) == (config.image_size // patch,) * 2
        if min(height, width) < patch or not (trained or variant.resize_positions):
            raise PatchlineError(
                f"the processor makes {width} x {height} images, but this {variant.name} is trained for "
                f"{config.image_size} x {config.image_size}: correct its size or crop_size"
            )

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        stream, grids = self.embeddings(batch)
        stream, leading = self.first_norm(stream), len(self.embeddings.leading)
        sequences = Sequences.of([leading + rows * columns for rows, columns in grids], stream.device)
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        biases: list[Tensor] = [x.bias for block in blocks for x in (block.out, block.mlp.down) if x.bias is not None]
        shifts = F.pad(torch.stack(biases), (0, 0, 1, 0)).cumsum(0, dtype=torch.float32)
        for index, block in enumerate(blocks):
            block(stream, shifts[2 * index :], sequences)
        is_clip = self.variant.head == "projection"  # Its last norm belongs to its head, not to the tokens.
        stream = stream.add_(shifts[-1]) if is_clip else self.last_norm(stream, shifts[-1])

        if self.pooling == "model" and self.pool is not None:
            return self.pool(stream, sequences)
        if not leading:
            return PatchTokens(stream, grids)
        tokens = stream.view(len(batch), -1, stream.shape[1])
        if self.pooling in ("mean", "tokens"):
            return PatchTokens(tokens[:, leading:].flatten(0, 1), grids)
        first = tokens[:, 0]
        if self.pooling == "cls":
            return first
        first = self.last_norm(first) if is_clip else first
        if self.head is None:
            return first
        return self.head(first) if is_clip else self.head(first).tanh()
