"""What a model's full processor needs to expand video tokens and timestamps for clips that are already processed."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from patchline.errors import PatchlineError
from patchline.processors.plan import Samples
from patchline.processors.video.plan import Clip


class ClipSamples(Samples, Protocol):
    """The fields of a `Batch` that has clips and no still images."""

    clips: list[Clip | None]


class Videos(NamedTuple):
    """A batch's clips, and the tensors that the video processor would make of them."""

    batch: ClipSamples
    inputs: dict[str, Any]

    def check_prompts(self, prompts: list[str], token: Any) -> None:
        """Raise unless each prompt has a video token for each of its sample's clips."""
        for id_, prompt, count in zip(self.batch.ids, prompts, self.batch.image_counts, strict=True):
            if (tokens := prompt.count(str(token))) != count:
                raise PatchlineError(
                    f"sample {id_} has {count} video(s), but its prompt has {tokens} {token} token(s): "
                    "give the prompt one for each video"
                )

    def blanks(self) -> list[np.ndarray]:
        """Return an array with each clip's shape, which takes no memory."""
        shapes = zip(self.batch.grid_counts, self.batch.sizes, strict=True)
        return [np.broadcast_to(np.uint8(0), (count, height, width, 3)) for count, (width, height) in shapes]

    def answer(self, inputs: dict[str, Any], /, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Answer the full processor's call of its video processor, with the `inputs` that are that one's."""
        from transformers.video_utils import VideoMetadata

        metadata = [
            VideoMetadata(len(clip.window), clip.fps, *size, clip.duration, frames_indices=clip.frames_in_window)
            for clip, size in zip(filter(None, self.batch.clips), self.batch.sizes, strict=True)
        ]
        own = {key: inputs[key] for key in self.inputs}
        return own | {"video_metadata": metadata} if options.get("return_metadata") else own
