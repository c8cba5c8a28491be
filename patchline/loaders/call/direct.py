"""A call that decodes and resizes in the calling thread, without the loader's stages.

The stages are built for chunks of hundreds, and cost a millisecond or more even for one image. This route gives the
same pixels without that cost, for local images with nothing wrong. It leaves all others to the stages, so only those
decide what is a bad image and why.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from patchline.batch import Batch
from patchline.batch_ops import shaped
from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.io.files import is_remote
from patchline.loaders.call.nvjpeg import HardwareDecoder, Jpeg, hardware_decoder
from patchline.loaders.chunk import HEADER, Route
from patchline.loaders.decode.cpu import pillow
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.render import render
from patchline.loaders.geometry_table import GeometryTable, peak_pixels
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe import compiled
from patchline.loaders.probe.pillow_header import blame_the_file
from patchline.loaders.probe.prober import is_always_for_hardware
from patchline.loaders.sample import Reject, Sample, images_of, read_bytes
from patchline.loaders.views import Views
from patchline.ops._views import upright_sizes
from patchline.processors.plan import Processor

_LIMITS = LoaderConfig()
_MAX_GPU_IMAGES = 256  # The hardware decoder keeps buffers for the largest batch that it has had.


class _LeftToStages(Exception):
    """An image needs more than this route does."""


class _Opened(NamedTuple):
    """An image at its stored size and orientation."""

    content: Pixels | bytes  # The bytes are a JPEG for `decoder`.
    height: int
    width: int
    orientation: int
    decoder: HardwareDecoder | None = None


class _Resized(NamedTuple):
    """The views of some images. A view is one resize of an image, such as its grid of tiles or its thumbnail."""

    pixels: Tensor
    canvases: np.ndarray  # each view's height and width
    view_counts: np.ndarray  # for each image
    sizes: np.ndarray  # each image's upright height and width


def load_directly(processor: Processor, samples: Sequence[Sample | Reject], device: torch.device) -> Batch | None:
    """Load the samples as one batch, or return None if the stages must do that. `device` must be the current one."""
    image_counts = [len(images_of(sample)) for sample in samples]
    images = [image for sample in samples for image in images_of(sample)]
    if any(isinstance(sample, Reject) for sample in samples) or any(map(is_remote, images)):
        return None
    sample_sizes = np.array([count for count in image_counts for _ in range(count)])
    try:
        resized = (_one_by_one if device.type == "cpu" else _all_at_once)(processor, images, sample_sizes, device)
    except (BadImageError, _LeftToStages):
        return None
    pixels, grids = shaped(resized.pixels, resized.canvases, processor)
    return Batch(
        ids=[sample.id for sample in samples],
        pixels=pixels,
        grids=grids,
        sizes=[(width, height) for height, width in resized.sizes.tolist()],
        metadata=[{} for _ in samples],
        processor=processor,
        image_counts=image_counts,
        grid_counts=resized.view_counts.tolist(),
    )


def _one_by_one(processor: Processor, images: list[Any], sample_sizes: np.ndarray, device: torch.device) -> _Resized:
    """On the CPU, an image is resized while it is still in the cache."""
    parts = [
        _resize(processor, [_open(image, processor.whitens_transparency, device)], sample_sizes[at : at + 1], device)
        for at, image in enumerate(images)
    ]
    pixels, *tables = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else _Resized(torch.cat(pixels), *map(np.concatenate, tables))


def _all_at_once(processor: Processor, images: list[Any], sample_sizes: np.ndarray, device: torch.device) -> _Resized:
    """On a GPU, one launch serves all images. The stages cut a call that is too large for that into chunks."""
    if len(images) > _MAX_GPU_IMAGES:
        raise _LeftToStages
    opened, room = [], _LIMITS.max_batch_pixels
    for image in images:
        opened.append(_open(image, processor.whitens_transparency, device))
        room -= opened[-1].height * opened[-1].width
        if room < 0:
            raise _LeftToStages
    return _resize(processor, opened, sample_sizes, device)


def _open(image: Any, whitens: bool, device: torch.device) -> _Opened:
    """Read an image. On the CPU, this decodes it too."""
    if isinstance(image, Pixels):
        _check_size(*image.size)
        return _Opened(image, *image.size, image.orientation)
    if compiled.extension is None:
        raise _LeftToStages
    content = read_bytes(Sample("", image), _LIMITS.max_file_bytes)
    header = np.zeros(1, HEADER)
    compiled.extension.probe_files([content], header)
    if header["flaw"].item():
        raise _LeftToStages
    [(height, width)] = header["size"].tolist()
    _check_size(height, width)
    if device.type == "cpu":
        # With this setting, which libraries turn on, Pillow passes bad files as half-blank.
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            raise _LeftToStages
        stored = pillow.decode(content, whitens)
        return _open(Pixels(stored.pixels, stored.orientation), whitens, device)
    route = Route(header["route"].item())
    if not is_always_for_hardware(route, height, width) or (decoder := hardware_decoder(device, route)) is None:
        raise _LeftToStages
    return _Opened(content, height, width, header["orientation"].item(), decoder)


def _check_size(height: int, width: int) -> None:
    """The size is zero for a format whose header the extension does not read."""
    if not 0 < height * width <= _LIMITS.max_image_pixels:
        raise _LeftToStages


def _rgb_values(image: Pixels, whitens: bool) -> np.ndarray | Tensor:
    """Return an image in memory as `[height, width, 3]`."""
    values = image.completed()
    if isinstance(values, Tensor):  # It is on a GPU.
        return values.expand(-1, -1, 3)
    if isinstance(values, Image.Image):
        with blame_the_file("PIL image"):
            return np.asarray(pillow.to_rgb(values, whitens))
    if values.shape[2] == 3 and values.flags.c_contiguous:
        return values
    # NumPy copies whole channels several times faster than it transposes.
    return np.stack([values[:, :, channel % values.shape[2]] for channel in range(3)], 2)


def _flat(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(device).contiguous().view(-1)
    writable = np.require(values, requirements=["C", "W"])  # torch warns of arrays that are not.
    return torch.from_numpy(writable.reshape(-1)).to(device)


def _resize(processor: Processor, images: list[_Opened], sample_sizes: np.ndarray, device: torch.device) -> _Resized:
    """`sample_sizes` has, for each image, the number of images in its sample."""
    stored = np.array([(image.height, image.width) for image in images])
    orientations = np.array([image.orientation for image in images])
    sizes = upright_sizes(stored, orientations)
    table, table_rows = _geometries(processor).look_up(sizes, sample_sizes)
    is_any_size_refused = not table_rows.all()
    if is_any_size_refused or peak_pixels(table).sum() > _LIMITS.max_batch_pixels:
        raise _LeftToStages
    views = Views(table, np.arange(len(images)).repeat(table_rows), None)
    views.set_stored(stored, orientations)
    is_output = views.is_output
    view_counts = np.bincount(views.rows[is_output])
    decoded = _decode(images, processor.whitens_transparency, device)
    pixels = render(processor, decoded, views, None, device)
    return _Resized(pixels, table["canvas"][is_output], view_counts, sizes)


def _decode(images: list[_Opened], whitens: bool, device: torch.device) -> list[Decoded]:
    """Bring the images' pixels to the device."""
    decoded = []
    jpegs: dict[HardwareDecoder, list[Jpeg]] = defaultdict(list)
    for row, image in enumerate(images):
        if isinstance(image.content, Pixels):
            pixels = _flat(_rgb_values(image.content, whitens), device)
            decoded.append(Decoded(np.array([row]), np.zeros(1, np.int64), pixels))
        else:
            assert image.decoder is not None
            jpegs[image.decoder].append(Jpeg(row, image.content, image.height, image.width))
    try:
        return decoded + [decoder.decode(files) for decoder, files in jpegs.items()]
    except OSError as error:
        raise _LeftToStages from error


@functools.lru_cache(maxsize=8)
def _geometries(processor: Processor) -> GeometryTable:
    return GeometryTable(processor, max_patches=None)
