"""How many patches each input will have, from its header, so that every rank fills the same batches."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator

from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.io.files import File, is_remote
from patchline.io.locations import content_of
from patchline.io.waiting import url_timeout
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.formats import sniff
from patchline.loaders.probe.pillow_header import open_image
from patchline.loaders.sample import Reject, Sample, images_of, read_bytes
from patchline.loaders.sources.mixture import MixedSample
from patchline.loaders.stages import Stage, StagePipeline
from patchline.processors.plan import Processor

Counted = tuple[Sample | Reject, int]
_HEAD_BYTES = 2**15
_REMOTE_READS = 32


class PatchCounts:
    """An input that will be a reject counts 0. Turning an image does not change its count."""

    def __init__(self, processor: Processor, config: LoaderConfig, *, is_live: bool) -> None:
        """A live stream may have other images under the same ids in each pass, and may pause between its entries."""
        self._processor = processor
        self._config = config
        self._is_live = is_live
        self._known: dict[str, int] = {}

    def __call__(self, items: Iterable[Sample | Reject]) -> Iterator[Counted]:
        """Each input with its count. From the first remote one on, headers are fetched many at a time."""
        items = iter(items)
        for item in items:
            if isinstance(item, Sample) and any(map(is_remote, images_of(item))) and _key(item) not in self._known:
                count = Stage(
                    "count", self._count_remote, self._config.url_concurrency or _REMOTE_READS, may_stall=True
                )
                stages = StagePipeline(itertools.chain([item], items), [count], threading.Event())
                with contextlib.closing(stages):
                    yield from stages
                return
            yield item, self._count(item)

    def _count_remote(self, item: Sample | Reject) -> list[Counted]:
        with url_timeout(self._config.url_timeout):
            return [(item, self._count(item))]

    def _count(self, item: Sample | Reject) -> int:
        if isinstance(item, Reject):
            return 0
        count = self._known.get(_key(item))
        if count is None:
            try:
                count = self._patches(item)
            except BadImageError:
                return 0  # This is not remembered: a read that failed once must not set this rank apart for ever.
            if not self._is_live:
                self._known[_key(item)] = count
        return count if count <= (self._config.max_patches or 0) else 0

    def _patches(self, sample: Sample) -> int:
        images = images_of(sample)
        sizes = (self._size(Sample(sample.id, image)) for image in images)
        views = (view for size in sizes for view in self._processor.views(*size, len(images)))
        return sum(self._processor.patch_count(view.geometry) for view in views)

    def _size(self, sample: Sample) -> tuple[int, int]:
        """The stored height and width. The start of a JPEG or PNG file usually has them."""
        blob = content_of(sample.image)
        if isinstance(blob, Pixels):
            return blob.size
        if isinstance(blob, File):
            with contextlib.suppress(Exception):  # Reading all of the file then decides.
                head = blob.head(_HEAD_BYTES)
                if sniff(head) in ("JPEG", "PNG"):
                    return open_image(head).size[::-1]
        return open_image(read_bytes(sample, self._config.max_file_bytes)).size[::-1]


def _key(sample: Sample) -> str:
    return sample.image_key if isinstance(sample, MixedSample) else sample.id
