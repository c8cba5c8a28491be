"""Decoding a chunk's ordinary JPEGs with DALI, on the GPU or on the CPU."""

import functools
import io
import re
from collections.abc import Sequence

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
_PIPELINES_PER_ROUTE = 2  # One decodes while the other parses its next batch.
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
            self.decode(as_dali_batch([blank.getvalue()] * max_samples), np.full((max_samples, 2), 64))

    def decode(self, files: TensorListCPU, sizes: np.ndarray) -> torch.Tensor | None:
        """The images back to back, or None if any fails or has another size than its header stated."""
        try:
            self._pipeline.feed_input("files", files)
            images, shapes = run_pipeline(self._pipeline, self._device)
        except RuntimeError as error:
            if len(sizes) == 1 and _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from error
            return None
        if not np.array_equal(shapes.as_array()[:, :2], sizes):
            return None
        return to_torch(images, 3 * int(sizes.prod(1).sum()), self._device)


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
        self._pools = {route: PipelinePool(functools.partial(start, route), _PIPELINES_PER_ROUTE) for route in ROUTES}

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
        """DALI does not say which file it failed on, so a failing batch is halved until the culprit is alone."""
        files, sizes = as_dali_batch(pick(chunk.contents, rows)), chunk.headers["size"][rows]
        with pool.borrow() as pipeline:
            pixels = pipeline.decode(files, sizes)
        if pool.started > 1 and self._device.type == "cuda":
            work_queues.warn_if_narrow()
        if pixels is not None:
            decoded.append(Decoded(rows, starts_of(3 * sizes.prod(1)), pixels))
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
