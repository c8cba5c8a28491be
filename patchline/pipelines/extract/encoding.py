"""Encode batches and copy their features to the host, splitting batches once the device has run out of memory."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from patchline.batch import Batch, split_batch
from patchline.encoders.base import Encoder, PatchTokens
from patchline.errors import PatchlineError
from patchline.loaders.sample import Reject
from patchline.pipelines.store.rows import feature_rows

_MAX_FAILED_ALONE = 3  # If more single images in a row run out of memory, the device is at fault, not the images.
Outcome = tuple[Any, list[Mapping[str, Any]], list[Reject]]  # rows or None, their metadata, and rejects


@dataclass(frozen=True)
class Encoding:
    """A batch's features, which the device may still be computing or copying."""

    batch: Batch
    features: torch.Tensor | None = None  # None if one image was too much for the device
    grids: list[tuple[int, int]] | None = None  # the rows and columns of each image's tokens, with `pooling=tokens`
    copied: torch.cuda.Event | None = None

    def wait(self) -> Outcome:
        """Wait for the features, and return them as rows. An image whose features are not finite becomes a reject."""
        batch = self.batch
        if self.features is None:
            reason = "out of memory: it does not fit on the device even alone. Free the GPU or lower the resolution"
            return None, [], [Reject(batch.ids[0], reason)]
        if self.copied is not None:
            self.copied.synchronize()
        values = self.features.numpy()
        rows, finite = feature_rows(batch, values, self.grids)
        reason = f"non-finite: the model gave NaN or infinity, or more than {values.dtype} holds"
        rejects = [Reject(id_, reason) for id_ in itertools.compress(batch.ids, ~finite)]
        return rows.filter(finite) if rejects else rows, list(itertools.compress(batch.metadata, finite)), rejects


class ShrinkingEncoder:
    """Runs an encoder on batches, and halves those that would not fit in the device's memory."""

    def __init__(self, encoder: Encoder, stored_dtype: str) -> None:
        self._encoder = encoder
        self._dtype = getattr(torch, stored_dtype)
        self._too_many_rows: int | None = None  # the fewest rows of pixels with which memory ran out
        self._failed_alone = 0
        self.shrunk = False

    def start(self, batch: Batch) -> list[Encoding]:
        """Queue a batch on the device without waiting for it.

        The limit counts rows of pixels and not images, so one huge image does not shrink the batches after it.
        """
        rows = len(batch.pixels)
        if len(batch) == 1 or self._too_many_rows is None or rows < 0.75 * self._too_many_rows:
            try:
                encoding = self._start(batch)
                self._failed_alone = 0
                return [encoding]
            except torch.OutOfMemoryError:
                pass  # Past this block, the traceback no longer holds the attempt's tensors.
            torch.cuda.empty_cache()  # DALI cannot use the memory that torch has cached.
            if len(batch) == 1:
                self._failed_alone += 1
                if self._failed_alone > _MAX_FAILED_ALONE:
                    raise PatchlineError(
                        f"{batch.ids[0]} and the images before it do not fit on the device even alone: free it and "
                        "run again, or leave out huge images with loader.max_image_pixels"
                    )
                return [Encoding(batch)]
            self._too_many_rows = rows
            self.shrunk = True
        return [encoding for half in split_batch(batch, (len(batch) + 1) // 2) for encoding in self.start(half)]

    def _start(self, batch: Batch) -> Encoding:
        result = self._encoder(batch)
        features, grids = (result.values, result.grids) if isinstance(result, PatchTokens) else (result, None)
        features = features.to(self._dtype)
        if not features.is_cuda:
            return Encoding(batch, features, grids)
        on_host = features.to("cpu", non_blocking=True)
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(features.device))
        return Encoding(batch, on_host, grids, copied)
