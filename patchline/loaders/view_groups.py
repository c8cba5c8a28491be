"""What `augment.views` asks for, as groups of views that one call resizes and one call augments."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from patchline.configs.job import Augmentation, LoaderConfig, ViewConfig
from patchline.errors import PatchlineError
from patchline.processors.geometry import ViewRule
from patchline.processors.kinds.images import Exactly
from patchline.processors.plan import Processor


class ViewGroup(NamedTuple):
    """Views of each image that differ only in their random numbers. Each of them becomes a batch."""

    processor: Processor
    augment: Augmentation
    numbers: range  # their places in `Batch.views`


def view_groups(processors: Sequence[Processor], config: LoaderConfig) -> list[ViewGroup]:
    """A group for each entry of `augment.views`. Without any, each processor is a group of one view."""
    if not config.augment.views:
        return [ViewGroup(processor, config.augment, range(1)) for processor in processors]
    if config.max_patches:
        raise PatchlineError("max_patches counts one view of each image: with augment.views, use batch_size")
    [processor] = processors
    groups: list[ViewGroup] = []
    for entry in config.augment.views:
        first = groups[-1].numbers.stop if groups else 0
        numbers = range(first, first + entry.count)
        sized = _with_size(processor, entry)
        if isinstance(sized.size_rule, ViewRule):  # Its images are augmented before they are tiled, once in a call.
            groups += [ViewGroup(sized, entry, range(number, number + 1)) for number in numbers]
        else:
            groups.append(ViewGroup(sized, entry, numbers))
    return groups


def _with_size(processor: Processor, entry: ViewConfig) -> Processor:
    """The processor with the entry's size in place of its own resize and crop."""
    if entry.size is None:
        return processor
    height, width = entry.size
    problem = f"augment.views has the size {height} x {width}, but {processor.family}"
    if not processor.is_native:
        raise PatchlineError(f"{problem} is run by transformers, which would resize the view again: leave out size")
    if isinstance(processor.size_rule, ViewRule):
        raise PatchlineError(f"{problem} lays out its own tiles or padding: leave out size")
    if (patches := processor.patches) is not None:
        step = patches.size * patches.merge * patches.pool
        if height % step or width % step:
            raise PatchlineError(f"{problem} needs sides that are multiples of {step}")
        if patches.limit is not None and height * width > patches.limit * patches.size**2:
            raise PatchlineError(f"{problem} takes at most {patches.limit} patches of {patches.size} pixels a side")
    return dataclasses.replace(processor, size_rule=Exactly(height, width), crops=())
