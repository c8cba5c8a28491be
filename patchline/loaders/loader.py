"""The public iterator over batches."""

import os
from collections.abc import Iterator
from typing import Self

import torch

from patchline.batch import Batch
from patchline.configs.job import MAX_BATCH_PIXELS, MAX_FILE_BYTES, MAX_IMAGE_PIXELS, Backend, build_job
from patchline.configs.plan import Processor
from patchline.configs.processor import load_processor
from patchline.devices import resolve_device, usable_cores
from patchline.errors import PatchlineError
from patchline.loaders.assemble import Assembler, Graph, choose_backend
from patchline.loaders.prefetch import Prefetcher
from patchline.loaders.prepare import Preparer
from patchline.loaders.sample import Reject
from patchline.loaders.sources import SourceSpec, open_source


class Loader:
    """Iterates over a source in its order, as uint8 batches on `device`. Each iteration is one full pass.

    A file that gives no image goes to `rejects`, or raises with `strict=True`. docs/loading.md has the options.
    """

    def __init__(
        self,
        source: SourceSpec,
        processor: str | os.PathLike[str] | Processor,
        *,
        batch_size: int = 64,
        device: str | torch.device = "auto",
        backend: Backend = "auto",
        strict: bool = False,
        threads: int | None = None,
        max_image_pixels: int = MAX_IMAGE_PIXELS,
        max_file_bytes: int = MAX_FILE_BYTES,
        max_batch_pixels: int = MAX_BATCH_PIXELS,
    ) -> None:
        if batch_size is None:
            raise PatchlineError("batch_size is None, but must be a whole number above zero")
        threads = min(usable_cores(), 32) if threads is None else threads
        options = {"batch_size": batch_size, "backend": backend, "strict": strict, "threads": threads}
        limits = {"image_pixels": max_image_pixels, "file_bytes": max_file_bytes, "batch_pixels": max_batch_pixels}
        self._config = build_job({"loader": options | {f"max_{name}": value for name, value in limits.items()}}).loader
        self.device = target = resolve_device(device)
        self._source = open_source(source)
        self.processor = plan = processor if isinstance(processor, Processor) else load_processor(processor)
        self.backend = choose_backend(backend, self.device)
        self.rejects: list[Reject] = []

        def new_graph() -> Graph:
            from patchline.loaders.dali_graph import DaliGraph

            return DaliGraph(plan, target, batch_size, max(1, threads // 2))

        use_dali = self.backend == "dali"
        self._preparer = Preparer(plan, self._config, use_dali)
        self._assembler = Assembler(plan, target, self._preparer, new_graph if use_dali else None)
        self._passes: set[Prefetcher] = set()

    @property
    def skipped(self) -> int:
        """How many entries of the source were passed over as not being images."""
        return self._source.skipped

    def __iter__(self) -> Iterator[Batch]:
        self.rejects = rejects = []
        delivered = False
        steps = Prefetcher(self._source, self._preparer, self._assembler, self._config)
        self._passes.add(steps)
        try:
            for batch, new_rejects in steps:
                rejects += new_rejects
                if rejects and self._config.strict:
                    raise PatchlineError(f"{rejects[0].id}: {rejects[0].reason}. Without strict, it would be a reject")
                if batch is not None:
                    delivered = True
                    if batch.pixels.is_cuda:  # Its memory is reused only after this stream's work on it.
                        batch.pixels.record_stream(torch.cuda.current_stream(self.device))
                    yield batch
        finally:
            steps.close()
            interrupted = steps not in self._passes
            self._passes.discard(steps)
        if interrupted:
            raise PatchlineError("the loader was closed in the middle of this pass: start a new one")
        if not delivered:
            first = (
                f": all {len(rejects)} were rejected, such as {rejects[0].id} ({rejects[0].reason})" if rejects else ""
            )
            raise PatchlineError(f"{self._source.name} gave no usable image{first}")

    def close(self) -> None:
        """Stop all threads and free the decoders. It can be repeated, and a later pass starts afresh."""
        while self._passes:
            self._passes.pop().close()
        self._assembler.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
