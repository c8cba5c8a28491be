"""A worker process that drives NVDEC. It decodes several videos at once in threads, which share one CUDA context.

Making a decoder takes longer than decoding a clip with it, so decoders are kept for later videos of the same format.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from patchline.errors import BadImageError
from patchline.loaders.decode.cpu.descriptors import SharedDescriptor
from patchline.loaders.decode.video.frames import read_frames
from patchline.loaders.probe.video_file import Location, import_av
from patchline.loaders.probe.video_info import StreamFormat, VideoInfo

# Each packet takes the interpreter lock several times, so one process's threads cannot keep more engines busy.
ENGINES_PER_PROCESS = 2
DECODED, REFUSED = "decoded", "refused"
HEARTBEAT = b"."
_HEARTBEAT_SECONDS = 1.0
_H264, _CHROMA_420 = 4, 1  # as NVIDIA's cuviddec.h numbers them


class _Capabilities(ctypes.Structure):
    """CUVIDDECODECAPS, of which only the start is of use here."""

    _fields_ = (
        ("codec", ctypes.c_int),
        ("chroma", ctypes.c_int),
        ("further_inputs", ctypes.c_uint * 4),
        ("is_supported", ctypes.c_ubyte),
        ("engines", ctypes.c_ubyte),
        ("further_outputs", ctypes.c_ubyte * 256),
    )


class KeptDecoders:
    """FFmpeg's decoders on one GPU, of which the `limit` that were used last stay alive. Any thread may borrow one."""

    def __init__(self, gpu: int, limit: int) -> None:
        self._gpu = gpu
        self._idle: deque[tuple[StreamFormat, Any]] = deque(maxlen=limit)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, stream: StreamFormat) -> Iterator[Any]:
        """Lend a decoder for this format. After an error it is dropped, since its state is unknown."""
        with self._lock:
            kept = next((entry for entry in reversed(self._idle) if entry[0] == stream), None)
            if kept is not None:
                self._idle.remove(kept)
        decoder = _new_decoder(stream, self._gpu) if kept is None else kept[1]
        yield decoder
        with self._lock:
            self._idle.append((stream, decoder))


def _open_on_gpu(codec: str, gpu: int) -> Any:
    """Make a decoder whose frames stay on the GPU, so that only the wanted ones are copied from it."""
    av = import_av()
    hardware = av.codec.hwaccel.HWAccel("cuda", str(gpu), allow_software_fallback=False, is_hw_owned=True)
    return av.CodecContext.create(codec, "r", hwaccel=hardware)


def _new_decoder(stream: StreamFormat, gpu: int) -> Any:
    decoder = _open_on_gpu(stream.codec, gpu)
    decoder.thread_count = 1
    decoder.extradata = stream.parameter_sets or None
    decoder.colorspace = stream.matrix
    decoder.color_range = stream.color_range
    return decoder


def count_engines(gpu: int) -> int:
    """Count a GPU's NVDEC engines. Raises OSError if the driver's video library is missing."""
    cuda, nvcuvid = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvcuvid.so.1")
    # FFmpeg must be the first to open the GPU's context, since it refuses one with other flags than its own.
    first = _open_on_gpu("h264", gpu)
    context = ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)  # The context now lasts as long as the process.
    cuda.cuCtxSetCurrent(context)
    del first
    capabilities = _Capabilities(_H264, _CHROMA_420)
    nvcuvid.cuvidGetDecoderCaps(ctypes.byref(capabilities))
    return max(capabilities.engines, capabilities.is_supported)  # An old driver leaves the count at zero.


_decoders: KeptDecoders


def set_up(gpu: int, decoders_per_engine: int) -> int:
    """Prepare this process for `start_decoding`, and return the GPU's number of engines."""
    global _decoders
    engines = count_engines(gpu)
    _decoders = KeptDecoders(gpu, min(engines, ENGINES_PER_PROCESS) * decoders_per_engine)
    return engines


def start_decoding(
    location: Location, info: VideoInfo, indices: Sequence[int], block: SharedDescriptor, pipe: SharedDescriptor
) -> None:
    """Start a thread that writes the frames into the shared `block`, and then its answer to `pipe`.

    The answer is `DECODED`, `REFUSED`, or the text of an error that is not the video's. Before it, a `HEARTBEAT`
    comes now and then for as long as packets are read.
    """
    done = pipe.open(os.O_WRONLY)
    pixels = block.open(os.O_WRONLY)
    threading.Thread(target=_decode, args=[location, info, indices, pixels, done], daemon=True).start()


def _decode(location: Location, info: VideoInfo, indices: Sequence[int], pixels: int, done: int) -> None:
    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() > last_beat + _HEARTBEAT_SECONDS:
            last_beat = time.monotonic()
            os.write(done, HEARTBEAT)

    try:
        with open(pixels, "wb") as block, _decoders.borrow(info.format) as decoder:
            for frame in read_frames(location, info, indices, on_packet=beat, decoder=decoder):
                block.write(frame.data)
        answer = DECODED
    except BadImageError:  # Only the CPU can say whether the file is at fault, or NVDEC lacks its format.
        answer = REFUSED
    except Exception as error:
        answer = repr(error)
    with contextlib.suppress(BrokenPipeError), open(done, "wb", buffering=0) as pipe:  # The parent may have given up.
        pipe.write(answer.encode(errors="replace"))
