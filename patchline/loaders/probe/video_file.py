"""Opening a video with PyAV and reading its packets. Worker processes import this, so it needs no torch."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from patchline.errors import BadImageError, JobError, first_line
from patchline.io.files import File, unreadable
from patchline.loaders.probe.video_formats import VIDEO_HEAD_BYTES, ReadAt, demuxer_of, is_cut_short, why_not_a_video

# A local path, the path, offset and length of an archive's member, the encoded bytes, or a remote file.
Location = str | os.PathLike[str] | tuple[str | os.PathLike[str], int, int] | bytes | memoryview | np.ndarray | File

TRUNCATED = "truncated: the file ends before its video does"
_OPTIONS = {
    "protocol_whitelist": "none",  # A demuxer can open no file or URL of its own accord.
    "fflags": "-genpts",  # PyAV would make up missing timestamps, and wrongly so for H.264's B-frames.
}
_BUFFER_BYTES = 2**16
_SPARE_BYTES = 2**30
_NEW_EXTRADATA = 1  # FFmpeg's number for that kind of side data
_PADDING_BYTES = 64  # FFmpeg's parsers may read this far past the end of their input.
_REMOTE_BLOCK_BYTES, _REMOTE_BLOCKS = 2**20, 8


def import_av() -> Any:
    """PyAV, which is an optional dependency."""
    try:
        import av
    except ImportError as error:
        raise JobError("reading video needs PyAV: pip install 'patchline[video]'") from error
    return av


@contextlib.contextmanager
def blame_the_video() -> Iterator[None]:
    """Turn FFmpeg's errors into BadImageError."""
    try:
        yield
    except import_av().FFmpegError as error:
        if isinstance(error, MemoryError):
            # FFmpeg says the same of an absurd size in a damaged file. This raises if memory is really short.
            np.empty(_SPARE_BYTES, np.uint8)
        raise BadImageError(f"damaged: this video does not decode ({error.strerror or first_line(error)})") from error


def check_size(width: int, height: int, max_pixels: int | None) -> None:
    if max_pixels is not None and width * height > max_pixels:
        raise BadImageError(
            f"too large: {width} x {height} is over the limit of {max_pixels:,} pixels (loader.max_image_pixels)"
        )


class _Window:
    """A range of bytes as the file object that PyAV reads."""

    def __init__(self, read_at: ReadAt, length: int) -> None:
        self._read_at = read_at
        self._position = 0
        self.length = length

    def read_at(self, at: int, size: int) -> bytes:
        if not 0 <= at < self.length:
            return b""
        with _blame_the_read():
            return self._read_at(at, min(size, self.length - at))

    def read(self, size: int) -> bytes:
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.length)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


@contextlib.contextmanager
def _blame_the_read() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # A path with a null character gives the latter.
        raise BadImageError(unreadable(error)) from error


@contextlib.contextmanager
def _open_remote_window(file: File) -> Iterator[_Window]:
    """FFmpeg reads little at a time and jumps about, so whole blocks are fetched, and the latest are kept."""

    @functools.lru_cache(_REMOTE_BLOCKS)
    def block(number: int) -> bytes:
        stream.seek(number * _REMOTE_BLOCK_BYTES)
        return stream.read(_REMOTE_BLOCK_BYTES)

    def read_at(at: int, size: int) -> bytes:
        first, skip = divmod(at, _REMOTE_BLOCK_BYTES)
        blocks = map(block, range(first, (at + size - 1) // _REMOTE_BLOCK_BYTES + 1))
        return b"".join(blocks)[skip : skip + size]

    with _blame_the_read():
        stream = file.open()
    with stream:
        yield _Window(read_at, stream.seek(0, os.SEEK_END))


@contextlib.contextmanager
def _open_window(location: Location) -> Iterator[_Window]:
    if isinstance(location, File):
        with _open_remote_window(location) as window:
            yield window
        return
    if not isinstance(location, str | os.PathLike | tuple):
        data = np.frombuffer(location, np.uint8)
        yield _Window(lambda at, size: data[at : at + size].tobytes(), len(data))
        return
    path, offset, length = location if isinstance(location, tuple) else (location, 0, None)
    with _blame_the_read():
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a named pipe would wait for a writer.
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadImageError("unreadable: it is not a regular file")
        if length is None:
            length = status.st_size
        if offset + length > status.st_size:
            raise BadImageError("truncated: the file ends inside this member")
        yield _Window(lambda at, size: os.pread(descriptor, size, offset + at), length)
    finally:
        os.close(descriptor)


class VideoFile:
    """The video stream of an open file. `on_packet` is called for each packet read, as a sign of progress."""

    def __init__(self, container: Any, length: int, on_packet: Callable[[], object]) -> None:
        self._container = container
        self._on_packet = on_packet
        self._unsent_parameters: bytes | None = None
        self.length = length
        self.stream = _main_stream(container)
        self.codec = self.stream.codec_context
        if self.codec is None:
            raise BadImageError("unsupported: FFmpeg has no decoder for this video's codec. Convert it to H.264")
        self.codec.thread_count = 1  # Files are decoded side by side instead, which wastes no work.
        for stream in container.streams:
            if stream.index != self.stream.index:
                stream.discard = import_av().stream.Discard.all

    def use_decoder(self, decoder: Any) -> None:
        """Decode with a decoder that earlier videos of the same format have used, in place of this file's own."""
        decoder.flush_buffers()
        self._unsent_parameters = self.codec.extradata
        self.codec = decoder

    def decode(self, packet: Any) -> list[Any]:
        """Give the decoder a packet, and return the frames that it has finished."""
        # A used decoder gets this file's parameter sets anew, since an earlier video's stream may have held others.
        if self._unsent_parameters:
            padded = self._unsent_parameters + bytes(_PADDING_BYTES)
            parameters = import_av().packet.PacketSideData(_NEW_EXTRADATA, len(padded))
            parameters.update(padded)
            packet.set_sidedata(parameters)
            self._unsent_parameters = None
        return list(self.codec.decode(packet))

    def packets(self) -> Iterator[Any]:
        """The packets from the current position on, in decoding order."""
        for packet in self._container.demux(self.stream):
            if not packet.size and stamp_of(packet) is None:  # PyAV marks the end with such a packet.
                return
            self._on_packet()
            yield packet

    def seek(self, stamp: int) -> None:
        """Go to somewhere near a timestamp. Containers differ in where exactly, and some cannot seek at all."""
        with contextlib.suppress(import_av().FFmpegError):
            self._container.seek(stamp, stream=self.stream)
        self.codec.flush_buffers()


def stamp_of(packet: Any) -> int | None:
    """A packet's presentation timestamp, or its decoding timestamp where the container has only that."""
    stamp: int | None = packet.dts if packet.pts is None else packet.pts
    return stamp


def has_guessed_stamps(file: VideoFile) -> bool:
    """Whether a file is MPEG-PS, which stores the times of only some frames. FFmpeg's guesses for the rest are off."""
    return bool(file.stream.container.format.name == "mpeg")


def _main_stream(container: Any) -> Any:
    """The stream that FFmpeg would choose, unless that is cover art."""
    flags = import_av().stream.Disposition
    stills = flags.attached_pic | flags.timed_thumbnails
    for stream in (container.streams.best("video"), *container.streams.video):
        if stream is not None and not stream.disposition & stills:
            return stream
    if container.streams.audio:
        raise BadImageError("not a video: it holds only audio")
    raise BadImageError("not a video: it has no video stream")


@contextlib.contextmanager
def open_video(location: Location, on_packet: Callable[[], object]) -> Iterator[VideoFile]:
    """Open a video, and read no more than its header. FFmpeg's errors are left to `blame_the_video`."""
    av = import_av()
    with _open_window(location) as window:
        head = window.read_at(0, VIDEO_HEAD_BYTES)
        demuxer = demuxer_of(head)
        if demuxer is None:
            raise BadImageError(why_not_a_video(head))
        if is_cut_short(demuxer, window.read_at, window.length):
            raise BadImageError(TRUNCATED)
        # A title that is not UTF-8 must not fail the file. From release 19, PyAV sees to that and has no such option.
        lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
        with av.open(
            window, "r", demuxer, container_options=_OPTIONS, buffer_size=_BUFFER_BYTES, **lenient
        ) as container:
            yield VideoFile(container, window.length, on_packet)
