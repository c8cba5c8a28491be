"""A GPU's hardware JPEG decoder, driven through nvJPEG in the calling thread.

This is the library that DALI uses, with the same settings, so the pixels are the loader's. A DALI pipeline hands each
batch between several threads, which for one image takes longer than the decoding.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import torch

from patchline.drivers import dali_problem
from patchline.loaders.decode.dali.driver import HARDWARE_BACKEND, SUCCESS, hardware_is_off, load_nvjpeg
from patchline.ops._views import starts_of

# These are the values and the layout of nvjpeg.h.
_LIBJPEG_UPSAMPLING = 1 << 5
_INTERLEAVED_RGB = 5
_CHROMA_444 = 0
_IMAGE = np.dtype([("channel", np.uint64, 4), ("pitch", np.uint64, 4)])

_OPENING = threading.Lock()


class HardwareDecoder:
    """Decodes baseline JPEGs on torch's current stream. Any thread may use it."""

    def __init__(self, nvjpeg: ctypes.CDLL, device: torch.device) -> None:
        """Raises OSError if the GPU has no hardware decoder."""
        self._nvjpeg = nvjpeg
        self._device = device
        self._lock = threading.Lock()
        self._finished = torch.cuda.Event()  # The latest batch has the decoder's buffers and its files until then.
        self._files: Sequence[bytes] = ()
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        self._call("nvjpegCreateEx", HARDWARE_BACKEND, None, None, _LIBJPEG_UPSAMPLING, byref(self._handle))
        self._call("nvjpegJpegStateCreate", self._handle, byref(self._state))
        self._call("nvjpegJpegStreamCreate", self._handle, byref(self._header))
        # However little this reserves, it makes nvJPEG keep its buffers from one batch to the next.
        self._call("nvjpegDecodeBatchedPreAllocate", self._handle, self._state, 1, 1, 1, _CHROMA_444, _INTERLEAVED_RGB)

    def decode(self, files: Sequence[bytes], sizes: np.ndarray) -> torch.Tensor:
        """Decode files of these `[files, 2]` heights and widths into flat uint8, one RGB image after the other.

        Raises OSError if the decoder refuses any of them. The decoder's device must be the current one.
        """
        count, lengths = len(files), 3 * sizes[:, 0] * sizes[:, 1]
        pixels = torch.empty(sum(lengths.tolist()), dtype=torch.uint8, device=self._device)
        images = np.zeros(count, _IMAGE)
        images["channel"][:, 0] = pixels.data_ptr() + starts_of(lengths)
        images["pitch"][:, 0] = 3 * sizes[:, 1]
        batch = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files)), images.tobytes()
        stream = torch.cuda.current_stream(self._device)
        with self._lock:
            for file, size in zip(files, sizes.tolist(), strict=True):
                self._check(file, size)
            self._finished.synchronize()
            self._files = files
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            try:
                self._call("nvjpegDecodeBatched", self._handle, self._state, *batch, c_void_p(stream.cuda_stream))
            finally:
                self._finished.record(stream)
        return pixels

    def _check(self, file: bytes, size: list[int]) -> None:
        """nvJPEG must read the same size as we did, since it is not told how much room its output has."""
        height, width, refusal = c_uint(), c_uint(), c_int()
        self._call("nvjpegJpegStreamParseHeader", self._handle, file, c_size_t(len(file)), self._header)
        self._call("nvjpegJpegStreamGetFrameDimensions", self._header, byref(width), byref(height))
        self._call("nvjpegDecodeBatchedSupported", self._handle, self._header, byref(refusal))
        if refusal.value or [height.value, width.value] != size:
            raise OSError("the hardware decoder does not take this JPEG")

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._nvjpeg, function)(*arguments)) != SUCCESS:
            raise OSError(f"{function} has failed with status {status}")


def hardware_decoder(device: torch.device) -> HardwareDecoder | None:
    """The decoder of the current device, which lasts as long as the process. None where DALI would not use one."""
    with _OPENING:
        return None if hardware_is_off() else _open(device)


@functools.cache
def _open(device: torch.device) -> HardwareDecoder | None:
    nvjpeg = None if dali_problem(device) else load_nvjpeg()
    try:
        return None if nvjpeg is None else HardwareDecoder(nvjpeg, device)
    except OSError:
        return None
