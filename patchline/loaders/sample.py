"""The source protocol: a source is an iterable of `Sample`, with a `Reject` for whatever it cannot deliver."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from patchline.errors import JobError, PatchlineError
from patchline.io.files import check_length
from patchline.io.locations import content_of

_SURROGATE_OF_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True, slots=True)
class Sample:
    """One input of a source.

    Args:
        id: A text that is unique within the source.
        image: A path, a URL, encoded bytes, a binary file object, a PIL image, or a uint8 array or tensor.
            A list of those is a sample of several images, and an empty list is a sample of none.
        metadata: Columns to carry along to the batch or the output.

    Example:
        >>> samples = (patchline.Sample(row.sku, row.photo, {"price": row.price}) for row in rows)
        >>> loader = patchline.Loader(samples, processor)
    """

    id: str
    # Once a source has checked it, this is bytes, a path, a URL or a `Blob`, or a tuple of those.
    image: Any = field(repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Reject:
    """An input that gave no image. A source yields one in place of a sample that it cannot deliver.

    Args:
        id: The id that the sample would have had.
        reason: The cause, then a colon and the details.

    Example:
        >>> patchline.Reject("sku-17", "not found: the product has no photo")
    """

    id: str
    reason: str


Item = TypeVar("Item", bound=Sample | Reject)


def with_field(item: Item, name: str, value: Any) -> Item:
    """A copy with one field changed, which keeps a user's subclass whatever its constructor takes."""
    changed = copy.copy(item)
    object.__setattr__(changed, name, value)
    return changed


def images_of(item: Sample | Reject) -> tuple[Any, ...]:
    """The images of a checked sample, however many it has. A reject has none."""
    if isinstance(item, Reject):
        return ()
    return item.image if type(item.image) is tuple else (item.image,)


def read_bytes(sample: Sample, limit: int) -> bytes:
    """Read a sample's encoded image, or raise BadImageError if it is unreadable or longer than `limit`."""
    content = content_of(sample.image)
    if isinstance(content, bytes):
        check_length(len(content), limit)
        return content
    return content.read(limit)


def strict_error(reject: Reject) -> PatchlineError:
    """The error that a reject becomes in a strict job."""
    return JobError(f"{reject.id}: {reject.reason}. Without strict, it would be a reject")


def no_usable_image(subject: str, rejects: Sequence[Reject], media: str = "images") -> str:
    """The message for a source that gave no image. `subject` ends in its verb."""
    first = f": all {len(rejects)} were rejected, such as {rejects[0].id} ({rejects[0].reason})" if rejects else ""
    noun = {"images": "image", "video": "video"}.get(media, "image or video")
    return f"{subject} no usable {noun}{first}"


def as_id(name: str) -> str:
    """A file name as valid Unicode: bytes that are not UTF-8 are spelled `\\xNN`, other surrogates `\\uNNNN`."""
    if name.isascii():
        return name
    name = _SURROGATE_OF_NO_BYTE.sub(lambda found: f"\\u{ord(found[0]):04x}", name)
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
