"""The size of a model's features, for estimates."""

import torch

from patchline.configs.job import Job
from patchline.encoders.base import check_features
from patchline.encoders.load import build_encoder, model_type, parse_config
from patchline.encoders.models.embedding_gemma import EmbeddingGemma2
from patchline.encoders.models.gemma_config import GemmaConfig
from patchline.encoders.models.vit_variants import VARIANTS, VitConfig, vision_settings
from patchline.io.model_files import ModelFiles
from patchline.processors.load import resolve_processor

_TYPICAL_SIZE = (480, 640)
_TYPICAL_PATCH = 16


def feature_shape(files: ModelFiles, job: Job) -> tuple[int, int]:
    """The width, and how many vectors a typical photo gives. Only a model of the adapter has to be loaded for this."""
    stored, kind, patch = files.json("config.json") or {}, model_type(files), _TYPICAL_PATCH
    processor, features = resolve_processor(files, job.processor), job.features
    if kind == "embedding_gemma2":
        dim = EmbeddingGemma2.check(parse_config(GemmaConfig, stored, files), processor, torch.float32, features)
    elif kind in VARIANTS:
        config = parse_config(VitConfig, vision_settings(stored), files)
        heads = {"projection": config.projection_dim, "pooler": config.pooler_output_size}
        head = heads.get(VARIANTS[kind].head) if features.pooling == "model" else None
        dim, patch = check_features(features, {features.pooling: head or config.hidden_size}), config.patch_size
    else:
        dim = build_encoder(files, torch.device("cpu"), job).dim
    if patches := processor.patches:
        patch = patches.size * patches.merge * patches.pool
    return dim, processor.geometry(*_TYPICAL_SIZE).area // patch**2 if features.pooling == "tokens" else 1
