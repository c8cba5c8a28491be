"""A second decoding of the few images on which a job's processors disagree: those with a transparent colour."""

import re
from concurrent.futures import Executor

import numpy as np
import torch
from PIL import Image

from patchline.loaders.chunk import Chunk, Content, Route, pick
from patchline.loaders.decode.cpu.decoder import PillowDecoder
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.decode.in_memory import gather_pixels

_NO_TRANSPARENT_COLOUR = re.compile(rb"\xff\xd8|RIFF|BM|II\*\0|MM\0\*")  # how JPEG, WebP, BMP and TIFF start
_PNG_TRANSPARENCY = re.compile(rb"tRNS")


class Whitener:
    """Decodes images for the processors that turn a transparent colour white, where others keep that colour."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._pillow = PillowDecoder(device, threads, whiten=True)

    def decode(self, chunk: Chunk, thread_pool: Executor) -> list[Decoded]:
        """Decode the rows that may have such a colour. They replace the earlier `Decoded` of those rows."""
        rows = chunk.rows_on(Route.PILLOW)
        is_affected = np.array([*map(_may_have_transparent_colour, pick(chunk.contents, rows))], bool)
        with self._pillow.decoding(chunk, rows[is_affected], thread_pool) as wait_for_pillow:
            decoded = wait_for_pillow()
        in_memory = (sample.image.values for sample in pick(chunk.samples, chunk.rows_on(Route.IN_MEMORY)))
        if any(isinstance(image, Image.Image) and "transparency" in image.info for image in in_memory):
            decoded += gather_pixels(chunk, self._device, True, thread_pool)
        return decoded

    def close(self) -> None:
        self._pillow.close()


def _may_have_transparent_colour(content: Content) -> bool:
    data = content if isinstance(content, bytes) else content.data
    if data[:4] == b"\x89PNG":
        return _PNG_TRANSPARENCY.search(data) is not None
    return _NO_TRANSPARENT_COLOUR.match(data) is None
