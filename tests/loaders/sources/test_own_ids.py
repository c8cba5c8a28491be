"""Several tables that each have an id column."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg
from tests.outputs import embed, stored


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.jpg").write_bytes(jpeg())


def table(name, ids):
    if name.endswith(".csv"):
        with open(name, "w") as file:
            file.write("id,path\n" + "".join(f"{id_},x.jpg\n" for id_ in ids))
    else:
        pq.write_table(pa.table({"id": ids, "image": [jpeg()] * len(ids)}), name)
    return name


def ids_of(source, **options):
    return [item.id for item in patchline.open_source(source, **options)]


@pytest.mark.parametrize(("a", "b"), [("a.parquet", "b.parquet"), ("a.csv", "b.csv"), ("a.csv", "b.parquet")])
def test_ids_start_with_the_path_only_if_two_files_share_one(a, b):
    assert ids_of([table(a, [1, 2]), table(b, [3])]) == ["1", "2", "3"]
    assert ids_of([a, table(b, [2, 3])]) == [f"{a}/1", f"{a}/2", f"{b}/2", f"{b}/3"]
    assert ids_of([a, b], include=[f"{b}/2"]) == [f"{b}/2"]


def test_a_row_without_an_id_does_not_take_that_of_another():
    ids = ids_of([table("a.parquet", [1, None]), table("b.parquet", [1])])
    assert ids == ["a.parquet/1", "a.parquet#1", "b.parquet/1"]


def test_one_file_given_twice_is_still_an_error():
    with pytest.raises(PatchlineError, match="duplicate ids"):
        ids_of([table("a.parquet", [1])] * 2)


def test_stored_rows_whose_ids_would_change_are_redone_by_a_refresh(tiny_vit):
    first = [table("a.parquet", [1, 2]), table("b.parquet", [3])]
    embed(first, "out", tiny_vit)
    later = [*first, table("c.parquet", [1])]
    assert embed(later, "out", tiny_vit).changed == first
    assert list(stored("out")[0].index) == ["1", "2", "3", "c.parquet/1"]
    embed(later, "out", tiny_vit, refresh=True)
    assert list(stored("out")[0].index) == ["a.parquet/1", "a.parquet/2", "b.parquet/3", "c.parquet/1"]
