"""What loaders produce and encoders take: packed uint8 pixels, and their way to transformers' tensors."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.processors.kinds import KINDS
from patchline.processors.plan import Processor, ToHf


class Batch:
    """Images as the processor resized and cut them, before normalisation. The batch owns its memory.

    A `Loader` yields batches. Pass one to an encoder, or call `to_hf` for a transformers model.

    Example:
        >>> for batch in patchline.Loader("samples/", encoder.processor):
        ...     features = dict(zip(batch.ids, encoder(batch)))
    """

    # This is not a dataclass, because Lightning takes those apart to cast their tensors.
    ids: list[str]
    pixels: Tensor  # uint8: [images, 3, height, width], or [patches, 3 * patch_size**2] image after image
    grids: list[tuple[int, int]]  # rows and columns of patches in each image; (1, 1) for a whole image
    sizes: list[tuple[int, int]]  # width and height of each upright original
    metadata: list[dict[str, Any]]  # the source's other columns, for each image
    processor: Processor
    labels: Tensor | list[Any] | None  # with the loader's `labels`
    repeats: int  # how many of the last images are stand-ins, which the epoch also has elsewhere

    def __init__(
        self,
        *,
        ids: list[str],
        pixels: Tensor,
        grids: list[tuple[int, int]],
        sizes: list[tuple[int, int]],
        metadata: list[dict[str, Any]],
        processor: Processor,
        labels: Tensor | list[Any] | None = None,
        repeats: int = 0,
    ) -> None:
        self.ids = ids
        self.pixels = pixels
        self.grids = grids
        self.sizes = sizes
        self.metadata = metadata
        self.processor = processor
        self.labels = labels
        self.repeats = repeats
        counts = {name: len(getattr(self, name)) for name in ("ids", "grids", "sizes", "metadata")}
        if len(set(counts.values())) != 1:
            raise PatchlineError(f"a batch needs one entry per image in each list, but the lengths are {counts}")
        patches = self.processor.patches
        shape = (sum(rows * columns for rows, columns in self.grids), patches.width if patches else 3)
        if self.pixels.dtype != torch.uint8 or self.pixels.shape[:2] != shape:
            raise PatchlineError(
                f"a batch's pixels must be raw uint8 whose shape starts with {list(shape)}, "
                f"but are {self.pixels.dtype} {list(self.pixels.shape)}"
            )

    def __repr__(self) -> str:
        return f"Batch({len(self)} images, pixels {list(self.pixels.shape)} on {self.pixels.device})"

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def cu_seqlens(self) -> Tensor:
        """Where each image starts in `pixels`, then where the last ends: int32 `[images + 1]`, on the device."""
        starts = np.cumsum([0, *(rows * columns for rows, columns in self.grids)], dtype=np.int32)
        return upload(torch.from_numpy(starts), self.pixels.device)

    @property
    def max_seqlen(self) -> int:
        """The most rows of `pixels` that one image has."""
        return max(rows * columns for rows, columns in self.grids)

    def column(self, name: str) -> Tensor | list[Any]:
        """Collect one column of the source for the batch's images.

        Args:
            name: A key of `metadata`.

        Returns:
            Numbers as a tensor on the batch's device, and anything else as a list.

        Example:
            >>> captions = batch.column("caption")
        """
        if not any(name in row for row in self.metadata):
            names = list(dict.fromkeys(column for row in self.metadata for column in row))
            raise PatchlineError(f"the batch has no column {name!r}: its columns are {names}")
        values = as_column([row.get(name) for row in self.metadata])
        return upload(values, self.pixels.device) if isinstance(values, Tensor) else values

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Batch":
        """Move the pixels and the labels to a device.

        Args:
            device: Where they go.
            non_blocking: As in `Tensor.to`.

        Returns:
            A new batch, which shares its lists with this one.

        Example:
            >>> on_host = batch.to("cpu")
        """
        pixels = self.pixels.to(device, non_blocking=non_blocking)
        labels = self.labels
        labels = labels.to(device, non_blocking=non_blocking) if isinstance(labels, Tensor) else labels
        fields: dict[str, Any] = {name: getattr(self, name) for name in Batch.__annotations__}
        fields.update(pixels=pixels, labels=labels)
        return Batch(**fields)

    def to_hf(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Normalise the pixels, and lay them out as the Hugging Face processor does.

        Args:
            dtype: The dtype of `pixel_values`.

        Returns:
            What the processor returns with `return_tensors="pt"`, on the batch's device.

        Example:
            >>> outputs = model(**batch.to_hf(torch.bfloat16))
        """
        pixels = self.pixels
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        return _hf_converter(self.processor)(pixels, self.grids, dtype)


def as_column(values: Sequence[Any]) -> Tensor | list[Any]:
    """Collate values: whole numbers and flags as int64, other numbers as float32, and anything else as a list."""
    kinds = set(map(type, values))
    if all(issubclass(kind, numbers.Integral | np.bool_) for kind in kinds):
        integers = [int(value) for value in values]
        fit = all(-(2**63) <= value < 2**63 for value in integers)  # An image's hash may not.
        return torch.tensor(integers, dtype=torch.int64) if fit else integers
    if all(issubclass(kind, numbers.Real) for kind in kinds):
        return torch.tensor([float(value) for value in values], dtype=torch.float32)
    return list(values)


def blank_batch(processor: Processor, device: torch.device, count: int = 1) -> Batch:
    """Make a batch of black images, on which a model shows what it returns."""
    height, width = processor.geometry(224, 224).canvas
    patches = processor.patches
    rows, columns = (height // patches.size, width // patches.size) if patches else (1, 1)
    shape = (count * rows * columns, patches.width) if patches else (count, 3, height, width)
    return Batch(
        ids=[""] * count,
        pixels=torch.zeros(shape, dtype=torch.uint8, device=device),
        grids=[(rows, columns)] * count,
        sizes=[(224, 224)] * count,
        metadata=[{}] * count,
        processor=processor,
    )


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Split a batch into views of at most `count` images each, which have no labels."""
    parts = []
    row = 0
    for start in range(0, len(batch), count):
        lists = {name: getattr(batch, name)[start : start + count] for name in ("ids", "grids", "sizes", "metadata")}
        end = row + sum(rows * columns for rows, columns in lists["grids"])
        parts.append(Batch(pixels=batch.pixels[row:end], processor=batch.processor, **lists))
        row = end
    return parts


@functools.lru_cache(maxsize=32)
def _hf_converter(processor: Processor) -> ToHf:
    return KINDS[processor.kind].hf_converter(processor)
