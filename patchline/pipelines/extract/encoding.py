"""Encode batches and copy their features to the host, splitting batches once the device has run out of memory."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchline.batch import Batch
from patchline.batch_ops import split_batch
from patchline.errors import PatchlineError, first_line
from patchline.loaders.sample import Reject
from patchline.memory import is_out_of_memory
from patchline.pipelines.extract.extractor import Extracted, Extractor
from patchline.pipelines.store.rows import feature_rows

_MAX_FAILED_ALONE = 3  # If more single images in a row run out of memory, the device is at fault, not the images.
Outcome = tuple[Any, list[Mapping[str, Any]], list[Reject]]  # rows or None, their metadata, and rejects


@dataclass(frozen=True)
class Encoding:
    """A batch's features, which the device may still be computing or copying."""

    batch: Batch
    results: Mapping[str | None, Extracted] | None = None  # by model; None if one image was too much for the device
    copied: torch.cuda.Event | None = None

    def wait(self) -> Outcome:
        """Wait for the features, and return them as rows. An image whose features are not finite becomes a reject."""
        batch = self.batch
        if self.results is None:
            reason = "out of memory: it does not fit on the device even alone. Free the GPU or lower the resolution"
            return None, [], [Reject(batch.ids[0], reason)]
        if self.copied is not None:
            self.copied.synchronize()
        columns = {}
        finite = np.ones(len(batch), bool)
        reasons: dict[int, str] = {}
        for key, result in self.results.items():
            columns[key], is_finite = result.columns()
            finite &= is_finite
            dtype = str(result.tensors["embedding"].dtype).removeprefix("torch.")
            reason = f"non-finite: {key or 'the model'} gave NaN or infinity, or more than {dtype} holds"
            reasons |= dict.fromkeys(np.flatnonzero(~is_finite).tolist(), reason)
        rows = feature_rows(batch, columns)
        rejects = [Reject(batch.ids[row], reasons[row]) for row in sorted(reasons)]
        return rows.filter(finite) if rejects else rows, list(itertools.compress(batch.metadata, finite)), rejects


class ShrinkingEncoder:
    """Runs a job's models on batches, and halves those that would not fit in the device's memory."""

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        self._extractors = extractors
        self._device = extractors[0].encoder.device
        self._too_many_bytes: int | None = None  # the fewest bytes of pixels with which memory ran out
        self._failed_alone = 0
        self.shrunk = False

    def start(self, batches: Sequence[Batch]) -> list[Encoding]:
        """Queue the same images, in a batch for each model, on the device without waiting for them.

        The limit counts bytes of pixels and not images, so one huge image does not shrink the batches after it.
        """
        batch = batches[0]
        size = sum(each.pixels.numel() for each in batches)
        if len(batch) == 1 or self._too_many_bytes is None or size < 0.75 * self._too_many_bytes:
            if (encoding := self._start_if_it_fits(batches)) is not None:
                self._failed_alone = 0
                return [encoding]
            torch.cuda.empty_cache()  # DALI cannot use the memory that torch has cached.
            if len(batch) == 1:
                self._failed_alone += 1
                if self._failed_alone > _MAX_FAILED_ALONE:
                    raise PatchlineError(
                        f"{batch.ids[0]} and the images before it do not fit on the device even alone: free it and "
                        "run again, or leave out huge images with loader.max_image_pixels"
                    )
                return [Encoding(batch)]
            self._too_many_bytes = size
            self.shrunk = True
        halves = zip(*(split_batch(each, (len(batch) + 1) // 2) for each in batches), strict=True)
        return [encoding for half in halves for encoding in self.start(half)]

    def _start_if_it_fits(self, batches: Sequence[Batch], *, is_retry: bool = False) -> Encoding | None:
        """Queue the batches, or return None if memory runs out.

        cuBLAS, cuDNN and Triton allocate outside PyTorch's cache, so they get a second try once that is emptied. What
        they need does not depend on the image, so their failure never makes a reject.
        """
        try:
            return self._start(batches)
        except torch.OutOfMemoryError:
            return None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if is_retry and len(batches[0]) == 1:
                raise PatchlineError(
                    f"memory ran out even for one image ({first_line(error)}): free the device, and run again"
                ) from error
        if is_retry:
            return None
        torch.cuda.empty_cache()  # Past the block above, the traceback no longer holds the attempt's tensors.
        return self._start_if_it_fits(batches, is_retry=True)

    def _start(self, batches: Sequence[Batch]) -> Encoding:
        results = {
            extract.columns.key: extract(batch) for extract, batch in zip(self._extractors, batches, strict=True)
        }
        if self._device.type != "cuda":
            return Encoding(batches[0], results)
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(self._device))
        return Encoding(batches[0], results, copied)
