"""Outputs that patchline 0.1.0 left unfinished, through public names only. See tests/fixtures/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import patchline
from tests.fixtures.release_0_1 import cases
from tests.outputs import snapshot

RELEASED = json.loads((cases.HERE / "outputs.json").read_text())
DESCRIPTIONS = json.loads((cases.HERE / "descriptions.json").read_text())


@pytest.fixture
def case(name, tmp_path, monkeypatch):
    """The case `name`, with its source, model and unfinished output in the working directory."""
    cases.lay_out(tmp_path, cases.OUTPUTS[name])
    shutil.copytree(cases.HERE / "outputs" / name, tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    return cases.OUTPUTS[name]


def assert_refuses_another_processor(case, message):
    before = snapshot("output")
    cases.write_processor(Path("model"), case.processor | case.change)
    with pytest.raises(patchline.PatchlineError) as refusal:
        cases.embed(case)
    cases.write_processor(Path("model"), case.processor)
    assert str(refusal.value) == message
    assert snapshot("output") == before


@pytest.mark.parametrize("name", cases.OUTPUTS)
def test_it_resumes_to_the_rows_that_the_release_gave(name, case):
    released = RELEASED[name]
    parts = {path: content for path, content in snapshot("output").items() if path.match("output/part-*")}
    report = cases.embed(case)
    assert (report.written, report.changed, report.removed, report.finished) == (released["written"], [], [], True)
    assert parts
    assert parts.items() <= snapshot("output").items()

    rows = pd.read_parquet("output")
    assert rows.drop(columns="embedding").to_dict("list") == released["rows"]
    assert list(pd.read_parquet("output/_rejects")["id"]) == released["rejects"]
    for features, expected in zip(rows["embedding"], released["features"], strict=True):
        np.testing.assert_allclose(np.stack(features), expected, atol=1e-5)
    assert cases.embed(case).written == 0


@pytest.mark.parametrize("name", cases.OUTPUTS)
def test_it_refuses_another_processor_before_and_after_it_is_resumed(name, case):
    assert_refuses_another_processor(case, RELEASED[name]["refusal"])
    cases.embed(case)
    assert_refuses_another_processor(case, RELEASED[name]["refusal"])


@pytest.mark.parametrize("name", cases.OUTPUTS)
def test_info_prints_what_the_release_printed(name, case, run):
    before = snapshot("output")
    assert json.loads(run("info", "output", "--json")[1]) == RELEASED[name]["info"]
    assert snapshot("output") == before
    cases.embed(case)
    for target in ("output", "model"):
        facts = json.loads(run("info", target, "--json")[1])
        assert facts.get("plan", facts).items() >= RELEASED[name]["info"]["plan"].items()


@pytest.mark.parametrize("name", [name for name, case in cases.OUTPUTS.items() if case.pooling != "tokens"])
def test_it_is_searched_with_its_own_processor_only(name, case):
    best = patchline.search("output", image="images/02.jpg", device="cpu")[0]
    assert (Path(best.id).name, best.score) == ("02.jpg", pytest.approx(1))
    cases.write_processor(Path("model"), case.processor | {"resample": 0})
    with pytest.raises(patchline.PatchlineError, match="not the one that the output was made with"):
        patchline.search("output", image="images/02.jpg", device="cpu")


@pytest.mark.parametrize("family", DESCRIPTIONS)
def test_a_processor_describes_itself_as_in_the_release(tmp_path, family):
    cases.write_processor(tmp_path, {"image_processor_type": f"{family}ImageProcessor"})
    assert list(patchline.load_processor(tmp_path).describe().items()) == list(DESCRIPTIONS[family].items())
