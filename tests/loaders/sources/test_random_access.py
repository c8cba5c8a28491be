"""Archives, tables and lists of pixels do all that a folder does."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError
from tests.helpers import assert_same_pixels, load_all, picture
from tests.outputs import embed, stored
from tests.source_kinds import IN_MEMORY, ON_DISK, pngs

KINDS = ON_DISK | IN_MEMORY
PILLOW = {"backend": "pillow", "device": "cpu", "threads": 1}


def pixels_of(batches):
    return torch.cat([batch.pixels for batch in batches])


@pytest.mark.parametrize("kind", KINDS)
def test_shuffle_ranks_and_resume_are_those_of_a_list(tmp_path, vit, kind):
    def loader(source):
        return patchline.Loader(source, vit, batch_size=2, shuffle=True, rank=1, world_size=2, **PILLOW)

    source = KINDS[kind](tmp_path, pngs())
    with loader(source) as first, loader(source) as resumed, loader(pngs()) as listed:
        batch = next(iter(first))
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert torch.equal(pixels_of([batch, *resumed]), pixels_of(listed))
    with pytest.raises(PatchlineError, match="another data set"):
        loader(KINDS[kind](tmp_path / "other", pngs()[::-1])).load_state_dict(first.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_subsets_and_mixtures(tmp_path, vit, kind):
    source = KINDS[kind](tmp_path, pngs())
    ids = [item.id for item in patchline.open_source(source)]
    subset = patchline.open_source(source, include=ids[2:5], exclude=[ids[3]])
    assert list(load_all(subset, vit, **PILLOW)[0]) == [ids[2], ids[4]]
    with patchline.Loader([source, subset], vit, weights=[4, 1], **PILLOW) as loader:
        assert next(iter(loader)).column("source_index").bincount().tolist() == [8, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_samples_can_be_sent_to_rays_workers(tmp_path, vit, kind):
    sent = pickle.dumps(list(patchline.open_source(KINDS[kind](tmp_path, pngs()))))
    assert_same_pixels(load_all(pickle.loads(sent), vit, **PILLOW)[0], load_all(pngs(), vit, **PILLOW)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_extraction_goes_on_and_notices_a_change(tmp_path, tiny_vit, kind):
    source, out = KINDS[kind](tmp_path, pngs()), tmp_path / "out"
    assert [embed(source, out, tiny_vit).written for _ in range(2)] == [8, 0]
    embed(pngs(), tmp_path / "expected", tiny_vit)
    rows, expected = stored(out)[0], stored(tmp_path / "expected")[0]
    np.testing.assert_allclose(np.stack(rows["embedding"]), np.stack(expected["embedding"]), atol=1e-5)
    assert rows.index[7] in embed(KINDS[kind](tmp_path, pngs()[:7] + pngs()[:1]), out, tiny_vit).changed


@pytest.mark.parametrize("kind", ON_DISK)
def test_the_commands_from_a_yaml_file(run, tmp_path, tiny_vit, kind):
    source = str(ON_DISK[kind](tmp_path / "job", pngs())).replace(f"{tmp_path}/job/", "")
    job = {"source": source, "model": str(tiny_vit), "output": "out", "loader": {"backend": "pillow"}}
    Path("job/job.yaml").write_text(json.dumps(job | {"run": {"device": "cpu"}}))
    assert re.search(r"images +8\b", run("run", "job/job.yaml", "--dry-run")[1])
    assert run("run", "job/job.yaml")[0] == 0
    assert re.search("finished +yes", run("info", "job/out")[1])
    with patchline.Loader.from_config("job/job.yaml") as loader:
        assert next(iter(loader)).ids == list(stored("job/out")[0].index)
    picture(3, (40, 32)).save("query.png")
    assert run("search", "job/out", "--image", "query.png", "--top", 3, "--html", "page.html")[0] == 0
    assert Path("page.html").read_text().count("data:image/jpeg") == 4
    absolute = ON_DISK[kind](tmp_path / "again", pngs())
    assert run("verify", absolute, "--model", tiny_vit, "--samples", 2, "--set", "loader.backend=pillow")[0] == 0


@pytest.mark.parametrize("kind", ["zip", "zip pattern", "tar of tars"])
def test_class_folders_become_a_column(tmp_path, tiny_vit, kind):
    embed(ON_DISK[kind](tmp_path, pngs()), tmp_path / "out", tiny_vit, {"loader.labels": "folders"})
    assert "".join(stored(tmp_path / "out")[0]["label"]) == "aaaabbbb"


def test_a_copied_data_set_resumes_and_another_is_refused(tmp_path, tiny_vit):
    source, out = ON_DISK["saved dataset"](tmp_path, pngs()), tmp_path / "out"
    embed(source, out, tiny_vit)
    with pytest.raises(PatchlineError, match="other files under the same ids"):
        embed(ON_DISK["saved dataset"](tmp_path / "other", pngs()[::-1]), out, tiny_vit)
    assert embed(shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy), out, tiny_vit).written == 0


def test_a_tables_columns_keep_their_types(tmp_path, tiny_vit):
    columns = {"at": pa.array([1, 2], pa.timestamp("ns")), "n": pa.array([1, None], pa.int8())}
    table = pa.table({"image": pngs()[:2], "mask": [bytes(2000), b"x" * 2000], **columns})
    for name, source in {"arrow": table, "pandas": table.to_pandas(types_mapper=pd.ArrowDtype)}.items():
        embed(source, tmp_path / name, tiny_vit)
        assert pq.read_table(tmp_path / name, columns=["mask", *columns]).equals(table.drop_columns("image"))
