"""The threads of one pass over a source: reading, CPU decoding and batch assembly, all ahead of the consumer."""

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from patchline.batch import Batch
from patchline.configs.job import LoaderConfig
from patchline.loaders.assemble import Assembler
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.storage import is_remote

Step = tuple[Batch | None, list[Reject]]
_Chunk = Future[list[Ready | Reject | Future[Ready | Reject]]]

_ASSEMBLERS = 2
_LOCAL_READERS = 2  # Local reads are short, so more threads would only queue for the interpreter lock.
_REMOTE_READERS = 32
_LOCAL_CHUNK = 32
_AHEAD_BYTES = 256 * 2**20
_AHEAD_SAMPLES = 1024


class Prefetcher:
    """Steps come in the source's order, and an error in any thread is raised at its place in that order."""

    def __init__(
        self, samples: Iterable[Sample | Reject], preparer: Preparer, assembler: Assembler, config: LoaderConfig
    ) -> None:
        self._samples, self._preparer, self._assembler, self._config = samples, preparer, assembler, config
        self._local, self._remote, self._decoders, self._assemblers = (
            ThreadPoolExecutor(count, "patchline")
            for count in (_LOCAL_READERS, _REMOTE_READERS, config.threads, _ASSEMBLERS)
        )
        self._steps: queue.Queue[Future[Step] | BaseException | None] = queue.Queue(_ASSEMBLERS)
        self._closed = threading.Event()
        self._feeder = threading.Thread(target=self._feed, name="patchline-feeder", daemon=True)
        self._feeder.start()

    def __iter__(self) -> Iterator[Step]:
        while not self._closed.is_set() and (step := self._steps.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            yield step.result()

    def close(self) -> None:
        self._closed.set()
        pools = (self._local, self._remote, self._decoders, self._assemblers)
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        while self._feeder.is_alive():
            self._drain()
            self._feeder.join(0.01)
        for pool in pools:
            pool.shutdown()
        self._drain()
        self._steps.put(None)

    def _drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._steps.get_nowait()

    def _feed(self) -> None:
        try:
            with contextlib.closing(self._prepared()) as prepared:
                for images, rejects in self._groups(prepared):
                    self._steps.put(self._assemblers.submit(self._assemble, images, rejects))
            self._steps.put(None)
        except BaseException as error:
            self._steps.put(error)

    def _assemble(self, images: list[Ready], rejects: list[Reject]) -> Step:
        batch, late = self._assembler(images)
        return batch, late + rejects

    def _groups(self, prepared: Iterator[Ready | Reject]) -> Iterator[tuple[list[Ready], list[Reject]]]:
        """Batches, full in spite of rejects, and bounded by their pixels."""
        config = self._config
        images: list[Ready] = []
        rejects: list[Reject] = []
        pixels = 0
        for item in prepared:
            if isinstance(item, Reject):
                rejects.append(item)
            else:
                pixels += item.device_pixels
                if images and pixels > config.max_batch_pixels:
                    yield images, rejects
                    images, rejects, pixels = [], [], item.device_pixels
                images.append(item)
            if len(images) == config.batch_size or (rejects and config.strict):
                yield images, rejects
                images, rejects, pixels = [], [], 0
        yield images, rejects

    def _prepared(self) -> Generator[Ready | Reject, None, None]:
        """Read ahead by as many samples as, at the size of the latest ones, fit into `_AHEAD_BYTES`."""
        samples = iter(self._samples)
        pending: deque[_Chunk] = deque()
        ahead, allowed, typical_bytes = 0, _LOCAL_CHUNK, _AHEAD_BYTES / _LOCAL_CHUNK
        while True:
            while ahead < allowed and (first := next(samples, None)) is not None:
                remote = isinstance(first, Sample) and is_remote(first.image)
                chunk = [first, *itertools.islice(samples, 0 if remote else _LOCAL_CHUNK - 1)]
                pending.append((self._remote if remote else self._local).submit(self._probe, chunk))
                ahead += len(chunk)
            if not pending:
                return
            for entry in pending.popleft().result():
                item = entry.result() if isinstance(entry, Future) else entry
                ahead -= 1
                if isinstance(item, Ready):
                    size = len(item.content) if isinstance(item.content, bytes) else item.content.nbytes
                    typical_bytes += (size - typical_bytes) / 8
                yield item
            allowed = min(max(int(_AHEAD_BYTES / typical_bytes), _LOCAL_CHUNK), _AHEAD_SAMPLES)

    def _probe(self, chunk: list[Sample | Reject]) -> list[Ready | Reject | Future[Ready | Reject]]:
        items = self._preparer.probe(chunk)
        return [self._decoders.submit(self._preparer.decode, x) if isinstance(x, Encoded) else x for x in items]
