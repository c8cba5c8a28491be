"""Which videos go to NVDEC, and handing them to its worker process. What it does not decode, the CPU does."""

import contextlib
import os
import select
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from patchline.loaders.decode.cpu.processes import SharedBlock, WorkerProcesses
from patchline.loaders.decode.video import nvdec_worker
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import StreamFormat, VideoInfo

# The standards of these codecs fix every bit of a decoded frame, so NVDEC and the CPU give the same pixels.
_PIXEL_FORMATS = {
    "h264": ("yuv420p", "yuvj420p"),
    "hevc": ("yuv420p", "yuvj420p", "yuv420p10le"),
    "vp9": ("yuv420p",),
}
_VIDEOS_PER_ENGINE = 2  # at a time, so that an engine has work while a thread converts a frame
_DECODERS_PER_ENGINE = 5
_VIDEOS_BEFORE_NVDEC = 8  # of one format. For a rarer one, making a decoder would cost more than it saves.
_LONGEST_WAIT = 256  # in videos of a format that NVDEC keeps refusing
_REMEMBERED_FORMATS = 4096
_HANG_SECONDS = 60
# loky would take the CUDA context and the decoders for a leak, and replace the process.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
WAY_OUT = "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"


def suits_nvdec(info: VideoInfo) -> bool:
    """Whether NVDEC gives this video's frames as the CPU does, if the GPU has its codec and its size at all."""
    stream = info.format
    is_even = info.height % 2 == info.width % 2 == 0
    is_plain = info.has_true_stamps and is_even and not stream.is_interlaced
    return is_plain and stream.pixel_format in _PIXEL_FORMATS.get(stream.codec, ())


def count_engines(gpu: int) -> int:
    """Count the NVDEC engines that a worker process can use on a GPU."""
    with contextlib.closing(WorkerProcesses(1)) as process, contextlib.suppress(Exception):
        if process.start():
            return process.run(nvdec_worker.count_engines, gpu, timeout=_HANG_SECONDS)
    return 0


@dataclass
class _Record:
    """How NVDEC has fared with one format."""

    wait: int  # how many more of its videos go to the CPU first
    refusals: int = 0  # in a row


class Nvdec:
    """One GPU's video decoders. Their process starts in the background once a format has proved common.

    Any thread may use it. It is a process of its own so that a crash or a hang of the driver costs no file. After
    any such fault it closes itself, and has no place for further videos.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._process = WorkerProcesses(1, _ENVIRONMENT)
        self._lock = threading.Lock()
        self._records: dict[StreamFormat, _Record] = {}
        self._starting: threading.Thread | None = None
        self._room = 0  # for further videos at this moment
        self._is_closed = False

    @contextlib.contextmanager
    def place_for(self, info: VideoInfo) -> Iterator[bool]:
        """Reserve a place for a video, and say whether NVDEC has one. This never waits."""
        if not (suits_nvdec(info) and self._reserve(info.format)):
            yield False
            return
        try:
            yield True
        finally:
            with self._lock:
                self._room += 1

    def decode(self, location: Location, info: VideoInfo, indices: Sequence[int], block: SharedBlock) -> bool:
        """Write some frames of a video that has a place into `block`, and return whether that worked."""
        try:
            answer = self._ask(location, info, indices, block)
        except Exception as error:
            answer = repr(error)
        if answer not in (nvdec_worker.DECODED, nvdec_worker.REFUSED):
            self._give_up(f"its worker process has failed ({answer})")
            return False
        with self._lock:
            record = self._records.setdefault(info.format, _Record(0))
            record.refusals = record.refusals + 1 if answer == nvdec_worker.REFUSED else 0
            # One odd file costs its format nothing. A format that the GPU lacks is tried ever more rarely.
            record.wait = min(max(record.refusals - 1, 0) ** 3, _LONGEST_WAIT)
        return answer == nvdec_worker.DECODED

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._process.close()  # This also ends a start that hangs in the driver.
        if self._starting is not None and self._starting is not threading.current_thread():
            self._starting.join()

    def _reserve(self, stream: StreamFormat) -> bool:
        with self._lock:
            if self._is_closed:
                return False
            if len(self._records) > _REMEMBERED_FORMATS:
                self._records.clear()
            record = self._records.setdefault(stream, _Record(_VIDEOS_BEFORE_NVDEC))
            if record.wait:
                record.wait -= 1
                return False
            if self._starting is None:
                self._starting = threading.Thread(target=self._start, name="patchline-nvdec", daemon=True)
                self._starting.start()
            if not self._room:
                return False
            self._room -= 1
            return True

    def _start(self) -> None:
        try:
            if not self._process.start():
                self._give_up("no worker process can start here")
            elif not self._is_closed:
                engines = self._process.run(nvdec_worker.set_up, self._gpu, _DECODERS_PER_ENGINE, timeout=_HANG_SECONDS)
                with self._lock:
                    self._room = engines * _VIDEOS_PER_ENGINE
        except Exception as error:
            self._give_up(f"it does not start ({error!r}). {WAY_OUT}")
        if self._is_closed:  # `close` may have come before there was a process to end.
            self._process.close()

    def _ask(self, location: Location, info: VideoInfo, indices: Sequence[int], block: SharedBlock) -> str:
        """Return the worker's answer. It comes by a pipe, since a task that waited would block the others."""
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as pipe:
            try:
                paths = block.path, f"/proc/{os.getpid()}/fd/{writing}"
                self._process.run(nvdec_worker.start_decoding, location, info, indices, *paths, timeout=_HANG_SECONDS)
            finally:
                os.close(writing)
            # A forked child may hold the pipe open, so this must not wait for the pipe's end.
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            while poll.poll(1000 * _HANG_SECONDS):
                message = pipe.read(select.PIPE_BUF)
                if not message:
                    return "it has ended"
                if answer := message.lstrip(nvdec_worker.HEARTBEAT):
                    return answer.decode(errors="replace")
            return f"no sign of life in {_HANG_SECONDS} s"

    def _give_up(self, cause: str) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._process.close()
            warnings.warn(f"videos are decoded without NVDEC, which is slower, because {cause}", stacklevel=1)
