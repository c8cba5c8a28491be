"""The last stage, for processors that are not native: transformers on each whole batch, and its rejects."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from patchline.loaders.collate import Collated
from patchline.loaders.decode.transformers_runner import TransformersRunner
from patchline.loaders.sample import Reject
from patchline.loaders.schedule.steps import Step


def with_transformers(
    runner: TransformersRunner, load: Callable[[Step], Collated], collated: Collated
) -> Iterator[Collated]:
    """Give the batches their tensors. A refused sample becomes a reject, and the step is loaded again without it.

    That keeps labels, stand-ins and the other processors' batches as they are for any other reject. A batch that fails
    through no sample's fault goes on as it is, and its `to_hf` raises the error.
    """
    step = collated.step
    rejects: dict[str, Reject] = {}
    while refused := _process(runner, collated):
        rejects |= refused
        collated = load(_without(step, rejects))._replace(times=collated.times)
    yield collated


def held_pixels(collated: Collated) -> int:
    return sum(batch.pixels.numel() for batch in collated.batches) // 3


def _process(runner: TransformersRunner, collated: Collated) -> dict[str, Reject]:
    """Run transformers on each batch that needs it. Returns the samples that the first one to fail has refused."""
    for batch in collated.batches:
        if batch.sizes and not batch.processor.is_native:
            outcome = runner.process(batch)
            if outcome.refused:
                return {batch.ids[at]: Reject(batch.ids[at], reason) for at, reason in outcome.refused.items()}
            batch._processed = outcome.inputs
    return {}


def _without(step: Step, rejects: Mapping[str, Reject]) -> Step:
    return dataclasses.replace(
        step,
        samples=[rejects.get(sample.id, sample) for sample in step.samples],
        spares=lambda: (rejects.get(spare.id, spare) for spare in step.spares()),
    )
