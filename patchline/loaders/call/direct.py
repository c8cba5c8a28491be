"""A call on the CPU that decodes and resizes image by image, in the calling thread.

The loader's stages are built for chunks of hundreds, and cost about a millisecond even for one image. This route gives
the same pixels without that cost, for local images with nothing wrong. It leaves all others to the stages, so only
those decide what is a bad image and why.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile

from patchline.batch import Batch
from patchline.batch_ops import shaped
from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.io.files import is_remote
from patchline.loaders.chunk import HEADER
from patchline.loaders.decode.cpu import pillow
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.render import render
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe import compiled
from patchline.loaders.probe.pillow_header import blame_the_file
from patchline.loaders.sample import Reject, Sample, images_of, read_bytes
from patchline.loaders.views import Views
from patchline.ops._views import TRANSPOSED
from patchline.processors.plan import Processor

_LIMITS = LoaderConfig()
_CPU = torch.device("cpu")


class _LeftToStages(Exception):
    """An image needs more than this route does."""


def load_directly(processor: Processor, samples: Sequence[Sample | Reject]) -> Batch | None:
    """Load the samples as one batch, or return None if the stages must do that."""
    if any(isinstance(sample, Reject) or any(map(is_remote, images_of(sample))) for sample in samples):
        return None
    image_counts = [len(images_of(sample)) for sample in samples]
    try:
        results = [
            _resize(processor, _decode(image, processor.whitens_transparency), count)
            for sample, count in zip(samples, image_counts, strict=True)
            for image in images_of(sample)
        ]
    except (BadImageError, _LeftToStages):
        return None
    parts, canvases, sizes = zip(*results, strict=True)
    pixels, grids = shaped(parts[0] if len(parts) == 1 else torch.cat(parts), np.concatenate(canvases), processor)
    return Batch(
        ids=[sample.id for sample in samples],
        pixels=pixels,
        grids=grids,
        sizes=list(sizes),
        metadata=[{} for _ in samples],
        processor=processor,
        image_counts=image_counts,
        grid_counts=list(map(len, canvases)),
    )


def _decode(image: Any, whitens: bool) -> pillow.StoredImage:
    if isinstance(image, Pixels):
        return pillow.StoredImage(_rgb_values(image, whitens), image.orientation)
    # With this setting, which libraries turn on, Pillow passes bad files as half-blank.
    if compiled.extension is None or ImageFile.LOAD_TRUNCATED_IMAGES:
        raise _LeftToStages
    content = read_bytes(Sample("", image), _LIMITS.max_file_bytes)
    headers = np.zeros(1, HEADER)
    compiled.extension.probe_files([content], headers)
    if headers["flaw"][0]:
        raise _LeftToStages
    _check_size(*headers["size"][0].tolist())
    return pillow.decode(content, whitens)


def _check_size(height: int, width: int) -> None:
    """The size is zero for a format whose header the extension does not read."""
    if not 0 < height * width <= _LIMITS.max_image_pixels:
        raise _LeftToStages


def _rgb_values(image: Pixels, whitens: bool) -> np.ndarray:
    """Return an image in memory as `[height, width, 3]`."""
    _check_size(*image.size)
    values = image.values
    if isinstance(values, torch.Tensor):  # It is on a GPU.
        raise _LeftToStages
    if isinstance(values, Image.Image):
        with blame_the_file("PIL image"):
            return np.asarray(pillow.to_rgb(values, whitens))
    if values.shape[2] == 3 and values.flags.c_contiguous:
        return values
    # NumPy copies whole channels several times faster than it transposes.
    return np.stack([values[:, :, channel % values.shape[2]] for channel in range(3)], 2)


def _resize(
    processor: Processor, image: pillow.StoredImage, count: int
) -> tuple[torch.Tensor, np.ndarray, tuple[int, int]]:
    """Return the bytes of an image's views, their canvases, and its upright width and height.

    A view is one resize of the image, such as its grid of tiles or its thumbnail, and has a row in the table that
    `ops.resize_views` reads. `count` is the number of images in its sample.
    """
    stored = image.pixels.shape[:2]
    height, width = stored[::-1] if TRANSPOSED[image.orientation] else stored
    table, _ = _geometries(processor).look_up(np.array([[height, width]]), np.array([count]))
    if not len(table):  # The processor refuses this size.
        raise _LeftToStages
    shows_image = table["source"] == 0  # The other rows resize an earlier view.
    table["stored"][shows_image] = stored
    table["orientation"][shows_image] = image.orientation
    views = Views(table, np.zeros(len(table), np.int64), None)
    first = np.zeros(1, np.int64)
    writable = np.require(image.pixels, requirements=["C", "W"])  # torch warns of arrays that are not.
    decoded = Decoded(rows=first, starts=first, pixels=torch.from_numpy(writable.reshape(-1)))
    return render(processor, [decoded], views, None, _CPU), table["canvas"][views.is_output], (width, height)


@functools.lru_cache(maxsize=8)
def _geometries(processor: Processor) -> GeometryTable:
    return GeometryTable(processor, max_patches=None)
