"""From a model's name to its encoder: one of our own where there is one, and otherwise the transformers adapter."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic
import torch

from patchline.configs.build import build_job
from patchline.configs.job import Job, Pooling
from patchline.devices import resolve_device
from patchline.encoders.adapter import Adapter
from patchline.encoders.base import Encoder
from patchline.encoders.checkpoint import Checkpoint
from patchline.encoders.models.embedding_gemma import EmbeddingGemma2
from patchline.encoders.models.gemma_config import GemmaConfig
from patchline.encoders.models.vit import Vit
from patchline.encoders.models.vit_variants import VARIANTS, VitConfig, vision_settings
from patchline.encoders.text import TextSide
from patchline.errors import PatchlineError
from patchline.io.model_files import DEFAULT_MODEL, ModelFiles
from patchline.processors.load import resolve_processor

Config = TypeVar("Config", bound=pydantic.BaseModel)


def load_encoder(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    processor: Mapping[str, Any] | None = None,
    pooling: Pooling = "model",
    normalize: bool | None = None,
    dim: int | None = None,
    trust_remote_code: bool = False,
) -> Encoder:
    """The encoder of a Hub model or a local folder. docs/models.md has the options.

    `dtype="auto"` is bfloat16 on a GPU and float32 on the CPU. `processor` overrides keys of the processor's JSON.
    """
    settings = {
        "model": {"dtype": str(dtype).removeprefix("torch."), "trust_remote_code": trust_remote_code},
        "processor": processor or {},
        "features": {"pooling": pooling, "normalize": normalize, "dim": dim},
    }
    return build_encoder(ModelFiles(model, revision), resolve_device(device), build_job(settings))


def model_type(files: ModelFiles) -> str | None:
    """None for a folder that holds only a processor."""
    stored = files.json("config.json")
    return None if stored is None else str(stored.get("model_type"))


def describe_route(files: ModelFiles) -> str:
    kind = model_type(files)
    if kind is None:
        return "none: there is no config.json"
    if kind == "embedding_gemma2":
        return "patchline's packed EmbeddingGemma 2, on the 3D QK-norm path"
    if kind in VARIANTS:
        return f"patchline's packed vision transformer ({VARIANTS[kind].name})"
    return f"the transformers adapter ({kind})"


def build_encoder(files: ModelFiles, device: torch.device, job: Job) -> Encoder:
    stored = files.json("config.json")
    if stored is None:
        raise files.missing("config.json")
    kind, processor, features = model_type(files), resolve_processor(files, job.processor), job.features
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    dtype = getattr(torch, job.model.dtype.replace("auto", "bfloat16" if has_bfloat16 else "float32"))

    if kind == "embedding_gemma2":
        gemma = parse_config(GemmaConfig, stored, files)
        dim = EmbeddingGemma2.check(gemma, processor, dtype, features)
        weights = Checkpoint(files, device, dtype)
        return EmbeddingGemma2(weights, gemma, processor, features, dim, TextSide(files)).eval()
    if kind in VARIANTS:
        variant, config = VARIANTS[kind], parse_config(VitConfig, vision_settings(stored), files)
        Vit.check(variant, config, processor)
        text = TextSide(files) if variant.has_text and not kind.endswith("vision_model") else None
        return Vit(Checkpoint(files, device, dtype), variant, config, processor, features, text).eval()
    return Adapter(files, processor, features, device, dtype, job.model.trust_remote_code).eval()


def parse_config(schema: type[Config], stored: Mapping[str, Any], files: ModelFiles) -> Config:
    try:
        return schema.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise PatchlineError(
            f"{files.name}/config.json: {'.'.join(map(str, problem['loc']))} is not what patchline's encoder "
            f"implements ({problem['msg']}). Feed transformers from patchline.Loader and batch.to_hf()"
        ) from None
