"""The probe stage: each file's size and decoder, from its header, and chunks that are small enough to decode."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from patchline.configs.job import LoaderConfig
from patchline.errors import BadImageError
from patchline.loaders.chunk import Chunk, Flaw, Route
from patchline.loaders.geometry_table import GeometryTable, peak_pixels
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe import compiled
from patchline.loaders.probe.pillow_header import open_image

SMALLEST_SIDE_FOR_DALI = 64  # The GPU decoder gets the colours of tiny JPEGs wrong, and they cost the CPU little.
_HOST_COPIES = 4  # A pixel that Pillow decodes counts this many times, since it passes through the host's memory too.
_LARGE_PIXELS = 2**22
_THREADS_PER_HARDWARE_DECODER = 24  # On an H100, about so many threads of the hybrid decoder equal the hardware one.
_FEEDING_THREADS = 3  # So many are kept busy by reading and parsing large photos for the hardware decoder.


def flaw_reason(header: np.void) -> str:
    """The reject's reason for a JPEG with this flaw."""
    if header["flaw"] == Flaw.STRAY_MARKER:
        return f"damaged: the JPEG's image data has a stray marker at byte {header['flaw_at']}"
    if header["flaw"] == Flaw.TOO_DEEP:
        return "unsupported: a 12-bit or 16-bit JPEG, which Pillow cannot read either. Convert it to 8 bits"
    return "truncated: the JPEG ends before its end-of-image marker"


def is_always_for_hardware(route: int, height: int, width: int) -> bool:
    """Whether a file with this header goes to a GPU's hardware decoder, however many threads the loader has."""
    is_baseline = route in (Route.FULL_CHROMA, Route.SUBSAMPLED)
    return is_baseline and min(height, width) >= SMALLEST_SIDE_FOR_DALI and height * width < _LARGE_PIXELS


class Prober:
    """Call it with a chunk that has been read, from any thread. It decodes nothing."""

    def __init__(
        self, config: LoaderConfig, geometries: Sequence[GeometryTable], use_dali: bool, gpu_threads: int
    ) -> None:
        """`geometries` has a table for each processor. `gpu_threads` work for a GPU's decoders: 0 without a GPU."""
        self._config = config
        self._geometries = geometries
        self._use_dali = use_dali
        hybrid_threads = max(gpu_threads - _FEEDING_THREADS, 0)
        self._hybrid_share = hybrid_threads / (hybrid_threads + _THREADS_PER_HARDWARE_DECODER)

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        self._read_headers(chunk)
        self._check_pixels(chunk)
        self._choose_routes(chunk)
        costs = self._device_pixels(chunk)
        probed_at = time.perf_counter()
        for start, stop in runs_within(costs, self._config.max_batch_pixels, chunk.sample_end):
            part, chunk = chunk.split(stop - start)
            part.device_pixels = int(costs[start:stop].sum())
            part.probed_at = probed_at
            yield part

    def _read_headers(self, chunk: Chunk) -> None:
        """The extension reads JPEG, PNG and WebP. Pillow reads the headers of whatever that leaves without a size."""
        headers, rejected = chunk.headers, chunk.rows_on(Route.REJECTED)
        if compiled.extension is not None:
            compiled.extension.probe_files(chunk.contents, headers)
            headers["route"][rejected] = Route.REJECTED
        is_unknown = (headers["size"].prod(1) == 0) & (headers["route"] != Route.REJECTED)
        has_image = chunk.positions["count"] > 0
        headers["route"][is_unknown & ~has_image] = Route.NO_IMAGE
        for row in np.flatnonzero(is_unknown & has_image).tolist():
            if isinstance(image := getattr(chunk.samples[row], "image", None), Pixels):
                headers[row] = Route.IN_MEMORY, image.size, image.orientation, Flaw.SOUND, 0
                continue
            try:
                if headers["flaw"][row]:
                    raise BadImageError(flaw_reason(headers[row]))
                content = bytes(chunk.contents[row])
                file = open_image(content)
                if file.width * file.height > self._config.max_image_pixels:  # The product may not fit an int64.
                    raise BadImageError(self._too_large(file.height, file.width))
                headers["size"][row] = file.size[::-1]
                headers["route"][row] = Route.PILLOW
                if file.format == "JPEG" and content.endswith(b"\0"):  # Pillow takes a download's padding for pixels.
                    headers[["flaw", "flaw_at"]][row] = Flaw.NO_END, len(content.rstrip(b"\0"))
            except BadImageError as error:
                chunk.reject(row, str(error))

    def _check_pixels(self, chunk: Chunk) -> None:
        sizes = chunk.headers["size"]
        for row in np.flatnonzero(sizes.prod(1) > self._config.max_image_pixels).tolist():
            chunk.reject(row, self._too_large(*sizes[row]))

    def _too_large(self, height: int, width: int) -> str:
        limit = self._config.max_image_pixels
        return f"too large: {width} x {height} is over the limit of {limit:,} pixels (loader.max_image_pixels)"

    def _choose_routes(self, chunk: Chunk) -> None:
        routes, sizes = chunk.headers["route"], chunk.headers["size"]
        is_for_pillow = sizes.min(1) < SMALLEST_SIDE_FOR_DALI if self._use_dali else True
        routes[is_for_pillow & (routes <= Route.HYBRID)] = Route.PILLOW
        # Large photos saturate the hardware decoder, so the hybrid one takes a share. A hash of the file's length picks
        # them: the two round differently, and an image's pixels must not depend on its batch.
        is_for_hardware = (routes == Route.FULL_CHROMA) | (routes == Route.SUBSAMPLED)
        for row in np.flatnonzero(is_for_hardware & (sizes.prod(1) >= _LARGE_PIXELS)).tolist():
            if len(chunk.contents[row]) * 0.6180339887498949 % 1 < self._hybrid_share:
                routes[row] = Route.HYBRID

    def _device_pixels(self, chunk: Chunk) -> np.ndarray:
        """For each row, the larger of the decoded image and its views, each at its largest during the resize."""
        costs, rows = np.zeros(len(chunk.samples), np.int64), chunk.live_rows()
        sizes = chunk.headers["size"][rows]
        resized = np.zeros(len(rows), np.int64)
        for geometries in self._geometries:
            views, lengths = geometries.look_up(sizes, chunk.positions["count"][rows])
            np.add.at(resized, np.arange(len(rows)).repeat(lengths), peak_pixels(views))
        routes = chunk.headers["route"][rows]
        decoded = sizes.prod(1) * np.where((routes == Route.PILLOW) | (routes == Route.IN_MEMORY), _HOST_COPIES, 1)
        costs[rows] = np.maximum(decoded, resized)
        return costs


def runs_within(costs: np.ndarray, limit: int, sample_end: Callable[[int], int] = int) -> Iterator[tuple[int, int]]:
    """Cut the rows into one or more runs of about equal cost, each at most `limit`. A dearer row is alone.

    A run goes past the limit to hold the rest of a sample, whose end `sample_end` gives.
    """
    totals, start, spent = costs.cumsum(), 0, 0
    while len(costs) - start > 1 and (rest := int(totals[-1]) - spent) > limit:
        target = min(limit, rest // math.ceil(rest / limit) + int(costs[start:].max()))
        stop = sample_end(max(int(totals.searchsorted(spent + target, "right")), start + 1))
        if stop == len(costs):
            break
        yield start, stop
        start, spent = stop, int(totals[stop - 1])
    yield start, len(costs)
