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

_LIBRARY = "libnvjpeg.so.13"
_HARDWARE_BACKEND, _SUCCESS = 3, 0


def _nvjpeg() -> ctypes.CDLL | None:
    """DALI will use whichever copy is loaded, so this looks where DALI would, in the same order."""
    try:
        dali = importlib.util.find_spec("nvidia.dali")
    except ImportError:
        return None
    if dali is None or dali.origin is None:
        return None
    chosen = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    wheel = str(Path(dali.origin).parents[1] / "cu13/lib")
    for folder in (*chosen, wheel, "/usr/local/cuda/lib64", ""):  # The last is the system's own search.
        with contextlib.suppress(OSError):
            return ctypes.CDLL(os.path.join(folder, _LIBRARY))
    return None


class NvjpegHandle:
    """Opens in the background. Without nvJPEG or a hardware decoder it holds nothing, and DALI says what follows."""

    def __init__(self, device: torch.device, *, wanted: bool = True) -> None:
        self._device = device
        self._held = contextlib.ExitStack()
        weakref.finalize(self, self._held.close).atexit = False
        self._opening = None
        if wanted and device.type == "cuda":
            self._opening = threading.Thread(target=self._open, name="patchline-driver")
            self._opening.start()

    def _open(self) -> None:
        if (nvjpeg := _nvjpeg()) is None:
            return
        torch.cuda.set_device(self._device)
        handle, state = ctypes.c_void_p(), ctypes.c_void_p()
        if nvjpeg.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle)) == _SUCCESS:
            self._held.callback(nvjpeg.nvjpegDestroy, handle)
            if nvjpeg.nvjpegJpegStateCreate(handle, ctypes.byref(state)) == _SUCCESS:
                self._held.callback(nvjpeg.nvjpegJpegStateDestroy, state)

    def wait(self) -> None:
        if self._opening is not None:
            self._opening.join()

    def close(self) -> None:
        self.wait()
        if self._opening is not None:
            self._opening = None
            with torch.cuda.device(self._device):
                self._held.close()
