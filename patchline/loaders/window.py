"""A stretch of a video, which `clip_seconds` makes a sample of its own."""

import os
from dataclasses import dataclass

from patchline.io.files import Blob, is_remote
from patchline.loaders.sample import Sample, read_bytes


@dataclass(frozen=True, slots=True)
class Window(Blob):
    """The frames of a video that appear from `start` to before `end`, in seconds from its first frame."""

    video: bytes | str | os.PathLike[str] | Blob  # what the sample's image would be without `clip_seconds`
    start: float
    end: float

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return is_remote(self.video)

    def read(self, limit: int) -> bytes:
        """Return the bytes of the whole video."""
        return read_bytes(Sample("", self.video), limit)
