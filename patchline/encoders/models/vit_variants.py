"""The classic vision transformers as rows: where each keeps its weights, and the few ways in which they differ."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from patchline.encoders.text import ClipText, SiglipText, TextSide


class VitConfig(BaseModel):
    """The vision settings of config.json. A missing key takes its variant's default, or else the value here."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_channels: Literal[3] = 3
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu"] = "gelu"
    qkv_bias: bool = True
    projection_dim: int = 512  # CLIP
    vision_use_head: bool = True  # SigLIP
    num_patches: int = 256  # NaFlex
    mlp_ratio: float | None = None  # DINOv2, in place of intermediate_size
    use_swiglu_ffn: bool = False
    num_register_tokens: int = 0
    pooler_output_size: int | None = None  # ViT
    pooler_act: Literal["tanh"] = "tanh"

    @property
    def mlp_width(self) -> int:
        width = self.intermediate_size if self.mlp_ratio is None else int(self.hidden_size * self.mlp_ratio)
        return (int(width * 2 / 3) + 7) // 8 * 8 if self.use_swiglu_ffn else width


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One family of vision transformers."""

    name: str
    defaults: Mapping[str, Any]
    # Names in the checkpoint, after whatever prefix a task head has added.
    patch_embedding: str
    positions: str
    cls_token: str | None
    first_norm: str | None = None
    layer: str
    norms: tuple[str, str]
    qkv: tuple[str, str, str]
    attention_out: str
    mlp: tuple[str, str]
    layer_scales: tuple[str, str] | None = None
    last_norm: str
    # Differences in arithmetic.
    head: Literal["cls", "pooler", "projection", "attention"]
    patch_bias: bool = True
    native_resolution: bool = False
    resize_positions: Literal["bicubic", "bilinear"] | None = None
    antialias: bool = False
    text_side: type[TextSide] | None = None


_SIGLIP = Variant(
    name="SigLIP",
    defaults={"hidden_act": "gelu_pytorch_tanh"},
    patch_embedding="embeddings.patch_embedding",
    positions="embeddings.position_embedding.weight",
    cls_token=None,
    layer="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    last_norm="post_layernorm",
    head="attention",
    text_side=SiglipText,
)
_NAFLEX = dataclasses.replace(
    _SIGLIP, name="SigLIP 2 NaFlex", native_resolution=True, resize_positions="bilinear", antialias=True
)
_CLIP = dataclasses.replace(
    _SIGLIP,
    name="CLIP",
    defaults={"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
    cls_token="embeddings.class_embedding",
    first_norm="pre_layrnorm",
    head="projection",
    patch_bias=False,
    text_side=ClipText,
)
_VIT = Variant(
    name="ViT",
    defaults={"layer_norm_eps": 1e-12},
    patch_embedding="embeddings.patch_embeddings.projection",
    positions="embeddings.position_embeddings",
    cls_token="embeddings.cls_token",
    layer="encoder.layer",
    norms=("layernorm_before", "layernorm_after"),
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    attention_out="attention.output.dense",
    mlp=("intermediate.dense", "output.dense"),
    last_norm="layernorm",
    head="pooler",
)
_DINOV2 = dataclasses.replace(
    _VIT,
    name="DINOv2",
    defaults={"patch_size": 14, "mlp_ratio": 4},
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    head="cls",
    resize_positions="bicubic",
)
_REGISTERS = dataclasses.replace(
    _DINOV2, name="DINOv2 with registers", defaults={"mlp_ratio": 4, "num_register_tokens": 4}, antialias=True
)

# The keys are values of `model_type` in config.json.
VARIANTS = {
    "siglip": _SIGLIP,
    "siglip_vision_model": dataclasses.replace(_SIGLIP, text_side=None),
    "siglip2": _NAFLEX,
    "siglip2_vision_model": dataclasses.replace(_NAFLEX, text_side=None),
    "clip": _CLIP,
    "clip_vision_model": dataclasses.replace(_CLIP, text_side=None),
    "vit": _VIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _REGISTERS,
}


def vision_settings(variant: Variant, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the values of a `VitConfig` from config.json. In an old CLIP file, vision_config_dict takes priority."""
    settings = {**variant.defaults, **(stored.get("vision_config") or stored)}
    settings |= stored.get("vision_config_dict") or {}
    return settings | {"projection_dim": stored.get("projection_dim", 512)}
