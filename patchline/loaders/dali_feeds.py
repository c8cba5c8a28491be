"""The DALI graph's inputs for one batch: each image's bytes, and the numbers that steer decoding and resizing."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from patchline.configs.geometry import Geometry, Span
from patchline.configs.plan import Processor, Resample
from patchline.loaders.edge_weights import weight_inside
from patchline.loaders.prepare import Ready

_CROP_MARGIN = 4  # Chroma upsampling reads a pixel's neighbours, so they are decoded with the crop.
_WHOLE = 2**16  # as a margin


def batch_feeds(images: Sequence[Ready], processor: Processor, crops: bool, on_gpu: bool) -> dict[str, Any]:
    """By name. `decoded` is no input: it has the sizes that the decoder must give."""
    encoded, sizes, geometries = zip(*map(_as_file, images), strict=True)
    feeds: dict[str, Any] = {
        "encoded": list(map(TensorCPU, encoded)),
        "subsampled": np.array([image.subsampled for image in images]),
        "decoded": _table(sizes),
    }
    if crops:
        boxes = [_box(image, size) for image, size in zip(images, sizes, strict=True)]
        # nvImageCodec checks a turned photo's region against its stored size, and nvJPEG before 13.2 gets the edge of
        # a subsampled region wrong. Of those, all is decoded.
        margin = np.array([_WHOLE if x.turned or (x.subsampled and on_gpu) else _CROP_MARGIN for x in images])[:, None]
        corner, shape = np.hsplit(_table(boxes), 2)
        first, last = np.maximum(corner - margin, 0), np.minimum(corner + shape + margin, feeds["decoded"])
        feeds |= _as(np.int32, region_start=first, region_end=last, crop_start=corner - first, crop_shape=shape)
        feeds["decoded"], sizes = last - first, tuple(box[2:] for box in boxes)
    return feeds | _resize_feeds(sizes, geometries, processor)


def _as_file(image: Ready) -> tuple[bytes, tuple[int, ...], Geometry]:
    """A finished picture joins as an uncompressed file, which the resize leaves as it is."""
    if isinstance(image.content, bytes):
        return image.content, (image.height, image.width), image.geometry
    size = image.geometry.canvas
    return b"P6 %d %d 255\n" % size[::-1] + image.content.tobytes(), size, Geometry(*map(Span.whole, size))


def _box(image: Ready, size: tuple[int, ...]) -> tuple[int, ...]:
    return image.draw.box if image.draw and image.draw.box and isinstance(image.content, bytes) else (0, 0, *size)


def _resize_feeds(sizes: Sequence[Any], geometries: Sequence[Geometry], processor: Processor) -> dict[str, Any]:
    # Each of these is [images, 2]: height, then width.
    resized, start, length, offset, canvas = _table([*itertools.chain(*geometries)]).T.reshape(5, -1, 2)
    original, frame = _table(sizes), int(processor.resample != "nearest")  # the black pixels around the image
    low, high = frame + start * original / resized, frame + (start + length) * original / resized
    framed, is_width = original + 2 * frame, np.array([False, True])
    steps = {
        "both": (length, low, high),
        "width": (np.where(is_width, length, framed), low * is_width, np.where(is_width, high, framed)),
        "height": (length, low * ~is_width, np.where(is_width, length, high)),
    }
    feeds = _as(np.int32, frame_start=np.full_like(framed, -frame), frame_shape=framed)
    feeds |= _as(np.int32, canvas_start=-offset, canvas_shape=canvas)
    for step, (size, first, last) in steps.items():
        feeds |= _as(np.float32, **{f"{step}_size": size, f"{step}_roi_start": first, f"{step}_roi_end": last})
    for axis in (0, 1) if frame else ():
        pairs = zip(sizes, geometries, strict=True)
        edges = [_edges(size[axis], geometry[axis], processor.resample, axis) for size, geometry in pairs]
        feeds[f"edges_{axis}"] = TensorListCPU(edges)  # Joined, they reach the GPU in one copy.
    if patches := processor.patches:
        feeds["split"] = _table([patches.split(*size) for size in canvas.tolist()]).astype(np.int32)
    return feeds


def _table(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain(*rows), np.int64).reshape(len(rows), -1)


def _as(dtype: type, **arrays: np.ndarray) -> dict[str, Any]:
    return {name: np.ascontiguousarray(values, dtype) for name, values in arrays.items()}


@functools.lru_cache(maxsize=8192)
def _edges(size: int, span: Span, resample: Resample, axis: int) -> Any:
    return TensorCPU(weight_inside(size, span, resample).reshape((-1, 1, 1) if axis == 0 else (1, -1, 1)))
