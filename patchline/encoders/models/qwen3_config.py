"""The parts of Qwen3-VL's config.json that the encoder reads. An unsupported value fails validation."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator


class _AxialRope(BaseModel):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: float = 10_000.0


class _MultimodalRope(BaseModel):
    rope_type: Literal["default"] = "default"
    rope_theta: float = 500_000.0
    mrope_section: tuple[int, int, int] = (24, 20, 20)  # how many frequencies follow the time, the row and the column


class VisionConfig(BaseModel):
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    hidden_act: Literal["gelu_pytorch_tanh"]
    in_channels: Literal[3] = 3
    patch_size: int
    spatial_merge_size: int
    temporal_patch_size: int
    out_hidden_size: int
    num_position_embeddings: int
    deepstack_visual_indexes: list[int]
    rope_parameters: _AxialRope = _AxialRope()


class TextConfig(BaseModel):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    hidden_act: Literal["silu"]
    rms_norm_eps: float
    attention_bias: Literal[False] = False
    rope_parameters: _MultimodalRope

    @model_validator(mode="before")
    @classmethod
    def _either_spelling_of_rope(cls, values: Any) -> Any:
        """transformers 4 stored `rope_theta` beside `rope_scaling`."""
        if not isinstance(values, dict) or values.get("rope_parameters"):
            return values
        theta = {"rope_theta": values["rope_theta"]} if "rope_theta" in values else {}
        return values | {"rope_parameters": theta | (values.get("rope_scaling") or {})}


class Qwen3VlConfig(BaseModel):
    vision_config: VisionConfig
    text_config: TextConfig
    vision_start_token_id: int
    vision_end_token_id: int
