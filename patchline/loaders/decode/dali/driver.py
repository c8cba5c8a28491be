"""Keeping the hardware JPEG decoder's driver loaded, which takes a second off the start of the first DALI pipeline.

nvImageCodec probes the GPU with nvJPEG handles that it drops at once. While no other handle exists, each of them loads
and unloads that driver, under the interpreter lock. Our handle decodes nothing, and ctypes opens it without the lock.
"""

import contextlib
import ctypes
import importlib.util
import os
import threading
import weakref
from pathlib import Path

import torch

from patchline.drivers import dali_cuda_for_driver

HARDWARE_SWITCH = "PATCHLINE_NO_HARDWARE_DECODER"
_LIBRARY = "libnvjpeg.so.{cuda}"
HARDWARE_BACKEND, SUCCESS = 3, 0


def hardware_is_off() -> bool:
    """Whether the user has turned the hardware decoders off, so that files decode as on a GPU without them."""
    return os.environ.get(HARDWARE_SWITCH, "") not in ("", "0")


def load_nvjpeg() -> ctypes.CDLL | None:
    """DALI will use whichever copy is loaded, so this looks where DALI would, in the same order."""
    try:
        dali = importlib.util.find_spec("nvidia.dali")
    except ImportError:
        return None
    if dali is None or dali.origin is None:
        return None
    chosen = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    cuda = dali_cuda_for_driver()
    wheel = str(Path(dali.origin).parents[1] / ("nvjpeg/lib" if cuda == 12 else f"cu{cuda}/lib"))
    for folder in (*chosen, wheel, "/usr/local/cuda/lib64", ""):  # The last is the system's own search.
        with contextlib.suppress(OSError):
            return ctypes.CDLL(os.path.join(folder, _LIBRARY.format(cuda=cuda)))
    return None


class NvjpegHandle:
    """Opens in the background. Without nvJPEG or a hardware decoder it holds nothing, and DALI says what follows."""

    def __init__(self, device: torch.device, *, wanted: bool = True) -> None:
        self._device = device
        self._held = contextlib.ExitStack()
        weakref.finalize(self, self._held.close).atexit = False
        self._opening = None
        self._opened: tuple[ctypes.CDLL, ctypes.c_void_p] | None = None
        if wanted and device.type == "cuda" and not hardware_is_off():
            self._opening = threading.Thread(target=self._open, name="patchline-driver")
            self._opening.start()

    def _open(self) -> None:
        if (nvjpeg := load_nvjpeg()) is None:
            return
        torch.cuda.set_device(self._device)
        handle, state = ctypes.c_void_p(), ctypes.c_void_p()
        if nvjpeg.nvjpegCreateEx(HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle)) == SUCCESS:
            self._held.callback(nvjpeg.nvjpegDestroy, handle)
            self._opened = nvjpeg, handle
            if nvjpeg.nvjpegJpegStateCreate(handle, ctypes.byref(state)) == SUCCESS:
                self._held.callback(nvjpeg.nvjpegJpegStateDestroy, state)

    def wait(self) -> None:
        if self._opening is not None:
            self._opening.join()

    def engines(self) -> int:
        """Count the GPU's hardware JPEG decoders. It is 0 if the handle holds nothing."""
        self.wait()
        engines, cores_each = ctypes.c_uint(), ctypes.c_uint()
        if self._opened is not None:
            nvjpeg, handle = self._opened
            nvjpeg.nvjpegGetHardwareDecoderInfo(handle, ctypes.byref(engines), ctypes.byref(cores_each))
        return engines.value

    def close(self) -> None:
        self.wait()
        self._opened = None
        if self._opening is not None:
            self._opening = None
            with torch.cuda.device(self._device):
                self._held.close()
