"""What decodes: the backend with its graphs and helpers, which outlive a pass. It starts the threads of each pass."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from patchline import work_queues
from patchline.configs.job import AugmentConfig, Backend, LoaderConfig
from patchline.devices import default_threads
from patchline.errors import PatchlineError, first_line
from patchline.loaders.assemble import Assembler
from patchline.loaders.fill import Filler
from patchline.loaders.graph_pool import GraphPool
from patchline.loaders.helpers import Helpers
from patchline.loaders.labels import Labels
from patchline.loaders.prefetch import Prefetcher
from patchline.loaders.prepare import Preparer
from patchline.loaders.schedule.steps import Step
from patchline.processors.plan import Processor

DaliOps = Callable[[Any, Any], Any]
_GRAPH_BATCH_SIZE = 256  # with a token budget and no batch size


def choose_backend(backend: Backend, device: torch.device) -> Literal["dali", "pillow"]:
    if backend == "pillow":
        return backend
    try:
        importlib.import_module("nvidia.dali")
    except ImportError as error:
        problem = f"DALI cannot be imported ({first_line(error)})"
        if backend == "dali":
            raise PatchlineError(f"{problem}: install nvidia-dali-cuda130, or use the backend pillow") from error
        if device.type == "cuda":
            warnings.warn(f"{problem}, so Pillow decodes on the CPU, which is slower", stacklevel=4)
        return "pillow"
    return "dali"


class Engine:
    def __init__(
        self, processor: Processor, config: LoaderConfig, device: torch.device, dali_ops: DaliOps | None = None
    ) -> None:
        self._processor, self._config, self._device = processor, config, device
        self.backend = choose_backend(config.backend, device)
        self._threads = threads = config.threads or default_threads()
        self._augments = augments = config.augment != AugmentConfig() or dali_ops is not None
        if self.backend != "dali" and (config.augment.jitters or config.augment.policy or dali_ops):
            raise PatchlineError(
                "colour jitter, policies and dali_ops need the backend dali: with Pillow, augment has crop and flip"
            )
        if dali_ops is not None and not callable(dali_ops):
            raise PatchlineError(f"dali_ops is {dali_ops!r:.80}, but must be a function of (images, random)")
        size = config.batch_size or _GRAPH_BATCH_SIZE
        self._helpers, self._graphs = Helpers(threads), None
        if self.backend == "dali":
            from patchline.loaders.dali_augment import Augmenter
            from patchline.loaders.dali_feeds import batch_feeds
            from patchline.loaders.dali_graph import DaliGraph

            augmenter = Augmenter(config.augment, dali_ops) if augments else None
            new_graph = functools.partial(DaliGraph, processor, device, size, max(1, threads // 2), augmenter)
            feeds = functools.partial(batch_feeds, processor, augmenter, device.type == "cuda")
            self._graphs = GraphPool(new_graph, feeds)
        self._assembler = Assembler(processor, device, self._graphs, size, config.max_batch_pixels)

    def run(
        self, steps: Iterable[Step], epoch: int = 0, labels: Labels | None = None, stop: threading.Event | None = None
    ) -> Prefetcher:
        """Closing the result sets `stop`, for steps that take long to make."""
        drawn_for = epoch if self._augments else None
        preparer = Preparer(self._processor, self._config, self.backend == "dali", drawn_for, self._helpers)
        filler, limit = Filler(preparer, self._assembler, labels), self._config.max_batch_pixels
        return Prefetcher(steps, preparer, filler, self._threads, self._on_wait, limit, stop or threading.Event())

    def _on_wait(self, seconds: float) -> None:
        if self._graphs is not None and self._graphs.kept_waiting(seconds) and self._device.type == "cuda":
            work_queues.warn_if_narrow()

    def release(self) -> None:
        """Free the decoders. The next pass starts new ones."""
        self._helpers.release()
        if self._graphs is not None and self._graphs.release() and self._device.type == "cuda":
            from patchline.loaders.dali_graph import release_unused_memory

            release_unused_memory()
