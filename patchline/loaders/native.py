"""The calls into `native.c`, which is compiled on first use. Without a C compiler, all is left to the Python code."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchline.errors import first_line

_BUILDING = threading.Lock()
# With a null pointer, this gives bytes for C code to fill.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@functools.cache
def _build() -> ctypes.CDLL | None:
    """It takes a fraction of a second, so no copy is kept."""
    if sys.platform != "linux":
        return None
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source, target = str(Path(__file__).with_suffix(".c")), f"{folder}/native.so"
            command = [*shlex.split(os.environ.get("CC") or "cc"), "-O1", "-shared", "-fPIC", source, "-o", target]
            subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
            return ctypes.CDLL(target)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        warnings.warn(
            f"patchline's file reader could not be compiled ({first_line(error)}), so Python reads the files, with "
            "the same results but slower: install a C compiler, or name one in CC",
            stacklevel=1,
        )
        return None


def _library() -> ctypes.CDLL | None:
    with _BUILDING:
        return _build()


def _pointers(values: Sequence[bytes]) -> Any:
    pointers = (ctypes.c_char_p * len(values))()
    pointers[:] = [*values]
    return pointers


def read_files(paths: Sequence[str], limit: int) -> list[bytes | None]:
    """None for each file that was not read, whatever the reason."""
    if not paths or (library := _library()) is None:
        return [None] * len(paths)
    try:
        names = os.fsencode("\0".join(paths)).split(b"\0")
    except UnicodeError:
        names = []
    if len(names) != len(paths):  # C would take a path with a null in it for a shorter one.
        return [None] * len(paths)
    count, pointers, sizes = ctypes.c_int64(len(paths)), _pointers(names), np.empty(len(paths), np.int64)
    library.measure_files(count, pointers, ctypes.c_int64(min(limit, sys.maxsize)), sizes.ctypes)
    contents = [_new_bytes(None, size) if size > 0 else b"" for size in sizes.tolist()]
    library.read_files(count, pointers, _pointers(contents), sizes.ctypes)
    return [content if size >= 0 else None for content, size in zip(contents, sizes.tolist(), strict=True)]


def inspect_jpegs(contents: Sequence[bytes]) -> list[list[int]]:
    """For each file, `height`, `width` and `subsampled` if it is a plain JPEG and else zeros, then `last_marker`."""
    findings = np.zeros((len(contents), 4), np.int64)
    findings[:, 3] = sizes = np.fromiter(map(len, contents), np.int64, len(contents))
    if (library := _library()) is not None:
        library.inspect_jpegs(ctypes.c_int64(len(contents)), _pointers(contents), sizes.ctypes, findings.ctypes)
    return findings.tolist()
