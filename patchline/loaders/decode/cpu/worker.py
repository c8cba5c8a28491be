"""What a worker process or a thread does with some files of a chunk. This imports no torch, so workers start fast."""

import contextlib
import functools
import importlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from patchline.errors import BadImageError
from patchline.loaders.decode.cpu import pillow
from patchline.loaders.decode.cpu.descriptors import SharedDescriptor


class Outcome(NamedTuple):
    """What came of one file."""

    height: int = 0  # as stored
    width: int = 0
    orientation: int = 1
    reason: str | None = None  # why it is a reject
    misfit: np.ndarray | None = None  # its flat pixels, if they are not as many as its header implied


class SharedFile(NamedTuple):
    """Where one file lies in a block of shared memory, and where its pixels go."""

    at: int
    length: int
    pixels_at: int
    pixels_length: int


class PillowSettings(NamedTuple):
    """What a program may have changed in its own Pillow, which its workers must follow."""

    max_pixels: int | None
    plugins: tuple[str, ...]  # the modules of formats that it has added

    @classmethod
    def current(cls) -> "PillowSettings":
        modules = {factory.__module__ for factory, _ in list(Image.OPEN.values())}
        return cls(Image.MAX_IMAGE_PIXELS, tuple(x for x in modules if not x.startswith(("PIL.", "__main__"))))

    def apply(self) -> None:
        Image.MAX_IMAGE_PIXELS = self.max_pixels
        for module in self.plugins:
            with contextlib.suppress(ImportError):  # Its files then become rejects that name the missing decoder.
                importlib.import_module(module)


def decode_file(data: bytes, whiten: bool, pixels_length: int, store: Callable[[np.ndarray], object]) -> Outcome:
    """Decode one file, and pass its flat pixels to `store` if there are `pixels_length` of them."""
    try:
        image, orientation = pillow.decode(data, whiten)
    except BadImageError as error:
        return Outcome(reason=str(error))
    height, width, _ = image.shape
    if image.size != pixels_length:
        return Outcome(height, width, orientation, misfit=image.flatten())
    store(image.reshape(-1))
    return Outcome(height, width, orientation)


def decode_shared(
    shared: SharedDescriptor, files: Sequence[SharedFile], whiten: bool, settings: PillowSettings
) -> list[Outcome]:
    """In a worker process, decode files within a block of shared memory.

    The block is read and written as a file, because each worker would have to fault in every page of a mapping.
    """
    settings.apply()
    with open(shared.open(os.O_RDWR), "r+b") as block:

        def write(at: int, pixels: np.ndarray) -> None:
            block.seek(at)
            block.write(pixels.data)

        contents = (os.pread(block.fileno(), file.length, file.at) for file in files)
        return [
            decode_file(data, whiten, file.pixels_length, functools.partial(write, file.pixels_at))
            for data, file in zip(contents, files, strict=True)
        ]


def start_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, which stops its workers itself, and end when the parent is killed."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
