"""The forms in which `include` and `exclude` take ids."""

import json

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from patchline import PatchlineError
from patchline.loaders.sources.id_lists import read_ids
from tests.helpers import write_files

IDS = ["007", "7", "a b/é, c.jpg", "#1.jpg"]
TABLE = pa.table({"score": [1, 2, 3, 4], "id": IDS})
CSV = 'score,id\n1,007\n2,7\n3,"a b/é, c.jpg"\n4,#1.jpg\n'


def test_collections_columns_and_tables():
    query = duckdb.from_arrow(TABLE)
    frame = TABLE.to_pandas()
    forms = [IDS * 2, set(IDS), iter(IDS), np.array(IDS), TABLE, TABLE["id"], frame, frame["id"], pd.Index(IDS)]
    for form in [*forms, query, query["id"], query["id"].fetchall()]:
        assert read_ids(form, "include") == set(IDS), type(form)
    assert read_ids(np.arange(2), "include") == read_ids(range(2), "include") == {"0", "1"}
    assert read_ids(TABLE.rename_columns(["score", "sku"]), "include", "sku") == set(IDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", "\n".join(IDS)),
        ("ids", "\ufeff" + "\r\n\r\n".join(IDS) + "\r\n"),
        ("ids.txt", "\r".join(IDS).encode("utf-16")),
        ("ids.txt", " \t\n".join(IDS)),
        ("ids.csv", CSV),
        ("ids.CSV", "\ufeffKept rows\r\n\r\n" + CSV.replace("id\n", "ID\n").replace("\n", "\r\n")),
        ("ids.csv", pd.DataFrame({"id": IDS}).to_csv()),
        ("ids.csv", pd.DataFrame({"id": IDS}).to_csv(index=False)),
        ("ids.csv", pd.DataFrame({"id": IDS}).to_csv(index=False, header=False)),
        ("ids.tsv", TABLE.to_pandas().to_csv(sep="\t", index=False)),
        ("ids.jsonl", "\n".join(map(json.dumps, TABLE.to_pylist()))),
        ("ids.json", json.dumps(IDS)),
    ],
)
def test_text_files_as_people_save_them(tmp_path, name, content):
    assert read_ids(write_files(tmp_path, {name: content}) / name, "include") == set(IDS)


@pytest.mark.parametrize("name", ["ids.txt", "ids.csv", "ids.json"])
def test_an_empty_file_may_be_a_failed_export(tmp_path, name):
    with pytest.warns(UserWarning, match="is an empty file"):
        assert read_ids(write_files(tmp_path, {name: ""}) / name, "exclude") == set()


def test_parquet_files_and_folders(tmp_path):
    (tmp_path / "_rejects").mkdir()
    pq.write_table(TABLE[:1], tmp_path / "a.parquet")
    pq.write_table(pa.table({"anything": IDS[1:]}), tmp_path / "b.parquet")
    pq.write_table(pa.table({"id": [5]}), tmp_path / "_rejects/c.parquet")
    assert read_ids(tmp_path / "a.parquet", "include") == {"007"}
    assert read_ids(tmp_path, "include") == read_ids(f"{tmp_path}/*.parquet", "include") == set(IDS)
    assert read_ids(tmp_path / "_rejects", "include") == {"5"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("a.jpg", r"exclude \(a.jpg\) does not exist.*put it in a list"),
        ("empty", "holds no Parquet files"),
        ("cut.parquet", r"exclude \(cut.parquet\) cannot be read"),
        ("cut.json", r"exclude \(cut.json\) cannot be read"),
        ("other.csv", "starts with 'path,score': name its column of ids"),
        ("hole.csv", r"entry 2 of exclude \(hole.csv\) is None"),
        ([True, False], "entry 1 of exclude is True"),
        (["a", 1.0], "entry 2 of exclude is 1.0"),
        (pa.table({"a": [1], "b": [2]}), r"has the columns \['a', 'b'\]"),
        (5, "exclude is a int"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, spec, message):
    files = {"cut.parquet": "PAR1", "cut.json": '["a"', "other.csv": "path,score\na,1", "hole.csv": "id,n\na,1\n,2"}
    monkeypatch.chdir(write_files(tmp_path, files | {"empty/notes.txt": ""}))
    with pytest.raises(PatchlineError, match=message):
        read_ids(spec, "exclude")


def test_a_frame_whose_ids_are_its_index():
    frame = pd.DataFrame({"id": [2, 3], "label": [0, 1]})
    assert read_ids(frame.set_index("id"), "include") == read_ids(frame.set_index("label"), "include") == {"2", "3"}
    assert read_ids(frame.rename(columns={"id": "sku"}).set_index("sku"), "include", "sku") == {"2", "3"}
