"""What a run did, and which stage limited its speed."""

from dataclasses import dataclass

from patchline.drivers import torch_problem
from patchline.loaders.sample import Reject

_ADVICE = {
    "reading": "put the files on a local disk, pack them into tar shards, or for URLs raise loader.url_concurrency",
    "decoding": "give it more cores (loader.threads), or store the images as JPEGs no larger than they need to be",
    "encoder": "use more GPUs (run.ray=local), fewer tokens or a smaller model",
    "writing": "write to a faster disk, or store less (features.dtype=float16, features.dim)",
}
_ADVICE_FOR_VIDEO = "give it more cores (loader.threads), or take fewer frames (processor.video.fps or num_frames)"


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `embed` or `run`. `embedded` and `rejects` cover the whole output, whichever run wrote them.

    Example:
        >>> report = patchline.embed("samples/", "features/")
        >>> print(f"{report.embedded} of {report.inputs}, limited by {report.limited_by}")
    """

    output: str
    embedded: int
    rejects: list[Reject]
    written: int  # rows that this run added
    finished: bool  # every input has a row or a reject
    failed: list[str]  # units that kept failing on Ray, each with its cause
    changed: list[str]  # ids or shards that differ from what was stored. With refresh, they have been redone.
    removed: list[str]  # ids or shards that the source no longer has. With refresh, their rows are gone.
    refreshed: bool
    skipped: int  # entries of the source that are not images
    seconds: float  # from planning to the last write; listing the source and loading the model are not in it
    stage_seconds: dict[str, float]  # how long the workers together spent in, or waiting for, each stage
    shrunk_batches: bool  # the GPU ran out of memory
    device: str
    backend: str
    media: str = "images"  # the job's `source.media`

    @property
    def inputs(self) -> int:
        """The number of inputs that have a row or a reject."""
        return self.embedded + len(self.rejects)

    @property
    def limited_by(self) -> str | None:
        """The slowest stage: `reading`, `decoding`, `encoder` or `writing`. It is None if the run wrote nothing."""
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__) if self.written else None

    @property
    def advice(self) -> str | None:
        """What would speed up the slowest stage."""
        if self.limited_by == "encoder" and self.device == "cpu":
            return torch_problem() or "use a GPU, fewer tokens or a smaller model"
        if self.limited_by == "decoding" and self.media == "video":
            return _ADVICE_FOR_VIDEO
        return _ADVICE.get(self.limited_by or "")
