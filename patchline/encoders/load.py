"""From a model's name and a job's settings to its encoder."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.build import build_job
from patchline.configs.job import Job, Pooling
from patchline.devices import resolve_device
from patchline.encoders import float8
from patchline.encoders.base import Encoder
from patchline.encoders.heads import names_a_classifier, warn_of_other_heads
from patchline.encoders.models.qwen3_embedder import with_embedder_defaults
from patchline.encoders.models.vit_variants import VARIANTS
from patchline.encoders.registry import find_architecture, library_adapter
from patchline.encoders.shapes import PATCH_KINDS, is_encoded_singly
from patchline.encoders.spec import Architecture, EncoderSpec
from patchline.encoders.video_adapter import with_clip_length
from patchline.io.model_files import DEFAULT_MODEL, OPEN_CLIP_CONFIG, ModelFiles
from patchline.ops._triton import is_ampere_or_later
from patchline.processors.load import resolve_processor
from patchline.processors.plan import Processor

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
    layer: int | None = None,
    normalize: bool | None = None,
    dim: int | None = None,
    trust_remote_code: bool = False,
) -> Encoder:
    """Load the encoder of a Hub model or a local folder: a packed one if there is one, or else its library's model.

    Args:
        model: A Hugging Face model id or a local folder, in the format of transformers, timm or open_clip.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes the GPU if there is one.
        dtype: What the model computes in. `auto` is bfloat16 on a GPU that has it, and otherwise float32.
            `float8` runs a packed encoder's vision tower in FP8, on GPUs from Ada on: see docs/fp8.md.
        revision: A branch, tag or commit on the Hub.
        processor: Overrides of keys in the processor's JSON, such as `{"max_soft_tokens": 70}`.
        pooling: `model` for the model's own embedding, `cls`, the `mean` of the patch tokens, all `tokens`,
            the `logits` of the checkpoint's trained classifier, or the `last` token of Qwen3-VL's language model.
        layer: A hidden state to pool in place of the output, numbered as in transformers: -1 is the last.
        normalize: Whether to L2-normalise the features. The default is on, except for `tokens` and `logits`.
        dim: A shorter width that the model is trained for.
        trust_remote_code: Whether code from the model's repository may run.

    Returns:
        A module for inference that maps images or a `Batch` to float32 features.

    Raises:
        PatchlineError: If the model cannot be found or loaded, or does not offer this pooling, layer, width or dtype.

    Example:
        >>> encoder = patchline.load_encoder("facebook/dinov2-small")
        >>> features = [encoder(batch) for batch in patchline.Loader("samples/", encoder.processor)]
    """
    settings = {
        "model": {"dtype": str(dtype).removeprefix("torch."), "trust_remote_code": trust_remote_code},
        "processor": processor or {},
        "features": {"pooling": pooling, "layer": layer, "normalize": normalize, "dim": dim},
    }
    files = ModelFiles(model, revision)
    return build_encoder(files, resolve_device(device), with_model_defaults(files, build_job(settings)))


def with_model_defaults(files: ModelFiles, job: Job, stored_pooling: str | None = None) -> Job:
    """Add the settings that a model needs, but that its processor's JSON lacks."""
    return with_clip_length(files, with_embedder_defaults(files, job, stored_pooling))


def build_encoder(files: ModelFiles, device: torch.device, job: Job) -> Encoder:
    spec = encoder_spec(files, device, job)
    architecture = _checked_architecture(spec, job)
    wants_float8 = job.model.dtype == "float8"
    if wants_float8:
        float8.check_device(device)
    with torch.autocast(device.type, enabled=False):  # The caller's would round the weights that are folded.
        encoder = architecture.build(spec)
        if wants_float8:
            float8.to_float8(encoder, files.name)
    encoder.eval()
    encoder._origin = files
    warn_of_other_heads(spec.files, spec.features)
    return encoder


def feature_shape(files: ModelFiles, job: Job) -> tuple[int, int]:
    """Return the features' width, and how many vectors a typical photo gives. Only the adapter loads weights for it."""
    spec = encoder_spec(files, torch.device("cpu"), job)
    dim, patch_size = _checked_architecture(spec, job).feature_size(spec)
    if job.features.pooling != "tokens":
        return dim, 1
    patches = spec.processor.patches if spec.processor.kind in PATCH_KINDS else None
    token_side = patches.size * patches.merge * patches.pool if patches else patch_size or _TYPICAL_PATCH
    return dim, spec.processor.area(*_TYPICAL_SIZE) // token_side**2


def _checked_architecture(spec: EncoderSpec, job: Job) -> Architecture:
    """Return the architecture that runs a job's model, or refuse a dtype that it does not have."""
    architecture = _architecture(spec.files, job.features.pooling, spec.processor)
    if job.model.dtype == "float8" and not architecture.is_packed:
        raise float8.no_float8(spec.files.name, f"runs through {architecture.route}")
    return architecture


def _architecture(files: ModelFiles, pooling: Pooling, processor: Processor | None) -> Architecture:
    """Choose a model's encoder. A vision transformer is packed only if a native plan gives it images of one size."""
    is_unfit = processor is not None and (not processor.is_native or is_encoded_singly(processor))
    if is_unfit and (model_config(files) or {}).get("model_type") in VARIANTS:
        return library_adapter(files)
    return find_architecture(files, pooling)


def describe_route(files: ModelFiles, pooling: Pooling = "model", processor: Processor | None = None) -> str:
    """Say which encoder a model gets, for `patchline info`."""
    config = model_config(files)
    if config is None:
        return "none: there is no config.json"
    route = _architecture(files, pooling, processor).route
    return f"{route}; its trained classifier runs only with pooling logits" if names_a_classifier(config) else route


def model_config(files: ModelFiles) -> dict[str, Any] | None:
    """Read the model's config. Returns None for a folder that holds only a processor."""
    return files.json(OPEN_CLIP_CONFIG if files.library == "open_clip" else "config.json")


def encoder_spec(files: ModelFiles, device: torch.device, job: Job) -> EncoderSpec:
    """Resolve a job's choices for a model, without fetching its weights."""
    config = model_config(files)
    if config is None:
        raise files.missing("config.json")
    # With float8, this is the dtype of the layers that are not in FP8.
    automatic = torch.bfloat16 if is_ampere_or_later(device) else torch.float32
    return EncoderSpec(
        files=files,
        config=config,
        processor=resolve_processor(files, job.processor, job.model.trust_remote_code),
        features=job.features,
        device=device,
        dtype=automatic if job.model.dtype in ("auto", "float8") else getattr(torch, job.model.dtype),
        trust_remote_code=job.model.trust_remote_code,
    )
