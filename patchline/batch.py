"""What loaders produce and encoders take: packed uint8 pixels, and their way to transformers' tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchline.batch_ops import as_column, frames_as_images, of_medium, replaced
from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.processors import fallback
from patchline.processors.kinds import KINDS
from patchline.processors.plan import Processor, ToHf
from patchline.processors.prompts import with_text
from patchline.processors.video import tensors as video_tensors
from patchline.processors.video.plan import Clip, VideoPlan
from patchline.processors.video.prompts import Videos


class Batch:
    """Images as the processor resized and cut them, before normalisation. The batch owns its memory.

    A `Loader` yields batches. Pass one to an encoder, or call `to_hf` for a transformers model. `len(batch)` counts
    its samples. A clip of video counts as one image, whose grids are its frames.

    Attributes:
        ids: The id of each sample.
        pixels: uint8 on the device. Whole images are `[images, 3, height, width]`. Patches are packed, grid after
            grid, as `[patches, 3 * patch_size**2]`.
        grids: The rows and columns of patches in each image, or `(1, 1)` for a whole image.
        sizes: The width and height of each upright original.
        metadata: A dict of the source's other columns for each sample.
        processor: The processor that made the pixels.
        labels: With the loader's `labels`, a tensor of numbers or else a list. Otherwise None.
        repeats: How many of the last samples stand in for rejects, and so occur elsewhere in the epoch too.
        image_counts: How many images each sample has.
        grid_counts: How many of `grids` each image has. That is one, except for tiles with a thumbnail and for video.
        clips: With video, a `Clip` for each video and None for each still image.
        views: With `augment.views`, a batch for each view. `pixels` are then the first view's.
        masks: With the loader's `masks`, int64 class ids `[images, height, width]`. Padding is 255.
        boxes: With the loader's `boxes`, a float32 `[boxes, 4]` for each image: left, top, right and bottom.
        box_indices: The place of each of those boxes in its column, since a crop drops some.

    Example:
        >>> for batch in patchline.Loader("samples/", encoder.processor):
        ...     features = dict(zip(batch.ids, encoder(batch)))
    """

    # This is not a dataclass, because Lightning takes those apart to cast their tensors.
    ids: list[str]
    pixels: Tensor
    grids: list[tuple[int, int]]
    sizes: list[tuple[int, int]]
    metadata: list[dict[str, Any]]
    processor: Processor
    labels: Tensor | list[Any] | None
    repeats: int
    image_counts: list[int]
    grid_counts: list[int]
    clips: list[Clip | None]
    views: list["Batch"]
    masks: Tensor | None
    boxes: list[Tensor] | None
    box_indices: list[Tensor] | None
    _processed: dict[str, Any] | None  # transformers' output for the pixels, if the processor is not native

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
        image_counts: list[int] | None = None,
        grid_counts: list[int] | None = None,
        _processed: dict[str, Any] | None = None,
        clips: Sequence[Clip | None] = (),
        views: Sequence["Batch"] = (),
        masks: Tensor | None = None,
        boxes: list[Tensor] | None = None,
        box_indices: list[Tensor] | None = None,
    ) -> None:
        self.ids = ids
        self.pixels = pixels
        self.grids = grids
        self.sizes = sizes
        self.metadata = metadata
        self.processor = processor
        self.labels = labels
        self.repeats = repeats
        self.image_counts = [1] * len(ids) if image_counts is None else image_counts
        self.grid_counts = [1] * sum(self.image_counts) if grid_counts is None else grid_counts
        self.clips = list(clips)
        self.views = list(views)
        self.masks = masks
        self.boxes = boxes
        self.box_indices = box_indices
        self._processed = _processed
        self._check()

    def _check(self) -> None:
        wanted = dict.fromkeys(("ids", "metadata", "image_counts"), len(self.ids))
        wanted |= dict.fromkeys(("sizes", "grid_counts"), sum(self.image_counts))
        wanted["grids"] = sum(self.grid_counts)
        lengths = {name: len(getattr(self, name)) for name in wanted}
        if lengths != wanted:
            raise PatchlineError(
                f"a batch's lists have the lengths {lengths}, but its ids and counts call for {wanted}"
            )
        patches = self.processor.patches
        shape = (sum(rows * columns for rows, columns in self.grids), patches.width if patches else 3)
        if self.pixels.dtype != torch.uint8 or self.pixels.shape[:2] != shape:
            raise PatchlineError(
                f"a batch's pixels must be raw uint8 whose shape starts with {list(shape)}, "
                f"but are {self.pixels.dtype} {list(self.pixels.shape)}"
            )

    def __repr__(self) -> str:
        return f"Batch({len(self.sizes)} images, pixels {list(self.pixels.shape)} on {self.pixels.device})"

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def cu_seqlens(self) -> Tensor:
        """Where each of `grids` starts in `pixels`, then where the last ends: int32 `[grids + 1]`, on the device."""
        starts = np.cumsum([0, *(rows * columns for rows, columns in self.grids)], dtype=np.int32)
        return upload(torch.from_numpy(starts), self.pixels.device)

    @property
    def max_seqlen(self) -> int:
        """The most rows of `pixels` that one of `grids` has."""
        return max((rows * columns for rows, columns in self.grids), default=0)

    def column(self, name: str) -> Tensor | list[Any]:
        """Collect one column of the source for the batch's samples.

        Args:
            name: A key of `metadata`.

        Returns:
            Numbers as a tensor on the batch's device, and anything else as a list.

        Raises:
            PatchlineError: If no sample has that column.

        Example:
            >>> captions = batch.column("caption")
        """
        if not any(name in row for row in self.metadata):
            names = list(dict.fromkeys(column for row in self.metadata for column in row))
            raise PatchlineError(f"the batch has no column {name!r}: its columns are {names}")
        values = as_column([row.get(name) for row in self.metadata])
        return upload(values, self.pixels.device) if isinstance(values, Tensor) else values

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Batch":
        """Move the batch's tensors, and those of its views, to a device.

        Args:
            device: Where they go.
            non_blocking: As in `Tensor.to`.

        Returns:
            A new batch, which shares its lists with this one.

        Example:
            >>> on_host = batch.to("cpu")
        """
        # A batch shares tensors with its views, so each is moved once.
        return _moved(self, functools.cache(lambda tensor: tensor.to(device, non_blocking=non_blocking)))

    def to_hf(
        self, dtype: torch.dtype = torch.float32, *, text: str | Sequence[str] | None = None, **text_options: Any
    ) -> dict[str, Any]:
        """Normalise the pixels, and lay them out as the Hugging Face processor does.

        Args:
            dtype: The dtype of `pixel_values`. With the default, Llama 4's stay bfloat16, as in transformers.
            text: A prompt for each sample, with an image token for each of its images. CLIP takes any texts.
            **text_options: The tokenizer's arguments, such as `padding="max_length"`. `padding` is True by default.

        Returns:
            What the image processor returns with `return_tensors="pt"`, on the batch's device. With `text`, it is what
            the model's `AutoProcessor` returns.

        Raises:
            PatchlineError: If a prompt's image tokens do not match its sample's images.

        Example:
            >>> outputs = model(**batch.to_hf(torch.bfloat16))
            >>> outputs = vlm(**batch.to_hf(torch.bfloat16, text=batch.column("prompt")))
        """
        if text_options and text is None:
            raise PatchlineError(f"to_hf takes {min(text_options)} only together with text")
        pixels = self.pixels
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        stills, clips = self, None
        plan = self.processor.video
        if plan is not None and plan.family is None:
            stills = frames_as_images(self)
        elif plan is not None and any(self.clips):
            stills, clips = of_medium(self, clips=False), of_medium(self, clips=True)
        inputs = _image_tensors(stills, dtype)
        clip_inputs = {} if plan is None or clips is None else _clip_converter(plan)(clips, dtype)
        if text is None:
            return inputs | clip_inputs
        videos = None if clips is None else Videos(clips, clip_inputs)
        return with_text(stills, inputs, text, text_options, dtype, videos)


def _moved(batch: Batch, move: Callable[[Tensor], Tensor]) -> Batch:
    tensors = {name: move(value) for name, value in vars(batch).items() if isinstance(value, Tensor)}
    lists = {name: list(map(move, x)) for name in ("boxes", "box_indices") if (x := getattr(batch, name))}
    return replaced(batch, **tensors, **lists, views=[_moved(view, move) for view in batch.views])


def _image_tensors(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    if not batch.sizes:
        return {}
    if batch.processor.is_native:
        return _hf_converter(batch.processor)(batch, dtype)
    return fallback.on_device(batch._processed or fallback.process_now(batch), batch.pixels.device, dtype)


@functools.lru_cache(maxsize=32)
def _hf_converter(processor: Processor) -> ToHf:
    assert processor.kind != "transformers"
    return KINDS[processor.kind].hf_converter(processor)


@functools.lru_cache(maxsize=32)
def _clip_converter(plan: VideoPlan) -> ToHf:
    return video_tensors.hf_converter(plan)
