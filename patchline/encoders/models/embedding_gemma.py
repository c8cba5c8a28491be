"""EmbeddingGemma 2's image path on packed tokens: vision tower, 3 x 3 pooling, backbone, mean and projection."""

import functools
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig
from patchline.devices import upload
from patchline.encoders.base import Encoder, PatchTokens, TextTower, check_features
from patchline.encoders.checkpoint import Checkpoint, Read
from patchline.encoders.layers import Float8Weight, frozen, operand, rms_norm, segment_mean
from patchline.encoders.models.gemma_config import GemmaConfig, TextConfig, VisionConfig
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.encoders.text import EmbeddingGemmaText
from patchline.errors import PatchlineError
from patchline.ops import InputNorm
from patchline.ops.kernels.activation import in_float8
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.float8 import Matrix, linear
from patchline.ops.kernels.geglu import geglu, interleave
from patchline.ops.kernels.qkv_norm_rope import Rope
from patchline.ops.kernels.qkv_projection import qkv_projection
from patchline.ops.kernels.residual_norm import residual_norm_
from patchline.processors.plan import Processor
from patchline.processors.video.plan import VideoPlan

_MATRYOSHKA_DIMS = (512, 256, 128)
_LN_2 = math.log(2)


class Block(nn.Module):
    """Attention and a gated MLP, each between two norms. Both towers are made of these."""

    def __init__(self, read: Read, config: VisionConfig | TextConfig, suffix: str, radius: int | None = None) -> None:
        super().__init__()
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self.heads = config.num_attention_heads
        self.head_dim = dim
        self.eps = config.rms_norm_eps
        self.radius = radius
        self.float8 = False
        heads = {"q": self.heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
        self.qkv = frozen(torch.cat([read(f"self_attn.{x}_proj.{suffix}", n * dim, width) for x, n in heads.items()]))
        self.q_norm = frozen(read("self_attn.q_norm.weight", dim))
        self.k_norm = frozen(read("self_attn.k_norm.weight", dim))
        self.out = frozen(read(f"self_attn.o_proj.{suffix}", width, self.heads * dim))
        self.gate_up = frozen(interleave(*(read(f"mlp.{x}_proj.{suffix}", inner, width) for x in ("gate", "up"))))
        self.down = frozen(read(f"mlp.down_proj.{suffix}", width, inner))
        self.pre_attention = frozen(read("input_layernorm.weight", width))
        self.post_attention = frozen(read("post_attention_layernorm.weight", width))
        self.pre_mlp = frozen(read("pre_feedforward_layernorm.weight", width))
        self.post_mlp = frozen(read("post_feedforward_layernorm.weight", width))
        self._limit_scores()
        self.register_load_state_dict_post_hook(Block._limit_scores)

    def _limit_scores(self, *_: object) -> None:
        """Bound the attention scores: a normed head is at most sqrt(head_dim) long, and RoPE keeps its length."""
        self.score_limit = self.head_dim * float(self.q_norm.abs().max()) * float(self.k_norm.abs().max())

    def to_float8(self) -> None:
        """Run the large layers in FP8, as in `PreNormBlock`. The block then takes and returns its `x` in FP8."""
        for name in ("qkv", "gate_up", "down"):
            Float8Weight.replace(self, name)
        self.float8 = True

    def forward(self, stream: Tensor, x: Matrix, rope: Rope, sequences: Sequences, next_norm: Tensor | None) -> Matrix:
        """Update `stream` in place, and return it normed by `next_norm`. `x` is `stream` normed by `pre_attention`."""
        # The softmax works in base 2. With that factor in the queries, it saves a multiplication for each score.
        q_norm, k_norm = self.q_norm.float() / _LN_2, self.k_norm.float()
        qkv = qkv_projection(x, operand(self.qkv), q_norm, k_norm, rope, self.heads, self.eps)
        x = attention(qkv, self.heads, sequences, scale=_LN_2, radius=self.radius, limit=self.score_limit)
        x = F.linear(x.flatten(1), self.out)
        x = residual_norm_(stream, x, self.post_attention, self.pre_mlp, self.eps, float8=self.float8)
        x = linear(geglu(x, operand(self.gate_up)), operand(self.down))
        return residual_norm_(stream, x, self.post_mlp, next_norm, self.eps, float8=self.float8)


@functools.lru_cache(maxsize=512)
def _patch_table(rows: int, columns: int, pool: int) -> np.ndarray:
    """Return int32 `[3, patches]`: each patch's x and y, and the patches' indices listed window by window."""
    index = np.arange(rows * columns, dtype=np.int32)
    windows = index.reshape(rows // pool, pool, columns // pool, pool).transpose(0, 2, 1, 3)
    return np.stack([index % columns, index // columns, windows.ravel()])


class VisionTower(nn.Module):
    """The patch embedding, the vision blocks, and the pooling of patches into soft tokens."""

    def __init__(self, weights: Checkpoint, config: VisionConfig, processor: Processor, out_width: int) -> None:
        super().__init__()
        self.config = config
        # The processor leaves pixels in [0, 1] and the model maps them to [-1, 1]: one affine does both.
        weight, bias = processor.affine
        self.input_norm = InputNorm([2 * w for w in weight], [2 * b - 1 for b in bias], processor.layout)
        read = weights.under("vision_tower.patch_embedder")
        width = config.hidden_size
        self.patch_embedding = frozen(read("input_proj.weight", width, 3 * config.patch_size**2))
        self.positions = frozen(read("position_embedding_table", 2, config.position_embedding_size, width))
        self.blocks = nn.ModuleList(
            Block(weights.under(f"vision_tower.encoder.layers.{index}"), config, "linear.weight")
            for index in range(config.num_hidden_layers)
        )
        self.projection = frozen(weights.read("embed_vision.embedding_projection.weight", out_width, width))

    def to_float8(self) -> None:
        for block in self.blocks:
            if isinstance(block, Block):
                block.to_float8()

    def forward(self, pixels: Tensor, grids: list[tuple[int, int]]) -> Tensor:
        """Encode packed uint8 patches as packed soft tokens of the backbone's width."""
        config = self.config
        pool = config.pooling_kernel_size
        lengths = np.array([rows * columns for rows, columns in grids])
        host_table = np.concatenate([_patch_table(*grid, pool) for grid in grids], 1)
        host_table[2] += np.repeat(lengths.cumsum() - lengths, lengths)
        table = upload(torch.from_numpy(host_table), pixels.device)
        sequences = Sequences.of(lengths.tolist(), pixels.device)
        rope = Rope(table[:2].T.contiguous(), config.head_dim, config.rope_parameters.rope_theta)

        stream = F.embedding(table[0], self.positions[0]).add_(F.embedding(table[1], self.positions[1]))
        stream.addmm_(self.input_norm(pixels, stream.dtype), self.patch_embedding.T)
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        norms = [block.pre_attention for block in blocks]
        normed = rms_norm(stream, norms[0], config.rms_norm_eps)
        x = in_float8(normed) if blocks[0].float8 else normed
        for block, next_norm in zip(blocks, [*norms[1:], None], strict=True):
            x = block(stream, x, rope, sequences, next_norm)

        pooled = F.embedding(table[2], stream).unflatten(0, (-1, pool**2)).mean(1, dtype=torch.float32)
        pooled = rms_norm(pooled * config.hidden_size**0.5, None, config.rms_norm_eps)
        return F.linear(pooled.to(stream.dtype), self.projection)


class BackboneLayer(nn.Module):
    """A block, then a gate on this layer's own projection of the input tokens."""

    def __init__(self, read: Read, config: TextConfig, index: int) -> None:
        super().__init__()
        kind = config.layer_types[index]
        width, inner = config.hidden_size, config.hidden_size_per_layer_input
        self.block = Block(read, config, "weight", config.sliding_window if kind == "sliding_attention" else None)
        self.rope = (config.head_dim, config.rope_parameters[kind].rope_theta)
        self.gate = frozen(read("ple_block.per_layer_input_gate.weight", inner, width))
        self.projection = frozen(read("ple_block.per_layer_projection.weight", width, inner))
        self.post_norm = frozen(read("ple_block.post_per_layer_input_norm.weight", width))
        self.scale = frozen(read("layer_scalar", 1))

    def forward(
        self, stream: Tensor, x: Tensor, own_input: Tensor, rope: Rope, sequences: Sequences, next_norm: Tensor
    ) -> Matrix:
        self.block(stream, x, rope, sequences, None)
        x = F.linear(F.gelu(F.linear(stream, self.gate), approximate="tanh").mul_(own_input), self.projection)
        return residual_norm_(stream, x, self.post_norm, next_norm, self.block.eps, self.scale)


class Backbone(nn.Module):
    """The bidirectional language model that reads an image's soft tokens."""

    def __init__(self, weights: Checkpoint, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        read = weights.under("language_model")
        count = config.num_hidden_layers
        width = config.hidden_size
        inner = config.hidden_size_per_layer_input
        self.layer_inputs = frozen(read("ple.per_layer_model_projection.weight", count * inner, width))
        self.layer_input_norm = frozen(read("ple.per_layer_projection_norm.weight", inner))
        self.layers = nn.ModuleList(
            BackboneLayer(weights.under(f"language_model.layers.{index}"), config.layer(index), index)
            for index in range(count)
        )
        self.final_norm = frozen(read("norm.weight", width))
        self.projection = frozen(read("embedding_projection.weight", config.embedding_dim, width))

    def forward(self, tokens: Tensor, sequences: Sequences, positions: Tensor) -> Tensor:
        """Return the final hidden states, which `project` turns into embeddings."""
        config = self.config
        eps = config.rms_norm_eps
        layers = [layer for layer in self.layers if isinstance(layer, BackboneLayer)]
        ropes = {rope: Rope(positions[:, None], *rope) for rope in {layer.rope for layer in layers}}
        norms = [*(layer.block.pre_attention for layer in layers), self.final_norm]
        stream = tokens.clone()
        x = rms_norm(tokens, norms[0], eps)
        for layer, weight, next_norm in zip(layers, self.layer_inputs.chunk(len(layers)), norms[1:], strict=True):
            # The model scales by width^-0.5 before this norm, which is the same as an eps `width` times as large.
            own_input = rms_norm(F.linear(tokens, weight), self.layer_input_norm, eps * config.hidden_size)
            x = layer(stream, x, own_input, ropes[layer.rope], sequences, next_norm)
        return x

    def project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.projection.float())


class EmbeddingGemma2(Encoder):
    """The vision tower and the backbone. Text queries go through transformers."""

    def __init__(
        self,
        weights: Checkpoint,
        config: GemmaConfig,
        processor: Processor,
        features: FeaturesConfig,
        dim: int,
        text_side: TextTower,
    ) -> None:
        super().__init__(processor, features, dim, text_side)
        text = config.text_config
        self.vision = VisionTower(weights, config.vision_config, processor, text.hidden_size)
        self.backbone = Backbone(weights, text)
        # An image is <bos> <boi> soft tokens <eoi> <eos>, and a clip repeats the middle three for each frame.
        # So four rows are all we need of the vocabulary.
        ids = (text.bos_token_id, config.boi_token_id, config.eoi_token_id, text.eos_token_id)
        rows = weights.rows("language_model.embed_tokens.weight", ids, text.vocab_size, text.hidden_size)
        self.frame = frozen((rows * text.hidden_size**0.5).to(weights.dtype))

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        _refuse_float16(self.dtype)
        device = batch.pixels.device
        pool = self.vision.config.pooling_kernel_size
        soft_tokens = self.vision(batch.pixels, batch.grids)
        grids = [(rows // pool, columns // pool) for rows, columns in batch.grids]
        source, lengths = _sequences([rows * columns for rows, columns in grids], batch.grid_counts)
        position = np.concatenate([np.arange(length) for length in lengths])
        is_soft = source >= len(self.frame)
        table = upload(torch.from_numpy(np.stack([source, position])), device)
        tokens = F.embedding(table[0], torch.cat([self.frame, soft_tokens]))
        hidden = self.backbone(tokens, Sequences.of(lengths.tolist(), device), table[1])
        if self.pooling == "model":
            return self.backbone.project(segment_mean(hidden, lengths.tolist()))
        return PatchTokens(self.backbone.project(hidden[upload(torch.from_numpy(is_soft.nonzero()[0]), device)]), grids)

    def _check_video(self, plan: VideoPlan) -> None:
        super()._check_video(plan)
        if plan.adds_timestamps:
            raise PatchlineError("the encoder reads clips without timestamps: set processor.video.add_timestamps=false")
        if plan.frames.patches is None or plan.frames.patches.pool != self.vision.config.pooling_kernel_size:
            raise PatchlineError("the video processor's pooling_kernel_size is not the model's: leave it as it is")

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor:
        result = self._encode(batch)
        if isinstance(result, Tensor):
            return result
        return segment_mean(segment_mean(result.values, result.counts), batch.grid_counts)


def _sequences(token_counts: list[int], frame_counts: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Lay out a sequence for each image or clip, and return all their tokens and each one's length.

    A token is an index into a table of <bos>, <boi>, <eoi> and <eos>, and then all soft tokens, frame after frame.
    """
    bos, boi, eoi, eos, first_soft = range(5)
    ends = itertools.accumulate(token_counts, initial=first_soft)
    frames = (np.r_[boi, start:stop, eoi] for start, stop in itertools.pairwise(ends))
    sequences = [np.concatenate([[bos], *itertools.islice(frames, count), [eos]]) for count in frame_counts]
    return np.concatenate(sequences), np.array([*map(len, sequences)])


def build(spec: EncoderSpec) -> EmbeddingGemma2:
    config = spec.parse(GemmaConfig, spec.config)
    _refuse_float16(spec.dtype)
    dim = _checked_dim(config, spec)
    text_side = EmbeddingGemmaText(spec.files)
    return EmbeddingGemma2(spec.checkpoint(), config, spec.processor, spec.features, dim, text_side)


def feature_size(spec: EncoderSpec) -> FeatureSize:
    return FeatureSize(_checked_dim(spec.parse(GemmaConfig, spec.config), spec))


def _checked_dim(config: GemmaConfig, spec: EncoderSpec) -> int:
    """Return the feature width, or refuse a processor or a choice of features that this model cannot serve."""
    patches = spec.processor.patches
    expected = (config.vision_config.patch_size, config.vision_config.pooling_kernel_size)
    if spec.processor.kind != "gemma4" or patches is None or (patches.size, patches.pool) != expected:
        raise PatchlineError(
            f"this model needs a Gemma4ImageProcessor whose patch_size and pooling_kernel_size are {expected}"
        )
    full = config.text_config.embedding_dim
    return check_features(spec.features, {"model": full, "mean": full, "tokens": full}, _MATRYOSHKA_DIMS)


def _refuse_float16(dtype: torch.dtype) -> None:
    if dtype == torch.float16:
        raise PatchlineError(
            "EmbeddingGemma 2 cannot run in float16: its activations overflow, which gives NaN or silently worse "
            "embeddings. Use bfloat16 or float32"
        )
