"""A GPU's hardware JPEG decoder, driven through nvJPEG in the calling thread.

This is the library that DALI uses, with the same settings, so the pixels are the loader's. A DALI pipeline hands each
batch between several threads, which for one image takes longer than the decoding.
"""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

import numpy as np
import torch

from patchline.drivers import dali_problem
from patchline.loaders.chunk import Route
from patchline.loaders.decode.dali.driver import HARDWARE_BACKEND, SUCCESS, hardware_is_off, load_nvjpeg
from patchline.loaders.decode.decoded import Decoded

# These are the values and the layout of nvjpeg.h.
_LIBJPEG_UPSAMPLING = 1 << 5
_INTERLEAVED_RGB = 5
_CHROMA_444 = 0
_LACKS_MEMORY = (5, 6)  # the statuses for a failure to allocate and for a failed CUDA call
_IMAGE = struct.Struct("Q24xQ24x")  # an image's address and its bytes per row, each as the first of four channels

_OPENING = threading.Lock()


class Jpeg(NamedTuple):
    """A file to decode, with its stored size by its header."""

    row: int  # its place in the call
    content: bytes
    height: int
    width: int


class HardwareDecoder:
    """Decodes the JPEGs of one route on torch's current stream. Any thread may use it.

    As in the loader, each route has a decoder of its own, since a batch that mixes them takes twice as long.
    """

    def __init__(self, nvjpeg: ctypes.CDLL, device: torch.device, route: Route) -> None:
        """Raises OSError if the GPU has no hardware decoder."""
        flags = _LIBJPEG_UPSAMPLING if route == Route.SUBSAMPLED else 0
        self._nvjpeg = nvjpeg
        self._device = device
        self._lock = threading.Lock()
        self._finished = torch.cuda.Event()  # The latest batch has the decoder's buffers and its files until then.
        self._files: Sequence[bytes] = ()
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        with contextlib.ExitStack() as on_failure:
            self._call("nvjpegCreateEx", HARDWARE_BACKEND, None, None, flags, byref(self._handle))
            on_failure.callback(nvjpeg.nvjpegDestroy, self._handle)
            self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))
            on_failure.callback(nvjpeg.nvjpegJpegStateDestroy, self._state)
            self._call("nvjpegJpegStreamCreate", self._handle, byref(self._header))
            on_failure.callback(nvjpeg.nvjpegJpegStreamDestroy, self._header)
            # However little this reserves, it makes nvJPEG keep its buffers from one batch to the next.
            one_pixel = 1, 1, 1, _CHROMA_444, _INTERLEAVED_RGB
            self._call("nvjpegDecodeBatchedPreAllocate", self._handle, self._state, *one_pixel)
            on_failure.pop_all()

    def decode(self, jpegs: Sequence[Jpeg]) -> Decoded:
        """Raises OSError if the decoder refuses any of the files. The decoder's device must be the current one."""
        count, files = len(jpegs), [jpeg.content for jpeg in jpegs]
        *starts, length = itertools.accumulate((3 * jpeg.height * jpeg.width for jpeg in jpegs), initial=0)
        pixels = torch.empty(length, dtype=torch.uint8, device=self._device)
        address = pixels.data_ptr()
        images = b"".join(_IMAGE.pack(address + at, 3 * jpeg.width) for at, jpeg in zip(starts, jpegs, strict=True))
        batch = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files)), images
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            for jpeg in jpegs:
                self._check(jpeg)
            self._finished.synchronize()
            self._files = files
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            try:
                self._call("nvjpegDecodeBatched", self._handle, self._state, *batch, c_void_p(stream.cuda_stream))
            finally:
                self._finished.record(stream)
        return Decoded(np.array([jpeg.row for jpeg in jpegs]), np.array(starts), pixels)

    def _check(self, jpeg: Jpeg) -> None:
        """nvJPEG must read the same size as we did, since it is not told how much room its output has."""
        height, width, refusal = c_uint(), c_uint(), c_int()
        self._call("nvjpegJpegStreamParseHeader", self._handle, jpeg.content, c_size_t(len(jpeg.content)), self._header)
        self._call("nvjpegJpegStreamGetFrameDimensions", self._header, byref(width), byref(height))
        self._call("nvjpegDecodeBatchedSupported", self._handle, self._header, byref(refusal))
        if refusal.value or (height.value, width.value) != (jpeg.height, jpeg.width):
            raise OSError("the hardware decoder does not take this JPEG")

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._nvjpeg, function)(*arguments)) != SUCCESS:
            raise OSError(status, f"{function} has failed")


def hardware_decoder(device: torch.device, route: Route) -> HardwareDecoder | None:
    """The decoder of the current device, which lasts as long as the process. None where DALI would not use one."""
    with _OPENING, contextlib.suppress(OSError):
        return None if hardware_is_off() else _open(device, route)
    return None


@functools.cache
def _open(device: torch.device, route: Route) -> HardwareDecoder | None:
    nvjpeg = None if dali_problem(device) else load_nvjpeg()
    try:
        return None if nvjpeg is None else HardwareDecoder(nvjpeg, device, route)
    except OSError as error:
        if error.errno in _LACKS_MEMORY:
            raise  # An error is not cached, so the next call tries again.
        return None
