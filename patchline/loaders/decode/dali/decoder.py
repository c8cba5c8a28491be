"""Decoding a chunk's ordinary JPEGs with DALI, on the GPU or on the CPU."""

import functools
import math
from concurrent.futures import Executor
from typing import Any

import numpy as np
from nvidia.dali import backend

from patchline import work_queues
from patchline.loaders.chunk import Chunk, Route, pick
from patchline.loaders.decode.dali.driver import NvjpegHandle
from patchline.loaders.decode.dali.pipeline import JpegPipeline, as_dali_batch, start_pipeline
from patchline.loaders.decode.dali.pool import PipelinePool
from patchline.loaders.decode.dali.tensors import to_torch
from patchline.loaders.decode.decoded import Decoded
from patchline.loaders.side_stream import SideStream
from patchline.ops._views import starts_of

# Each route has pipelines of its own. A batch that mixes chroma samplings under libjpeg's upsampling runs at half the
# speed, and one with progressive files would keep the hardware decoder waiting for the CPU.
ROUTES = (Route.FULL_CHROMA, Route.SUBSAMPLED, Route.HYBRID)
# Of two pipelines, one decodes while the other parses its next batch. The hybrid decoder gives each image one thread,
# so a few large photos at a time need more pipelines to keep the cores busy. With few cores, one is as fast.
_MAX_PIPELINES = {Route.FULL_CHROMA: 2, Route.SUBSAMPLED: 2, Route.HYBRID: 4}
_THREADS_PER_PIPELINE = 6
# For so many seconds chunks must have queued before another pipeline starts, which is about when that repays its start.
_PATIENCE = {Route.FULL_CHROMA: 4.0, Route.SUBSAMPLED: 4.0, Route.HYBRID: 1.0}


class DaliDecoder:
    """Any thread may use it."""

    def __init__(self, stream: SideStream, max_samples: int, threads: int, nvjpeg: NvjpegHandle) -> None:
        def start(route: Route) -> JpegPipeline:
            nvjpeg.wait()
            return start_pipeline(route, stream, max_samples, threads)

        self._stream = stream
        self._max_samples = max_samples
        useful = math.ceil(threads / _THREADS_PER_PIPELINE)
        self._pools = {
            route: PipelinePool(functools.partial(start, route), min(_MAX_PIPELINES[route], useful), _PATIENCE[route])
            for route in ROUTES
        }

    def decode(self, chunk: Chunk, thread_pool: Executor) -> tuple[list[Decoded], np.ndarray]:
        """The images on DALI's routes, and the rows that DALI refused."""
        if self._stream.cuda is None:  # On the CPU, one decoder serves all routes.
            rows = np.flatnonzero(np.isin(chunk.headers["route"], ROUTES))
            results = self._run(Route.FULL_CHROMA, chunk, rows)
        else:  # The hybrid decoder works on the cores while the hardware decoder does its part.
            rows = chunk.rows_on(Route.HYBRID)
            by_hybrid = thread_pool.submit(self._run, Route.HYBRID, chunk, rows) if len(rows) else None
            results = self._run(Route.FULL_CHROMA, chunk, chunk.rows_on(Route.FULL_CHROMA))
            results += self._run(Route.SUBSAMPLED, chunk, chunk.rows_on(Route.SUBSAMPLED))
            results += by_hybrid.result() if by_hybrid else []
        decoded, refused = [], []
        for rows, images in results:
            if images is None:
                refused += rows.tolist()
            else:
                lengths = 3 * chunk.headers["size"][rows].prod(1)
                decoded.append(Decoded(rows, starts_of(lengths), to_torch(images, int(lengths.sum()), self._stream)))
        return decoded, np.array(refused, np.int64)

    def _run(self, route: Route, chunk: Chunk, rows: np.ndarray) -> list[tuple[np.ndarray, Any]]:
        """Groups of `rows` with DALI's batch of their images, or with None for a file that is refused.

        That is one that fails, or decodes to another size than its header stated. DALI does not say which file it
        was, so the batch is halved until the culprit is alone.
        """
        if not len(rows):
            return []
        if len(rows) > self._max_samples:  # A chunk grows past its usual length to hold all images of a sample.
            return self._run_halves(route, chunk, rows)
        files, pool = as_dali_batch(pick(chunk.contents, rows)), self._pools[route]
        images, shapes = pool.run(files) or (None, None)
        if pool.started > 1 and self._stream.cuda is not None:
            work_queues.warn_if_narrow()
        if shapes is not None and np.array_equal(shapes.as_array()[:, :2], chunk.headers["size"][rows]):
            return [(rows, images)]
        if len(rows) == 1:
            return [(rows, None)]
        return self._run_halves(route, chunk, rows)

    def _run_halves(self, route: Route, chunk: Chunk, rows: np.ndarray) -> list[tuple[np.ndarray, Any]]:
        return [group for half in np.array_split(rows, 2) for group in self._run(route, chunk, half)]

    def close(self) -> None:
        """Drop the pipelines. DALI's memory pool keeps their GPU memory until it is asked for it."""
        had_pipelines = any(pool.started for pool in self._pools.values())
        self._pools.clear()
        if had_pipelines and self._stream.cuda is not None:
            backend.ReleaseUnusedMemory()
