"""Probing and decoding videos in worker processes, so that a crash or a hang of FFmpeg costs only one file."""

import contextlib
import functools
import math
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, TypeVar

import fsspec
import numpy as np

from patchline.errors import BadImageError
from patchline.io.files import File
from patchline.io.remote_files import HttpFile
from patchline.io.waiting import current_timeout
from patchline.loaders.decode.cpu.processes import SharedBlock, SpareBlocks, WorkerProcesses
from patchline.loaders.decode.video import worker
from patchline.loaders.decode.video.frames import read_frames
from patchline.loaders.decode.video.nvdec import Nvdec
from patchline.loaders.lending import lend
from patchline.loaders.probe.video import probe
from patchline.loaders.probe.video_duration import read_duration
from patchline.loaders.probe.video_file import Location
from patchline.loaders.probe.video_info import VideoInfo

_HANG_SECONDS = 30.0  # of CPU time for one packet
_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")
_T = TypeVar("_T")


class VideoDecoder:
    """Decodes videos on the CPU, and on NVDEC beside it. Any thread may use it.

    A video goes to NVDEC if that has room for it, and may wait there for one other. Any other call has one of the CPU's
    worker processes to itself. A worker starts when a call finds the others busy. Where none can start, as in a
    daemonic process, the calling thread does the work.

    Args:
        threads: How many calls may run on the CPU at once. Further ones wait.
        max_pixels: The most pixels that a frame may have.
        gpu: The index of the GPU whose NVDEC to use, if any.

    Example:
        >>> decoder = VideoDecoder(4)
        >>> info = decoder.probe("clip.mp4")
        >>> decoder.decode("clip.mp4", info, [0, info.num_frames - 1]).shape
        (2, 720, 1280, 3)
        >>> decoder.close()
    """

    def __init__(self, threads: int, max_pixels: int | None = None, gpu: int | None = None) -> None:
        self._nvdec = None if gpu is None else Nvdec(gpu, max(threads, 1))
        self._max_pixels = max_pixels
        self._workers = [WorkerProcesses(1) for _ in range(max(threads, 1))]
        self._idle: queue.LifoQueue[WorkerProcesses] = queue.LifoQueue()
        for each in self._workers:
            self._idle.put(each)
        self._blocks = SpareBlocks()
        self._is_closed = False

    def probe(self, location: Location) -> VideoInfo:
        """Index a video.

        Args:
            location: A local path, `(path, offset, length)` for a member of an archive, or the encoded bytes.

        Returns:
            The video's size, frame count, rate and index.

        Raises:
            BadImageError: If the file cannot be used. A fault of the machine is raised as another error.
        """
        with self._idle_worker() as process:
            if process is None:
                return probe(location, self._max_pixels)
            return self._run(process, probe, location, self._max_pixels)

    def duration(self, location: Location) -> float:
        """A video's length in seconds, for which its two ends are usually enough. It raises as `probe` does."""
        with self._idle_worker() as process:
            if process is None:
                return read_duration(location, current_timeout())
            task: Callable[..., float] = read_duration
            if isinstance(location, HttpFile):
                settings = {scheme: fsspec.config.conf.get(scheme, {}) for scheme in ("http", "https")}
                task = functools.partial(worker.with_web_settings, settings, read_duration)
            return self._run(process, task, location, current_timeout())

    def decode(self, location: Location, info: VideoInfo, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Decode some frames to RGB, as they are stored: `info.orientation` is not applied.

        Args:
            location: As for `probe`.
            info: What `probe` gave for it.
            indices: The frames, in ascending order. They may repeat.

        Returns:
            A uint8 array of [len(indices), height, width, 3]. It is the caller's own. Once it is freed, its shared
            memory serves a later call.

        Raises:
            BadImageError: If the file cannot be used. A fault of the machine is raised as another error.
            IndexError: If the indices do not ascend within the video.
        """
        frames = [int(index) for index in indices]
        shape = (len(frames), info.height, info.width, 3)
        if not frames:
            return np.empty(shape, np.uint8)
        if frames != sorted(frames) or frames[0] < 0 or frames[-1] >= info.num_frames:
            raise IndexError(f"frame indices must ascend from 0 to {info.num_frames - 1}")
        if (block := self._decode_on_nvdec(location, info, frames)) is not None:
            return self._lend(block, shape)
        with self._idle_worker() as process:
            if process is None:
                pixels = read_frames(location, info, frames, self._max_pixels)
                return np.fromiter(pixels, np.dtype((np.uint8, shape[1:])))
            block = self._blocks.take(math.prod(shape))
            self._run(process, worker.decode_shared, location, info, frames, self._max_pixels, block.shared)
            return self._lend(block, shape)

    def close(self) -> None:
        """End the workers. Calls that are under way or come later raise RuntimeError."""
        self._is_closed = True
        for each in self._workers:
            each.close()
        if self._nvdec is not None:
            self._nvdec.close()
        self._blocks.clear()

    def _lend(self, block: SharedBlock, shape: tuple[int, ...]) -> np.ndarray:
        """The start of a block as an array. The block is kept for a later call once no view of that array is left."""
        return lend(block.memory[: math.prod(shape)], self._take_back, block).reshape(shape)

    def _take_back(self, block: SharedBlock) -> None:
        if not self._is_closed:
            self._blocks.keep(block)

    def _decode_on_nvdec(self, location: Location, info: VideoInfo, frames: Sequence[int]) -> SharedBlock | None:
        if self._nvdec is None:
            return None
        with self._nvdec.place_for(info) as process:
            if process is None:
                return None
            block = self._blocks.take(3 * len(frames) * info.height * info.width)
            with _seen_from_a_worker(location) as place:
                return block if self._nvdec.decode(process, place, info, frames, block) else None

    @contextlib.contextmanager
    def _idle_worker(self) -> Iterator[WorkerProcesses | None]:
        process = self._idle.get()
        try:
            yield process if self._start(process) else None
        finally:
            self._idle.put(process)

    def _start(self, process: WorkerProcesses) -> bool:
        has_started = not self._is_closed and process.start()
        if self._is_closed:  # Another thread may have closed it during the start.
            process.close()
            raise RuntimeError("the video decoder is closed")
        return has_started

    def _run(self, process: WorkerProcesses, task: Callable[..., _T], location: Location, *args: Any) -> _T:
        """A worker's death may be the doing of an earlier file or of the system, so a new one gets a second try."""
        with _seen_from_a_worker(location) as place:
            for _ in range(2):
                if not self._start(process):
                    raise RuntimeError("a worker process for video has died, and no new one can start")
                try:
                    return process.run(worker.watched, task, _HANG_SECONDS, place, *args)
                except BrokenExecutor as error:
                    death = error
                if "SIGPROF" in str(death):
                    raise BadImageError("damaged: it hangs the decoder")
        if any(name in str(death) for name in _CRASH_SIGNALS):
            raise BadImageError("damaged: it crashes the decoder")
        if "SIGKILL" in str(death):
            raise MemoryError("the system killed a worker process, most likely for lack of memory") from death
        raise death


@contextlib.contextmanager
def _seen_from_a_worker(location: Location) -> Iterator[Location]:
    """Bytes go into shared memory, and a path is made absolute, since the worker keeps its first working directory."""
    if isinstance(location, str | os.PathLike):
        yield os.path.join(os.getcwd(), location)
    elif isinstance(location, tuple):
        path, offset, length = location
        yield os.path.join(os.getcwd(), path), offset, length
    elif isinstance(location, File):
        yield location
    else:
        data = np.frombuffer(location, np.uint8)
        block = SharedBlock(len(data) + 1)  # It cannot be empty.
        block.write([data], 0)
        yield block.shared.path, 0, len(data)
