"""Ready images to a `Batch` on the device, through DALI or, without it, through NumPy."""

import importlib
import queue
import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch

from patchline.batch import Batch
from patchline.configs.job import Backend
from patchline.configs.plan import Processor
from patchline.errors import PatchlineError, first_line
from patchline.loaders import pillow_path
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject

Graph = Callable[[Sequence[Ready]], torch.Tensor]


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
            warnings.warn(f"{problem}, so Pillow decodes on the CPU, which is slower", stacklevel=3)
        return "pillow"
    return "dali"


class Assembler:
    """Safe to call from many threads: each call borrows a graph of its own."""

    def __init__(
        self, processor: Processor, device: torch.device, preparer: Preparer, new_graph: Callable[[], Graph] | None
    ) -> None:
        self._processor, self._device, self._preparer, self._new_graph = processor, device, preparer, new_graph
        self._idle: queue.SimpleQueue[Graph] = queue.SimpleQueue()

    def __call__(self, images: list[Ready]) -> tuple[Batch | None, list[Reject]]:
        rejects: list[Reject] = []
        if not images:
            return None, rejects
        if self._new_graph is None:
            return self._batch(images, self._without_dali(images)), rejects
        try:
            graph = self._idle.get_nowait()
        except queue.Empty:
            graph = self._new_graph()
        parts = self._through(graph, images, rejects)
        self._idle.put(graph)
        if len(parts) <= 1:
            return self._batch(*parts[0]) if parts else None, rejects
        kept = [image for part, _ in parts for image in part]
        return self._batch(kept, self._completed(lambda: torch.cat([pixels for _, pixels in parts]))), rejects

    def release(self) -> None:
        """Drop the graphs, with their threads and memory."""
        self._idle = queue.SimpleQueue()

    def _through(
        self, graph: Graph, images: list[Ready], rejects: list[Reject]
    ) -> list[tuple[list[Ready], torch.Tensor]]:
        """Halve a failing batch until the culprit is alone, then let Pillow decode it or name its damage."""
        from patchline.loaders.dali_graph import DaliError

        try:
            return [(images, graph(images))]
        except DaliError:
            first = images[0]
            if len(images) == 1 and not isinstance(first.content, bytes):
                raise  # No file is to blame when a finished picture fails.
        if len(images) > 1:
            half = len(images) // 2
            return self._through(graph, images[:half], rejects) + self._through(graph, images[half:], rejects)
        result = self._preparer.decode(Encoded(first.id, first.metadata, bytes(first.content)))
        if isinstance(result, Ready):
            return self._through(graph, [result], rejects)
        rejects.append(result)
        return []

    def _without_dali(self, images: list[Ready]) -> torch.Tensor:
        rows = [pillow_path.cut(np.asarray(image.content), self._processor.patches).ravel() for image in images]
        return self._completed(lambda: torch.from_numpy(np.concatenate(rows)).to(self._device))

    def _completed(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run `work` beside the consumer's stream, and wait for it."""
        if self._device.type != "cuda":
            return work()
        stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(stream):
            result = work()
        stream.synchronize()
        return result

    def _batch(self, images: list[Ready], pixels: torch.Tensor) -> Batch:
        patches, canvases = self._processor.patches, [image.geometry.canvas for image in images]
        return Batch(
            ids=[image.id for image in images],
            pixels=pixels.view(-1, patches.width) if patches else pixels.view(len(images), 3, *canvases[0]),
            grids=[(h // patches.size, w // patches.size) for h, w in canvases] if patches else [(1, 1)] * len(images),
            sizes=[(image.width, image.height) for image in images],
            metadata=[image.metadata for image in images],
            processor=self._processor,
        )
