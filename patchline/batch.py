"""What loaders produce and encoders take: packed uint8 pixels, and their way to transformers' tensors."""

import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.processors import fallback
from patchline.processors.kinds import KINDS
from patchline.processors.plan import Processor, ToHf
from patchline.processors.prompts import with_text
from patchline.processors.video import tensors as video_tensors
from patchline.processors.video.plan import Clip, VideoPlan
from patchline.processors.video.prompts import Videos

_BLANK_SIDE = 224


class Batch:
    """Images as the processor resized and cut them, before normalisation. The batch owns its memory.

    A `Loader` yields batches. Pass one to an encoder, or call `to_hf` for a transformers model.

    Example:
        >>> for batch in patchline.Loader("samples/", encoder.processor):
        ...     features = dict(zip(batch.ids, encoder(batch)))
    """

    # This is not a dataclass, because Lightning takes those apart to cast their tensors.
    ids: list[str]  # one for each sample
    pixels: Tensor  # uint8: [images, 3, height, width], or [patches, 3 * patch_size**2] grid after grid
    grids: list[tuple[int, int]]  # rows and columns of patches in each image; (1, 1) for a whole image
    sizes: list[tuple[int, int]]  # width and height of each upright original
    metadata: list[dict[str, Any]]  # the source's other columns, for each sample
    processor: Processor
    labels: Tensor | list[Any] | None  # with the loader's `labels`
    repeats: int  # how many of the last samples are stand-ins, which the epoch also has elsewhere
    image_counts: list[int]  # how many images each sample has
    grid_counts: list[int]  # how many of `grids` each image has: two for tiles with a thumbnail, and usually one
    _processed: dict[str, Any] | None  # what transformers has made of the pixels, for a processor that is not native
    clips: list[
        Clip | None
    ]  # With video, a clip counts as one image whose grids are its frames. None is a still image.
    views: list["Batch"]  # with `augment.views`, a batch for each view. `pixels` are then the first view's.
    masks: Tensor | None  # with the loader's `masks`: int64 class ids `[images, height, width]`, and 255 in padding
    boxes: list[Tensor] | None  # with its `boxes`: float32 `[boxes, 4]` for each image, as left, top, right and bottom
    box_indices: list[Tensor] | None  # each of those boxes' place in its column, since a crop drops some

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

        @functools.cache  # A batch shares tensors with its views.
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        def moved(batch: Batch) -> Batch:
            tensors = {name: move(value) for name, value in vars(batch).items() if isinstance(value, Tensor)}
            lists = {name: list(map(move, x)) for name in ("boxes", "box_indices") if (x := getattr(batch, name))}
            return replaced(batch, **tensors, **lists, views=list(map(moved, batch.views)))

        return moved(self)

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


def _image_tensors(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    if not batch.sizes:
        return {}
    if batch.processor.is_native:
        return _hf_converter(batch.processor)(batch, dtype)
    return fallback.on_device(batch._processed or fallback.process_now(batch), batch.pixels.device, dtype)


def replaced(batch: Batch, **changes: Any) -> Batch:
    """Make a batch with some fields changed, which shares the others with `batch`."""
    return Batch(**{name: getattr(batch, name) for name in Batch.__annotations__} | changes)


def tensors_of(batch: Batch) -> list[Tensor]:
    """List a loader's batch's tensors. The boxes of its images share their memory, so the first stand for all."""
    fields = batch.pixels, batch.labels, batch.masks, *(batch.boxes or [])[:1], *(batch.box_indices or [])[:1]
    return [field for field in fields if isinstance(field, Tensor)]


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


def shaped(pixels: Tensor, canvases: np.ndarray, processor: Processor) -> tuple[Tensor, list[tuple[int, int]]]:
    """Make a batch's `pixels` and `grids` of the flat bytes of views, whose heights and widths are `canvases`."""
    if (patches := processor.patches) is not None:
        grids = list(zip(*(canvases // patches.size).T.tolist(), strict=True))
        return pixels.view(len(pixels) // patches.width, patches.width), grids
    height, width = canvases[0].tolist() if len(canvases) else processor.geometry(_BLANK_SIDE, _BLANK_SIDE).canvas
    return pixels.view(len(canvases), 3, height, width), [(1, 1)] * len(canvases)


def blank_batch(processor: Processor, device: torch.device, count: int = 1) -> Batch:
    """Make a batch of black images, on which a model shows what it returns."""
    views = processor.views(_BLANK_SIDE, _BLANK_SIDE)
    canvases = np.array([view.geometry.canvas for view in views] * count)
    black = torch.zeros(3 * int(canvases.prod(1).sum()), dtype=torch.uint8, device=device)
    pixels, grids = shaped(black, canvases, processor)
    return Batch(
        ids=[""] * count,
        pixels=pixels,
        grids=grids,
        sizes=[(_BLANK_SIDE, _BLANK_SIDE)] * count,
        metadata=[{}] * count,
        processor=processor,
        grid_counts=[len(views)] * count,
    )


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Split a batch into parts of at most `count` samples each, which share its memory and have no labels."""
    first_images = [0, *itertools.accumulate(batch.image_counts)]
    first_grids = [0, *itertools.accumulate(batch.grid_counts)]
    first_rows = [0, *itertools.accumulate(rows * columns for rows, columns in batch.grids)]
    parts = []
    for start in range(0, len(batch), count):
        samples = slice(start, min(start + count, len(batch)))
        images = slice(first_images[samples.start], first_images[samples.stop])
        grids = slice(first_grids[images.start], first_grids[images.stop])
        part = Batch(
            ids=batch.ids[samples],
            pixels=batch.pixels[first_rows[grids.start] : first_rows[grids.stop]],
            grids=batch.grids[grids],
            sizes=batch.sizes[images],
            metadata=batch.metadata[samples],
            processor=batch.processor,
            image_counts=batch.image_counts[samples],
            grid_counts=batch.grid_counts[images],
            clips=batch.clips[images],
        )
        parts.append(part)
    return parts


def by_image(batch: Batch) -> Batch:
    """Make each image of a batch a sample of its own. The result shares the batch's memory, and may lack its labels."""
    if batch.image_counts.count(1) == len(batch):
        return batch
    samples = np.arange(len(batch)).repeat(batch.image_counts).tolist()
    return Batch(
        ids=[batch.ids[sample] for sample in samples],
        pixels=batch.pixels,
        grids=batch.grids,
        sizes=batch.sizes,
        metadata=[batch.metadata[sample] for sample in samples],
        processor=batch.processor,
        grid_counts=batch.grid_counts,
        clips=batch.clips,
    )


def of_medium(batch: Batch, *, clips: bool) -> Batch:
    """Keep only the clips of a batch with video, or only its still images. The other samples stay, without images."""
    is_kept = np.array([clip is not None for clip in batch.clips], bool) == clips
    if is_kept.all():
        return batch
    is_grid_kept = is_kept.repeat(batch.grid_counts)
    parts = batch.pixels.split([rows * columns for rows, columns in batch.grids])
    samples = np.arange(len(batch)).repeat(batch.image_counts)
    lists = {
        name: list(itertools.compress(getattr(batch, name), is_kept)) for name in ("sizes", "grid_counts", "clips")
    }
    return replaced(
        batch,
        pixels=torch.cat([batch.pixels[:0], *itertools.compress(parts, is_grid_kept)]),
        grids=list(itertools.compress(batch.grids, is_grid_kept)),
        image_counts=np.bincount(samples[is_kept], minlength=len(batch)).tolist(),
        **lists,
    )


def frames_as_images(batch: Batch) -> Batch:
    """Make each frame of a batch's clips an image of its sample. Every still image must have one grid."""
    counts = iter(batch.grid_counts)
    return replaced(
        batch,
        sizes=[size for size, count in zip(batch.sizes, batch.grid_counts, strict=True) for _ in range(count)],
        image_counts=[sum(itertools.islice(counts, images)) for images in batch.image_counts],
        grid_counts=None,
        clips=(),
    )


@functools.lru_cache(maxsize=32)
def _hf_converter(processor: Processor) -> ToHf:
    assert processor.kind != "transformers"
    return KINDS[processor.kind].hf_converter(processor)


@functools.lru_cache(maxsize=32)
def _clip_converter(plan: VideoPlan) -> ToHf:
    return video_tensors.hf_converter(plan)
