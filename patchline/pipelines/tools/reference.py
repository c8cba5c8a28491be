"""The other side of a comparison: transformers, timm or open_clip. `verify`, tests and benchmarks all use it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from patchline.batch import Batch
from patchline.configs.job import Job
from patchline.encoders.adapter import Adapter, LibraryEncoder
from patchline.encoders.base import Encoder, PatchTokens
from patchline.encoders.load import encoder_spec
from patchline.encoders.models.embedding_gemma import EmbeddingGemma2
from patchline.encoders.models.qwen3_embedder import Prompt
from patchline.encoders.models.qwen3_vl import Qwen3VlEmbedding
from patchline.encoders.registry import library_adapter
from patchline.encoders.timm_adapter import library_of
from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles
from patchline.loaders.decode.cpu.pillow import to_rgb
from patchline.loaders.probe.pillow_header import is_deep_grey, open_image
from patchline.ops import InputNorm
from patchline.pipelines.tools.reference_video import gemma_clip_inputs, qwen_clip_inputs
from patchline.processors.fallback import as_inputs, mapped
from patchline.processors.families.tiles import PAN_AND_SCAN
from patchline.processors.kinds import KINDS
from patchline.processors.read import merged_settings, read_origin
from patchline.processors.timm_transforms import transform_settings
from patchline.processors.transformers_classes import image_processor_of

_PIXEL_KEYS = ("pixel_values", "image_pixel_values", "pixel_values_videos")


def reference_image(data: bytes) -> Image.Image:
    """Decode as transformers' `load_image` does, except that 16-bit grey is scaled and not clipped."""
    from transformers.image_utils import load_image

    file = open_image(data)
    return load_image(to_rgb(file) if is_deep_grey(file) else file)


def reference_processor(files: ModelFiles, overrides: Mapping[str, Any], trust_remote_code: bool = False) -> Any:
    """Load transformers' processor. If AutoImageProcessor cannot read the JSON, build the class from our settings."""
    if files.library != "transformers":
        return _transform_as_processor(files, overrides)
    import transformers

    settings = merged_settings(read_origin(files, overrides))
    changed = {key: settings.values[key] for key in overrides}
    if overrides and settings.family and "min_pixels" in settings.family.defaults:
        size = dict(settings.values["size"])
        changed |= {"size": size, "min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    if settings.family and settings.family.kind == "pan_and_scan":
        changed |= {key: settings.values[key] for key in PAN_AND_SCAN}
    try:
        try:
            return transformers.AutoImageProcessor.from_pretrained(
                **files.origin(), trust_remote_code=trust_remote_code, **changed
            )
        except (OSError, ValueError):
            if settings.family is None:
                raise
            return getattr(transformers, f"{settings.family.name}ImageProcessor")(**{**settings.values, **changed})
    except ImportError as error:
        raise PatchlineError(f"transformers' processor needs torchvision ({first_line(error)}): install it") from error


def _transform_as_processor(files: ModelFiles, overrides: Mapping[str, Any]) -> Callable[..., dict[str, Tensor]]:
    """Build timm's or open_clip's evaluation transform, to be called as transformers' processors are."""
    values = dict(transform_settings(read_origin(files, overrides)).values)
    with library_of(files) as library:
        if files.library == "timm":
            transform = library.data.create_transform(**values)
        else:
            transform = library.image_transform(values.pop("size"), is_train=False, **values)

    def process(images: Image.Image | list[Image.Image], return_tensors: str = "pt") -> dict[str, Tensor]:
        listed = images if isinstance(images, list) else [images]
        return {"pixel_values": torch.stack([transform(image) for image in listed])}

    return process


def pixel_error(batch: Batch, theirs: Mapping[str, Tensor]) -> tuple[float, float]:
    """Return the mean and largest pixel difference, in 8-bit levels; infinite if a key, shape or grid differs."""
    if batch.processor.kind == "transformers":
        return _fallback_error(batch, theirs)
    ours = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in batch.to_hf().items()}
    if ours.keys() != theirs.keys() or not all(_agrees(key, value, theirs[key]) for key, value in ours.items()):
        return float("inf"), float("inf")
    video = batch.processor.video if any(batch.clips) else None
    plan = video.frames if video else batch.processor
    assert plan.kind != "transformers"
    to_levels = InputNorm([1 / weight for weight in plan.affine.weight], [0, 0, 0], KINDS[plan.kind].layout)
    key = next(key for key in _PIXEL_KEYS if key in ours)
    difference = ours[key] - theirs[key]
    errors = to_levels(difference.flatten(0, 1) if video and difference.ndim == 5 else difference).abs()
    unpadded = batch.pixels.numel() * (plan.patches.frames if plan.patches else 1)
    if video and video.family and plan.kind == "qwen":  # The frames of a temporal patch are no copies of one.
        unpadded = errors.numel()
    return float(errors.sum(dtype=torch.float64)) / unpadded, float(errors.max())


def _fallback_error(batch: Batch, theirs: Mapping[str, Any]) -> tuple[float, float]:
    """Compare the outputs of a class that is not native. Each float tensor counts as pixels."""
    tensors: tuple[list[Tensor], list[Tensor]] = [], []
    ours_without, theirs_without = (
        mapped(found.append, dict(sorted(inputs.items())))
        for found, inputs in zip(tensors, (batch.to_hf(), as_inputs(theirs)), strict=True)
    )
    pairs = [(one.cpu(), other) for one, other in zip(*tensors, strict=False)]
    if ours_without != theirs_without or not all(
        _agrees("pixel_values" if one.is_floating_point() else "", one, other) for one, other in pairs
    ):
        return float("inf"), float("inf")
    settings = vars(image_processor_of(batch.processor.origin))
    level = settings.get("rescale_factor") or 1 / 255 if settings.get("do_rescale", True) else 1
    if settings.get("do_normalize"):
        level /= float(torch.tensor(settings.get("image_std") or 1).max())
    errors = [(one - other).abs() / level for one, other in pairs if one.is_floating_point() and one.numel()]
    return max((float(x.mean()) for x in errors), default=0.0), max((float(x.max()) for x in errors), default=0.0)


def _agrees(key: str, ours: Any, theirs: Any) -> bool:
    """Whether two values of a processor's output are equal. Pixels need only have the same shape and dtype."""
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return type(ours) is type(theirs) and ours == theirs
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and (key in _PIXEL_KEYS or torch.equal(ours, theirs))


def reference_model(files: ModelFiles, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Load transformers' EmbeddingGemma 2, without its audio tower."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(**files.origin(), dtype=dtype, attn_implementation="sdpa", audio_config=None)
    return model.to(device).eval()


def reference_inputs(model: Any, processed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Build EmbeddingGemma 2's arguments, with each image as `<bos> <boi> soft tokens <eoi> <eos>`."""
    config, text = model.config, model.config.text_config
    rows = [
        [
            text.bos_token_id,
            config.boi_token_id,
            *[config.image_token_id] * count,
            config.eoi_token_id,
            text.eos_token_id,
        ]
        for count in processed["num_soft_tokens_per_image"].tolist()
    ]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, text.pad_token_id)
    inputs = {key: processed[key] for key in ("pixel_values", "image_position_ids")}
    inputs |= {"input_ids": ids, "attention_mask": (ids != text.pad_token_id).long()}
    return {key: value.to(model.device) for key, value in inputs.items()}


@torch.no_grad()
def reference_features(model: Any, inputs: Mapping[str, Tensor], dim: int | None = None) -> Tensor:
    """Average each sequence, cut it to `dim` and normalise it, as sentence-transformers does."""
    tokens = model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]
    return F.normalize(tokens.sum(1)[:, :dim], dim=1)


def last_token_inputs(model: Any, prompt: Prompt, processed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Build Qwen3-VL's arguments, with each image in the embedder's conversation. The images must be of one size."""
    config, images = model.config, len(processed["image_grid_thw"])
    count = len(processed["pixel_values"]) // images // config.vision_config.spatial_merge_size**2
    image = [config.vision_start_token_id, *[config.image_token_id] * count, config.vision_end_token_id]
    ids = torch.tensor([prompt.before + image + prompt.after] * images)
    inputs = {**processed, "input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int()}
    return {key: value.to(model.device) for key, value in inputs.items()}


@torch.no_grad()
def last_token_features(model: Any, inputs: Mapping[str, Tensor], dim: int | None = None) -> Tensor:
    return model(**inputs, use_cache=False).last_hidden_state[:, -1, :dim]


def reference_encoder(files: ModelFiles, job: Job, ours: Encoder) -> Callable[[Mapping[str, Tensor], Batch], Tensor]:
    """Return a function from the reference processor's output to one image's or clip's features, in float32."""
    if isinstance(ours, EmbeddingGemma2):
        model = reference_model(files, ours.device)

        def through_gemma(processed: Mapping[str, Tensor], batch: Batch) -> Tensor:
            inputs = gemma_clip_inputs(model, processed) if any(batch.clips) else reference_inputs(model, processed)
            return reference_features(model, inputs, ours.dim)

        return through_gemma
    if isinstance(ours, Qwen3VlEmbedding):
        from transformers import AutoModel

        qwen = AutoModel.from_pretrained(**files.origin(), dtype=torch.float32).to(ours.device).eval()

        def through_qwen(processed: Mapping[str, Tensor], batch: Batch) -> Tensor:
            if any(batch.clips):
                return last_token_features(qwen, qwen_clip_inputs(qwen, ours.prompt, processed, batch), ours.dim)
            return last_token_features(qwen, last_token_inputs(qwen, ours.prompt, processed), ours.dim)

        return through_qwen
    spec = dataclasses.replace(encoder_spec(files, ours.device, job), dtype=torch.float32)
    adapter = cast(LibraryEncoder, library_adapter(files).build(spec))

    def encode(processed: Mapping[str, Tensor], batch: Batch) -> Tensor:
        plan = batch.processor.video
        if any(batch.clips) and plan and isinstance(adapter, Adapter) and adapter.reads_clips(plan):
            return adapter.clip_features(processed)
        result = adapter.outputs(processed, batch.grids)[ours.pooling]
        # This is the mean over an image's tokens, or over a clip's frames, which all have one size.
        return (result.values if isinstance(result, PatchTokens) else result).mean(0, keepdim=True)

    return encode
