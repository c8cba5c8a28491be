"""From a model's name and a job's settings to its encoder."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.build import build_job
from patchline.configs.job import Job, Pooling
from patchline.devices import resolve_device
from patchline.encoders.base import Encoder
from patchline.encoders.registry import find_architecture
from patchline.encoders.spec import Architecture, EncoderSpec
from patchline.io.model_files import DEFAULT_MODEL, ModelFiles
from patchline.processors.load import resolve_processor

_TYPICAL_SIZE = (480, 640)
_TYPICAL_PATCH = 16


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
    """Load the encoder of a Hub model or a local folder: a packed one if there is one, or else transformers' model.

    Args:
        model: A Hugging Face model id, or a local folder.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes the GPU if there is one.
        dtype: What the model computes in. `auto` is bfloat16 on a GPU that has it, and otherwise float32.
        revision: A branch, tag or commit on the Hub.
        processor: Overrides of keys in the processor's JSON, such as `{"max_soft_tokens": 70}`.
        pooling: `model` for the model's own embedding, `cls`, the `mean` of the patch tokens, or all `tokens`.
        normalize: Whether to L2-normalise the features. The default is on, except for `tokens`.
        dim: A shorter width that the model is trained for.
        trust_remote_code: Whether code from the model's repository may run.

    Returns:
        A module for inference that maps a `Batch` to float32 features.

    Example:
        >>> encoder = patchline.load_encoder("facebook/dinov2-small")
        >>> features = [encoder(batch) for batch in patchline.Loader("samples/", encoder.processor)]
    """
    settings = {
        "model": {"dtype": str(dtype).removeprefix("torch."), "trust_remote_code": trust_remote_code},
        "processor": processor or {},
        "features": {"pooling": pooling, "normalize": normalize, "dim": dim},
    }
    return build_encoder(ModelFiles(model, revision), resolve_device(device), build_job(settings))


def build_encoder(files: ModelFiles, device: torch.device, job: Job) -> Encoder:
    architecture, spec = _resolve(files, device, job)
    encoder = architecture.build(spec).eval()
    encoder._origin = files
    return encoder


def feature_shape(files: ModelFiles, job: Job) -> tuple[int, int]:
    """Return the features' width, and how many vectors a typical photo gives. Only the adapter loads weights for it."""
    architecture, spec = _resolve(files, torch.device("cpu"), job)
    dim, patch_size = architecture.feature_size(spec)
    if job.features.pooling != "tokens":
        return dim, 1
    patches = spec.processor.patches
    token_side = patches.size * patches.merge * patches.pool if patches else patch_size or _TYPICAL_PATCH
    return dim, spec.processor.geometry(*_TYPICAL_SIZE).area // token_side**2


def describe_route(files: ModelFiles) -> str:
    """Say which encoder a model gets, for `patchline info`."""
    name = model_type(files)
    return "none: there is no config.json" if name is None else find_architecture(name).route


def model_type(files: ModelFiles) -> str | None:
    """Read the `model_type` of config.json. Returns None for a folder that holds only a processor."""
    config = files.json("config.json")
    return None if config is None else str(config.get("model_type"))


def _resolve(files: ModelFiles, device: torch.device, job: Job) -> tuple[Architecture, EncoderSpec]:
    config = files.json("config.json")
    if config is None:
        raise files.missing("config.json")
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    spec = EncoderSpec(
        files=files,
        config=config,
        processor=resolve_processor(files, job.processor),
        features=job.features,
        device=device,
        dtype=getattr(torch, job.model.dtype.replace("auto", "bfloat16" if has_bfloat16 else "float32")),
        trust_remote_code=job.model.trust_remote_code,
    )
    return find_architecture(str(config.get("model_type"))), spec
