"""timm's and open_clip's plain ViTs as blueprints for the packed encoder.

Their configs give little more than an architecture's name. So the library builds its module without weights, and the
blueprint is read from that. A module with any part that the packed encoder lacks gets none, and its library runs it.
"""

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import nn

from patchline.encoders.layers import ACTIVATIONS
from patchline.encoders.models.vit import Blueprint
from patchline.encoders.models.vit_variants import IN_PROJ, PoolNames, Projection, Variant, VitConfig
from patchline.encoders.open_clip_adapter import OpenClipText, model_settings
from patchline.encoders.timm_adapter import create_model, library_of, timm_labels
from patchline.io.model_files import ModelFiles
from patchline.ops.kernels.activation import FUNCTIONS

_TIMM = Variant(
    name="timm",
    defaults={},
    patch_embedding="patch_embed.proj",
    positions="pos_embed",
    cls_token="cls_token",
    registers="reg_token",
    layer="blocks",
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    last_norm="norm",
    classifier="head",
    classifier_input="embedding",
    antialias=True,
)
_TIMM_POOL = PoolNames(
    "attn_pool.latent",
    ("attn_pool.q", "attn_pool.kv"),
    "attn_pool.proj",
    "attn_pool.norm",
    ("attn_pool.mlp.fc1", "attn_pool.mlp.fc2"),
)
_OPEN_CLIP = Variant(
    name="open_clip",
    defaults={},
    renames=(IN_PROJ,),
    patch_embedding="conv1",
    positions="positional_embedding",
    cls_token="class_embedding",
    layer="transformer.resblocks",
    norms=("ln_1", "ln_2"),
    qkv=("attn.in_proj",),
    attention_out="attn.out_proj",
    mlp=("mlp.c_fc", "mlp.c_proj"),
    last_norm="ln_post",
    projection=Projection("visual.proj", is_transposed=True),
    patch_bias=False,
    text_side=OpenClipText,
)

# The submodules that the packed encoder implements: a pattern for their names, and the names of their classes.
_ANY_CLASS = ".*"
_TIMM_PARTS = {
    "": "VisionTransformer",
    "patch_embed": "PatchEmbed",
    r"patch_embed\.proj": "Conv2d",
    "blocks": "Sequential",
    r"blocks\.\d+": "Block",
    r"blocks\.\d+\.attn": "Attention",
    r"blocks\.\d+\.ls[12]": "LayerScale",
    "attn_pool": "AttentionPoolLatent",
    r"(blocks\.\d+|attn_pool)\.mlp": "Mlp",
    r".*\.mlp\.act": _ANY_CLASS,
    r"head|.*\.(attn\.qkv|attn\.proj|mlp\.fc[12])|attn_pool\.(q|kv|proj)": "Linear",
    r"norm|norm_pre|fc_norm|attn_pool\.norm|blocks\.\d+\.norm[12]": "LayerNorm",
}
_OPEN_CLIP_PARTS = {
    "": "VisionTransformer",
    "conv1": "Conv2d",
    "transformer": "Transformer",
    r"transformer\.resblocks": "ModuleList",
    r"transformer\.resblocks\.\d+": "ResidualAttentionBlock",
    r".*\.attn": "Attention|MultiheadAttention",
    r".*\.ls_[12]": "LayerScale",
    r".*\.mlp": "Sequential",
    r".*\.mlp\.gelu": _ANY_CLASS,
    r".*\.(out_proj|c_fc|c_proj)": "Linear|NonDynamicallyQuantizableLinear",
    r"ln_pre|ln_post|.*\.ln_[12]": "LayerNorm",
}
_WITHOUT_EFFECT = ("Identity", "Dropout", "DropPath", "PatchDropout")  # in inference
_TIMM_FILES = ["vision_transformer", "deit"]  # where timm defines the models of its VisionTransformer class
_SMALLEST_TEXT = {"context_length": 1, "vocab_size": 1, "width": 8, "heads": 1, "layers": 1}


def timm_blueprint(files: ModelFiles) -> Blueprint | None:
    """Describe a timm checkpoint that is a plain ViT."""
    with library_of(files) as timm:
        if not timm.models.is_model_in_modules((files.json("config.json") or {})["architecture"], _TIMM_FILES):
            return None
        with torch.device("meta"):
            model = create_model(files, pretrained=False)
        blueprint = _from_timm(model)
        return blueprint and blueprint._replace(read_labels=functools.partial(timm_labels, files, model))


def open_clip_blueprint(files: ModelFiles) -> Blueprint | None:
    """Describe an open_clip checkpoint whose image tower is a plain ViT, open_clip's own or timm's."""
    with library_of(files) as open_clip:
        import timm

        settings = model_settings(files)
        vision = settings["vision_cfg"] | {"timm_model_pretrained": False}
        timm_name = vision.get("timm_model_name")
        if timm_name and not timm.models.is_model_in_modules(timm_name, _TIMM_FILES):
            return None
        with torch.device("meta"):
            model = open_clip.CLIP(settings["embed_dim"], vision, _SMALLEST_TEXT, settings.get("quick_gelu", False))
        return _from_timm_tower(model.visual) if timm_name else _from_open_clip(model.visual)


def _has_only(model: nn.Module, parts: dict[str, str]) -> bool:
    """Return whether each of the model's submodules is one of `parts`, or has no effect."""

    def is_known(name: str, kind: str) -> bool:
        return any(re.fullmatch(names, name) and re.fullmatch(kinds, kind) for names, kinds in parts.items())

    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    return all(kind in _WITHOUT_EFFECT or is_known(name, kind) for name, kind in kinds.items())


def _is_present(module: nn.Module) -> bool:
    return not isinstance(module, nn.Identity)


def _activation_name(activation: nn.Module) -> str | None:
    """Recognise an activation by its values, since each library has several classes for the same function."""
    if list(activation.parameters()):
        return None
    x = torch.linspace(-6, 6, 49, dtype=torch.float64)
    values = activation(x.clone())
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(values, FUNCTIONS[known](x))), None)


def _config(model: nn.Module, patches: nn.Conv2d, activation: nn.Module, **settings: Any) -> VitConfig | None:
    """Complete the settings with what both libraries' modules show alike. Returns None if one is not implemented."""
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm)]
    if len({norm.eps for norm in norms}) != 1 or any(norm.bias is None for norm in norms):
        return None
    settings |= {"hidden_size": patches.out_channels, "num_channels": patches.in_channels}
    settings |= {"patch_size": patches.kernel_size, "layer_norm_eps": norms[0].eps}
    return VitConfig.if_implemented(settings | {"hidden_act": _activation_name(activation)})


def _from_timm(model: Any) -> Blueprint | None:
    if not _has_only(model, _TIMM_PARTS) or model.pos_embed is None or model.patch_embed.dynamic_img_pad:
        return None
    pools: dict[str, Any] = {"token": "cls", "avg": "mean", "map": _TIMM_POOL}
    # The packed encoder's mean leaves out the leading tokens, and its attention pooling reads them.
    includes_leading = {"avg": False, "map": True}.get(model.global_pool, model.pool_include_prefix)
    pools_other_tokens = model.num_prefix_tokens and model.pool_include_prefix != includes_leading
    norms = [name for name in ("norm", "fc_norm") if _is_present(getattr(model, name))]
    if model.global_pool not in pools or pools_other_tokens or len(norms) != 1:
        return None
    block = model.blocks[0]
    config = _config(
        model,
        model.patch_embed.proj,
        block.mlp.act,
        image_size=model.patch_embed.img_size,
        num_hidden_layers=len(model.blocks),
        num_attention_heads=block.attn.num_heads,
        intermediate_size=block.mlp.fc1.out_features,
        num_register_tokens=model.num_reg_tokens,
        qkv_bias=block.attn.qkv.bias is not None,
        proj_bias=block.attn.proj.bias is not None,
    )
    variant = dataclasses.replace(
        _TIMM,
        cls_token=_TIMM.cls_token if model.has_class_token else None,
        first_norm="norm_pre" if _is_present(model.norm_pre) else None,
        layer_scales=("ls1.gamma", "ls2.gamma") if _is_present(block.ls1) else None,
        last_norm=norms[0],
        norms_after_pooling=norms == ["fc_norm"],
        pool=pools[model.global_pool],
        positions_cover="patches" if model.no_embed_class else "registers",
        patch_bias=model.patch_embed.proj.bias is not None,
        resize_positions="bicubic" if model.dynamic_img_size else None,
    )
    return None if config is None else Blueprint(variant, config)


def _from_timm_tower(tower: Any) -> Blueprint | None:
    """Describe open_clip's wrapper of a timm model. It projects with a layer of its own, the model's head, or none."""
    blueprint = _from_timm(tower.trunk)
    parts = tower.named_modules(prefix="visual")
    heads = {name: part for name, part in parts if ".head" in name and list(part.parameters(recurse=False))}
    if blueprint is None or list(heads) not in ([], ["visual.head.proj"], ["visual.trunk.head"]):
        return None
    variant = dataclasses.replace(blueprint.variant, name="open_clip", classifier_input=None, text_side=OpenClipText)
    config = blueprint.config
    for name, layer in heads.items():
        variant = dataclasses.replace(variant, projection=Projection(name, has_bias=layer.bias is not None))
        config = config.model_copy(update={"projection_dim": layer.out_features})
    return Blueprint(variant, config)


def _from_open_clip(tower: Any) -> Blueprint | None:
    if not _has_only(tower, _OPEN_CLIP_PARTS) or tower.pool_type not in ("tok", "avg"):
        return None
    block = tower.transformer.resblocks[0]
    config = _config(
        tower,
        tower.conv1,
        block.mlp.gelu,
        image_size=tower.image_size,
        num_hidden_layers=len(tower.transformer.resblocks),
        num_attention_heads=block.attn.num_heads,
        intermediate_size=block.mlp.c_fc.out_features,
        projection_dim=tower.proj.shape[1],
    )
    variant = dataclasses.replace(
        _OPEN_CLIP,
        first_norm="ln_pre" if _is_present(tower.ln_pre) else None,
        layer_scales=("ls_1.gamma", "ls_2.gamma") if _is_present(block.ls_1) else None,
        norms_after_pooling=tower.final_ln_after_pool,
        pool="cls" if tower.pool_type == "tok" else "mean",
    )
    return None if config is None else Blueprint(variant, config)
