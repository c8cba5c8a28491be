"""One packed encoder for SigLIP, CLIP, DINOv2 and ViT. `vit_variants` holds what differs between them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.encoders.base import Encoder, PatchTokens, TextTower, check_features
from patchline.encoders.checkpoint import Checkpoint, Read
from patchline.encoders.layers import ACTIVATIONS, LayerNorm, Linear, Mlp, frozen, swiglu
from patchline.encoders.models.vit_variants import Variant, VitConfig, vision_settings
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.errors import PatchlineError
from patchline.ops import InputNorm
from patchline.ops.kernels.attention import Sequences, attention
from patchline.processors.plan import Processor


def _read_norm(read: Read, name: str, config: VitConfig) -> LayerNorm:
    return LayerNorm(read, name, config.hidden_size, config.layer_norm_eps)


def _read_mlp(read: Read, names: tuple[str, str], config: VitConfig, scale: Tensor | None = None) -> Mlp:
    is_gated = config.use_swiglu_ffn
    width, inner = config.hidden_size, config.mlp_width
    up_name, down_name = ("mlp.weights_in", "mlp.weights_out") if is_gated else names
    up = Linear.read(read, up_name, 2 * inner if is_gated else inner, width)
    down = Linear.read(read, down_name, width, inner, scale)
    return Mlp(up, down, swiglu if is_gated else ACTIVATIONS[config.hidden_act])


class Block(nn.Module):
    """A pre-norm transformer block. DINOv2's layer scales are folded into its weights."""

    def __init__(self, read: Read, variant: Variant, config: VitConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        width = config.hidden_size
        scales = [read(name, width) for name in variant.layer_scales] if variant.layer_scales else [None, None]
        bias = torch.cat([read(f"{name}.bias", width) for name in variant.qkv]) if config.qkv_bias else None
        self.qkv = Linear(torch.cat([read(f"{name}.weight", width, width) for name in variant.qkv]), bias)
        self.out = Linear.read(read, variant.attention_out, width, width, scales[0])
        self.mlp = _read_mlp(read, variant.mlp, config, scales[1])
        self.attention_norm, self.mlp_norm = (_read_norm(read, name, config) for name in variant.norms)

    def forward(self, stream: Tensor, shifts: Tensor, sequences: Sequences) -> None:
        """Update `stream` in place. `shifts` are the biases that it lacks: before the attention, and before the MLP."""
        qkv = self.qkv(self.attention_norm(stream, shifts[0])).view(len(stream), 3 * self.heads, -1)
        self.out.add_to(stream, attention(qkv, self.heads, sequences, scale=qkv.shape[2] ** -0.5).flatten(1))
        self.mlp.down.add_to(stream, self.mlp.hidden(self.mlp_norm(stream, shifts[1])))


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query attends to an image's tokens."""

    def __init__(self, read: Read, config: VitConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        width = config.hidden_size
        weight = read("head.attention.in_proj_weight", 3 * width, width)
        bias = read("head.attention.in_proj_bias", 3 * width)
        self.query = frozen(F.linear(read("head.probe", 1, 1, width), weight[:width], bias[:width]))
        self.kv = Linear(weight[width:].clone(), bias[width:].clone())
        self.out = Linear.read(read, "head.attention.out_proj", width, width)
        self.norm = _read_norm(read, "head.layernorm", config)
        self.mlp = _read_mlp(read, ("head.mlp.fc1", "head.mlp.fc2"), config)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        kv = self.kv(tokens)
        images = len(sequences.lengths)
        longest = max(sequences.lengths)
        mask = None
        if len(tokens) < images * longest:
            # A short image is padded with masked copies of its last token, so that another image's NaN cannot reach it.
            rows = sequences.bounds[:-1, None] + torch.arange(longest, device=tokens.device)
            last = sequences.bounds[1:, None] - 1
            kv = kv[rows.minimum(last)]
            mask = (rows <= last)[:, None, None]
        k, v = kv.view(images, longest, 2, self.heads, -1).permute(2, 0, 3, 1, 4)
        query = self.query.view(1, self.heads, 1, -1).expand(images, -1, -1, -1)
        pooled = self.out(F.scaled_dot_product_attention(query, k, v, mask).flatten(1))
        return pooled + self.mlp(self.norm(pooled))


class Embeddings(nn.Module):
    """Turns uint8 pixels into tokens: the fused normalise, one GEMM, positions, then class and register tokens."""

    def __init__(self, read: Read, variant: Variant, config: VitConfig, processor: Processor) -> None:
        super().__init__()
        self.variant = variant
        self.patch = config.patch_size
        width = config.hidden_size
        native = variant.native_resolution
        is_clip_like = variant.positions.endswith(".weight")  # Its tables have no leading batch dimension.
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
        """Return the position embeddings of a grid, interpolated if the model was trained on another."""
        if grid == (self.side, self.side):
            return self.positions
        square = self.positions.float().T.reshape(1, -1, self.side, self.side)
        resized = F.interpolate(square, grid, mode=str(self.variant.resize_positions), antialias=self.variant.antialias)
        return resized[0].flatten(1).T.to(self.positions.dtype)


class Vit(Encoder):
    """A vision transformer whose tokens stay packed from the patch embedding to the pooling."""

    def __init__(
        self,
        weights: Checkpoint,
        variant: Variant,
        config: VitConfig,
        processor: Processor,
        features: FeaturesConfig,
        text: TextTower | None,
    ) -> None:
        width = config.hidden_size
        ending = f"{variant.patch_embedding}.weight"
        prefix = next((name.removesuffix(ending) for name in weights.names if name.endswith(ending)), "")

        def under(start: str) -> Read:
            return lambda name, *shape: weights.read(prefix + start + name, *shape)

        read = under("")
        # A checkpoint saved without its head has the class token, or else the mean, as its embedding.
        head = None
        if variant.head == "projection" and "visual_projection.weight" in weights.names:
            head = Linear(weights.read("visual_projection.weight", config.projection_dim, width), None)
        elif variant.head == "pooler" and f"{prefix}pooler.dense.weight" in weights.names:
            head = Linear.read(read, "pooler.dense", config.pooler_output_size or width, width)
        widths: dict[Pooling, int] = {"model": len(head.weight) if head else width, "mean": width, "tokens": width}
        if variant.cls_token is not None:
            widths["cls"] = width
        super().__init__(processor, features, check_features(features, widths), text)
        self.variant = variant
        self.head = head
        if text is not None:
            self.logit_scale = math.exp(weights.number("logit_scale", 0.0))
            self.logit_bias = weights.number("logit_bias", 0.0)
        self.embeddings = Embeddings(read, variant, config, processor)
        self.first_norm = _read_norm(read, variant.first_norm, config) if variant.first_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(under(f"{variant.layer}.{index}."), variant, config) for index in range(config.num_hidden_layers)
        )
        self.last_norm = _read_norm(read, variant.last_norm, config)
        self.pool = AttentionPool(read, config) if variant.head == "attention" and config.vision_use_head else None

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        stream, grids = self.embeddings(batch)
        stream = self.first_norm(stream)
        leading = len(self.embeddings.leading)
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


def build(variant: Variant, spec: EncoderSpec) -> Vit:
    config = spec.parse(VitConfig, vision_settings(variant, spec.config))
    _check_processor(variant, config, spec.processor)
    text_side = variant.text_side(spec.files) if variant.text_side else None
    return Vit(spec.checkpoint(), variant, config, spec.processor, spec.features, text_side)


def feature_size(variant: Variant, spec: EncoderSpec) -> FeatureSize:
    """Estimate the features' size from config.json, assuming that the checkpoint holds the model's head."""
    config = spec.parse(VitConfig, vision_settings(variant, spec.config))
    pooling = spec.features.pooling
    head_widths = {"projection": config.projection_dim, "pooler": config.pooler_output_size}
    head_width = head_widths.get(variant.head) if pooling == "model" else None
    return FeatureSize(check_features(spec.features, {pooling: head_width or config.hidden_size}), config.patch_size)


def _check_processor(variant: Variant, config: VitConfig, processor: Processor) -> None:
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
