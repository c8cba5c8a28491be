"""From a model's name to its encoder."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.model_files import DEFAULT_MODEL, ModelFiles
from patchline.configs.plan import Processor
from patchline.configs.processor import resolve_processor
from patchline.devices import resolve_device
from patchline.encoders.base import Encoder
from patchline.encoders.checkpoint import Checkpoint
from patchline.encoders.embedding_gemma import EmbeddingGemma2
from patchline.encoders.gemma_config import GemmaConfig
from patchline.errors import PatchlineError

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load_encoder(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    processor: Mapping[str, Any] | None = None,
    dim: int | None = None,
) -> Encoder:
    """The encoder of a Hub model or a local folder.

    `dtype="auto"` is bfloat16 on a GPU and float32 on the CPU. `processor` overrides keys of the processor's JSON.
    """
    return build_encoder(ModelFiles(model, revision), resolve_device(device), dtype, processor or {}, dim)


def has_encoder(files: ModelFiles) -> bool:
    return (files.json("config.json") or {}).get("model_type") == "embedding_gemma2"


def describe_encoder(files: ModelFiles, processor: Processor, dim: int | None) -> str:
    if not has_encoder(files):
        return "none: feed transformers from patchline.Loader and batch.to_hf()"
    config = GemmaConfig.parse(files.json("config.json") or {}, files.name)
    dim = EmbeddingGemma2.check(config, processor, torch.float32, dim)
    return f"EmbeddingGemma 2, packed, on the 3D QK-norm path; {dim} features, L2-normalised"


def build_encoder(
    files: ModelFiles, device: torch.device, dtype: str | torch.dtype, overrides: Mapping[str, Any], dim: int | None
) -> Encoder:
    dtype = _resolve_dtype(dtype, device)
    stored = files.json("config.json")
    if stored is None:
        raise files.missing("config.json")
    if not has_encoder(files):
        raise PatchlineError(
            f"model {files.name} is a {stored.get('model_type')}, and the only encoder is EmbeddingGemma 2 "
            f"({DEFAULT_MODEL}). For this model, feed transformers from patchline.Loader and batch.to_hf()"
        )
    config, processor = GemmaConfig.parse(stored, files.name), resolve_processor(files, overrides)
    dim = EmbeddingGemma2.check(config, processor, dtype, dim)
    return EmbeddingGemma2(Checkpoint(files, device, dtype), config, processor, dim).eval()


def _resolve_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if native else torch.float32
    if name not in _DTYPES:
        raise PatchlineError(f"dtype {name!r} is not known: use auto, {', '.join(_DTYPES)}")
    return _DTYPES[name]
