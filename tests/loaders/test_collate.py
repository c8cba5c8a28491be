"""Collating made-up chunks, in which each image's bytes and label are the number in its id."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import patchline
from patchline import PatchlineError, Reject, Sample
from patchline.loaders.chunk import HEADER, Chunk, FinishedChunk, Resized, Route, StepPart, Times
from patchline.loaders.collate import Collator
from patchline.loaders.schedule.steps import Step
from patchline.loaders.side_stream import SideStream
from tests.helpers import processor_folder

SIDE = 4
BAD = Reject("bad", "damaged: so")


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return patchline.load_processor(processor_folder(tmp_path_factory.mktemp("small"), "ViT", size=SIDE))


def good(*numbers):
    return [Sample(str(number), b"", {"n": number}) for number in numbers]


def finished(steps, cuts=()):
    """The steps as chunks that end at the rows `cuts`."""
    samples = [sample for step in steps for sample in step.samples]
    headers = np.zeros(len(samples), HEADER)
    headers["route"] = [Route.REJECTED if sample is BAD else Route.PILLOW for sample in samples]
    headers["size"], headers["orientation"] = (20, 30), 6
    labels = [None if sample is BAD else int(sample.id) for sample in samples]
    rest = Chunk(samples, [], headers, labels, [StepPart(step, len(step.samples), True) for step in steps])
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(samples)]):
        chunk, rest = rest.split(stop - start)
        rows = chunk.live_rows()
        pixels = torch.tensor([chunk.labels[row] for row in rows], dtype=torch.uint8).repeat_interleave(3 * SIDE**2)
        yield FinishedChunk(
            chunk, rows, [Resized(np.full((len(rows), 2), SIDE), pixels, np.ones_like(rows))], Times(0, 0, 0)
        )


def collate(processor, steps, cuts=(), max_pixels=10**6):
    collator = Collator([processor], SideStream(torch.device("cpu")), max_pixels, lambda some: finished([Step(some)]))
    return [collated for chunk in finished(steps, cuts) for collated in collator(chunk)]


def numbers_in(batch):
    """The images' numbers, on which all of the batch's columns must agree."""
    if batch is None:
        return []
    numbers = list(map(int, batch.ids))
    assert batch.labels.tolist() == [row["n"] for row in batch.metadata] == numbers
    assert batch.pixels.flatten(1).tolist() == [[number] * 3 * SIDE**2 for number in numbers]
    assert batch.sizes == [(20, 30)] * len(numbers)  # Each is upright, and has its width first.
    return numbers


@given(st.lists(st.lists(st.booleans(), max_size=7), min_size=1, max_size=4), st.integers(0, 8), st.data())
def test_batches_follow_the_steps_and_the_limit_wherever_the_chunks_end(processor, verdicts, room, data):
    numbers, steps = itertools.count(), []
    for tag, step in enumerate(verdicts):
        samples = [good(next(numbers))[0] if is_good else BAD for is_good in step]
        steps.append(Step(samples, (tag, len(step)), tag_within=lambda count, tag=tag: (tag, count)))
    cuts = data.draw(st.sets(st.integers(0, sum(map(len, verdicts))), max_size=5))
    results = collate(processor, steps, cuts, room * SIDE**2)
    assert [tag for tag, _ in itertools.groupby(x.tag[0] for x in results)] == list(range(len(steps)))
    for tag, step in enumerate(steps):
        done = 0
        for collated in (x for x in results if x.tag[0] == tag):
            covered, done = step.samples[done : done + collated.inputs], done + collated.inputs
            images = numbers_in(collated.batch)
            assert collated.tag == (tag, done)
            assert images == [int(sample.id) for sample in covered if sample is not BAD]
            assert collated.rejects == [BAD] * covered.count(BAD)
            assert len(images) == max(room, 1) if done < len(step.samples) else len(images) <= max(room, 1)
        assert done == len(step.samples)


def test_a_training_step_is_never_cut(processor):
    (collated,) = collate(processor, [Step(good(1, 2, 3))], [1], max_pixels=1)
    assert numbers_in(collated.batch) == [1, 2, 3]


@pytest.mark.parametrize(
    ("spares", "expected"), [([BAD, *good(7), BAD, *good(8, 9, 10)], [7, 8, 9]), ([*good(7, 8), BAD], [7, 8, 7])]
)
def test_stand_ins_fill_a_step_and_their_failures_are_not_reported(processor, spares, expected):
    (collated,) = collate(processor, [Step([BAD, *good(1), BAD, BAD], min_images=4, spares=lambda: spares)])
    assert numbers_in(collated.batch) == [1, *expected]
    assert (collated.batch.repeats, collated.inputs, collated.rejects) == (3, 4, [BAD] * 3)


def test_the_search_for_a_stand_in_ends(processor, monkeypatch):
    monkeypatch.setattr("patchline.loaders.collate._MAX_FAILED_SPARES", 20)
    with pytest.raises(PatchlineError, match=r"no usable image.*such as bad \(damaged"):
        collate(processor, [Step([BAD], min_images=1, spares=lambda: itertools.repeat(BAD))])


def test_a_batch_keeps_no_other_batchs_memory_alive(processor):
    batches = [collated.batch for collated in collate(processor, [Step(good(1, 2)), Step(good(3))])]
    assert [batch.pixels.untyped_storage().nbytes() for batch in batches] == [2 * 3 * SIDE**2, 3 * SIDE**2]
