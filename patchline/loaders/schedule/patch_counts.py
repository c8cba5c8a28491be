"""How many patches each input will have, from its header, so that every rank fills the same batches."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.io.files import File, content_of, is_remote
from patchline.loaders import pillow_decode
from patchline.loaders.probe.formats import sniff
from patchline.loaders.sample import Reject, Sample, read_bytes
from patchline.processors.plan import Processor

_HEAD_BYTES = 2**15
_AT_ONCE = 64


class PatchCounts:
    """An input that will be a reject counts 0. Turning an image does not change its count."""

    def __init__(self, processor: Processor, config: LoaderConfig, *, remember: bool) -> None:
        self._processor, self._config, self._remember = processor, config, remember
        self._known: dict[str, int] = {}

    def __call__(self, items: Iterable[Sample | Reject]) -> Iterator[tuple[Sample | Reject, int]]:
        items = iter(items)
        while chunk := list(itertools.islice(items, _AT_ONCE)):
            if any(isinstance(item, Sample) and is_remote(item.image) and item.id not in self._known for item in chunk):
                with ThreadPoolExecutor(_AT_ONCE // 2, "patchline") as pool:
                    counts = list(pool.map(self._count, chunk))
            else:
                counts = list(map(self._count, chunk))
            yield from zip(chunk, counts, strict=True)

    def _count(self, item: Sample | Reject) -> int:
        if isinstance(item, Reject):
            return 0
        count = self._known.get(item.id)
        if count is None:
            try:
                count = self._processor.patch_count(self._processor.geometry(*self._size(item)))
            except BadImageError:
                return 0  # Not remembered: a read that failed once must not set this rank apart for ever.
            if self._remember:
                self._known[item.id] = count
        return count if count <= (self._config.max_patches or 0) else 0

    def _size(self, sample: Sample) -> tuple[int, int]:
        blob = content_of(sample.image)
        if isinstance(blob, File):
            with contextlib.suppress(Exception):  # Reading all of the file then decides.
                head = blob.head(_HEAD_BYTES)
                if sniff(head) in ("JPEG", "PNG"):
                    return pillow_decode.open_image(head, verify=False).size[::-1]
        return pillow_decode.open_image(read_bytes(sample, self._config.max_file_bytes), verify=False).size[::-1]
