"""What loaders produce and encoders take: packed uint8 pixels, and their way to transformers' tensors."""

import functools
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.ops._input_norm import InputNorm, Layout
from patchline.processors.affine import resolve_affine
from patchline.processors.plan import Patches, Processor
from patchline.processors.settings import read_settings


class Batch:
    """Images as the processor resized and cut them, before normalisation. The batch owns its memory.

    It is no dataclass, because Lightning takes those apart to cast their tensors.
    """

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
        self.ids, self.pixels, self.grids, self.sizes, self.metadata = ids, pixels, grids, sizes, metadata
        self.processor, self.labels, self.repeats = processor, labels, repeats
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
        """int32 `[images + 1]`, on the device: where each image starts in `pixels`, then where the last ends."""
        starts = np.cumsum([0, *(rows * columns for rows, columns in self.grids)], dtype=np.int32)
        return upload(torch.from_numpy(starts), self.pixels.device)

    @property
    def max_seqlen(self) -> int:
        return max(rows * columns for rows, columns in self.grids)

    def column(self, name: str) -> Tensor | list[Any]:
        """A column of the source: numbers as a tensor on the device, anything else as a list."""
        if not any(name in row for row in self.metadata):
            names = list(dict.fromkeys(column for row in self.metadata for column in row))
            raise PatchlineError(f"the batch has no column {name!r}: its columns are {names}")
        values = as_column([row.get(name) for row in self.metadata])
        return upload(values, self.pixels.device) if isinstance(values, Tensor) else values

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Batch":
        pixels, labels = self.pixels.to(device, non_blocking=non_blocking), self.labels
        labels = labels.to(device, non_blocking=non_blocking) if isinstance(labels, Tensor) else labels
        fields: dict[str, Any] = {name: getattr(self, name) for name in Batch.__annotations__}
        fields.update(pixels=pixels, labels=labels)
        return Batch(**fields)

    def to_hf(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """What the Hugging Face processor returns with `return_tensors="pt"`, on the batch's device."""
        pixels, patches = self.pixels, self.processor.patches
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        norm = _input_norm(self.processor)
        if patches is None:
            is_gemma = self.processor.family == "Gemma3"
            extras = {"num_crops": pixels.new_zeros(len(self), dtype=torch.int64)} if is_gemma else {}
            return {"pixel_values": norm(pixels, dtype)} | extras
        if self.processor.kind != "qwen":
            return self._padded(norm, dtype, patches)
        copies = pixels.view(len(pixels), 3, 1, -1).expand(-1, -1, patches.frames, -1)
        grids = upload(torch.from_numpy(np.array([(1, *grid) for grid in self.grids], np.int64)), pixels.device)
        return {"pixel_values": norm(copies.reshape(len(pixels), -1), dtype), "image_grid_thw": grids}

    def _padded(self, norm: InputNorm, dtype: torch.dtype, patches: Patches) -> dict[str, Tensor]:
        pixels = self.pixels
        values = pixels.new_empty(len(pixels) + 1, patches.width, dtype=dtype)
        values[-1].zero_()  # the padding
        norm(pixels, dtype, out=values[:-1])
        # NumPy does what it can: beside a busy loader, each call of torch waits for the interpreter lock.
        grids = np.array(self.grids, np.int64)
        counts = grids.prod(1)
        table = np.stack([counts, counts.cumsum() - counts, grids[:, 1], counts // patches.pool**2])
        lengths, starts, columns, tokens = upload(torch.from_numpy(table[..., None]), pixels.device).unbind()
        index = torch.arange(patches.limit or 0, device=pixels.device)
        real = index < lengths
        padded = {"pixel_values": F.embedding(torch.where(real, starts + index, len(pixels)), values)}
        if self.processor.kind == "naflex":
            shapes = upload(torch.from_numpy(grids), pixels.device)
            return padded | {"pixel_attention_mask": real.int(), "spatial_shapes": shapes}
        positions = torch.where(real[..., None], torch.stack([index % columns, index // columns], -1), -1)
        return padded | {"image_position_ids": positions, "num_soft_tokens_per_image": tokens.view(-1)}


def as_column(values: Sequence[Any]) -> Tensor | list[Any]:
    """int64 for whole numbers and flags, float32 for other numbers, and otherwise a list."""
    if all(isinstance(value, numbers.Integral | np.bool_) for value in values):
        return torch.tensor([int(value) for value in values], dtype=torch.int64)
    if all(isinstance(value, numbers.Real) for value in values):
        return torch.tensor([float(value) for value in values], dtype=torch.float32)
    return list(values)


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Views of at most `count` images each, without labels."""
    parts, row = [], 0
    for start in range(0, len(batch), count):
        lists = {name: getattr(batch, name)[start : start + count] for name in ("ids", "grids", "sizes", "metadata")}
        end = row + sum(rows * columns for rows, columns in lists["grids"])
        parts.append(Batch(pixels=batch.pixels[row:end], processor=batch.processor, **lists))
        row = end
    return parts


@functools.lru_cache(maxsize=32)
def _input_norm(processor: Processor) -> InputNorm:
    return InputNorm(*processor.affine, processor.layout)


def load_input_norm(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    layout: Layout | None = None,
    enabled: bool = True,
    **overrides: Any,
) -> InputNorm:
    """The rescale and normalise of a model's processor, as one op.

    `layout` defaults to that of the processor's `pixel_values`, and to `images` for a class we do not implement.
    """
    settings = read_settings(ModelFiles(model, revision), overrides)
    layouts: dict[str, Layout] = {"images": "images", "qwen": "channels_first"}
    usual = layouts.get(settings.family.kind if settings.family else "images", "channels_last")
    return InputNorm(*resolve_affine(settings), layout or usual, enabled=enabled)
