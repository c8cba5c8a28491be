"""The other side of a comparison of clips: transformers' video processor, and its model's inputs for a clip."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchline.batch import Batch
from patchline.encoders.models.qwen3_embedder import Prompt
from patchline.errors import PatchlineError
from patchline.loaders.probe.video_file import Location
from patchline.loaders.window import Window
from patchline.pipelines.tools.reference_frames import find_stretch, upright_frames
from patchline.processors.origin import Origin
from patchline.processors.video.families import IMAGE_MODEL_SAMPLING
from patchline.processors.video.load import checked_overrides, video_settings
from patchline.processors.video.plan import Clip, VideoPlan

_SAMPLING_ARGUMENTS = ("fps", "num_frames", "max_frames", "overflow_strategy")
_VIDEO_TOKEN_TYPE = 2


class OtherFramesError(PatchlineError):
    """transformers takes other frames of a video than patchline has."""


class ReferenceClips:
    """Processes a clip as transformers does. Without a video processor, `image_processor` gets the frames."""

    def __init__(self, plan: VideoPlan, image_processor: Callable[..., Any] | None) -> None:
        self._image_processor = image_processor if plan.family is None else None
        self._processor = reference_video_processor(plan.frames.origin)

    def __call__(self, location: Location, window: Window | None, ours: Clip) -> Mapping[str, Tensor]:
        """Return the processor's output, or raise OtherFramesError."""
        from transformers.video_utils import VideoMetadata

        frames, duration = find_stretch(location, window.start, window.end) if window else find_stretch(location)
        metadata = VideoMetadata(len(frames), len(frames) / duration, duration=duration)
        indices = [frames[min(index, len(frames) - 1)] for index in self._sample(metadata, ours)]
        if indices != list(ours.frames):
            raise OtherFramesError(
                f"transformers takes the frames {indices!s:.80} of {len(frames):,}, "
                f"and patchline {list(ours.frames)!s:.80} of {len(ours.window):,}"
            )
        pixels = upright_frames(location, indices)
        if self._image_processor is not None:
            return self._image_processor([*map(Image.fromarray, pixels)], return_tensors="pt")
        options = {"do_sample_frames": False, "input_data_format": "channels_last", "return_tensors": "pt"}
        return self._processor([pixels], video_metadata=[metadata], **options)

    def _sample(self, metadata: Any, ours: Clip) -> list[int]:
        if not self._processor.do_sample_frames:
            return list(range(metadata.total_num_frames))
        options = {key: getattr(self._processor, key, None) for key in _SAMPLING_ARGUMENTS}
        try:
            indices = self._processor.sample_frames(metadata, **options).tolist()
        except (ValueError, ZeroDivisionError):
            indices = []
        # transformers refuses a video that is shorter than its sampling asks. Then only the pixels can be compared.
        return indices or ours.frames_in_window


def reference_video_processor(origin: Origin) -> Any:
    """Load transformers' video processor. For a model without one, it is the class whose sampling patchline borrows."""
    import transformers

    settings, files = video_settings(origin), origin.files()
    if settings is None or settings.family is None:
        sampling = IMAGE_MODEL_SAMPLING | checked_overrides(origin.video_overrides, IMAGE_MODEL_SAMPLING)
        name = "EmbeddingGemma2" if sampling["num_frames"] is None else "Gemma4"
        return getattr(transformers, f"{name}VideoProcessor")(**sampling)
    overrides = {key: value for key, value in origin.video_overrides.items() if key != "video_processor_type"}
    changed = {key: settings.values[key] for key in checked_overrides(overrides, settings.family.defaults)}
    if changed and "min_pixels" in settings.family.defaults:
        changed |= {"size": dict(settings.values["size"]), "min_pixels": None, "max_pixels": None}
    their_class = getattr(transformers, settings.class_name or "")
    if files is None or "video_processor_type" in origin.video_overrides:
        return their_class(**{**settings.values, **changed})
    return their_class.from_pretrained(**files.origin(), **changed)


def gemma_clip_inputs(model: Any, processed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Build EmbeddingGemma 2's arguments, with each clip as `<bos>`, `<boi> soft tokens <eoi>` a frame, and `<eos>`."""
    config, text = model.config, model.config.text_config
    counts = zip(processed["num_soft_tokens_per_video"], processed["num_frames_per_video"], strict=True)
    clips = (
        [config.boi_token_id, *[config.video_token_id] * int(tokens), config.eoi_token_id] * int(frames)
        for tokens, frames in counts
    )
    rows = [torch.tensor([text.bos_token_id, *clip, text.eos_token_id]) for clip in clips]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, text.pad_token_id)
    inputs = {key: processed[key] for key in ("pixel_values_videos", "video_position_ids", "num_frames_per_video")}
    inputs |= {"input_ids": ids, "attention_mask": (ids != text.pad_token_id).long()}
    return {key: value.to(model.device) for key, value in inputs.items()}


def qwen_clip_inputs(model: Any, prompt: Prompt, processed: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """Build Qwen3-VL's arguments for one clip: each temporal patch stands in the conversation after its time."""
    config, vision, [clip] = model.config, model.config.vision_config, filter(None, batch.clips)
    count, rows, columns = processed["video_grid_thw"][0].tolist()
    padding = count * vision.temporal_patch_size - len(clip.frames)
    seconds = np.pad(clip.frames_in_window, (0, padding), "edge").reshape(count, -1) / clip.fps
    soft = [config.video_token_id] * (rows * columns // vision.spatial_merge_size**2)
    patch = [config.vision_start_token_id, *soft, config.vision_end_token_id]
    video = [id_ for times in seconds for id_ in prompt.timestamp((times[0] + times[-1]) / 2) + patch]
    ids = torch.tensor([prompt.before + video + prompt.after])
    types = (ids == config.video_token_id).int() * _VIDEO_TOKEN_TYPE
    inputs = {**processed, "input_ids": ids, "mm_token_type_ids": types}
    return {key: value.to(model.device) for key, value in inputs.items()}
