"""How many patches each input will have, from its header, so that every rank fills the same batches."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator

from PIL import Image

from patchline.configs.job import LoaderConfig, Media
from patchline.errors import BadImageError
from patchline.io.files import File, is_remote
from patchline.io.locations import content_of
from patchline.io.waiting import url_timeout
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.formats import sniff
from patchline.loaders.probe.pillow_header import open_image, orientation_of
from patchline.loaders.sample import Reject, Sample, images_of, read_bytes
from patchline.loaders.schedule.clip_counts import ClipCounts
from patchline.loaders.sources.mixture import MixedSample
from patchline.loaders.stages import Stage, StagePipeline
from patchline.ops._views import TRANSPOSED
from patchline.processors.plan import Processor

Counted = tuple[Sample | Reject, int]
_HEAD_BYTES = 2**15
_REMOTE_READS = 32


class PatchCounts:
    """Counts the patches of each input for a token budget. An input that will be a reject counts 0."""

    def __init__(self, processor: Processor, config: LoaderConfig, media: Media, *, is_live: bool) -> None:
        """Counts are remembered by id, unless `is_live`: a live stream may reuse its ids for other images."""
        self._processor = processor
        self._config = config
        self._media = media
        # A clip's random window changes with each epoch.
        self._remembers = not (is_live or config.augment.window_seconds)
        self._known: dict[str, int] = {}

    def __call__(self, items: Iterable[Sample | Reject], epoch: int) -> Iterator[Counted]:
        """Each input with its count. Among videos, and from the first remote input on, many are counted at a time."""
        plan = None if self._media == "images" else self._processor.video
        clips = None if plan is None else ClipCounts(plan, self._config, self._media, epoch)
        items = iter(items)
        for item in items:
            takes_long = clips is not None or any(map(is_remote, images_of(item)))
            if isinstance(item, Sample) and takes_long and _key(item) not in self._known:
                work = functools.partial(self._count_in_thread, clips)
                count = Stage("count", work, self._config.url_concurrency or _REMOTE_READS, may_stall=True)
                stages = StagePipeline(itertools.chain([item], items), [count], threading.Event())
                with contextlib.closing(stages):
                    yield from stages
                return
            yield item, self._count(item, clips)

    def _count_in_thread(self, clips: ClipCounts | None, item: Sample | Reject) -> list[Counted]:
        with url_timeout(self._config.url_timeout):
            return [(item, self._count(item, clips))]

    def _count(self, item: Sample | Reject, clips: ClipCounts | None) -> int:
        if isinstance(item, Reject):
            return 0
        count = self._known.get(_key(item))
        if count is None:
            try:
                count = (clips and clips(item)) or self._patches(item)
            except BadImageError:
                return 0  # This is not remembered: a read that failed once must not set this rank apart for ever.
            if self._remembers:
                self._known[_key(item)] = count
        return count if count <= (self._config.max_patches or 0) else 0

    def _patches(self, sample: Sample) -> int:
        images = images_of(sample)
        sizes = (self._upright_size(Sample(sample.id, image)) for image in images)
        views = (view for size in sizes for view in self._processor.views(*size, len(images)))
        return sum(self._processor.patch_count(view.geometry) for view in views)

    def _upright_size(self, sample: Sample) -> tuple[int, int]:
        """An image's height and width after its EXIF turn, which can change the number of its tiles."""
        blob = content_of(sample.image)
        if isinstance(blob, Pixels):
            size, orientation = blob.size, blob.orientation
        else:
            file = self._open_header(sample)
            size, orientation = file.size[::-1], _orientation(file)
        return size[::-1] if TRANSPOSED[orientation] else size

    def _open_header(self, sample: Sample) -> Image.Image:
        """Open an image without decoding it. The start of a JPEG or PNG file is usually enough for that."""
        blob = content_of(sample.image)
        if isinstance(blob, File):
            with contextlib.suppress(Exception):  # Reading all of the file then decides.
                head = blob.head(_HEAD_BYTES)
                if sniff(head) in ("JPEG", "PNG"):
                    return open_image(head)
        return open_image(read_bytes(sample, self._config.max_file_bytes))


def _orientation(file: Image.Image) -> int:
    """The turn that an opened file's size does not include yet. Pillow states a TIFF's size as it is upright."""
    with contextlib.suppress(Exception):  # Whether damaged tags make the file a reject is for its decoder to say.
        # PNG's own `getexif` would decode the file.
        return 1 if file.format == "TIFF" else orientation_of(Image.Image.getexif(file))
    return 1


def _key(sample: Sample) -> str:
    return sample.image_key if isinstance(sample, MixedSample) else sample.id
