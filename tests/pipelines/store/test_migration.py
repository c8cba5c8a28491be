import json
import shutil

import pytest

import patchline
from patchline import PatchlineError
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.manifest import check_same_features, read_manifest
from patchline.pipelines.store.migration import migrate_plan
from tests.fixtures.release_0_1 import cases
from tests.helpers import processor_folder

DESCRIPTIONS = json.loads((cases.HERE / "descriptions.json").read_text())  # 0.1.0 stored these as its plans.


@pytest.mark.parametrize("family", DESCRIPTIONS)
def test_a_released_plan_becomes_the_plan_of_the_same_processor(tmp_path, family):
    plan = patchline.load_processor(processor_folder(tmp_path, family)).to_dict()
    assert migrate_plan(DESCRIPTIONS[family]) == plan
    assert migrate_plan(plan) == plan


def test_a_released_plan_is_compared_to_six_digits(tmp_path):
    released = migrate_plan(DESCRIPTIONS["ViT"])
    processor_folder(tmp_path, "ViT")
    assert patchline.load_processor(tmp_path, image_mean=0.5000001).to_dict() == released
    assert patchline.load_processor(tmp_path, image_mean=0.50001).to_dict() != released


def test_exponents_and_crops_that_are_not_square():
    size = "Unchanged(), then centre crop to 30 x 20, then centre crop to 8 x 9"
    normalise = "x * [1e-05, 1.5e+06, 1] + [0, -2.5e-07, 3]"
    plan = migrate_plan(DESCRIPTIONS["ViT"] | {"size": size, "normalise": normalise})
    assert plan["crops"] == [{"height": 20, "width": 30}, {"height": 9, "width": 8}]
    assert (plan["weight"], plan["bias"]) == ([1e-5, 1.5e6, 1], [0, -2.5e-7, 3])


@pytest.mark.parametrize(
    "change",
    [
        {"size": "Other(side=3)"},
        {"size": "Exactly(height=x, width=1)"},
        {"size": {"rule": "exactly"}},
        {"layout": "tiles"},
        {"normalise": None},
    ],
    ids=str,
)
def test_a_plan_that_no_release_wrote_is_a_damaged_manifest(tmp_path, change):
    manifest = json.loads((cases.HERE / "outputs/exactly/_manifest.json").read_text())
    manifest["plan"] |= change
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(PatchlineError, match="is damaged"):
        read_manifest(Folder(str(tmp_path)))


def test_resuming_stores_the_explicit_plan(tmp_path, monkeypatch):
    case = cases.OUTPUTS["token-budget"]
    cases.lay_out(tmp_path, case)
    output = shutil.copytree(cases.HERE / "outputs/token-budget", tmp_path / "output")
    monkeypatch.chdir(tmp_path)
    cases.embed(case)
    plan = json.loads((output / "_manifest.json").read_text())["plan"]
    assert plan["size"] == {"rule": "token_budget", "step": 6, "max_tokens": 70}


def test_a_plan_with_a_key_of_a_later_version_is_refused():
    folder = Folder(str(cases.HERE / "outputs/exactly"))
    manifest = read_manifest(folder)
    later = manifest | {"plan": manifest["plan"] | {"tiles": 4}}
    with pytest.raises(PatchlineError, match=r"processor is .*'tiles': 4.* there"):
        check_same_features(folder, later, manifest)
