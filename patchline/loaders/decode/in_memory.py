"""Bringing a chunk's images that came as pixels to the device, in the form that the decoders give theirs."""

from concurrent.futures import Executor

import numpy as np
import torch
from PIL import Image

from patchline.errors import BadImageError
from patchline.loaders.chunk import Chunk, Route, pick
from patchline.loaders.decode.cpu.pillow import to_rgb
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.probe.pillow_header import blame_the_file
from patchline.ops._views import starts_of


def gather_pixels(chunk: Chunk, device: torch.device, whiten: bool, threads: Executor) -> list[Decoded]:
    """One buffer for the images on the host, and one for those on a GPU, which need not pass through the host."""
    rows = chunk.rows_on(Route.IN_MEMORY)
    is_on_gpu = np.array([isinstance(sample.image.values, torch.Tensor) for sample in pick(chunk.samples, rows)], bool)
    on_host = [] if is_on_gpu.all() else [_from_host(chunk, rows[~is_on_gpu], device, whiten, threads)]
    return [*on_host, _from_gpu(chunk, rows[is_on_gpu], device)] if is_on_gpu.any() else on_host


def _from_host(chunk: Chunk, rows: np.ndarray, device: torch.device, whiten: bool, threads: Executor) -> Decoded:
    def copy(row: int, target: np.ndarray) -> None:
        [sample] = pick(chunk.samples, [row])
        values = sample.image.values
        try:
            if isinstance(values, Image.Image):
                with blame_the_file("PIL image"):
                    values = np.asarray(to_rgb(values, whiten))
        except BadImageError as error:
            chunk.reject(row, str(error))
            return
        _copy_array(values, target.reshape(*sample.image.size, 3))

    lengths = 3 * chunk.headers["size"][rows].prod(1)
    pixels = np.empty(lengths.sum(), np.uint8)
    list(threads.map(copy, rows.tolist(), np.split(pixels, lengths.cumsum()[:-1])))
    return Decoded(rows, starts_of(lengths), torch.from_numpy(pixels).to(device))


def _copy_array(values: np.ndarray, target: np.ndarray) -> None:
    if values.shape == target.shape and values.strides[1:] == target.strides[1:]:
        target[...] = values
        return
    for channel in range(3):  # NumPy is several times slower with only three values in its inner loop.
        target[:, :, channel] = values[:, :, channel % values.shape[2]]


def _from_gpu(chunk: Chunk, rows: np.ndarray, device: torch.device) -> Decoded:
    lengths = 3 * chunk.headers["size"][rows].prod(1)
    pixels = torch.empty(int(lengths.sum()), dtype=torch.uint8, device=device)
    for sample, target in zip(pick(chunk.samples, rows), pixels.split(lengths.tolist()), strict=True):
        target.view(*sample.image.size, 3).copy_(sample.image.completed())
    return Decoded(rows, starts_of(lengths), pixels)
