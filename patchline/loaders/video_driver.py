"""Keeps the driver of the GPU's hardware JPEG decoder loaded, which takes a second off the start of DALI's first graph.

nvImageCodec probes the GPU with nvJPEG handles that it drops at once. While no other handle exists, each of them loads
and unloads that driver, under the interpreter lock. Our handle decodes nothing, and ctypes opens it without the lock.
"""

import contextlib
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_LIBRARY = "libnvjpeg.so.13"
_HARDWARE_BACKEND, _SUCCESS = 3, 0


def _nvjpeg() -> ctypes.CDLL | None:
    """DALI will use whichever copy is loaded, so this looks where DALI would, in the same order."""
    from nvidia import dali

    chosen = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    wheel = str(Path(dali.__file__).parents[1] / "cu13/lib")
    for folder in (*chosen, wheel, "/usr/local/cuda/lib64", ""):  # The last is the system's own search.
        with contextlib.suppress(OSError):
            return ctypes.CDLL(os.path.join(folder, _LIBRARY))
    return None


class VideoDriver:
    """Loads in the background. Without nvJPEG or a hardware decoder it holds nothing, and DALI says what follows."""

    def __init__(self, device: torch.device, *, wanted: bool = True) -> None:
        self._thread, self._held = ThreadPoolExecutor(1, "patchline"), contextlib.ExitStack()
        nvjpeg = _nvjpeg() if wanted and device.type == "cuda" else None
        self._loading = nvjpeg and self._thread.submit(self._load, nvjpeg, device)

    def _load(self, nvjpeg: ctypes.CDLL, device: torch.device) -> None:
        torch.cuda.set_device(device)
        handle, state = ctypes.c_void_p(), ctypes.c_void_p()
        if nvjpeg.nvjpegCreateEx(_HARDWARE_BACKEND, None, None, 0, ctypes.byref(handle)) == _SUCCESS:
            self._held.callback(nvjpeg.nvjpegDestroy, handle)
            if nvjpeg.nvjpegJpegStateCreate(handle, ctypes.byref(state)) == _SUCCESS:
                self._held.callback(nvjpeg.nvjpegJpegStateDestroy, state)

    def wait(self) -> None:
        if self._loading is not None:
            self._loading.result()

    def close(self) -> None:
        if self._loading is not None:
            self._loading = None
            self._thread.submit(self._held.close)  # That thread is on the handle's device.
        self._thread.shutdown()
