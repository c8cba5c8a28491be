"""Which encoder runs a model's config. `load` turns to the adapter if a packed one cannot take the processor."""

import functools
from collections.abc import Callable

from patchline.configs.job import Pooling
from patchline.encoders import adapter
from patchline.encoders.base import Encoder
from patchline.encoders.heads import stored_labels
from patchline.encoders.models import embedding_gemma, qwen3_vl, vit
from patchline.encoders.models.qwen3_embedder import is_qwen3_vl
from patchline.encoders.models.vit_modules import open_clip_blueprint, timm_blueprint
from patchline.encoders.models.vit_variants import VARIANTS, read_config
from patchline.encoders.open_clip_adapter import OpenClipAdapter
from patchline.encoders.spec import Architecture, EncoderSpec
from patchline.encoders.timm_adapter import TimmAdapter
from patchline.encoders.video_adapter import VIDEO_MODELS, VideoAdapter
from patchline.io.model_files import ModelFiles

# The keys are values of `model_type` in config.json. The vision transformers' rows are in `VARIANTS`.
ARCHITECTURES = {
    "embedding_gemma2": Architecture(
        "patchline's packed EmbeddingGemma 2, on the 3D QK-norm path",
        embedding_gemma.build,
        embedding_gemma.feature_size,
    ),
}
# This one serves the pooling `last`. The other poolings of a Qwen3-VL need only its vision tower, through the adapter.
_QWEN3_VL_EMBEDDING = Architecture(
    "patchline's packed Qwen3-VL-Embedding, on the 3D QK-norm path", qwen3_vl.build, qwen3_vl.feature_size
)


def find_architecture(files: ModelFiles, pooling: Pooling = "model") -> Architecture:
    """Return a model's packed encoder, or its library's adapter if no packed one implements all of its config."""
    config = files.json("config.json") or {}
    if pooling == "last" and is_qwen3_vl(files):
        return _QWEN3_VL_EMBEDDING
    if architecture := ARCHITECTURES.get(str(config.get("model_type"))):
        return architecture
    blueprint = _vit_blueprint(files)
    if blueprint is None:
        return library_adapter(files)
    return Architecture(
        f"patchline's packed vision transformer ({blueprint.variant.name})",
        functools.partial(vit.build, blueprint),
        functools.partial(vit.feature_size, blueprint),
    )


def library_adapter(files: ModelFiles) -> Architecture:
    """Return the encoder that runs a model with its own library."""
    config = files.json("config.json") or {}
    if files.library == "timm":
        return _adapter(f"the timm adapter ({config['architecture']})", TimmAdapter)
    if files.library == "open_clip":
        return _adapter("the open_clip adapter", OpenClipAdapter)
    model_type = str(config.get("model_type"))
    if model_type in VIDEO_MODELS:
        return _adapter(f"the transformers adapter for video models ({model_type})", VideoAdapter)
    text_side = VARIANTS[model_type].text_side if model_type in VARIANTS else None
    build = functools.partial(adapter.Adapter, text=text_side(files) if text_side else None)
    return _adapter(f"the transformers adapter ({model_type})", build)


def _adapter(route: str, build: Callable[[EncoderSpec], Encoder]) -> Architecture:
    return Architecture(route, build, functools.partial(adapter.feature_size, build), is_packed=False)


def _vit_blueprint(files: ModelFiles) -> vit.Blueprint | None:
    if files.library == "timm":
        return timm_blueprint(files)
    if files.library == "open_clip":
        return open_clip_blueprint(files)
    stored = files.json("config.json") or {}
    variant = VARIANTS.get(str(stored.get("model_type")))
    if variant is None or (config := read_config(variant, stored)) is None:
        return None
    return vit.Blueprint(variant, config, functools.partial(stored_labels, files, stored))
