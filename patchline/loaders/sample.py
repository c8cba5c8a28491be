"""The source protocol: a source is an iterable of `Sample`, with a `Reject` for whatever it cannot deliver."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchline.errors import JobError, PatchlineError
from patchline.io.files import Blob, check_length, content_of


@dataclass(frozen=True, slots=True)
class Sample:
    """One input: a unique id, an encoded image (its bytes, its path or its URL), and columns to carry along."""

    id: str
    image: bytes | str | os.PathLike[str] | Blob = field(repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Reject:
    """An input that gave no image, and why."""

    id: str
    reason: str


def read_bytes(sample: Sample, limit: int) -> bytes:
    content = content_of(sample.image)
    if isinstance(content, bytes):
        check_length(len(content), limit)
        return content
    return content.read(limit)


def strict_error(reject: Reject) -> PatchlineError:
    return JobError(f"{reject.id}: {reject.reason}. Without strict, it would be a reject")


def no_usable_image(subject: str, rejects: Sequence[Reject]) -> str:
    first = f": all {len(rejects)} were rejected, such as {rejects[0].id} ({rejects[0].reason})" if rejects else ""
    return f"{subject} no usable image{first}"


def as_id(name: str) -> str:
    """A file name as valid Unicode: bytes that are not UTF-8 are spelled `\\xNN`."""
    return name if name.isascii() else name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
