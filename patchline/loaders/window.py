"""A stretch of a video, which `clip_seconds` makes a sample of its own."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from patchline.io.files import Blob, is_remote
from patchline.loaders.sample import Reject, Sample, images_of, read_bytes

_TIMES = re.compile(r"#t=([0-9]+(?:\.[0-9]+)?),([0-9]+(?:\.[0-9]+)?)\Z")


@dataclass(frozen=True, slots=True)
class Window(Blob):
    """The frames of a video that appear from `start` to before `end`, in seconds from its first frame."""

    video: bytes | str | os.PathLike[str] | Blob  # what the sample's image would be without `clip_seconds`
    start: float
    end: float
    # The windows of one video share this. What is remembered under it does not keep the video's bytes or shard alive.
    key: object = field(default_factory=object, compare=False, repr=False)

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return is_remote(self.video)

    def read(self, limit: int) -> bytes:
        """Return the bytes of the whole video."""
        return read_bytes(Sample("", self.video), limit)


def window_id(video_id: str, start: float, end: float) -> str:
    """A window's id, such as `a.mp4#t=10,12.5`. Its ending is a media fragment, which browsers understand."""
    first, last = (f"{seconds:.3f}".rstrip("0").rstrip(".") for seconds in (start, end))
    return f"{video_id}#t={first},{last}"


def video_id_of(id_: str) -> str:
    """The id of the video that a window's id names. Any other id stays as it is."""
    return _TIMES.sub("", id_)


def window_of(video: Sample, id_: str) -> Sample:
    """The window of a video that `id_` names, or the video itself if that is no window's id."""
    times = _TIMES.search(id_) if id_ != video.id else None
    return Sample(id_, Window(video.image, *map(float, times.groups())), video.metadata) if times else video


def files_of(item: Sample | Reject) -> list[Any]:
    """What holds the bytes or pixels of a sample: each of its images, or the video that it is a window of."""
    return [image.video if isinstance(image, Window) else image for image in images_of(item)]
