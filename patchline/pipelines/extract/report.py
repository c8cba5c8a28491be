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
    """The result of `embed` or `run`: what the run did, and what the output now holds.

    Attributes:
        output: The output's path or URL.
        embedded: The number of rows in the whole output, whichever run wrote them.
        rejects: The rejects of the whole output.
        written: The number of rows that this run added.
        finished: Whether every input has a row or a reject.
        stopped_at_limit: Whether inputs are left, and `run.limit` allows no more of them.
        failed: The units of work that kept failing on Ray, each with its cause.
        changed: The ids or shards that differ from what was stored. With `refresh`, they have been redone.
        removed: The ids or shards that the source no longer has. With `refresh`, their rows are gone.
        refreshed: Whether the run had `refresh` on.
        skipped: The number of entries in the source that are not inputs, such as text files.
        seconds: The run's time, without listing the source and loading the model.
        stage_seconds: How long the workers together spent in each stage, or waiting for it.
        shrunk_batches: Whether the GPU ran out of memory, so that batches were made smaller.
        device: Where the model ran.
        backend: What decoded the images: `dali` or `pillow`.
        media: Which files were inputs: `images`, `video` or `all`.

    Example:
        >>> report = patchline.embed("samples/", "features/")
        >>> print(f"{report.embedded} of {report.inputs}, limited by {report.limited_by}")
    """

    output: str
    embedded: int
    rejects: list[Reject]
    written: int
    finished: bool
    failed: list[str]
    changed: list[str]
    removed: list[str]
    refreshed: bool
    skipped: int
    seconds: float
    stage_seconds: dict[str, float]
    shrunk_batches: bool
    device: str
    backend: str
    media: str = "images"
    stopped_at_limit: bool = False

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
