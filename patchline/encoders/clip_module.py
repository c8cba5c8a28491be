"""A module of the user's own that reads whole clips."""

from torch import Tensor, nn

from patchline.batch import Batch
from patchline.encoders.clips import as_clips, in_stacks
from patchline.encoders.custom import ModuleEncoder, argument_names
from patchline.processors.plan import Processor
from patchline.processors.video.plan import VideoPlan

_ONLY_FOR_VIDEO = ("VJEPA2", "VideoMAE", "Timesformer")


class ClipModuleEncoder(ModuleEncoder):
    """Runs a module that maps a video processor's tensors to `[clips, dim]`. An image is a clip that stands still."""

    def _check_video(self, plan: VideoPlan) -> None:
        """The module gets frames as their own plan normalises them, so every plan suits it."""

    def _encode(self, batch: Batch) -> Tensor:
        plan = self.processor.video
        assert plan is not None
        return self._encode_clips(as_clips(batch, plan), plan)

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor:
        return in_stacks(super()._encode, batch)


def encoder_class_for(module: nn.Module, processor: Processor) -> type[ModuleEncoder]:
    """A module reads clips if its processor is a video model's, or if its `forward` takes `pixel_values_videos`."""
    family = processor.video and processor.video.family
    reads_clips = family in _ONLY_FOR_VIDEO or (family and "pixel_values_videos" in argument_names(module))
    return ClipModuleEncoder if reads_clips else ModuleEncoder
