"""Which files and columns are inputs under each value of `source.media`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from patchline.configs.job import Media, SourceConfig
from patchline.loaders.probe import formats
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS, VIDEO_EXTENSIONS, VIDEO_HEAD_BYTES, is_video

IMAGE_COLUMNS = ("image", "img")

_IMAGE_PATH_COLUMNS = ("path", "imagepath", "filepath", "filename", "file", "image", "imageurl", "url")
_VIDEO_PATH_COLUMNS = ("videopath", "video", "videourl")
# These are also the extensions of TypeScript, so only its bytes make such a file a video.
_VIDEO_EXTENSIONS = VIDEO_EXTENSIONS - {"ts", "mts"}


@dataclass(frozen=True)
class Kinds:
    """The kinds of file that a source takes, and the usual names of the columns that hold them."""

    noun: str
    takes_images: bool
    takes_videos: bool
    extensions: frozenset[str]
    shard_extensions: frozenset[str]  # those that make a member of a tar shard an input
    head_bytes: int  # how much of a file `sniff` needs
    columns: tuple[str, ...]
    path_columns: tuple[str, ...]

    def has_extension(self, name: str) -> bool:
        return formats.has_image_extension(name, self.extensions)

    def is_named(self, path: str) -> bool:
        """Whether a name alone makes a file an input."""
        return formats.is_named_as_image(path, self.extensions)

    def may_be_input(self, path: str) -> bool:
        """Whether a file that `is_named` does not take is worth a look inside. Among videos, an image's name is not."""
        return self.takes_images or not formats.is_named_as_image(path)

    def sniff(self, head: bytes) -> str | None:
        """The format of a file that starts with these bytes, if that makes it an input."""
        if self.takes_videos and is_video(head):
            return "video"
        return formats.sniff(head) if self.takes_images else None


_IMAGES = Kinds(
    noun="images",
    takes_images=True,
    takes_videos=False,
    extensions=formats.SHARD_EXTENSIONS | formats.LOOSE_EXTENSIONS,
    shard_extensions=formats.SHARD_EXTENSIONS,
    head_bytes=formats.HEAD_BYTES,
    columns=IMAGE_COLUMNS,
    path_columns=_IMAGE_PATH_COLUMNS,
)
_VIDEOS = Kinds(
    noun="videos",
    takes_images=False,
    takes_videos=True,
    extensions=_VIDEO_EXTENSIONS,
    shard_extensions=_VIDEO_EXTENSIONS,
    head_bytes=VIDEO_HEAD_BYTES,
    columns=("video", "clip", "mp4"),
    path_columns=(*_VIDEO_PATH_COLUMNS, "path", "filepath", "filename", "file", "url"),
)
_BOTH = Kinds(
    noun="images or videos",
    takes_images=True,
    takes_videos=True,
    extensions=_IMAGES.extensions | _VIDEO_EXTENSIONS,
    shard_extensions=_IMAGES.shard_extensions | _VIDEO_EXTENSIONS,
    head_bytes=VIDEO_HEAD_BYTES,
    columns=(*_VIDEOS.columns, *IMAGE_COLUMNS),
    path_columns=(*_VIDEO_PATH_COLUMNS, *_IMAGE_PATH_COLUMNS),
)
KINDS: dict[Media, Kinds] = {"images": _IMAGES, "video": _VIDEOS, "all": _BOTH}


def joined_media(media: Iterable[Media]) -> Media:
    """What several sources take together."""
    different = set(media)
    return different.pop() if len(different) == 1 else "all"


def warn_of_videos(options: SourceConfig) -> None:
    """Say that videos are passed over, unless the user has chosen that. The text names no file, so it shows once."""
    if "media" not in options.model_fields_set:
        warnings.warn(
            f"the source holds videos, which are passed over. {HOW_TO_INCLUDE_VIDEOS}. "
            "To leave them out without this warning, set it to images",
            stacklevel=1,
        )
