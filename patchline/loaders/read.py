"""The read stage: steps to chunks of encoded bytes."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

import numpy as np

from patchline.configs.job import Media
from patchline.errors import BadImageError
from patchline.io.files import is_remote, local_path
from patchline.io.waiting import URL_TIMEOUT, url_timeout
from patchline.loaders.chunk import HEADER, POSITION, Chunk, Content, Route, StepPart
from patchline.loaders.labels import Labels
from patchline.loaders.lending import lend
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe import compiled
from patchline.loaders.recent import RecentResults
from patchline.loaders.sample import Reject, Sample, read_bytes, with_field
from patchline.loaders.schedule.steps import Step
from patchline.loaders.sources.members import Member
from patchline.loaders.sources.videos import StoredVideo, fetch_video, is_video, may_be_video

REMOTE_READS = 192  # at a time, unless the user sets it. At 100 ms each, 1,000 images a second take over 100.
REMOTE_VIDEO_READS = 16  # Each may take a large temporary file.
_REMEMBERED_VIDEOS = 4
_DECODED_IMAGE = "not a video: it is a decoded image. Set media to all to take both"
_BLOCK_BYTES_PER_SAMPLE, _SMALLEST_BLOCK, _LARGEST_BLOCK = 2**20, 2**23, 2**26
_FILLED_SHARE = 0.85  # of a block, which leaves room for files that are larger than the latest ones

_Outcome = Content | StoredVideo | Reject  # of reading one row


class BlockPool:
    """Memory for chunks of files. It is used again, because fresh pages cost more than the reading does."""

    def __init__(self, max_samples: int) -> None:
        self.block_bytes = min(max(max_samples * _BLOCK_BYTES_PER_SAMPLE, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._spare: deque[np.ndarray] = deque()

    def take(self) -> np.ndarray:
        """A block, which comes back by itself once no slice of it is left."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(self.block_bytes, np.uint8)
        return lend(memory, self._spare.append, memory)


class Reader:
    """Makes chunks of at most `max_samples`, and of about a block's worth of bytes. Any thread may call it."""

    def __init__(
        self,
        max_samples: int,
        max_file_bytes: int,
        labels: Labels | None,
        remote_threads: Executor,
        remote_reads: int = REMOTE_READS,
        timeout: float = URL_TIMEOUT,
        media: Media = "images",
    ) -> None:
        self._media = media
        self._videos: RecentResults[StoredVideo] = RecentResults(_REMEMBERED_VIDEOS)
        self._remote_reads = remote_reads
        self._timeout = timeout
        self._max_samples = max_samples
        self._max_file_bytes = max_file_bytes
        self._labels = labels
        self._remote_threads = remote_threads
        self._blocks = BlockPool(max_samples)
        self._fitting_samples = max_samples  # how many files like the latest ones fit a block

    def unread_chunks(self, steps: Iterable[Step], *, join: bool) -> Iterator[Chunk]:
        """Cut a heavy step into chunks, which threads can share. With `join`, light steps go into one chunk.

        Most of a chunk's time under the interpreter lock does not depend on its length, so long chunks are cheaper.
        """
        held: list[Step] = []
        try:
            for step in self._with_timeout(steps):
                held.append(step)
                count = sum(len(step.samples) for step in held)
                if not join or not step.samples or count + len(step.samples) > self._fitting_samples:
                    ready, held = held, []
                    yield from self._cut(ready)
        except Exception:
            yield from self._cut(held)  # The steps before a source's error are still delivered.
            raise
        yield from self._cut(held)

    def _with_timeout(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Making a step may download a shard."""
        remaining = iter(steps)
        while True:
            with url_timeout(self._timeout):
                step = next(remaining, None)
            if step is None:
                return
            yield step

    def _cut(self, steps: list[Step]) -> Iterator[Chunk]:
        rest = _chunk_of(steps)
        while (pieces := math.ceil(len(rest.samples) / self._fitting_samples)) > 1:
            chunk, rest = rest.split(rest.sample_end(len(rest.samples) // pieces))
            yield chunk
        if rest.steps:
            yield rest

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Fill in the contents and labels. If the files are larger than expected, they come as several chunks."""
        if self._labels is not None:
            chunk.samples, chunk.labels = self._labels.look_up(chunk.samples)
        while chunk.steps:
            chunk.contents, unread = self._read_without_gil(chunk.samples)
            done, chunk = chunk.split(self._read_rest_of_sample(chunk, self._read_in_python(chunk, unread)))
            if done_bytes := sum(map(len, done.contents)):
                fitting = int(_FILLED_SHARE * self._blocks.block_bytes * len(done.samples) / done_bytes)
                self._fitting_samples = min(max(fitting, 1), self._max_samples)
            yield done
            del done  # Its block is free again as soon as it is decoded.

    def _read_without_gil(self, samples: list[Sample | Reject]) -> tuple[list[Any], list[int]]:
        """The contents of as many samples as fit a block, and the rows among them that are still to be read."""
        contents: list[Any] = [getattr(sample, "image", None) for sample in samples]
        if self._media != "images":  # Whatever may be a video is left to `_read_one`.
            is_left = (isinstance(sample, Sample) and may_be_video(sample, self._media) for sample in samples)
            contents = [None if left else x for x, left in zip(contents, is_left, strict=True)]
        locations = [
            None if type(x) is bytes else x.range if isinstance(x, Member) else local_path(x) for x in contents
        ]
        limit = self._max_file_bytes
        if compiled.extension is None or not any(locations):
            return contents, [row for row, x in enumerate(contents) if type(x) is not bytes or len(x) > limit]
        block = self._blocks.take()
        sizes = np.frombuffer(compiled.extension.read_files(locations, block, min(limit, len(block))), np.int64)
        ends = sizes.clip(0).cumsum().tolist()
        return list(map(block.__getitem__, map(slice, [0, *ends], ends))), np.flatnonzero(sizes < 0).tolist()

    def _read_in_python(self, chunk: Chunk, rows: list[int]) -> int:
        """Read or reject `rows`, until they too fill a block. Returns how many of the chunk's rows are then done."""
        if any(is_remote(getattr(chunk.samples[row], "image", None)) for row in rows):
            with url_timeout(self._timeout):
                return self._read_concurrently(chunk, rows)
        read_so_far = 0
        for row in rows:
            if read_so_far > self._blocks.block_bytes:
                return row
            read_so_far += _fill(chunk, row, self._read_one(chunk.samples[row]))
        return len(chunk.contents)

    def _read_concurrently(self, chunk: Chunk, rows: list[int]) -> int:
        """Start another read whenever one ends, so that a slow server holds up no other row of the chunk."""
        waiting = deque(rows)
        running: dict[Future[_Outcome], int] = {}
        ended: SimpleQueue[Future[_Outcome]] = SimpleQueue()
        read_so_far = 0
        while True:
            while waiting and len(running) < self._remote_reads and read_so_far <= self._blocks.block_bytes:
                row = waiting.popleft()
                future = self._remote_threads.submit(self._read_one, chunk.samples[row])
                running[future] = row
                future.add_done_callback(ended.put)
            if not running:
                return waiting[0] if waiting else len(chunk.contents)
            future = ended.get()
            read_so_far += _fill(chunk, running.pop(future), future.result())

    def _read_rest_of_sample(self, chunk: Chunk, done: int) -> int:
        """If the block filled up within a sample, read its other images too. Returns how many rows are then done."""
        end = chunk.sample_end(done)
        chunk.contents += [b""] * (end - len(chunk.contents))
        for row in range(done, end):
            with url_timeout(self._timeout):
                _fill(chunk, row, self._read_one(chunk.samples[row]))
        return end

    def _read_one(self, sample: Sample | Reject) -> _Outcome:
        if isinstance(sample, Sample) and isinstance(sample.image, Pixels):
            return Reject(sample.id, _DECODED_IMAGE) if self._media == "video" else b""
        try:
            if isinstance(sample, Sample) and is_video(sample, self._media):
                return self._videos.get(sample.image, lambda: fetch_video(sample.image, self._max_file_bytes))
            return read_bytes(sample, self._max_file_bytes) if isinstance(sample, Sample) else sample
        except BadImageError as error:
            return Reject(sample.id, str(error))


def _chunk_of(steps: list[Step]) -> Chunk:
    """The steps as one unread chunk, with a row for each image."""
    samples = [sample for step in steps for sample in step.samples]
    if not any(type(getattr(sample, "image", None)) is tuple for sample in samples):
        parts = [StepPart(step, len(step.samples), True) for step in steps]
        return Chunk(samples, [], np.zeros(len(samples), HEADER), [], parts)
    rows: list[Sample | Reject] = []
    positions = []
    parts = []
    for step in steps:
        first = len(rows)
        for sample in step.samples:
            if isinstance(sample, Sample) and type(images := sample.image) is tuple:
                rows += [with_field(sample, "image", image) for image in images or [b""]]
                positions += [(place, len(images)) for place in range(len(images) or 1)]
            else:
                rows.append(sample)
                positions.append((0, 1))
        parts.append(StepPart(step, len(rows) - first, True))
    return Chunk(rows, [], np.zeros(len(rows), HEADER), [], parts, np.array(positions, POSITION))


def _fill(chunk: Chunk, row: int, content: _Outcome) -> int:
    """Put what reading gave into its row. Returns its length."""
    if isinstance(content, Reject):
        chunk.samples[row] = content
        chunk.headers["route"][row] = Route.REJECTED
        content = b""
    elif isinstance(content, StoredVideo):
        chunk.headers["route"][row] = Route.VIDEO
    chunk.contents[row] = content
    return len(content)
