"""Decoding a chunk's ordinary JPEGs with DALI, on the GPU or on the CPU."""

import functools
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU
from PIL import Image

from patchline import work_queues
from patchline.loaders.chunk import Chunk, Content, Route, pick
from patchline.loaders.decode.dali.driver import NvjpegHandle
from patchline.loaders.decode.dali.pool import PipelinePool
from patchline.loaders.decode.dali.tensors import run_pipeline, to_torch
from patchline.loaders.decode.decoded import Decoded
from patchline.ops._views import starts_of

# Each route has pipelines of its own. A batch that mixes chroma samplings under libjpeg's upsampling runs at half the
# speed, and one with progressive files would keep the hardware decoder waiting for the CPU.
ROUTES = (Route.FULL_CHROMA, Route.SUBSAMPLED, Route.HYBRID)
# Of two pipelines, one decodes while the other parses its next batch. The hybrid decoder gives each image one thread,
# so a few large photos at a time need more pipelines to keep the cores busy.
_MAX_PIPELINES = {Route.FULL_CHROMA: 2, Route.SUBSAMPLED: 2, Route.HYBRID: 4}
_OUT_OF_MEMORY = re.compile("out of memory|bad_alloc|can't allocate", re.IGNORECASE)


class JpegPipeline:
    """A DALI pipeline that only decodes. It has one batch in it at a time, so a failure belongs to that batch."""

    def __init__(self, route: Route, device: torch.device, max_samples: int, threads: int) -> None:
        self._device = device
        options = {"device": "cpu"} if device.type == "cpu" else _gpu_options(route)
        self._pipeline = Pipeline(max_samples, threads, device.index, prefetch_queue_depth=1)
        with self._pipeline:
            files = fn.external_source(name="files", ndim=1, dtype=types.UINT8, no_copy=True)
            images = fn.decoders.image(files, adjust_orientation=False, **options)
            self._pipeline.set_outputs(images, images.shape())
        self._pipeline.build()
        if options.get("hw_decoder_load"):
            # nvImageCodec never gives the hardware decoder more images than its first batch had.
            Image.new("RGB", (64, 64)).save(blank := io.BytesIO(), "JPEG")
            self.decode(as_dali_batch([blank.getvalue()] * max_samples))

    def decode(self, files: TensorListCPU) -> tuple[Any, ...] | None:
        """DALI's batch of images and its batch of their shapes, or None if any file fails."""
        try:
            self._pipeline.feed_input("files", files)
            return run_pipeline(self._pipeline, self._device)
        except RuntimeError as error:
            if len(files) == 1 and _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from error
            return None


def _gpu_options(route: Route) -> dict[str, object]:
    return {
        "device": "mixed",
        "hw_decoder_load": 0.0 if route == Route.HYBRID else 1.0,
        "jpeg_fancy_upsampling": route != Route.FULL_CHROMA,
        "affine": False,  # Otherwise the threads of every pipeline are pinned to the same cores.
        "device_memory_padding": 0,  # Otherwise each thread reserves its buffers at the start, which takes 0.1 s.
        "host_memory_padding": 0,
    }


def as_dali_batch(contents: Sequence[Content]) -> TensorListCPU:
    """The files without a copy."""
    return TensorListCPU(list(map(TensorCPU, contents)), contiguous=False)


class DaliDecoder:
    """Any thread may use it."""

    def __init__(self, device: torch.device, max_samples: int, threads: int, driver: NvjpegHandle) -> None:
        def start(route: Route) -> JpegPipeline:
            driver.wait()
            return JpegPipeline(route, device, max_samples, threads)

        self._device = device
        self._pools = {route: PipelinePool(functools.partial(start, route), _MAX_PIPELINES[route]) for route in ROUTES}

    def decode(self, chunk: Chunk) -> tuple[list[Decoded], np.ndarray]:
        """The images on DALI's routes, and the rows that DALI refused."""
        decoded: list[Decoded] = []
        refused: list[int] = []
        if self._device.type == "cpu":  # There, one decoder serves all routes.
            groups = {ROUTES[0]: np.flatnonzero(np.isin(chunk.headers["route"], ROUTES))}
        else:
            groups = {route: chunk.rows_on(route) for route in ROUTES}
        for route, rows in groups.items():
            if len(rows):
                self._decode_rows(self._pools[route], chunk, rows, decoded, refused)
        return decoded, np.array(refused, np.int64)

    def _decode_rows(
        self,
        pool: PipelinePool[JpegPipeline],
        chunk: Chunk,
        rows: np.ndarray,
        decoded: list[Decoded],
        refused: list[int],
    ) -> None:
        """A file is refused if it fails, or decodes to another size than its header stated.

        DALI does not say which file failed, so the batch is halved until the culprit is alone.
        """
        files, sizes = as_dali_batch(pick(chunk.contents, rows)), chunk.headers["size"][rows]
        with pool.borrow() as pipeline:
            images, shapes = pipeline.decode(files) or (None, None)
        if pool.started > 1 and self._device.type == "cuda":
            work_queues.warn_if_narrow()
        if shapes is not None and np.array_equal(shapes.as_array()[:, :2], sizes):
            lengths = 3 * sizes.prod(1)
            decoded.append(Decoded(rows, starts_of(lengths), to_torch(images, int(lengths.sum()), self._device)))
        elif len(rows) == 1:
            refused.append(int(rows[0]))
        else:
            for half in np.array_split(rows, 2):
                self._decode_rows(pool, chunk, half, decoded, refused)

    def close(self) -> None:
        """Drop the pipelines. DALI's memory pool keeps their GPU memory until it is asked for it."""
        had_pipelines = any(pool.started for pool in self._pools.values())
        self._pools.clear()
        if had_pipelines and self._device.type == "cuda":
            backend.ReleaseUnusedMemory()
