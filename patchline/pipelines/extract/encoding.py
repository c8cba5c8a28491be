"""A batch through the encoder and on to the host, in smaller pieces once the device has run out of memory."""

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

_MAX_FAILED_ALONE = 3  # With more in a row, the device is more likely to blame than the images.
Outcome = tuple[Any, list[Mapping[str, Any]], list[Reject]]  # rows or None, their metadata, and rejects


@dataclass(frozen=True)
class Encoding:
    """Features that the device may still be working on."""

    batch: Batch
    features: torch.Tensor | None = None  # None if one image was too much for the device
    grids: list[tuple[int, int]] | None = None  # of tokens
    copied: torch.cuda.Event | None = None

    def wait(self) -> Outcome:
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
    def __init__(self, encoder: Encoder, stored_dtype: str) -> None:
        self._encoder, self._dtype = encoder, getattr(torch, stored_dtype)
        self._too_many_rows: int | None = None  # the fewest rows of pixels with which memory ran out
        self._failed_alone = 0
        self.shrunk = False

    def start(self, batch: Batch) -> list[Encoding]:
        """Queues the work without waiting for it. Rows count, not images, so a huge image slows no others down."""
        rows = len(batch.pixels)
        if len(batch) == 1 or self._too_many_rows is None or rows < 0.75 * self._too_many_rows:
            try:
                started, self._failed_alone = [self._start(batch)], 0
                return started
            except torch.OutOfMemoryError:
                pass  # Past this block, the traceback no longer holds the attempt's tensors.
            torch.cuda.empty_cache()  # DALI cannot use what torch keeps.
            if len(batch) == 1:
                self._failed_alone += 1
                if self._failed_alone > _MAX_FAILED_ALONE:
                    raise PatchlineError(
                        f"{batch.ids[0]} and the images before it do not fit on the device even alone: free it and "
                        "run again, or leave out huge images with loader.max_image_pixels"
                    )
                return [Encoding(batch)]
            self._too_many_rows, self.shrunk = rows, True
        return [encoding for half in split_batch(batch, (len(batch) + 1) // 2) for encoding in self.start(half)]

    def _start(self, batch: Batch) -> Encoding:
        result = self._encoder(batch)
        features, grids = (result.values, result.grids) if isinstance(result, PatchTokens) else (result, None)
        features = features.to(self._dtype)
        if not features.is_cuda:
            return Encoding(batch, features, grids)
        on_host, copied = features.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(features.device))
        return Encoding(batch, on_host, grids, copied)
