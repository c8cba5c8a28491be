import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from patchline import Reject
from patchline.loaders.chunk import Route, StepPart, pick
from tests.loaders.chunks import chunk_of


def owners(chunk):
    return [part.step for part in chunk.steps for _ in range(part.rows)]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.data())
def test_a_split_keeps_each_row_in_its_step_and_ends_each_step_once(lengths, data):
    chunk = chunk_of([bytes([n]) for n in range(sum(lengths))])
    chunk.steps = [StepPart(step, rows, True) for step, rows in enumerate(lengths)]
    chunk.labels = list(range(sum(lengths)))
    chunk.headers["flaw_at"] = chunk.labels
    head, rest = chunk.split(rows := data.draw(st.integers(0, sum(lengths))))
    assert len(head.samples) == len(head.contents) == len(head.headers) == len(head.labels) == len(owners(head)) == rows
    for column in ("samples", "contents", "labels"):
        assert getattr(head, column) + getattr(rest, column) == getattr(chunk, column)
    assert rest.headers["flaw_at"].tolist() == rest.labels
    assert owners(head) + owners(rest) == owners(chunk)
    assert [part.step for part in head.steps + rest.steps if part.ends_step] == list(range(len(lengths)))
    assert not {part.step for part in head.steps if part.ends_step} & {part.step for part in rest.steps}


def test_a_reject_keeps_its_row():
    chunk = chunk_of([b"a", b"b", b"c"])
    chunk.reject(1, "bad: so")
    assert pick(chunk.samples, chunk.rows_on(Route.REJECTED)) == [Reject("1", "bad: so")]
    assert pick(chunk.contents, chunk.live_rows()) == [b"a", b"c"]
    assert np.array_equal(chunk.rows_on(Route.PILLOW), [0, 2])
