"""How many images and pixels a worker takes at a time: the defaults for its device, and less once memory runs out."""

import math
from collections.abc import Sequence

import torch

from patchline.configs.job import MAX_BATCH_PIXELS, LoaderConfig
from patchline.encoders.shapes import is_encoded_singly
from patchline.memory import free_bytes
from patchline.processors.plan import Processor

_GPU_BATCH_PATCHES = 164_000  # 65 images at 280 tokens: enough to fill an H100, in under 3 GB of activations
_PATCH_SIDE = 16  # of the patches that are counted there
_GPU_BATCH_SIZE = 768  # With many fewer small images, launching the kernels takes longer than running them.
_UNBOUNDED_BATCH_SIZE = 16  # for a processor that sets no limit on an image's patches
_CPU_BATCH_SIZE = 1  # A larger batch gains nothing there, and the progress bar would stand still.
_ROOMY_BYTES = 32 * 2**30  # With so much free, float32 activations and the decoders' buffers fit at the full budgets.
_TYPICAL_VIDEO = (300, 30.0, 10.0)  # its frames, their rate and its seconds
# Video gets so many times the patches, since launching a batch's kernels takes longer beside its decoding threads.
_VIDEO_FACTOR = 2
_FEWEST_PIXELS = 2**22


def with_budgets(loader: LoaderConfig, processors: Sequence[Processor], device: torch.device) -> LoaderConfig:
    """Return the settings for extraction, with the budgets that the user has not set. Load the models first."""
    if device.type == "cpu":
        return loader.for_extraction().model_copy(update={"batch_size": loader.batch_size or _CPU_BATCH_SIZE})
    share = _memory_share(free_bytes(device))
    batch_size = min(_gpu_batch_size(processor, share) for processor in processors)
    budgets = {"batch_size": loader.batch_size or max(batch_size, 1)}
    if "max_batch_pixels" not in loader.model_fields_set:
        budgets["max_batch_pixels"] = max(int(MAX_BATCH_PIXELS * share), _FEWEST_PIXELS)
    return loader.for_extraction().model_copy(update=budgets)


def halved(loader: LoaderConfig) -> LoaderConfig | None:
    """Return the settings with half the images and half the pixels, or None if neither can be lowered."""
    batch_size = max((loader.batch_size or 1) // 2, 1)
    pixels = max(loader.max_batch_pixels // 2, min(loader.max_batch_pixels, _FEWEST_PIXELS))
    if (batch_size, pixels) == (loader.batch_size, loader.max_batch_pixels):
        return None
    return loader.model_copy(update={"batch_size": batch_size, "max_batch_pixels": pixels})


def _memory_share(free: int) -> float:
    """The share of the full budgets that fits. It is a power of two, so runs on one GPU get the same batches."""
    return min(2.0 ** math.floor(math.log2(max(free, 1) / _ROOMY_BYTES)), 1.0)


def _gpu_batch_size(processor: Processor, share: float) -> int:
    """The budget is counted in pixels, so that a tile, which is one large patch, weighs as much as it holds."""
    if not processor.is_native and is_encoded_singly(processor):
        return 1  # transformers' work on a larger batch would have to be done again for each image.
    if (video := processor.video) is not None:
        return _gpu_batch_size(video.frames, _VIDEO_FACTOR * share) // len(video.sampling(*_TYPICAL_VIDEO))
    pixels = int(_GPU_BATCH_PATCHES * share) * _PATCH_SIDE**2
    patches = processor.patches
    if patches is not None and patches.limit:
        return min(pixels // (patches.limit * max(patches.size, _PATCH_SIDE) ** 2), _GPU_BATCH_SIZE)
    most = _GPU_BATCH_SIZE if patches is None else int(_UNBOUNDED_BATCH_SIZE * share)
    return min(pixels // processor.area(512, 512), most)
