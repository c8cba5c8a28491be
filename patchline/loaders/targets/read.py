"""The targets stage: each sample's mask and boxes, from its metadata. A sample with a bad one is a reject."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError, PatchlineError
from patchline.io.files import is_remote
from patchline.io.waiting import url_timeout
from patchline.loaders.chunk import Chunk, Route, pick
from patchline.loaders.labels import nested_value
from patchline.loaders.probe.formats import sniff
from patchline.loaders.probe.pillow_header import open_image
from patchline.loaders.targets.boxes import parse_boxes
from patchline.loaders.targets.masks import Mask, content_of_mask, load_mask, turn_in_decoder
from patchline.processors.geometry import ViewRule
from patchline.processors.plan import Processor

_KINDS_OF_WHOLE_IMAGES = ("images", "padded")
_SIGNATURE_BYTES = 64


class Targets(NamedTuple):
    """What a chunk's rows have been annotated with. Each of the two is None unless the loader was asked for it."""

    masks: dict[int, Mask] | None
    boxes: dict[int, np.ndarray] | None
    are_upright: bool | None  # `LoaderConfig.upright_targets`
    turns_in_decoder: np.ndarray  # for each row, the orientation that its decoder applies, which no header then shows


def check_targets(processors: Sequence[Processor], config: LoaderConfig) -> None:
    """Refuse the settings under which masks and boxes could not follow their image."""
    if any(settings.policy for settings in config.augment.in_use):
        raise PatchlineError(
            "augment.policy rotates, shears and shifts images, which masks and boxes do not follow: leave it out"
        )
    for processor in processors:
        if processor.kind == "transformers":
            raise PatchlineError(
                f"masks and boxes need a native processor, and transformers runs {processor.family}: "
                "take them from batch.metadata, where they are unchanged"
            )
        if isinstance(processor.size_rule, ViewRule) and processor.kind not in _KINDS_OF_WHOLE_IMAGES:
            raise PatchlineError(
                f"masks and boxes follow one picture of each image, but {processor.family} may cut an image into tiles "
                "or crops: use another processor, or take them from batch.metadata, where they are unchanged"
            )


class TargetReader:
    """Fills in the `targets` of a probed chunk. Any thread may call it."""

    def __init__(self, config: LoaderConfig, thread_pool: Executor, remote_threads: Executor) -> None:
        self._config = config
        self._thread_pool = thread_pool
        self._remote_threads = remote_threads

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        config = self._config
        counts = chunk.positions["count"]
        for row in chunk.live_rows()[counts[chunk.live_rows()] != 1].tolist():
            chunk.reject(row, f"unsupported: masks and boxes need a sample of one image, and it has {counts[row]}")
        boxes = None if config.boxes is None else self._boxes(chunk, config.boxes)
        masks = None if config.masks is None else self._masks(chunk, config.masks)
        chunk.targets = Targets(masks, boxes, config.upright_targets, _turns_in_decoder(chunk))
        yield chunk

    def _boxes(self, chunk: Chunk, name: str) -> dict[int, np.ndarray]:
        boxes = {}
        for row, value in _values(chunk, name, "boxes").items():
            try:
                boxes[row] = parse_boxes(value, self._config.box_format)
            except BadImageError as error:
                chunk.reject(row, f"bad boxes: {error}")
        return boxes

    def _masks(self, chunk: Chunk, name: str) -> dict[int, Mask]:
        futures = {}
        for row, value in _values(chunk, name, "mask").items():
            content = content_of_mask(value)
            threads = self._remote_threads if is_remote(content) else self._thread_pool
            futures[row] = threads.submit(self._load_mask, content, tuple(chunk.headers["size"][row].tolist()))
        masks = {}
        for row, future in futures.items():
            try:
                masks[row] = future.result()
            except BadImageError as error:
                chunk.reject(row, f"bad mask: {error}")
        return masks

    def _load_mask(self, content: Any, image_size: tuple[int, int]) -> Mask:
        with url_timeout(self._config.url_timeout):
            return load_mask(content, image_size, self._config.max_file_bytes)


def _turns_in_decoder(chunk: Chunk) -> np.ndarray:
    turns = np.ones(len(chunk.samples), np.int64)
    for row in chunk.rows_on(Route.PILLOW).tolist():
        if sniff(bytes(chunk.contents[row][:_SIGNATURE_BYTES])) == "TIFF":
            with contextlib.suppress(BadImageError):  # The decode stage rejects such a file.
                turns[row] = turn_in_decoder(open_image(bytes(chunk.contents[row])))
    return turns


def _values(chunk: Chunk, name: str, noun: str) -> dict[int, Any]:
    """The value under `name` for each live row. A row that has none is rejected."""
    values = {}
    rows = chunk.live_rows().tolist()
    for row, sample in zip(rows, pick(chunk.samples, rows), strict=True):
        value = _value(sample.metadata, name)
        if value is None or (isinstance(value, str) and not value):
            chunk.reject(row, f"no {noun}: it has no value under {name!r} (its columns are {list(sample.metadata)})")
        else:
            values[row] = value
    return values


def _value(metadata: Mapping[str, Any], name: str) -> Any:
    """As for labels, dots lead into a column. The last may also lead into a list of objects, as COCO has them."""
    value = nested_value(metadata, name)
    parent, dot, key = name.rpartition(".")
    if value is None and dot and isinstance(objects := nested_value(metadata, parent), list | tuple | np.ndarray):
        return [nested_value(item, key) for item in objects]
    return value
