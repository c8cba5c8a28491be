"""A DALI pipeline that decodes JPEGs, and the check that it must pass before it gets a user's files."""

import io
import os
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU
from PIL import Image

from patchline.loaders.chunk import Content, Route
from patchline.loaders.decode.dali.driver import hardware_is_off
from patchline.loaders.decode.dali.tensors import to_torch
from patchline.loaders.probe.prober import SMALLEST_SIDE_FOR_DALI
from patchline.loaders.side_stream import SideStream
from patchline.memory import is_out_of_memory

_ON_CPU = {"device": "cpu"}
_TEST_IMAGE_SIZE = (SMALLEST_SIDE_FOR_DALI, SMALLEST_SIDE_FOR_DALI)
_TEST_IMAGES_PER_THREAD = 4  # A faulty pipeline still gets about one image right for each of its threads.
_ROUNDING = 2  # the 8-bit levels by which sound decoders may differ on an image of one colour


class JpegPipeline:
    """Decodes batches of JPEGs to the stream's device. A file that fails costs its own batch, and none behind it."""

    def __init__(self, stream: SideStream, max_samples: int, threads: int, options: Mapping[str, object]) -> None:
        """`options` are those of DALI's image decoder."""
        self._stream = stream
        self._scheduled: deque[TensorListCPU] = deque()  # DALI reads them in place.
        self._max_samples = max(max_samples, _TEST_IMAGES_PER_THREAD * threads)
        self._pipeline = Pipeline(self._max_samples, threads, stream.device.index, prefetch_queue_depth=1)
        with self._pipeline:
            files = fn.external_source(name="files", ndim=1, dtype=types.UINT8, no_copy=True)
            images = fn.decoders.image(files, adjust_orientation=False, **options)
            self._pipeline.set_outputs(images if stream.cuda is None else images.gpu(), images.shape())
        self._pipeline.build()

    def schedule(self, files: TensorListCPU) -> None:
        self._scheduled.append(files)
        self._pipeline.feed_input("files", files)
        self._pipeline.schedule_run()

    def collect(self) -> tuple[Any, ...] | None:
        """For the oldest scheduled files, DALI's batches of the images and of their shapes, or None if any fails."""
        files = self._scheduled.popleft()
        try:
            return tuple(self._pipeline.outputs(self._stream.cuda))
        except RuntimeError as error:
            if len(files) == 1 and is_out_of_memory(error):
                raise MemoryError(str(error)) from error
            return None

    def decodes_a_test_batch(self) -> bool:
        """Decode a batch of known images, and return whether all of them came out right.

        The batch is a full one, because nvImageCodec never gives the hardware decoder more images than its first batch
        had. Its colour is new each time, since DALI may reuse the memory that holds an earlier test's pixels.
        """
        Image.new("RGB", _TEST_IMAGE_SIZE, tuple(os.urandom(3))).save(file := io.BytesIO(), "JPEG")
        expected = np.asarray(Image.open(file), np.int16).ravel()
        self.schedule(as_dali_batch([file.getvalue()] * self._max_samples))
        with self._stream.completed():
            if (outputs := self.collect()) is None:
                return False
            pixels = to_torch(outputs[0], self._max_samples * len(expected), self._stream)
            extremes = pixels.view(self._max_samples, -1).aminmax(dim=0)
            return all(np.abs(values.numpy(force=True) - expected).max() <= _ROUNDING for values in extremes)


def start_pipeline(route: Route, stream: SideStream, max_samples: int, threads: int) -> JpegPipeline:
    """Start a pipeline for the files of one route.

    If the driver has no room for another hardware decoder, nvImageCodec 0.9 only logs that. It then reports success for
    images that it has never written, so a pipeline on a GPU is tested first.
    """
    if stream.cuda is not None:
        pipeline = JpegPipeline(stream, max_samples, threads, _gpu_options(route))
        if pipeline.decodes_a_test_batch():
            return pipeline
        del pipeline  # Its replacement may need the room.
        warnings.warn(
            "some JPEGs are decoded on the CPU, which is slower, because the GPU's decoder did not start properly: "
            "if many processes share this GPU, set CUDA_DEVICE_MAX_CONNECTIONS=8, and else check its free memory",
            stacklevel=1,
        )
    return JpegPipeline(stream, max_samples, threads, _ON_CPU)


def _gpu_options(route: Route) -> dict[str, object]:
    return {
        "device": "mixed",
        "hw_decoder_load": 0.0 if route == Route.HYBRID or hardware_is_off() else 1.0,
        "jpeg_fancy_upsampling": route != Route.FULL_CHROMA,
        "affine": False,  # Otherwise the threads of every pipeline are pinned to the same cores.
        "device_memory_padding": 0,  # Otherwise each thread reserves its buffers at the start, which takes 0.1 s.
        "host_memory_padding": 0,
    }


def as_dali_batch(contents: Sequence[Content]) -> TensorListCPU:
    """The files without a copy."""
    return TensorListCPU(list(map(TensorCPU, contents)), contiguous=False)
