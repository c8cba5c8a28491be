"""The encoder of transformers' models that read only video: V-JEPA 2, VideoMAE and TimeSformer."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from patchline.batch import Batch
from patchline.configs.job import Job, Pooling
from patchline.encoders.adapter import LibraryEncoder, Outputs
from patchline.encoders.base import check_features
from patchline.encoders.clips import as_clips, in_stacks
from patchline.encoders.heads import stored_labels, warn_of_classifier
from patchline.encoders.spec import EncoderSpec
from patchline.encoders.transformers_parts import load_without
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.load import resolve_processor
from patchline.processors.plan import Grids
from patchline.processors.video.load import with_video
from patchline.processors.video.plan import VideoPlan
from patchline.processors.video.sampling import EqualSteps


class VideoModel(NamedTuple):
    """What differs between the architectures."""

    frames_key: str  # where config.json has the number of frames that the model was trained with
    default_frames: int  # transformers', for a config.json that lacks the key
    has_fixed_shape: bool = True  # whether its position embeddings fit only that number of frames, and one size
    has_class_token: bool = False


# The keys are values of `model_type` in config.json.
VIDEO_MODELS = {
    "vjepa2": VideoModel("frames_per_clip", 64, has_fixed_shape=False),
    "videomae": VideoModel("num_frames", 16),
    "timesformer": VideoModel("num_frames", 8, has_class_token=True),
}
_SAMPLING_KEYS = {"do_sample_frames", "fps", "num_frames"}


def video_model_of(files: ModelFiles) -> VideoModel | None:
    return VIDEO_MODELS.get(str((files.json("config.json") or {}).get("model_type")))


def with_clip_length(files: ModelFiles, job: Job) -> Job:
    """Have a video model take as many frames as it was trained with, unless the job or its processor chooses them."""
    row = video_model_of(files)
    if row is None:
        return job
    processor = with_video(resolve_processor(files, job.processor, job.model.trust_remote_code), "video")
    given = job.processor.get("video") or {}
    if _SAMPLING_KEYS & {*given, *job.processor} or (processor.video and processor.video.sampling != EqualSteps()):
        return job
    frames = (files.json("config.json") or {}).get(row.frames_key, row.default_frames)
    return job.model_copy(update={"processor": job.processor | {"video": {**given, "num_frames": frames}}})


class VideoAdapter(LibraryEncoder):
    """A clip's embedding is its class token, or else the mean of its tokens. An image is a clip that stands still."""

    def __init__(self, spec: EncoderSpec) -> None:
        processor = with_video(spec.processor, "video")
        super().__init__(processor, spec.features, 0)
        assert processor.video is not None
        self._plan = processor.video
        self._row = VIDEO_MODELS[spec.config["model_type"]]
        as_classifier = self.pooling == "logits"
        loaded = load_without(spec.files, ["predictor"], spec.device, spec.dtype, spec.trust_remote_code, as_classifier)
        self.model = loaded.model
        config = self.model.config
        poolings: list[Pooling] = ["model", "cls", "mean"] if self._row.has_class_token else ["model", "mean"]
        widths = dict.fromkeys(poolings, config.hidden_size)
        self.dim = check_features(spec.features, {"logits": config.num_labels} if as_classifier else widths)
        self._check_video(self._plan)
        if as_classifier:
            self.labels = stored_labels(spec.files, spec.config)
        elif loaded.left_out_a_classifier:
            warn_of_classifier(spec.files, spec.features)

    def _check_video(self, plan: VideoPlan) -> None:
        if not self._row.has_fixed_shape:
            return
        config = self.model.config
        frames, side = getattr(config, self._row.frames_key), config.image_size
        if plan.sampling != EqualSteps(frames):
            raise PatchlineError(
                f"this model reads clips of exactly {frames} frames: set processor.video.num_frames={frames}. "
                "For more frames of a video, cut it with source.clip_seconds"
            )
        size = tuple(side) if isinstance(side, list | tuple) else (side, side)
        if plan.frames.geometry(*size).canvas != size:
            raise PatchlineError(
                f"this model reads frames of exactly {side} pixels: set processor.video.crop_size to it"
            )

    def _encode(self, batch: Batch) -> Tensor:
        return self._encode_clips(as_clips(batch, self._plan), self._plan)

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor:
        return in_stacks(lambda clips: self.clip_features(clips.to_hf(self.dtype)), batch)

    def outputs(self, inputs: Mapping[str, Tensor], grids: Grids) -> Outputs:
        return {self.pooling: self.clip_features(inputs)}

    def clip_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Run the model on the video processor's tensors, and return a vector for each clip."""
        pixels = inputs[self._plan.pixels_key].to(self.device)
        if self.pooling == "logits":
            return self.model(pixels).logits
        # V-JEPA 2's `forward` would also run its predictor, which has not been loaded.
        options = {"skip_predictor": True} if hasattr(self.model, "predictor") else {}
        tokens = self.model(pixels, **options).last_hidden_state
        if not self._row.has_class_token:
            return tokens.float().mean(1)
        return tokens[:, 1:].float().mean(1) if self.pooling == "mean" else tokens[:, 0]
