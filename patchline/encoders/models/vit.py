"""One packed encoder for SigLIP, CLIP, DINOv2, DINOv3 and plain ViTs. `vit_variants` holds what differs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.encoders.base import Encoder, PatchTokens, TextTower, check_features, check_layer
from patchline.encoders.checkpoint import Checkpoint, Read
from patchline.encoders.heads import names_a_classifier, names_a_projection, warn_of_classifier, warn_of_lost_projection
from patchline.encoders.layers import (
    ACTIVATIONS,
    LayerNorm,
    Linear,
    Mlp,
    PreNormBlock,
    bias_shifts,
    frozen,
    segment_mean,
)
from patchline.encoders.models.vit_variants import PoolNames, Projection, Variant, VitConfig
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.encoders.text import logit_scale_and_bias
from patchline.errors import PatchlineError
from patchline.ops import InputNorm
from patchline.ops.kernels.attention import Sequences
from patchline.processors.plan import Grids, Processor


class Blueprint(NamedTuple):
    """All that is known of one vision transformer before its weights are fetched."""

    variant: Variant
    config: VitConfig
    read_labels: Callable[[], list[str]] = list  # names the classes of its classifier, should it have one


def _read_norm(read: Read, name: str, config: VitConfig) -> LayerNorm:
    return LayerNorm(read, name, config.hidden_size, config.layer_norm_eps)


def _read_stacked(read: Read, names: Sequence[str], rows: Sequence[int], columns: int) -> Linear:
    """Read several layers with the same input as one."""
    layers = [Linear.read(read, name, count, columns) for name, count in zip(names, rows, strict=True)]
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    return Linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases))


def _read_mlp(read: Read, names: tuple[str, ...], config: VitConfig, scale: Tensor | None = None) -> Mlp:
    """Read an MLP. A gated one has its gate and its values in two layers, or in one of twice the width."""
    *up_names, down_name = names
    is_gated = config.use_swiglu_ffn or config.use_gated_mlp
    width, inner = config.hidden_size, config.mlp_width
    up = _read_stacked(read, up_names, [(2 * inner if is_gated else inner) // len(up_names)] * len(up_names), width)
    down = Linear.read(read, down_name, width, inner, scale)
    return Mlp(up, down, "silu" if is_gated else ACTIVATIONS[config.hidden_act], gated=is_gated)


def _mlp_names(weights: Checkpoint, variant: Variant, config: VitConfig) -> tuple[str, ...]:
    if not (config.use_swiglu_ffn or config.use_gated_mlp):
        return variant.mlp
    if any(name.endswith("mlp.weights_in.weight") for name in weights.names):
        return "mlp.weights_in", "mlp.down_proj"
    return "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


def _read_qkv(read: Read, variant: Variant, config: VitConfig) -> Linear:
    width = config.hidden_size
    rows = 3 * width // len(variant.qkv)
    weight = torch.cat([read(f"{name}.weight", rows, width) for name in variant.qkv])
    if not config.qkv_bias:
        return Linear(weight, None)
    layers = zip(variant.qkv, (config.query_bias, config.key_bias, config.value_bias), strict=False)
    biases = [read(f"{name}.bias", rows) if has_bias else weight.new_zeros(rows) for name, has_bias in layers]
    return Linear(weight, torch.cat(biases))


def _read_block(read: Read, variant: Variant, config: VitConfig, mlp_names: tuple[str, ...]) -> PreNormBlock:
    """Read a block, and fold its layer scales into its weights."""
    width = config.hidden_size
    scales = [read(name, width) for name in variant.layer_scales] if variant.layer_scales else [None, None]
    return PreNormBlock(
        config.num_attention_heads,
        _read_qkv(read, variant, config),
        Linear.read(read, variant.attention_out, width, width, scales[0]),
        _read_mlp(read, mlp_names, config, scales[1]),
        [_read_norm(read, name, config) for name in variant.norms],
    )


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query attends to an image's tokens.

    With a single query, the tokens need no projection. The keys' weights are folded into the query, where their bias
    would only shift all scores alike, and the values' weights are applied to the tokens' weighted mean.
    """

    def __init__(self, read: Read, names: PoolNames, config: VitConfig) -> None:
        super().__init__()
        heads, width = config.num_attention_heads, config.hidden_size
        qkv = _read_stacked(read, names.qkv, [3 * width] if len(names.qkv) == 1 else [width, 2 * width], width)
        query = qkv(read(names.probe, 1, 1, width))[..., :width].view(heads, 1, -1)
        _, keys, values = qkv.weight.view(3, heads, -1, width)
        self.queries = frozen((query @ keys).squeeze(1))
        self.values = frozen(values.clone())
        self.value_bias = frozen(query.new_zeros(width) if qkv.bias is None else qkv.bias[2 * width :].clone())
        self.out = Linear.read(read, names.out, width, width)
        self.norm = _read_norm(read, names.norm, config)
        self.mlp = _read_mlp(read, names.mlp, config)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        images = len(sequences.lengths)
        longest = max(sequences.lengths)
        mask = None
        if len(tokens) < images * longest:
            # A short image is padded with masked copies of its last token, so that another image's NaN cannot reach it.
            rows = sequences.bounds[:-1, None] + torch.arange(longest, device=tokens.device)
            last = sequences.bounds[1:, None] - 1
            tokens = tokens[rows.minimum(last)]
            mask = (rows <= last)[:, None, None]
        tokens = tokens.view(images, 1, longest, -1)
        queries = self.queries.expand(images, 1, -1, -1)
        means = F.scaled_dot_product_attention(queries, tokens, tokens, mask, scale=self.values.shape[1] ** -0.5)
        pooled = self.out(torch.einsum("ihw,hdw->ihd", means[:, 0], self.values).flatten(1) + self.value_bias)
        return pooled + self.mlp(self.norm(pooled))


def _patches(images: Tensor, side: int) -> Tensor:
    """Cut images into `[images, rows, columns, 3 * side * side]`, and drop a remainder as a convolution does."""
    # Moving eight pixels as one integer is several times faster.
    is_aligned = all(count % 8 == 0 for count in (side, images.shape[3], images.storage_offset(), *images.stride()[:3]))
    is_wide = is_aligned and images.stride(3) == 1 and images.dtype == torch.uint8
    words, across = (images.view(torch.int64), side // 8) if is_wide else (images, side)
    patches = words.unfold(2, side, side).unfold(3, across, across).permute(0, 2, 3, 1, 4, 5)
    return patches.flatten(3).contiguous().view(images.dtype)


class Embeddings(nn.Module):
    """Turns uint8 pixels into tokens: the fused normalise, one GEMM, positions, then class and register tokens."""

    def __init__(self, read: Read, variant: Variant, config: VitConfig, processor: Processor) -> None:
        super().__init__()
        self.variant = variant
        self.patch = config.patch_size
        width = config.hidden_size
        native = variant.native_resolution
        self.input_norm = InputNorm(*processor.affine, "channels_last" if native else "channels_first")
        shape = (3 * self.patch**2,) if native else (3, self.patch, self.patch)
        bias = read(f"{variant.patch_embedding}.bias", width) if variant.patch_bias else None
        self.projection = Linear(read(f"{variant.patch_embedding}.weight", width, *shape).flatten(1), bias)
        self.side = math.isqrt(config.num_patches) if native else config.image_size // self.patch
        counts = [(variant.cls_token, 1), (variant.registers, config.num_register_tokens)]
        tokens = [read(name, count, width) for name, count in counts if name and count]
        leading = torch.cat([self.projection.weight.new_empty(0, width), *tokens])
        self.positions = None
        if variant.positions is not None:
            covered = {"patches": 0, "class_token": int(variant.cls_token is not None), "registers": len(leading)}
            extra = covered[variant.positions_cover]
            table = read(variant.positions, extra + self.side**2, width)
            leading[:extra] += table[:extra]
            self.positions = frozen(table[extra:].clone())
        self.leading = frozen(leading)

    def forward(self, batch: Batch) -> tuple[Tensor, Grids]:
        dtype = self.leading.dtype
        if self.variant.native_resolution and self.positions is not None:
            tables = {grid: self._resized(self.positions, grid) for grid in set(batch.grids)}
            tokens = self.projection(self.input_norm(batch.pixels, dtype))
            return tokens.add_(torch.cat([tables[grid] for grid in batch.grids])), batch.grids
        patches = _patches(batch.pixels, self.patch)
        grid = patches.shape[1], patches.shape[2]
        tokens = self.projection(self.input_norm(patches.flatten(1, 2), dtype))
        if self.positions is not None:
            tokens.add_(self._resized(self.positions, grid))
        if len(self.leading):
            tokens = torch.cat([self.leading.expand(len(batch), -1, -1), tokens], 1)
        return tokens.flatten(0, 1), [grid] * len(batch)

    def _resized(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return the position embeddings of a grid, interpolated if the model was trained on another."""
        if grid == (self.side, self.side):
            return positions
        square = positions.float().T.reshape(1, -1, self.side, self.side)
        resized = F.interpolate(square, grid, mode=str(self.variant.resize_positions), antialias=self.variant.antialias)
        return resized[0].flatten(1).T.to(positions.dtype)


def _rope_table(config: VitConfig, grids: Grids, leading: int, device: torch.device) -> Tensor:
    """Build DINOv3's rotations for `rope_`, from each patch's centre in [-1, 1]. Leading tokens are not rotated."""
    pairs = config.hidden_size // config.num_attention_heads // 4
    frequencies = 2 * math.pi / config.rope_theta ** (torch.arange(pairs, device=device) / pairs)
    axes = [(2 * torch.arange(count, device=device) + 1) / count - 1 for count in grids[0]]
    centres = torch.stack(torch.meshgrid(axes, indexing="ij"), 2).flatten(0, 1)
    angles = F.pad((centres[..., None] * frequencies).flatten(1), (0, 0, leading, 0))
    return torch.stack([angles.cos(), angles.sin()], 1)[:, :, None].repeat(len(grids), 1, 1, 1)


def _projected_width(projection: Projection, config: VitConfig) -> int:
    return (config.pooler_output_size or config.hidden_size) if projection.is_pooler else config.projection_dim


def _read_projection(weights: Checkpoint, prefix: str, variant: Variant, config: VitConfig) -> Linear | None:
    """Read the model's projection. A checkpoint saved without one has its pooled tokens as its embedding."""
    projection = variant.projection
    if projection is None:
        return None
    found = weights.nearest(prefix, projection.name)
    if projection.is_optional and found is None:
        return None
    name = found or projection.name
    rows, columns = _projected_width(projection, config), config.hidden_size
    if projection.is_transposed:
        return Linear(weights.read(name, columns, rows).T.contiguous(), None)
    if projection.has_bias:
        return Linear.read(weights.read, name, rows, columns)
    return Linear(weights.read(f"{name}.weight", rows, columns), None)


def _tower_prefix(weights: Checkpoint, variant: Variant) -> str:
    return weights.prefix_of(f"{variant.patch_embedding}.weight")


def _find_classifier(weights: Checkpoint, prefix: str, variant: Variant) -> str | None:
    return weights.nearest(prefix, variant.classifier) if variant.classifier_input else None


def _checked_dim(blueprint: Blueprint, features: FeaturesConfig, has_projection: bool, has_classifier: bool) -> int:
    variant, config, read_labels = blueprint
    width = config.hidden_size
    widths: dict[Pooling, int] = {"model": width, "mean": width, "tokens": width}
    if variant.projection and has_projection and features.layer is None:
        widths["model"] = _projected_width(variant.projection, config)
    if variant.cls_token is not None:
        widths["cls"] = width
    if has_classifier:
        widths["logits"] = len(read_labels()) if features.pooling == "logits" else 0
    return check_features(features, widths, layers=_layers(config))


def _layers(config: VitConfig) -> range:
    """The values of `layer`. The hidden states are the first block's input, and then each block's output."""
    return range(-config.num_hidden_layers - 1, config.num_hidden_layers + 1)


class Vit(Encoder):
    """A vision transformer whose tokens stay packed from the patch embedding to the pooling."""

    def __init__(self, weights: Checkpoint, blueprint: Blueprint, spec: EncoderSpec, text: TextTower | None) -> None:
        variant, config, read_labels = blueprint
        weights.rename(variant.renames)
        prefix = _tower_prefix(weights, variant)

        # Weights are folded in float32. Each block is rounded as soon as it is read, to keep the peak of memory low.
        def under(start: str) -> Read:
            return lambda name, *shape: weights.read_float32(prefix + start + name, *shape)

        read = under("")
        projection = _read_projection(weights, prefix, variant, config)
        classifier = _find_classifier(weights, prefix, variant)
        dim = _checked_dim(blueprint, spec.features, projection is not None, classifier is not None)
        super().__init__(spec.processor, spec.features, dim, text)
        self.variant = variant
        self.config = config
        self.embeddings = Embeddings(read, variant, config, spec.processor)
        self.first_norm = _read_norm(read, variant.first_norm, config) if variant.first_norm else nn.Identity()
        depth = config.num_hidden_layers if self.layer is None else self.layer % (config.num_hidden_layers + 1)
        mlp_names = _mlp_names(weights, variant, config)
        self.blocks = nn.ModuleList(
            _read_block(under(f"{variant.layer}.{index}."), variant, config, mlp_names).to(spec.dtype)
            for index in range(depth)
        )
        self.last_norm = _read_norm(read, variant.last_norm, config)
        self.pool = None
        if isinstance(variant.pool, PoolNames) and config.vision_use_head:
            self.pool = AttentionPool(read, variant.pool, config)
        self.projection = projection
        self.classifier = None
        if classifier and self.pooling == "logits":
            columns = config.hidden_size * (2 if variant.classifier_input == "cls_and_mean" else 1)
            self.classifier = Linear.read(weights.read, classifier, dim, columns)
            self.labels = read_labels()
        elif classifier:
            warn_of_classifier(spec.files, spec.features)
        elif variant.projection and projection is None and names_a_projection(spec.config):
            warn_of_lost_projection(spec.files, spec.features, variant.projection.name)
        if text is not None:
            self.logit_scale, self.logit_bias = logit_scale_and_bias(weights, prefix)
        self.to(spec.dtype)  # The embeddings, the outer norms and the pool are still in float32.

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        stream, grids = self.embeddings(batch)
        leading = len(self.embeddings.leading)
        sequences = Sequences.of([leading + rows * columns for rows, columns in grids], stream.device)
        stream = self._run_blocks(self.first_norm(stream), grids, sequences)
        if self.classifier is not None:
            return self.classifier(self._classifier_input(stream, grids, sequences))
        if self.pooling == "model" and self.layer is None:
            return self._embedding(stream, grids, sequences)
        if self.pooling in ("model", "cls") and self.variant.cls_token is not None:
            return self._class_tokens(stream, grids)
        return self._patch_tokens(stream, grids)

    def _run_blocks(self, stream: Tensor, grids: Grids, sequences: Sequences) -> Tensor:
        """Return the chosen layer's hidden state, or else the last one with the norm that belongs to it."""
        if not self.blocks:
            return stream
        rope = None
        if self.variant.positions is None:
            rope = _rope_table(self.config, grids, len(self.embeddings.leading), stream.device)
        # The residual stream leaves out the blocks' output biases. Each block gets their sums so far, two to a block.
        shifts = bias_shifts(self.blocks)
        for index, block in enumerate(self.blocks):
            only_first = index == len(self.blocks) - 1 and self._reads_only_class_tokens()
            stream = block(stream, shifts[2 * index :], sequences, rope, only_first=only_first)
        if self.variant.norms_after_pooling or self.layer is not None:
            return stream.add_(shifts[-1])
        return self.last_norm(stream, shifts[-1])

    def _reads_only_class_tokens(self) -> bool:
        """Whether `_encode` has no use for the last hidden state of the other tokens."""
        if self.classifier is not None and self.variant.classifier_input != "embedding":
            return self.variant.classifier_input == "cls"
        if self.classifier is not None or (self.pooling == "model" and self.layer is None):
            return self.variant.pool == "cls"
        return self.pooling in ("model", "cls") and self.variant.cls_token is not None

    def _class_tokens(self, stream: Tensor, grids: Grids) -> Tensor:
        return stream.unflatten(0, (len(grids), -1))[:, 0]

    def _patch_tokens(self, stream: Tensor, grids: Grids) -> PatchTokens:
        if leading := len(self.embeddings.leading):
            stream = stream.unflatten(0, (len(grids), -1))[:, leading:].flatten(0, 1)
        return PatchTokens(stream, grids)

    def _mean(self, stream: Tensor, grids: Grids) -> Tensor:
        """Average each image's patch tokens, in float32."""
        tokens = self._patch_tokens(stream, grids)
        return segment_mean(tokens.values, tokens.counts)

    def _embedding(self, stream: Tensor, grids: Grids, sequences: Sequences) -> Tensor:
        if self.pool is not None:
            pooled = self.pool(stream, sequences)
        elif self.variant.pool == "cls":
            pooled = self._class_tokens(stream, grids)
        else:
            pooled = self._mean(stream, grids)
        if self.variant.norms_after_pooling:
            pooled = self.last_norm(pooled.to(stream.dtype))
        if self.projection is None:
            return pooled
        projected = self.projection(pooled.to(stream.dtype))
        return projected.tanh() if self.variant.projection and self.variant.projection.is_pooler else projected

    def _classifier_input(self, stream: Tensor, grids: Grids, sequences: Sequences) -> Tensor:
        kind = self.variant.classifier_input
        if kind == "embedding":
            return self._embedding(stream, grids, sequences).to(stream.dtype)
        if kind == "cls":
            return self._class_tokens(stream, grids)
        mean = self._mean(stream, grids).to(stream.dtype)
        return mean if kind == "mean" else torch.cat([self._class_tokens(stream, grids), mean], 1)


def build(blueprint: Blueprint, spec: EncoderSpec) -> Vit:
    _check_processor(blueprint.variant, blueprint.config, spec.processor)
    check_layer(spec.features, _layers(blueprint.config))
    text_side = blueprint.variant.text_side
    return Vit(spec.checkpoint(), blueprint, spec, text_side(spec.files) if text_side else None)


def feature_size(blueprint: Blueprint, spec: EncoderSpec) -> FeatureSize:
    """Estimate the features' size from the config, assuming that the checkpoint holds the model's projection."""
    has_classifier = names_a_classifier(spec.config)
    if spec.features.pooling == "logits" and not has_classifier:  # A config that was saved alone names no task.
        weights, variant = spec.checkpoint(), blueprint.variant
        has_classifier = _find_classifier(weights, _tower_prefix(weights, variant), variant) is not None
    dim = _checked_dim(blueprint, spec.features, has_projection=True, has_classifier=has_classifier)
    return FeatureSize(dim, blueprint.config.patch_size)


def _check_processor(variant: Variant, config: VitConfig, processor: Processor) -> None:
    """Refuse a processor whose output this model cannot take, before any weights are fetched."""
    patch = config.patch_size
    if variant.native_resolution:
        if processor.kind != "naflex" or processor.patches is None or processor.patches.size != patch:
            raise PatchlineError(f"this model needs a Siglip2ImageProcessor whose patch_size is {patch}")
        return
    if processor.kind == "padded" or (processor.kind == "images" and processor.options is not None):
        raise PatchlineError(
            f"{variant.name} needs RGB images of one size, which {processor.family} does not give with these settings: "
            "resize to a height and a width, or set do_center_crop"
        )
    if processor.patches is not None:
        raise PatchlineError(f"{variant.name} needs whole images, but {processor.family} cuts them into patches")
    height, width = processor.geometry(512, 512).canvas
    trained = (height // patch, width // patch) == (config.image_size // patch,) * 2
    if min(height, width) < patch or not (trained or variant.resize_positions or variant.positions is None):
        raise PatchlineError(
            f"the processor makes {width} x {height} images, but this {variant.name} model is trained for "
            f"{config.image_size} x {config.image_size}: correct the processor's size"
        )
