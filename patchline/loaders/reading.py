"""The bytes of many samples at once, with what the C code finds in them. Python reads whatever that leaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from patchline.errors import BadImageError
from patchline.io.files import local_path
from patchline.loaders import native
from patchline.loaders.sample import Reject, Sample, read_bytes
from patchline.loaders.sources.tar_archive import Member


def read_many(
    reader: native.Reader, samples: Sequence[Sample | Reject], limit: int
) -> tuple[list[bytes | np.ndarray | Reject], list[native.Findings]]:
    images = [sample.image if isinstance(sample, Sample) else None for sample in samples]
    local, findings = reader.read([local_path(image) or "" for image in images], limit)
    files: list[Any] = list(local)

    ranges = {at: image.range for at, image in enumerate(images) if type(image) is Member}
    for at, file, found in zip(ranges, *reader.read_ranges(list(ranges.values()), limit), strict=True):
        files[at], findings[at] = file, found

    left = {at: _read(samples[at], limit) for at, file in enumerate(files) if file is None}
    inspected = native.inspect_jpegs([b"" if isinstance(file, Reject) else file for file in left.values()])
    not_plain = {}
    for (at, content), found in zip(left.items(), inspected, strict=True):
        files[at], findings[at] = content, found
        if not found[0] and isinstance(content, bytes) and content.startswith(b"\xff\xd8"):
            not_plain[at] = content

    for at, file, found in zip(not_plain, *reader.copy(list(not_plain.values())), strict=True):
        if found[0]:  # Only its metadata was in the way.
            files[at], findings[at] = file, found
    return files, findings


def _read(sample: Sample | Reject, limit: int) -> bytes | Reject:
    try:
        return read_bytes(sample, limit) if isinstance(sample, Sample) else sample
    except BadImageError as error:
        return Reject(sample.id, str(error))
