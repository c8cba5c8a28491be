import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline.loaders.sources.counts import count_shards
from tests.helpers import encode, jpeg, picture, tar_of, write_files, zip_of

MASKS = [encode(picture(seed, (8, 8)), "PNG") for seed in range(3)]
FILES = {
    "b.mask.png": MASKS[1],
    "a.jpg": jpeg(0),
    "a.mask.png": MASKS[0],
    "a.cls": "3",
    "b.jpg": jpeg(1),
    "c.jpg": jpeg(2),
    "lost.mask.png": MASKS[2],
}


@pytest.mark.parametrize(("name", "pack"), [("x.tar", tar_of), ("x.zip", zip_of)])
def test_an_archives_masks_are_bytes_and_no_inputs(tmp_path, name, pack):
    path = write_files(tmp_path, {name: pack(FILES)}) / name
    source = patchline.open_source(path, mask_column="mask")
    assert {sample.id: sample.metadata for sample in source} == {
        f"{name}/a.jpg": {"cls": 3, "mask": MASKS[0]},
        f"{name}/b.jpg": {"mask": MASKS[1]},
        f"{name}/c.jpg": {},
    }
    assert source.skipped == 1
    assert len(list(patchline.open_source(path))) == 6


def test_a_shard_is_counted_apart_for_each_rule(tmp_path):
    path = write_files(tmp_path, {"x.tar": tar_of(FILES)}) / "x.tar"
    for column, count in [(None, 6), ("mask", 3), ("seg", 6), (None, 6)]:
        parts = patchline.open_source(path, mask_column=column).parts
        count_shards(parts)
        assert parts[0].count == count


def test_a_folders_masks_are_paths(tmp_path):
    source = patchline.open_source(write_files(tmp_path, FILES), mask_column="mask")
    assert {sample.id: sample.metadata.get("mask") for sample in source} == {
        "a.jpg": str(tmp_path / "a.mask.png"),
        "b.jpg": str(tmp_path / "b.mask.png"),
        "c.jpg": None,
    }


@pytest.mark.parametrize("name", ["list.jsonl", "list.parquet"])
def test_a_lists_masks_are_relative_to_it(tmp_path, name):
    rows = [{"path": "a.jpg", "seg": "masks/a.png"}, {"path": "b.jpg", "seg": None}]
    write_files(tmp_path, {"list.jsonl": "\n".join(map(json.dumps, rows))})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "list.parquet")
    masks = [sample.metadata["seg"] for sample in patchline.open_source(tmp_path / name, mask_column="seg")]
    assert masks == [str(tmp_path / "masks/a.png"), None]
    assert next(iter(patchline.open_source(tmp_path / name))).metadata["seg"] == "masks/a.png"


def test_the_column_of_masks_is_not_taken_for_the_images():
    table = pa.table({"photo": [jpeg(0)], "seg": [MASKS[0]]})
    [sample] = patchline.open_source(table, mask_column="seg")
    assert sample.metadata == {"seg": MASKS[0]}


def test_an_opened_source_is_opened_again_for_its_masks(tmp_path):
    path = write_files(tmp_path, {"x.tar": tar_of(FILES)}) / "x.tar"
    subset = patchline.open_source(path, exclude=iter(["x.tar/b.jpg"]))
    assert patchline.open_source(subset) is subset
    with_masks = patchline.open_source(subset, mask_column="mask")
    assert [sample.id for sample in pickle.loads(pickle.dumps(with_masks))] == ["x.tar/a.jpg", "x.tar/c.jpg"]
