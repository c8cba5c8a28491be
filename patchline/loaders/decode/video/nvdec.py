"""Which videos go to NVDEC, and handing them to its worker processes. What it does not decode, the CPU does."""

import contextlib
import math
import os
import select
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.cpu.processes import SharedBlock, WorkerProcesses
from patchline.loaders.decode.video import nvdec_worker
from patchline.loaders.decode.video.nvdec_worker import ENGINES_PER_PROCESS
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import StreamFormat, VideoInfo

# The standards of these codecs fix every bit of a decoded frame, so NVDEC and the CPU give the same pixels.
_PIXEL_FORMATS = {
    "h264": ("yuv420p", "yuvj420p"),
    "hevc": ("yuv420p", "yuvj420p", "yuv420p10le"),
    "vp9": ("yuv420p",),
}
_VIDEOS_PER_ENGINE = 2  # at a time, so that an engine has work while a thread converts a frame
_WAITING_PER_PLACE = 1  # A video that waits for one other is still done as soon as on the CPU, and leaves that free.
_DECODERS_PER_ENGINE = 6
_THREADS_PER_PROCESS = 4  # So many cores are kept busy by indexing, converting and uploading one process's videos.
_VIDEOS_BEFORE_NVDEC = 8  # of one format. For a rarer one, making a decoder would cost more than it saves.
_LONGEST_WAIT = 256  # in videos of a format that NVDEC keeps refusing
_REMEMBERED_FORMATS = 4096
_HANG_SECONDS = 60
_WAIT_PARTS = 4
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
    """One GPU's video decoders. Their processes start in the background once a format has proved common.

    Any thread may use it. They are processes of their own so that a crash or a hang of the driver costs no file. After
    any such fault it closes itself, and has no place for further videos.

    A place is a process's capacity for one video at a time. The room is how many more videos may come: those that
    find a free place, and those that may wait for one.
    """

    def __init__(self, gpu: int, threads: int) -> None:
        """`threads` is the loader's share of the cores, which limits the number of processes."""
        self._gpu = gpu
        self._processes = [WorkerProcesses(1, _ENVIRONMENT) for _ in range(math.ceil(threads / _THREADS_PER_PROCESS))]
        self._free: SimpleQueue[WorkerProcesses] = SimpleQueue()  # the process of each free place
        self._lock = threading.Lock()
        self._records: dict[StreamFormat, _Record] = {}
        self._starting: threading.Thread | None = None
        self._room = 0
        self._is_closed = False

    @contextlib.contextmanager
    def place_for(self, info: VideoInfo) -> Iterator[WorkerProcesses | None]:
        """Wait for a process that can take a video now. Gives None at once if NVDEC has no room, or does not suit."""
        if not (suits_nvdec(info) and self._reserve(info.format)):
            yield None
            return
        process = self._free.get()
        try:
            yield process
        finally:
            self._free.put(process)
            with self._lock:
                self._room += 1

    def decode(
        self, process: WorkerProcesses, location: Location, info: VideoInfo, indices: Sequence[int], block: SharedBlock
    ) -> bool:
        """Have the process from `place_for` write some frames into `block`, and return whether that worked."""
        try:
            answer = _ask(process, location, info, indices, block)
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
        self._end_processes()  # This also ends a start that hangs in the driver.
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
                self._starting = _started(self._start)
            if not self._room:
                return False
            self._room -= 1
            return True

    def _start(self) -> None:
        """Start one process, which counts the engines, and then the others side by side."""
        first, *others = self._processes
        try:
            engines = self._set_up(first)
        except Exception as error:
            self._give_up(f"it does not start ({error!r}). {WAY_OUT}")
            return
        # The driver picks each decoder's engine. A process's share only says how many videos it gets.
        shares = [min(left, ENGINES_PER_PROCESS) for left in range(engines, 0, -ENGINES_PER_PROCESS)] or [0]
        self._add_places(first, shares[0])
        threads = [_started(self._start_another, *each) for each in zip(others, shares[1:], strict=False)]
        for thread in threads:
            thread.join()

    def _start_another(self, process: WorkerProcesses, engines: int) -> None:
        try:
            self._set_up(process)
        except Exception as error:
            process.close()
            if not self._is_closed:
                warnings.warn(f"some of NVDEC's engines stay idle, since a process fails: {error!r}", stacklevel=1)
        else:
            self._add_places(process, engines)

    def _set_up(self, process: WorkerProcesses) -> int:
        """Start a process, and return the GPU's number of engines."""
        try:
            if not process.start() or self._is_closed:
                raise RuntimeError("no worker process can start here")
            return process.run(nvdec_worker.set_up, self._gpu, _DECODERS_PER_ENGINE, timeout=_HANG_SECONDS)
        finally:
            if self._is_closed:  # `close` may have come before there was a process to end.
                process.close()

    def _add_places(self, process: WorkerProcesses, engines: int) -> None:
        for _ in range(engines * _VIDEOS_PER_ENGINE):
            self._free.put(process)
            with self._lock:
                self._room += 1 + _WAITING_PER_PLACE

    def _give_up(self, cause: str) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._end_processes()
            warnings.warn(f"videos are decoded without NVDEC, which is slower, because {cause}", stacklevel=1)

    def _end_processes(self) -> None:
        for process in self._processes:
            process.close()


def _started(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="patchline-nvdec", daemon=True)
    thread.start()
    return thread


def _ask(
    process: WorkerProcesses, location: Location, info: VideoInfo, indices: Sequence[int], block: SharedBlock
) -> str:
    """Return the worker's answer. It comes by a pipe, since a task that waited would block the others."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        try:
            files = block.shared, SharedDescriptor.of(writing)
            process.run(nvdec_worker.start_decoding, location, info, indices, *files, timeout=_HANG_SECONDS)
        finally:
            os.close(writing)
        # A forked child may hold the pipe open, so this must not wait for the pipe's end.
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        # The wait is in several parts, so that a job that was suspended for long uses up only one of them.
        while any(poll.poll(1000 * _HANG_SECONDS / _WAIT_PARTS) for _ in range(_WAIT_PARTS)):
            message = pipe.read(select.PIPE_BUF)
            if not message:
                return "it has ended"
            if answer := message.lstrip(nvdec_worker.HEARTBEAT):
                return answer.decode(errors="replace")
        return f"no sign of life in {_HANG_SECONDS} s"
