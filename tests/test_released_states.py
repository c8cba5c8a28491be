"""Loader states that patchline 0.1.0 saved, through public names only. See tests/fixtures/README.md."""

import itertools
import json

import pytest

from tests.fixtures.release_0_1 import cases

pytestmark = pytest.mark.filterwarnings("ignore:this state does not say how many ranks")
RELEASED = json.loads((cases.HERE / "states.json").read_text())
RANKS = [(name, rank) for name, case in cases.STATES.items() for rank in range(case.world_size)]


def comparable(batches, case, backend):
    """Drop what may differ from the release: DALI's checksums, and where a limit on memory cuts the batches."""
    if backend != "pillow":
        batches = [[line.split()[0] for line in batch] for batch in batches]
    return list(itertools.chain(*batches)) if "max_batch_pixels" in case.options else batches


@pytest.mark.parametrize(("name", "rank"), RANKS)
def test_a_state_resumes_with_the_batches_that_the_release_gave(tmp_path, route, name, rank):
    case, released = cases.STATES[name], RELEASED[name][rank]
    with cases.open_loader(case, rank, tmp_path, **route) as loader:
        loader.load_state_dict(released["state"])
        assert loader.epoch == case.epoch
        for key in ("rest", "next_epoch"):
            expected = comparable(released[key], case, route["backend"])
            assert expected
            assert comparable(cases.one_pass(loader), case, route["backend"]) == expected, key


@pytest.mark.parametrize(("name", "rank"), RANKS)
def test_a_state_can_be_saved_again_after_it_is_loaded(tmp_path, name, rank):
    case, released = cases.STATES[name], RELEASED[name][rank]
    with cases.open_loader(case, rank, tmp_path) as loader:
        loader.load_state_dict(released["state"])
        state = json.loads(json.dumps(loader.state_dict()))
    with cases.open_loader(case, rank, tmp_path) as loader:
        loader.load_state_dict(state)
        assert comparable(cases.one_pass(loader), case, "pillow") == comparable(released["rest"], case, "pillow")
