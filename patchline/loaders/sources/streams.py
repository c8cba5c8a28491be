"""The entries that a user passes in a list or yields from an iterable."""

import itertools
import math
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from patchline.errors import BadImageError, PatchlineError
from patchline.io.files import Blob
from patchline.io.locations import within
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.video_formats import is_video
from patchline.loaders.sample import Reject, Sample, as_id, images_of, with_field
from patchline.loaders.sources.base import Source
from patchline.loaders.sources.in_memory import from_memory, is_in_memory
from patchline.loaders.sources.snapshot import snapshot_sample
from patchline.loaders.window import files_of
from patchline.text import is_url

ImageInput = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | torch.Tensor
Entry = ImageInput | Sample | Reject

_HEAD_ENTRIES, _HEAD_PIXELS = 256, 2**26
_IMAGE_KINDS = "a path, encoded bytes, a URL, a file object, a PIL image, an array or a tensor"


class UserStream(Source):
    """A user's iterable, whose entries are known only as they pass, and perhaps pass only once."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        super().__init__(type(entries).__name__, len(entries) if isinstance(entries, Sized) else None)
        self._entries = entries
        self._has_started = False
        self.head: list[Sample | Reject] = []  # the first entries, kept to stand in for later rejects

    def is_empty(self) -> bool:
        """Look for a first entry, without using it up."""
        first = list(itertools.islice(self._entries, 1))
        if isinstance(self._entries, Iterator):
            self._entries = itertools.chain(first, self._entries)
        return not first

    def __iter__(self) -> Iterator[Sample | Reject]:
        if self._has_started and isinstance(self._entries, Iterator):
            raise PatchlineError(
                f"the source is a {self.name}, which gives its entries only once: "
                "for several passes, give a list, or an object whose __iter__ starts afresh"
            )
        self._has_started = True
        head: list[Sample | Reject] = []
        self.head = head
        for index, entry in enumerate(self._entries):
            item = as_item(entry, index, copy=True)
            if isinstance(entry, Sample) and isinstance(item, Sample):
                item = snapshot_sample(item)
            add_to_head(head, item)
            yield item


def add_to_head(head: list[Sample | Reject], item: Sample | Reject) -> None:
    """Keep an item if it is among a stream's first. Fewer are kept of large decoded images or videos in memory."""
    if len(head) < _HEAD_ENTRIES:
        pixels = sum(math.prod(image.size) for image in images_of(item) if isinstance(image, Pixels))
        video_bytes = sum(len(file) for file in files_of(item) if isinstance(file, bytes) and is_video(file))
        if len(head) * (pixels + video_bytes) <= _HEAD_PIXELS:
            head.append(item)


def as_item(entry: Any, index: int, root: str | None = None, *, copy: bool = False) -> Sample | Reject:
    """Check an entry, and make a sample of a path or an image. With `copy`, its owner may then overwrite its pixels."""
    if isinstance(entry, str | os.PathLike):
        return Sample(path_as_id(os.fspath(entry)), within(root, os.path.expanduser(entry)))
    if isinstance(entry, Reject) and isinstance(entry.id, str):
        return entry
    if not isinstance(entry, Sample) and is_in_memory(entry):
        entry = Sample(str(index), entry)
    if not (isinstance(entry, Sample) and isinstance(entry.id, str)):
        raise PatchlineError(
            f"entry {index} of the source is {entry!r:.80}, but must be {_IMAGE_KINDS}, "
            "or a patchline.Sample with a text id and one of those as its image"
        )
    if type(entry.metadata) is not dict and not isinstance(entry.metadata, Mapping):
        entry = with_field(entry, "metadata", _metadata_as_dict(entry, index))
    if isinstance(entry.image, list | tuple):
        return _with_checked_images(entry, index, copy)
    return _with_checked_image(entry, index, copy)


def _with_checked_images(sample: Sample, index: int, copy: bool) -> Sample | Reject:
    """Check a sample of several images or of none. One bad image rejects it."""
    images = []
    for place, image in enumerate(sample.image):
        checked = _with_checked_image(Sample(sample.id, image), index, copy)
        if isinstance(checked, Reject):
            return Reject(sample.id, f"{checked.reason} (image {place + 1} of {len(sample.image)})")
        images.append(checked.image)
    return with_field(sample, "image", tuple(images))


def _with_checked_image(entry: Sample, index: int, copy: bool) -> Sample | Reject:
    if isinstance(entry.image, bytes | str | os.PathLike | Blob):
        return entry
    if not is_in_memory(entry.image):
        raise PatchlineError(
            f"entry {index} of the source, {entry.id!r:.80}, has a {type(entry.image).__name__} as its image, "
            f"but that must be {_IMAGE_KINDS}"
        )
    try:
        return with_field(entry, "image", from_memory(entry.image, copy=copy))
    except BadImageError as error:
        return Reject(entry.id, str(error))


def _metadata_as_dict(sample: Sample, index: int) -> dict[str, Any]:
    """Convert metadata that is no mapping, such as None, pairs or a data frame's row."""
    try:
        return {} if sample.metadata is None else dict(sample.metadata)
    except (TypeError, ValueError) as error:
        raise PatchlineError(
            f"entry {index} of the source, {sample.id!r:.80}, has {sample.metadata!r:.80} as its metadata: "
            "give a dict of columns, such as {'label': 3}"
        ) from error


def with_storable_id(item: Sample | Reject) -> Sample | Reject:
    """Escape the surrogates in an id, which Parquet cannot store."""
    return item if item.id.isascii() else with_field(item, "id", as_id(item.id))


def path_as_id(path: str) -> str:
    """Normalise a typed path to the one spelling that ids use."""
    return as_id(path.rstrip("/") if is_url(path) else posixpath.normpath(path.replace(os.sep, "/")))
