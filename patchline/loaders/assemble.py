"""Ready images to a `Batch` on the device, through DALI or, without it, through NumPy."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import torch

from patchline.batch import Batch, as_column
from patchline.loaders import pillow_path
from patchline.loaders.graph_pool import DaliError, GraphPool
from patchline.loaders.labels import Labels
from patchline.loaders.prepare import Encoded, Preparer, Ready
from patchline.loaders.sample import Reject
from patchline.processors.plan import Processor

Piece = tuple[list[Ready], torch.Tensor]  # images, and their finished bytes on the device


class Assembler:
    """Safe to call from many threads."""

    def __init__(
        self,
        processor: Processor,
        device: torch.device,
        graphs: GraphPool | None,
        max_images: int,
        max_pixels: int,
    ) -> None:
        self._processor, self._device, self._graphs = processor, device, graphs
        self._max_images, self._max_pixels = max_images, max_pixels
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pieces(self, images: list[Ready], preparer: Preparer, rejects: list[Reject]) -> list[Piece]:
        """Adds to `rejects` the images whose damage shows only now."""
        if not images:
            return []
        if self._stream is not None:  # A new thread starts on GPU 0, and leaving a stream would open a context there.
            torch.cuda.set_device(self._device)
        if self._graphs is None:
            return [(images, self._without_dali(images))]
        return [piece for run in self._runs(images) for piece in self._through(self._graphs, run, preparer, rejects)]

    def batch(self, pieces: list[Piece], labels: Labels | None, repeats: int) -> Batch:
        images = [image for part, _ in pieces for image in part]
        pixels = pieces[0][1] if len(pieces) == 1 else self._completed(lambda: torch.cat([p for _, p in pieces]))
        values = None if labels is None else as_column([labels.of(image.id, image.metadata) for image in images])
        patches, canvases = self._processor.patches, [image.geometry.canvas for image in images]
        return Batch(
            ids=[image.id for image in images],
            pixels=pixels.view(-1, patches.width) if patches else pixels.view(len(images), 3, *canvases[0]),
            grids=[(h // patches.size, w // patches.size) for h, w in canvases] if patches else [(1, 1)] * len(images),
            sizes=[(image.width, image.height) for image in images],
            metadata=[image.metadata for image in images],
            processor=self._processor,
            labels=self._completed(lambda: values.to(self._device)) if isinstance(values, torch.Tensor) else values,
            repeats=repeats,
        )

    def _runs(self, images: list[Ready]) -> Iterator[list[Ready]]:
        """What a graph decodes at once."""
        run: list[Ready] = []
        pixels = 0
        for image in images:
            pixels += image.device_pixels
            if run and (pixels > self._max_pixels or len(run) == self._max_images):
                yield run
                run, pixels = [], image.device_pixels
            run.append(image)
        yield run

    def _through(
        self, graphs: GraphPool, images: list[Ready], preparer: Preparer, rejects: list[Reject]
    ) -> list[Piece]:
        """Halve a failing batch until the culprit is alone, then let Pillow decode it or name its damage."""
        try:
            return [(images, graphs.run(images))]
        except DaliError as error:
            first = images[0]
            if len(images) == 1 and re.search("out of memory|bad_alloc|can't allocate", str(error), re.IGNORECASE):
                raise MemoryError(str(error)) from error
            if len(images) == 1 and first.is_finished:
                raise  # No file is to blame when a finished picture fails.
        if len(images) > 1:
            halves = images[: len(images) // 2], images[len(images) // 2 :]
            return [piece for half in halves for piece in self._through(graphs, half, preparer, rejects)]
        result = preparer.decode(Encoded(first.id, first.metadata, bytes(first.content)))
        if isinstance(result, Ready):
            return self._through(graphs, [result], preparer, rejects)
        rejects.append(result)
        return []

    def _without_dali(self, images: list[Ready]) -> torch.Tensor:
        pictures = (np.asarray(image.content)[:, :: -1 if image.draw and image.draw.flip else 1] for image in images)
        rows = [pillow_path.cut(picture, self._processor.patches).ravel() for picture in pictures]
        return self._completed(lambda: torch.from_numpy(np.concatenate(rows)).to(self._device))

    def _completed(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run `work` beside the consumer's stream, and wait for it."""
        if self._stream is None:
            return work()
        with torch.cuda.stream(self._stream):
            result = work()
        self._stream.synchronize()
        return result
