"""Qwen3-VL-Embedding on packed tokens: the vision tower, DeepStack, the causal Qwen3 stack and its last token."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.devices import upload
from patchline.encoders.base import Encoder, check_features
from patchline.encoders.checkpoint import Checkpoint, Read
from patchline.encoders.layers import LayerNorm, Linear, Mlp, PreNormBlock, bias_shifts, frozen, rms_norm
from patchline.encoders.models.qwen3_config import Qwen3VlConfig, TextConfig, VisionConfig
from patchline.encoders.models.qwen3_embedder import Prompt
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.ops import InputNorm
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.geglu import geglu, interleave
from patchline.ops.kernels.qkv_norm_rope import Rope, qkv_norm_rope_
from patchline.processors.plan import Processor
from patchline.processors.video.plan import Clip, VideoPlan
from patchline.processors.video.tensors import temporal_grids, temporal_patches

_LAYER_NORM_EPS = 1e-6
_SHORTEST_DIM = 64  # The model is trained for any width from this one up.
_QUERIES_AT_ONCE = 64


def _read_block(read: Read, config: VisionConfig) -> PreNormBlock:
    width, inner = config.hidden_size, config.intermediate_size
    up = Linear.read(read, "mlp.linear_fc1", inner, width)
    return PreNormBlock(
        config.num_heads,
        Linear.read(read, "attn.qkv", 3 * width, width),
        Linear.read(read, "attn.proj", width, width),
        Mlp(up, Linear.read(read, "mlp.linear_fc2", width, inner), "tanh_gelu"),
        [LayerNorm(read, name, width, _LAYER_NORM_EPS) for name in ("norm1", "norm2")],
    )


class Merger(nn.Module):
    """Turns each window of patches into one token of the language model. It norms the patches, or the whole window."""

    def __init__(self, read: Read, config: VisionConfig, *, norms_windows: bool) -> None:
        super().__init__()
        self.width = config.hidden_size * config.spatial_merge_size**2
        self.norm = LayerNorm(read, "norm", self.width if norms_windows else config.hidden_size, _LAYER_NORM_EPS)
        up = Linear.read(read, "linear_fc1", self.width, self.width)
        self.mlp = Mlp(up, Linear.read(read, "linear_fc2", config.out_hidden_size, self.width), "gelu")

    def forward(self, stream: Tensor, shift: Tensor) -> Tensor:
        normed_width = len(self.norm.weight)
        normed = self.norm(stream.view(-1, normed_width), shift.repeat(normed_width // len(shift)))
        return self.mlp(normed.view(-1, self.width))


@functools.lru_cache(maxsize=512)
def _patch_table(rows: int, columns: int, merge: int, side: int) -> np.ndarray:
    """Return float32 `[patches, 10]`, for patches listed window by window.

    The columns are the patch's row and column, the four nearest of the `side` x `side` learned positions, and their
    weights in a bilinear interpolation.
    """
    places = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    places = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    exact = places * (side - 1) / np.maximum([rows - 1, columns - 1], 1)
    corners = np.floor(exact)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
    weights = (1 - np.abs(exact[:, None] - corners)).prod(2)
    return np.hstack([places, corners.clip(max=side - 1) @ [side, 1], weights]).astype(np.float32)


class VisionTower(nn.Module):
    def __init__(self, weights: Checkpoint, prefix: str, config: VisionConfig, processor: Processor) -> None:
        super().__init__()
        self.config = config
        read = weights.under(prefix)
        width, patch = config.hidden_size, config.patch_size
        self.input_norm = InputNorm(*processor.affine, processor.layout)
        # The processor repeats an image for each frame of a patch. Summing the frames' weights does the same.
        kernel_shape = (width, 3, config.temporal_patch_size, patch, patch)
        kernel = weights.read_float32(f"{prefix}.patch_embed.proj.weight", *kernel_shape)
        self.patch_embedding = Linear(kernel.sum(2).flatten(1).to(weights.dtype), read("patch_embed.proj.bias", width))
        self.clip_embedding = Linear(kernel.flatten(1).to(weights.dtype), read("patch_embed.proj.bias", width))
        self.positions = frozen(read("pos_embed.weight", config.num_position_embeddings, width))
        self.blocks = nn.ModuleList(
            _read_block(weights.under(f"{prefix}.blocks.{index}"), config) for index in range(config.depth)
        )
        self.merger = Merger(weights.under(f"{prefix}.merger"), config, norms_windows=False)
        self.deepstack = nn.ModuleList(
            Merger(weights.under(f"{prefix}.deepstack_merger_list.{index}"), config, norms_windows=True)
            for index in range(len(config.deepstack_visual_indexes))
        )

    def forward(
        self, pixels: Tensor, grids: list[tuple[int, int]], *, is_video: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Encode packed uint8 patches as tokens, and as DeepStack's additions to them from earlier blocks."""
        config = self.config
        side = math.isqrt(config.num_position_embeddings)
        host_table = np.concatenate([_patch_table(*grid, config.spatial_merge_size, side) for grid in grids])
        places, corners, weights = upload(torch.from_numpy(host_table), pixels.device).split([2, 4, 4], 1)
        sequences = Sequences.of([rows * columns for rows, columns in grids], pixels.device)
        # Both axes turn a head's first half against its second, so their angles join into those of one axis.
        rope = Rope(places, config.hidden_size // config.num_heads, config.rope_parameters.rope_theta).table
        rope = rope.flatten(2)[:, :, None]

        embedding = self.clip_embedding if is_video else self.patch_embedding
        stream = embedding(self.input_norm(pixels, self.positions.dtype))
        stream += F.embedding_bag(corners.long(), self.positions.float(), mode="sum", per_sample_weights=weights)
        shifts = bias_shifts(self.blocks)
        mergers = dict(zip(config.deepstack_visual_indexes, self.deepstack, strict=True))
        additions = []
        for index, block in enumerate(self.blocks):
            block(stream, shifts[2 * index :], sequences, rope)
            if index in mergers:
                additions.append(mergers[index](stream, shifts[2 * index + 2]))
        return self.merger(stream, shifts[-1]), additions


class DecoderLayer(nn.Module):
    def __init__(self, read: Read, config: TextConfig) -> None:
        super().__init__()
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self.heads = config.num_attention_heads
        self.eps = config.rms_norm_eps
        heads = {"q": self.heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
        self.attention_norm = frozen(read("input_layernorm.weight", width))
        self.qkv = frozen(torch.cat([read(f"self_attn.{x}_proj.weight", n * dim, width) for x, n in heads.items()]))
        self.q_norm = frozen(read("self_attn.q_norm.weight", dim))
        self.k_norm = frozen(read("self_attn.k_norm.weight", dim))
        self.out = frozen(read("self_attn.o_proj.weight", width, self.heads * dim))
        self.mlp_norm = frozen(read("post_attention_layernorm.weight", width))
        self.gate_up = frozen(interleave(*(read(f"mlp.{x}_proj.weight", inner, width) for x in ("gate", "up"))))
        self.down = frozen(read("mlp.down_proj.weight", width, inner))

    def forward(self, stream: Tensor, rope: Tensor, sequences: Sequences) -> None:
        """Update `stream` in place."""
        dim = len(self.q_norm)
        qkv = F.linear(rms_norm(stream, self.attention_norm, self.eps), self.qkv).view(len(stream), -1, dim)
        qkv_norm_rope_(qkv, self.q_norm, self.k_norm, rope, self.heads, self.eps, norms_v=False)
        stream.addmm_(attention(qkv, self.heads, sequences, scale=dim**-0.5, causal=True).flatten(1), self.out.T)
        stream.addmm_(geglu(rms_norm(stream, self.mlp_norm, self.eps), self.gate_up, silu=True), self.down.T)


class LanguageModel(nn.Module):
    def __init__(self, weights: Checkpoint, prefix: str, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(
            DecoderLayer(weights.under(f"{prefix}.layers.{index}"), config) for index in range(config.num_hidden_layers)
        )
        self.final_norm = frozen(weights.read(f"{prefix}.norm.weight", config.hidden_size))

    def forward(
        self,
        stream: Tensor,
        positions: np.ndarray,
        lengths: list[int],
        image_rows: Tensor | None = None,
        additions: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return each sequence's last hidden state. `positions` has each token's time, row and column.

        After each of the first layers, one of DeepStack's `additions` is added to the `image_rows` of `stream`.
        """
        rope = self._rope(upload(torch.from_numpy(positions), stream.device))
        sequences = Sequences.of(lengths, stream.device)
        for index, layer in enumerate(self.layers):
            layer(stream, rope, sequences)
            if image_rows is not None and index < len(additions):
                stream.index_add_(0, image_rows, additions[index])
        return rms_norm(stream[sequences.bounds[1:] - 1], self.final_norm, self.config.rms_norm_eps)

    def _rope(self, positions: Tensor) -> Tensor:
        """M-RoPE: the frequencies follow the time, the row and the column in turn, and the rest follow the time."""
        parameters = self.config.rope_parameters
        pairs = np.arange(self.config.head_dim // 2)
        axes = np.where(pairs < 3 * np.take(parameters.mrope_section, pairs % 3), pairs % 3, 0)
        frequencies = torch.from_numpy(parameters.rope_theta ** -(pairs / len(pairs))).float()
        angles = positions[:, upload(torch.from_numpy(axes), positions.device)] * upload(frequencies, positions.device)
        return torch.stack([angles.cos(), angles.sin()], 1)[:, :, None].contiguous()


def _positions(texts: Sequence[int], grids: Sequence[tuple[int, int]]) -> np.ndarray:
    """Each token's time, row and column, in a sequence of texts of these lengths with a grid between each two.

    A grid takes as many steps of the count as its longer side has tokens.
    """
    parts = []
    count = 0
    for length, grid in zip(texts, [*grids, (0, 0)], strict=True):
        parts.append(np.arange(count, count + length)[:, None].repeat(3, 1))
        parts.append(np.indices((1, *grid)).reshape(3, -1).T + count + length)
        count += length + max(grid)
    return np.concatenate(parts)


def _patch_times(clip: Clip, frames_per_patch: int) -> list[float]:
    """The time in the middle of each of a clip's temporal patches, in seconds from the start of its window."""
    frames = clip.frames_in_window
    groups = (frames[first : first + frames_per_patch] for first in range(0, len(frames), frames_per_patch))
    return [(group[0] / clip.fps + group[-1] / clip.fps) / 2 for group in groups]


def _prefix(weights: Checkpoint) -> str:
    """A checkpoint that was saved with the language model's head has all else under `model`."""
    return "model." if "model.visual.pos_embed.weight" in weights.names else ""


def _token_embeddings(weights: Checkpoint, config: TextConfig, ids: list[int]) -> Tensor:
    """The vocabulary is a sixth of the weights. It stays on the disk, and only the rows in use are read."""
    name = f"{_prefix(weights)}language_model.embed_tokens.weight"
    return weights.rows(name, ids, config.vocab_size, config.hidden_size).to(weights.dtype)


@dataclasses.dataclass(frozen=True)
class QuerySide:
    """Runs texts through the same packed language model as images."""

    files: ModelFiles
    prompt: Prompt
    model: LanguageModel

    def __call__(self, texts: list[str], device: torch.device, dtype: torch.dtype, truncate: bool) -> Tensor:
        weights = Checkpoint(self.files, torch.device("cpu"), dtype)
        results = []
        for start in range(0, len(texts), _QUERIES_AT_ONCE):
            queries = [self.prompt.query(text, truncate) for text in texts[start : start + _QUERIES_AT_ONCE]]
            lengths = list(map(len, queries))
            stream = _token_embeddings(weights, self.model.config, [id_ for query in queries for id_ in query])
            positions = np.concatenate(list(map(np.arange, lengths)))[:, None].repeat(3, 1)
            results.append(self.model(upload(stream, device), positions, lengths))
        return torch.cat(results)


class Qwen3VlEmbedding(Encoder):
    """An image's tokens stand between `before` and `after`, which are the embedded rest of the conversation."""

    def __init__(self, spec: EncoderSpec, config: Qwen3VlConfig, dim: int) -> None:
        prompt = Prompt(spec.files)
        weights = spec.checkpoint()
        text = config.text_config
        language_model = LanguageModel(weights, f"{_prefix(weights)}language_model", text)
        super().__init__(spec.processor, spec.features, dim, QuerySide(spec.files, prompt, language_model))
        self.vision = VisionTower(weights, f"{_prefix(weights)}visual", config.vision_config, spec.processor)
        self.language_model = language_model
        self.prompt = prompt
        self._files = spec.files
        self.before = frozen(_token_embeddings(weights, text, [*prompt.before, config.vision_start_token_id]))
        self.after = frozen(_token_embeddings(weights, text, [config.vision_end_token_id, *prompt.after]))

    def _takes(self, processor: Processor) -> bool:
        """The model reads images of any size, so the pixel range of the processor's JSON will do too."""
        return dataclasses.replace(processor, size_rule=self.processor.size_rule) == self.processor

    def _encode(self, batch: Batch) -> Tensor:
        return self._last_tokens(batch.pixels, batch.grids, [[self.before, self.after]] * len(batch))

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor:
        """Each temporal patch of a clip stands in the conversation as an image does, after its time."""
        frames_per_patch = self.vision.config.temporal_patch_size
        times = [_patch_times(clip, frames_per_patch) for clip in batch.clips if clip is not None]
        stamps = {time: self.prompt.timestamp(time) for clip in times for time in clip}
        weights = Checkpoint(self._files, torch.device("cpu"), self.dtype)
        rows = _token_embeddings(weights, self.language_model.config, [id_ for ids in stamps.values() for id_ in ids])
        embedded = dict(zip(stamps, upload(rows, self.device).split([*map(len, stamps.values())]), strict=True))
        opening, vision_start, vision_end = self.before[:-1], self.before[-1:], self.after[:1]
        texts = [
            [torch.cat([vision_end if at else opening, embedded[time], vision_start]) for at, time in enumerate(clip)]
            for clip in times
        ]
        grids = [
            (rows, columns) for count, rows, columns in temporal_grids(batch, frames_per_patch) for _ in range(count)
        ]
        pixels = temporal_patches(batch, frames_per_patch)
        return self._last_tokens(pixels, grids, [[*clip, self.after] for clip in texts], is_video=True)

    def _check_video(self, plan: VideoPlan) -> None:
        super()._check_video(plan)
        if plan.family != "Qwen3VL" or plan.frames.patches != self.processor.patches:
            raise PatchlineError("this model needs a Qwen3VLVideoProcessor with the patches of its image processor")

    def _last_tokens(
        self, pixels: Tensor, grids: list[tuple[int, int]], texts: list[list[Tensor]], *, is_video: bool = False
    ) -> Tensor:
        """Run a sequence for each list of embedded `texts`, with the tokens of the next grid between each two."""
        tokens, additions = self.vision(pixels, grids, is_video=is_video)
        merge = self.vision.config.spatial_merge_size
        merged = [(rows // merge, columns // merge) for rows, columns in grids]
        pictures = zip(tokens.split([rows * columns for rows, columns in merged]), merged, strict=True)
        parts: list[Tensor] = []
        is_picture: list[bool] = []
        positions = []
        for first, *others in texts:
            own, own_grids = zip(*itertools.islice(pictures, len(others)), strict=True)
            parts += [first, *itertools.chain(*zip(own, others, strict=True))]
            is_picture += [False, *[True, False] * len(others)]
            positions.append(_positions([*map(len, [first, *others])], own_grids))
        picture_rows = torch.from_numpy(np.flatnonzero(np.repeat(is_picture, [*map(len, parts)])))
        return self.language_model(
            torch.cat(parts),
            np.concatenate(positions),
            [*map(len, positions)],
            upload(picture_rows, tokens.device),
            additions,
        )


def build(spec: EncoderSpec) -> Qwen3VlEmbedding:
    config = spec.parse(Qwen3VlConfig, spec.config)
    return Qwen3VlEmbedding(spec, config, _checked_dim(config, spec))


def feature_size(spec: EncoderSpec) -> FeatureSize:
    return FeatureSize(_checked_dim(spec.parse(Qwen3VlConfig, spec.config), spec))


def _checked_dim(config: Qwen3VlConfig, spec: EncoderSpec) -> int:
    """Return the feature width, or refuse a processor or a choice of features that this model cannot serve."""
    patches, vision = spec.processor.patches, config.vision_config
    expected = (vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size)
    if spec.processor.kind != "qwen" or patches is None or (patches.size, patches.merge, patches.frames) != expected:
        raise PatchlineError(
            "this model needs a Qwen2VLImageProcessor whose patch_size, merge_size and temporal_patch_size are "
            f"{expected}"
        )
    full, dim = config.text_config.hidden_size, spec.features.dim
    if dim is not None and not min(_SHORTEST_DIM, full) <= dim <= full:
        raise PatchlineError(f"dim is {dim}, but this model is trained for {_SHORTEST_DIM} to {full}")
    return check_features(spec.features, {"last": full}, [dim or full])
