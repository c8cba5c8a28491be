"""The parts of EmbeddingGemma 2's config.json that the encoder reads. An unsupported value fails validation."""

from typing import Literal

from pydantic import BaseModel


class _Tower(BaseModel):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    hidden_activation: Literal["gelu_pytorch_tanh"]
    attention_bias: Literal[False] = False


class _AxialRope(BaseModel):
    rope_type: Literal["axial"]
    rope_theta: float


class _PlainRope(BaseModel):
    rope_type: Literal["default"]
    rope_theta: float


class _LayerOverrides(BaseModel, extra="forbid"):
    head_dim: int | None = None
    num_key_value_heads: int | None = None


class VisionConfig(_Tower):
    patch_size: int
    pooling_kernel_size: int
    position_embedding_size: int
    rope_parameters: _AxialRope
    standardize: Literal[False] = False
    use_clipped_linears: Literal[False] = False


class TextConfig(_Tower):
    vocab_size: int
    bos_token_id: int
    eos_token_id: int
    embedding_dim: int
    hidden_size_per_layer_input: int
    sliding_window: int
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    rope_parameters: dict[str, _PlainRope]
    per_layer_config: dict[int, _LayerOverrides] = {}

    def layer(self, index: int) -> "TextConfig":
        """Return the config of one layer, with its overrides applied."""
        overrides = self.per_layer_config.get(index, _LayerOverrides())
        return self.model_copy(update=overrides.model_dump(exclude_none=True))


class GemmaConfig(BaseModel):
    vision_config: VisionConfig
    text_config: TextConfig
    boi_token_id: int
    eoi_token_id: int
