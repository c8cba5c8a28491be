"""The classic vision transformers as rows: where each keeps its weights, and the few ways in which they differ."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ValidationError

from patchline.encoders.checkpoint import Renames
from patchline.encoders.text import ClipText, SiglipText, TextSide


def _one_side(size: Any) -> Any:
    """Read a list of two equal sides as that side. The packed encoder knows no other list."""
    return size[0] if isinstance(size, list | tuple) and len(size) == 2 and size[0] == size[1] else size


_Side = Annotated[int, BeforeValidator(_one_side)]


class VitConfig(BaseModel):
    """The vision settings of config.json. A missing key takes its variant's default, or else the value here."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_channels: Literal[3] = 3
    image_size: _Side = 224
    patch_size: _Side = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu"] = "gelu"
    qkv_bias: bool = True
    projection_dim: int = 512  # CLIP
    vision_use_head: bool = True  # SigLIP
    num_patches: int = 256  # NaFlex
    mlp_ratio: float | None = None  # DINOv2, in place of intermediate_size
    use_swiglu_ffn: bool = False
    num_register_tokens: int = 0
    pooler_output_size: int | None = None  # ViT
    pooler_act: Literal["tanh"] = "tanh"
    query_bias: bool = True  # DINOv3, from here on
    key_bias: bool = True
    value_bias: bool = True
    proj_bias: Literal[True] = True
    mlp_bias: Literal[True] = True
    use_gated_mlp: bool = False
    rope_theta: float = 100.0

    @classmethod
    def if_implemented(cls, settings: Mapping[str, Any]) -> "VitConfig | None":
        """Validate settings. Returns None if the packed encoder does not implement one of them."""
        try:
            config = cls.model_validate(settings)
        except ValidationError:
            return None
        return None if config.use_gated_mlp and config.hidden_act != "silu" else config

    @property
    def mlp_width(self) -> int:
        width = self.intermediate_size if self.mlp_ratio is None else int(self.hidden_size * self.mlp_ratio)
        return (int(width * 2 / 3) + 7) // 8 * 8 if self.use_swiglu_ffn else width


class PoolNames(NamedTuple):
    """Where an attention-pooling head keeps its weights."""

    probe: str
    qkv: tuple[str, ...]  # one layer, or the queries' and then the keys' and values'
    out: str
    norm: str
    mlp: tuple[str, str]


class Projection(NamedTuple):
    """The linear layer that makes a model's embedding from its pooled tokens."""

    name: str  # in the tower, or in a module around it
    has_bias: bool = False
    is_pooler: bool = False  # ViT's, which ends in a tanh
    is_optional: bool = False  # A checkpoint may be saved without it.
    is_transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One family of vision transformers."""

    name: str
    defaults: Mapping[str, Any]
    # Names in the checkpoint, after whatever prefix a task head or a wrapper has added.
    renames: Renames = ()  # from other spellings to the names below
    patch_embedding: str
    positions: str | None  # None for rotary positions
    cls_token: str | None
    registers: str = "embeddings.register_tokens"
    first_norm: str | None = None
    layer: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three layers, or one for all
    attention_out: str
    mlp: tuple[str, str]
    layer_scales: tuple[str, str] | None = None
    last_norm: str
    classifier: str = "classifier"  # in the tower, or in a module around it
    # Differences in arithmetic.
    pool: Literal["cls", "mean"] | PoolNames = "cls"
    norms_after_pooling: bool = False  # The last norm belongs to the embedding, not to the tokens.
    projection: Projection | None = None
    classifier_input: Literal["cls", "mean", "cls_and_mean", "embedding"] | None = None
    positions_cover: Literal["patches", "class_token", "registers"] = "class_token"  # each with those before it
    patch_bias: bool = True
    native_resolution: bool = False
    resize_positions: Literal["bicubic", "bilinear"] | None = None
    antialias: bool = False
    text_side: type[TextSide] | None = None


IN_PROJ = (r"in_proj_(weight|bias)$", r"in_proj.\1")  # nn.MultiheadAttention's parameters, as a layer
# ViT and DINOv2 have other names in transformers 5's `state_dict()` than in the files that it saves.
_ATTENTION_RENAMES = (
    (r"attention\.q_proj", "attention.attention.query"),
    (r"attention\.k_proj", "attention.attention.key"),
    (r"attention\.v_proj", "attention.attention.value"),
    (r"attention\.o_proj", "attention.output.dense"),
)
_VIT_RENAMES = ((r"\blayers\.", "encoder.layer."), (r"mlp\.fc1", "intermediate.dense"), (r"mlp\.fc2", "output.dense"))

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
    renames=(IN_PROJ,),
    pool=PoolNames(
        "head.probe",
        ("head.attention.in_proj",),
        "head.attention.out_proj",
        "head.layernorm",
        ("head.mlp.fc1", "head.mlp.fc2"),
    ),
    classifier_input="mean",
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
    pool="cls",
    norms_after_pooling=True,
    projection=Projection("visual_projection", is_optional=True),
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
    renames=_ATTENTION_RENAMES + _VIT_RENAMES,
    projection=Projection("pooler.dense", has_bias=True, is_pooler=True, is_optional=True),
    classifier_input="cls",
)
_DINOV2 = dataclasses.replace(
    _VIT,
    name="DINOv2",
    defaults={"patch_size": 14, "mlp_ratio": 4},
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    renames=(*_ATTENTION_RENAMES, (r"mlp\.weights_out", "mlp.down_proj")),
    projection=None,
    classifier_input="cls_and_mean",
    resize_positions="bicubic",
)
_REGISTERS = dataclasses.replace(
    _DINOV2, name="DINOv2 with registers", defaults={"mlp_ratio": 4, "num_register_tokens": 4}, antialias=True
)
_DINOV3 = Variant(
    name="DINOv3",
    defaults={
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_attention_heads": 6,
        "layer_norm_eps": 1e-5,
        "key_bias": False,
    },
    renames=((r"\bmodel\.layer\.", "layer."),),
    patch_embedding="embeddings.patch_embeddings",
    positions=None,
    cls_token="embeddings.cls_token",
    layer="layer",
    norms=("norm1", "norm2"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_out="attention.o_proj",
    mlp=("mlp.up_proj", "mlp.down_proj"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    last_norm="norm",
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
    "dinov3_vit": _DINOV3,
}


def read_config(variant: Variant, stored: Mapping[str, Any]) -> VitConfig | None:
    """Read config.json's vision settings. Returns None if the packed encoder does not implement one of them."""
    settings = {**variant.defaults, **(stored.get("vision_config") or stored)}
    settings |= stored.get("vision_config_dict") or {}  # In an old CLIP file, this takes priority.
    return VitConfig.if_implemented(settings | {"projection_dim": stored.get("projection_dim", 512)})
