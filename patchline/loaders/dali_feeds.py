"""The DALI graph's inputs for one batch: each image's bytes, and the numbers that steer decoding and resizing."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from patchline.loaders.dali_augment import Augmenter
from patchline.loaders.edge_weights import weight_inside
from patchline.loaders.prepare import Ready
from patchline.processors.geometry import Geometry, Span
from patchline.processors.plan import Processor, Resample

_CROP_MARGIN = 4  # Chroma upsampling reads a pixel's neighbours, so they are decoded with the crop.
_WHOLE = 2**16  # as a margin
_ALONG = (-1, 1, 1), (1, -1, 1)  # the shapes that broadcast along each axis of `[height, width, 3]`


def batch_feeds(
    processor: Processor, augmenter: Augmenter | None, on_gpu: bool, images: Sequence[Ready]
) -> dict[str, Any]:
    """By name. `decoded` and `canvas` are no inputs, but the shapes that the decoder and augmentation must give."""
    if augmenter is None:
        return _image_feeds(images, processor, False, on_gpu)
    feeds = _image_feeds(images, processor, augmenter.config.crop, on_gpu)
    feeds["canvas"] = np.pad(feeds["canvas_shape"], ((0, 0), (0, 1)), constant_values=3)
    return feeds | augmenter.feeds([image.draw for image in images if image.draw])


def _image_feeds(images: Sequence[Ready], processor: Processor, crops: bool, on_gpu: bool) -> dict[str, Any]:
    images = [_as_file(image) if image.is_finished else image for image in images]
    subsampled, turned = np.array([x.subsampled for x in images]), np.array([x.turned for x in images])
    sizes = np.array([[x.height for x in images], [x.width for x in images]]).T
    encoded = TensorListCPU([TensorCPU(x.content) for x in images], contiguous=False)
    feeds: dict[str, Any] = {"encoded": encoded, "subsampled": subsampled, "decoded": sizes}
    if crops:
        drawn = [x.draw.box if x.draw and x.draw.box else (0, 0, x.height, x.width) for x in images]
        boxes = np.fromiter(itertools.chain(*drawn), np.int64).reshape(-1, 4)
        # nvImageCodec checks a turned photo's region against its stored size, and nvJPEG before 13.2 gets a region's
        # edge wrong under fancy upsampling. Of those, all is decoded.
        margin = np.where(turned | (subsampled & on_gpu), _WHOLE, _CROP_MARGIN)[:, None]
        corner, shape = boxes[:, :2], boxes[:, 2:]
        first, last = np.maximum(corner - margin, 0), np.minimum(corner + shape + margin, sizes)
        feeds |= _as(np.int32, region_start=first, region_end=last, crop_start=corner - first, crop_shape=shape)
        feeds["decoded"], sizes = last - first, shape
    return feeds | _resize_feeds(sizes, [image.geometry for image in images], processor)


def _as_file(image: Ready) -> Ready:
    """A finished picture joins as an uncompressed file, which the resize leaves as it is."""
    height, width = image.geometry.canvas
    content = b"P6 %d %d 255\n" % (width, height) + np.asarray(image.content).tobytes()
    return Ready(image.id, image.metadata, height, width, Geometry.whole(height, width), content)


def _resize_feeds(original: np.ndarray, geometries: Sequence[Geometry], processor: Processor) -> dict[str, Any]:
    resample, frame = processor.resample, int(processor.resample != "nearest")  # the black pixels around the image
    axes = [
        [*map(_axis, sizes, spans, itertools.repeat(resample), itertools.repeat(axis))]
        for axis, (sizes, spans) in enumerate(zip(original.T.tolist(), zip(*geometries, strict=True), strict=True))
    ]
    spans = np.frombuffer(b"".join([span for axis in axes for span, _ in axis]), np.int64)
    resized, start, length, offset, canvas = spans.reshape(2, -1, 5).T  # Each is [images, 2]: height, then width.
    low, high = frame + start * original / resized, frame + (start + length) * original / resized
    framed, is_width = original + 2 * frame, np.array([False, True])
    steps = {
        "both": (length, low, high),
        "width": (np.where(is_width, length, framed), low * is_width, np.where(is_width, high, framed)),
        "height": (length, low * ~is_width, np.where(is_width, length, high)),
    }
    feeds = _as(np.int32, frame_shape=framed, canvas_start=-offset, canvas_shape=canvas)
    for step, (size, first, last) in steps.items():
        feeds |= _as(np.float32, **{f"{step}_size": size, f"{step}_roi_start": first, f"{step}_roi_end": last})
    for axis in (0, 1) if frame else ():
        feeds[f"edges_{axis}"] = _joined([edges for _, edges in axes[axis]], length[:, axis], axis)
    if patches := processor.patches:
        feeds |= _as(np.int32, split=np.stack(np.broadcast_arrays(*patches.split(*canvas.T)), 1))
    return feeds


def _as(dtype: type, **arrays: np.ndarray) -> dict[str, Any]:
    return {name: np.ascontiguousarray(values, dtype) for name, values in arrays.items()}


def _joined(weights: list[Any], lengths: np.ndarray, axis: int) -> Any:
    """In one piece, for one copy to the GPU. An array is quicker to make, but needs equal lengths."""
    if (lengths != lengths[0]).any():
        return TensorListCPU([tensor for _, tensor in weights])
    return np.frombuffer(bytearray().join([data for data, _ in weights]), np.float32).reshape(
        len(lengths), *_ALONG[axis]
    )


@functools.lru_cache(maxsize=8192)
def _axis(size: int, span: Span, resample: Resample, axis: int) -> tuple[bytes, tuple[bytes, Any] | None]:
    """The span as a row of a table, and its weights, as bytes and as a tensor."""
    weights = None if resample == "nearest" else weight_inside(size, span, resample).reshape(_ALONG[axis])
    return np.array(span, np.int64).tobytes(), None if weights is None else (weights.tobytes(), TensorCPU(weights))
