"""Whether a sample is a video, and where the decoder can open it. Every stage and tool asks here, so they agree."""

import contextlib
import os
import sys
import tempfile
import weakref
from collections.abc import Generator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from patchline.configs.job import Media
from patchline.errors import BadImageError, JobError, first_line
from patchline.io.files import File, check_length, local_path, unreadable
from patchline.io.locations import content_of
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.video_file import Location
from patchline.loaders.sample import Sample, read_bytes
from patchline.loaders.sources.media import KINDS
from patchline.loaders.sources.members import Member, MemoryRange, head_of
from patchline.loaders.sources.tar_archive import discard
from patchline.loaders.window import Window
from patchline.text import is_url, split_query

# A shorter download stays in memory, since a chunk of many small files could use up the file handles.
_PIECE_BYTES = 2**23


@dataclass(eq=False)
class StoredVideo:
    """A video on this machine. If it is a temporary copy, `location` holds only while this object is kept."""

    location: Location
    size: int = 0  # the bytes that it takes in memory or in a temporary file

    def __len__(self) -> int:
        return self.size


def may_be_video(sample: Sample, media: Media) -> bool:
    """Whether a sample can be a video, as far as that is known without reading. Under `all`, `x.jpg` cannot."""
    if media == "images" or isinstance(sample.image, tuple | Pixels) or sample.image == b"":
        return False
    return media == "video" or not KINDS["images"].has_extension(_file_name(sample))


def is_video(sample: Sample, media: Media) -> bool:
    """Under `all`, a file's first bytes decide, or its name if they are of no known format. Raises BadImageError."""
    if not may_be_video(sample, media):
        return False
    if media == "video" or isinstance(sample.image, Window):
        return True
    found = KINDS["all"].sniff(head_of(sample.image, KINDS["all"].head_bytes))
    return KINDS["video"].has_extension(_file_name(sample)) if found is None else found == "video"


def _file_name(sample: Sample) -> str:
    """The name of a sample's file. A member's is in its id, and bytes in memory have none."""
    image = sample.image
    if isinstance(image, File | str | os.PathLike):
        name = image.location if isinstance(image, File) else os.fspath(image)
        return split_query(name)[0] if is_url(name) else name
    return sample.id if isinstance(image, Member) and not isinstance(image, MemoryRange) else ""


def fetch_video(image: Any, limit: int) -> StoredVideo:
    """Make a sample's video ready for the decoder, which reads it in place if it lies on a local disk.

    A remote video is downloaded and not read in ranges, because its index takes every packet anyway.

    Raises:
        BadImageError: If it must be read or downloaded, and is unreadable or longer than `limit`.
    """
    content = content_of(image.video if isinstance(image, Window) else image)
    if not isinstance(content, bytes) and (place := local_path(content) or content.place()) is not None:
        return StoredVideo(place)
    if isinstance(content, File):
        return _download(content, limit)
    data = read_bytes(Sample("", content), limit)
    return StoredVideo(data, len(data))


def _download(file: File, limit: int) -> StoredVideo:
    with contextlib.closing(_pieces_of(file, limit)) as pieces:
        piece = next(pieces, b"")
        if len(piece) < _PIECE_BYTES:
            return StoredVideo(piece, len(piece))
        try:
            video, copy = _temporary_copy()
            while piece:
                video.size += copy.write(piece)
                copy.flush()
                piece = next(pieces, b"")
        except OSError as error:
            raise JobError(
                f"a video cannot be downloaded to a temporary file ({first_line(error)}): "
                "set TMPDIR to a writable folder with more room, or lower url_concurrency, and run again"
            ) from error
    return video


def _temporary_copy() -> tuple[StoredVideo, Any]:
    """An empty file that worker processes can open. On Linux it has no name, so a killed job leaves nothing behind."""
    is_linux = sys.platform == "linux"
    copy = tempfile.TemporaryFile() if is_linux else tempfile.NamedTemporaryFile()  # noqa: SIM115
    video = StoredVideo(f"/proc/{os.getpid()}/fd/{copy.fileno()}" if is_linux else copy.name)
    weakref.finalize(video, discard, copy)
    return video, copy


def _pieces_of(file: File, limit: int) -> Generator[bytes, None, None]:
    """Yield a file in pieces, of which only the last is short. Any failure of the file is a BadImageError."""
    length = 0
    try:
        with file.stream() as stream:
            while piece := stream.read(_PIECE_BYTES):
                raise_if_stopped()
                length += len(piece)
                # Asking for the size costs a request, so only a long file is refused by it.
                stated = file.anew().size() if length == _PIECE_BYTES else None
                check_length(max(length, stated or 0), limit)
                yield piece
    except (BadImageError, CancelledError):
        raise
    except Exception as error:
        raise BadImageError(unreadable(error)) from error
