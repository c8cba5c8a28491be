"""A stand-in for NVDEC in its worker process: FFmpeg's CPU decoder, with frames laid out as NVDEC's are."""

import os
import resource
import signal
import time

import av

from patchline.loaders.decode.video import nvdec_worker

_real_set_up = nvdec_worker.set_up
_real_start_decoding = nvdec_worker.start_decoding


class Decoder:
    def __init__(self, codec, gpu):
        vars(self)["context"] = av.CodecContext.create(codec, "r")

    def __setattr__(self, name, value):
        setattr(self.context, name, value)

    def flush_buffers(self):
        self.context.flush_buffers()

    def decode(self, packet):
        return [
            frame.reformat(format="p010le" if "10" in frame.format.name else "nv12", interpolation="POINT")
            for frame in self.context.decode(packet)
        ]


def set_up(gpu, decoders_per_engine, engines=1):
    nvdec_worker._open_on_gpu = Decoder
    nvdec_worker.count_engines = lambda gpu: engines
    return _real_set_up(gpu, decoders_per_engine)


def set_up_three_engines(*arguments):
    return set_up(*arguments, engines=3)


def set_up_and_grow(*arguments):
    """Take as much memory as a CUDA context does, for longer than loky waits between its checks for leaks."""
    nvdec_worker.ballast = b"x" * 400_000_000
    time.sleep(1.1)
    return set_up(*arguments)


def lose_the_decoders(*arguments):
    del nvdec_worker._decoders
    _real_start_decoding(*arguments)


def crash(*arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def stall(*arguments):
    time.sleep(3600)


def lack_handles(*arguments):
    raise OSError(24, "Too many open files")


def crawl(*arguments):
    """Take two seconds over 40 packets."""
    decode = Decoder.decode
    Decoder.decode = lambda *arguments: time.sleep(0.05) or decode(*arguments)
    nvdec_worker._HEARTBEAT_SECONDS = 0
    _real_start_decoding(*arguments)


def hang(*arguments):
    nvdec_worker.read_frames = lambda *arguments, **options: time.sleep(600)
    _real_start_decoding(*arguments)
