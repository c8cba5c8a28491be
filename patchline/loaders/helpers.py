"""Processes that run Pillow for the decoding threads, since it holds the interpreter lock for milliseconds per file.

A helper rejects nothing. Whatever it does not decode, for whatever reason, the calling thread decodes and judges.
"""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
from PIL import Image

from patchline.loaders.helper_main import ANSWER, REQUEST, receive
from patchline.loaders.probe.formats import sniff

_FILES_BEFORE_HELP = 32
_FEWEST_THREADS = 4  # With fewer, the cores and not the lock set the pace, and sending pictures only costs.
_LARGEST_PIXELS = 2**22  # Each picture is held three times on its way.
_LARGEST_FILE = 8 * _LARGEST_PIXELS  # A longer one most likely has too many pixels, and would be sent for nothing.
_FORMATS = frozenset({"JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"})  # The program may have plugins for the others.


class _Helper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        command = [sys.executable, "-P", str(Path(__file__).with_name("helper_main.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        quiet = subprocess.DEVNULL
        with theirs:  # In a session of its own, Ctrl-C does not reach it. It ends when its socket closes.
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, env=environment, start_new_session=True
            )
        self.stop = weakref.finalize(self, _stop, process, self._socket, os.getpid())

    def has_started(self) -> bool:
        """Raises OSError if it never will."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0) and receive(self._socket, bytearray(1)))

    def decode(self, content: bytes, limit: int) -> np.ndarray | None:
        self._socket.sendall(REQUEST.pack(len(content), limit) + content, socket.MSG_NOSIGNAL)
        height, width = ANSWER.unpack(receive(self._socket, bytearray(ANSWER.size)))
        if not height * width:
            return None
        return receive(self._socket, np.empty(height * width * 3, np.uint8)).reshape(height, width, 3)


def _stop(process: subprocess.Popen[bytes], connection: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # A forked copy of this object does not own the process.
        process.kill()
        process.wait()
    connection.close()


class Helpers:
    """They start one at a time, whenever a file finds all of them busy. Safe to call from many threads."""

    def __init__(self, threads: int) -> None:
        can_start = sys.platform == "linux" and sys.executable and not getattr(sys, "frozen", False)
        self.threads, self._most = threads, threads if can_start and threads >= _FEWEST_THREADS else 0
        self._lock = threading.RLock()  # The garbage collector can call `release` in a thread that holds it.
        self._all: list[_Helper] = []
        self._idle: list[_Helper] = []
        self._starting: _Helper | None = None
        self._files = 0

    def decode(self, content: bytes, limit: int) -> np.ndarray | None:
        """The upright `[height, width, 3]` picture, if a helper is free and it has at most `limit` pixels."""
        try:
            if len(content) > _LARGEST_FILE or sniff(content) not in _FORMATS or (helper := self._take()) is None:
                return None
            picture = helper.decode(content, min(limit, _LARGEST_PIXELS, int(Image.MAX_IMAGE_PIXELS or limit)))
        except OSError:  # One that has died still counts, so they cannot be started without end.
            return None
        with self._lock:
            if helper in self._all:
                self._idle.append(helper)
        return picture

    def _take(self) -> _Helper | None:
        with self._lock:
            self._files += 1
            if self._idle:
                return self._idle.pop()
            try:
                if self._starting is not None and self._starting.has_started():
                    helper, self._starting = self._starting, None
                    return helper
                if self._starting is None and self._files > _FILES_BEFORE_HELP and len(self._all) < self._most:
                    self._starting = _Helper()
                    self._all.append(self._starting)
            except OSError:
                self._starting, self._most = None, 0
            return None

    def release(self) -> None:
        with self._lock:
            helpers, self._all, self._idle, self._starting, self._files = self._all, [], [], None, 0
        for helper in helpers:
            helper.stop()
