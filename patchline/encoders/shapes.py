"""Which processors' images a library's model must get one at a time."""

import functools

from PIL import Image

from patchline.processors import fallback
from patchline.processors.plan import Processor
from patchline.processors.transformers_classes import image_processor_of

PATCH_KINDS = ("qwen", "naflex", "gemma4")  # Their models know where each image's patches end.
_PROBE_SIZES = ((224, 224), (700, 300), (400, 900))


@functools.lru_cache(maxsize=32)
def is_encoded_singly(processor: Processor) -> bool:
    """Return whether images differ in their size or their number of tiles.

    In a batch they would be padded, and an image's features would depend on the others.
    """
    if processor.is_native:
        return processor.patches is not None and processor.kind not in PATCH_KINDS
    image_processor = image_processor_of(processor.origin)
    outcomes = (fallback.process(image_processor, [[Image.new("RGB", size)]]) for size in _PROBE_SIZES)
    first, *others = (fallback.mapped(lambda tensor: tensor.shape, outcome.inputs) for outcome in outcomes)
    return any(shapes != first for shapes in others)
