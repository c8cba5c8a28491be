"""One sample's work on the host: read it, check it, and either leave it encoded for DALI or decode it here."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.loaders import native, pillow_decode, pillow_path
from patchline.loaders.draws import Draw, draw
from patchline.loaders.helpers import Helpers
from patchline.loaders.jpeg import probe_jpeg
from patchline.loaders.reading import read_many
from patchline.loaders.sample import Reject, Sample
from patchline.processors.geometry import Geometry
from patchline.processors.plan import Processor

# The GPU decoder gets the colours of tiny JPEGs wrong, and they cost the CPU next to nothing.
_SMALLEST_SIDE_FOR_DALI = 64


class Ready(msgspec.Struct, gc=False):
    """An image that is ready for a batch.

    The garbage collector does not track it or its parts. With thousands in flight, it would otherwise keep starting
    full collections, each of which stops a program that has imported torch for a third of a second.
    """

    id: str
    metadata: dict[str, Any]
    height: int
    width: int
    geometry: Geometry
    content: bytes | np.ndarray  # an ordinary JPEG, or the finished `[height, width, 3]` picture
    draw: Draw | None = None  # its augmentation. A finished picture is already cropped.
    turned: bool = False  # a JPEG with an orientation
    subsampled: bool = False  # a JPEG with fewer chroma samples than pixels
    is_finished: bool = False

    @property
    def device_pixels(self) -> int:
        """The size of its largest stage on the device."""
        rows, columns = self.geometry.rows.canvas, self.geometry.columns.canvas
        if self.is_finished:
            return rows * columns
        return max(rows * columns, self.height * self.width, self.height * columns)


@dataclass(slots=True)
class Encoded:
    id: str
    metadata: dict[str, Any]
    content: bytes


class Preparer:
    """Safe to call from many threads."""

    def __init__(
        self, processor: Processor, config: LoaderConfig, use_dali: bool, epoch: int | None, helpers: Helpers
    ) -> None:
        """Without an epoch, nothing is drawn for augmentation."""
        self._processor, self._config, self._use_dali, self._epoch = processor, config, use_dali, epoch
        self._reader, self._helpers = native.Reader(), helpers
        self._decoding_pixels = 0
        self._room = threading.Condition()

    def probe(self, samples: Sequence[Sample | Reject]) -> list[Ready | Encoded | Reject]:
        """The quick part."""
        files, findings = read_many(self._reader, samples, self._config.max_file_bytes)
        return list(map(self._route, samples, files, findings))

    def _route(
        self, sample: Any, file: bytes | np.ndarray | Reject, findings: native.Findings
    ) -> Ready | Encoded | Reject:
        if isinstance(file, Reject):
            return file
        (height, width, subsampled, last_marker), data, turned = findings, file, False
        try:
            if not (height and width) and bytes(file[:3]) == b"\xff\xd8\xff":
                jpeg = probe_jpeg(bytes(file), last_marker)
                height, width, subsampled, data, turned = jpeg or (0, 0, False, file, False)
            if height and self._use_dali:
                self._check_pixels(height, width)
                geometry, drawn = self._plan(sample.id, height, width)
                if height >= _SMALLEST_SIDE_FOR_DALI <= width and self._resizes_rightly(height, width, geometry, drawn):
                    metadata = dict(sample.metadata)
                    return Ready(sample.id, metadata, height, width, geometry, data, drawn, turned, bool(subsampled))
        except BadImageError as error:
            return Reject(sample.id, str(error))
        return Encoded(sample.id, dict(sample.metadata), bytes(file))

    def decode(self, item: Encoded) -> Ready | Reject:
        """The slow part, for what DALI does not get."""
        limit = min(self._config.max_image_pixels, self._config.max_batch_pixels // self._helpers.threads)
        try:
            if (pixels := self._helpers.decode(item.content, limit)) is not None:
                return self._finished(item, pixels)
            file = pillow_decode.open_image(item.content)
            self._check_pixels(file.height, file.width)
            with self._reserve(file.height * file.width), contextlib.closing(file):
                return self._finished(item, pillow_decode.decode(file))
        except BadImageError as error:
            return Reject(item.id, str(error))

    def _finished(self, item: Encoded, image: pillow_path.Picture) -> Ready:
        height, width = pillow_path.size_of(image)
        geometry, drawn = self._plan(item.id, height, width)
        part = pillow_path.crop(image, drawn.box) if drawn and drawn.box else image
        picture = pillow_path.resize(part, self._processor, geometry)
        return Ready(item.id, item.metadata, height, width, geometry, picture, drawn, is_finished=True)

    def _plan(self, id_: str, height: int, width: int) -> tuple[Geometry, Draw | None]:
        config, geometry = self._config, self._processor.geometry(height, width)
        if config.max_patches and (patches := self._processor.patch_count(geometry)) > config.max_patches:
            raise BadImageError(
                f"too large: its {patches:,} patches are more than a batch holds (max_patches is "
                f"{config.max_patches:,}). Raise that, or lower the processor's resolution"
            )
        if self._epoch is None:
            return geometry, None
        canvas = geometry.canvas
        drawn = draw(config.augment, f"{config.seed}/{self._epoch}/{id_}", (height, width), canvas)
        return Geometry.whole(*canvas) if drawn.box else geometry, drawn

    def _check_pixels(self, height: int, width: int) -> None:
        if height * width > self._config.max_image_pixels:
            raise BadImageError(
                f"too large: {width} x {height} is over the limit of {self._config.max_image_pixels:,} pixels "
                "(loader.max_image_pixels)"
            )

    def _resizes_rightly(self, height: int, width: int, geometry: Geometry, drawn: Draw | None) -> bool:
        if self._processor.resample != "nearest":
            return True
        # A sample falls exactly between two pixels when the old size has more factors of two than the new one,
        # and there DALI's nearest neighbour and torch's choose differently.
        sizes = zip(drawn.box[2:] if drawn and drawn.box else (height, width), geometry, strict=True)
        return all(old & -old <= new.resized & -new.resized for old, new in sizes)

    @contextlib.contextmanager
    def _reserve(self, pixels: int) -> Iterator[None]:
        """Wait until the threads together hold no more decoded pixels than a batch may."""
        limit = self._config.max_batch_pixels
        with self._room:
            self._room.wait_for(lambda: not self._decoding_pixels or self._decoding_pixels + pixels <= limit)
            self._decoding_pixels += pixels
        try:
            yield
        finally:
            with self._room:
                self._decoding_pixels -= pixels
                self._room.notify_all()
