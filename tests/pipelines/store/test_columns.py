"""A carried column that has one type here and another there."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from patchline import Reject, Sample
from patchline.pipelines.extract import extraction
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import embed

DAY = datetime.date(2026, 1, 2)
NOON = datetime.datetime(2026, 1, 2, 12)
PAIRS = [
    (("007", 7), ["007", "7"]),
    ((5, True), ["5", "true"]),
    ((1.5, True), ["1.5", "true"]),
    (("bird", ["a", "b"]), ["bird", '["a", "b"]']),
    ((["007"], [7]), ['["007"]', "[7]"]),
    (({"a": 5}, {"a": True}), ['{"a": 5}', '{"a": true}']),
    ((5, DAY), ["5", '"2026-01-02"']),
    ((DAY, NOON), ['"2026-01-02"', '"2026-01-02 12:00:00"']),
    ((2**60 + 1, 0.5), [str(2**60 + 1), "0.5"]),
    ((decimal.Decimal("0.1"), 0.25), ['"0.1"', "0.25"]),
    ((1, 2.5), [1.0, 2.5]),
    (([1], [2.5]), [[1.0], [2.5]]),
    ((None, 3), [None, 3]),
]


def write_shards(folder, values):
    for number, value in enumerate(values):
        pq.write_table(pa.table({"image": [jpeg()], "x": [value]}), folder / f"{number}.parquet")
    return folder / "*.parquet"


def column_of_parts(output, name="x"):
    tables = [pq.read_table(part) for part in sorted(output.glob("part-*"))]
    return pa.concat_tables(tables)[name].to_pylist()  # This fails unless all parts have one schema.


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["shards", "list", "stream"])
@pytest.mark.parametrize(("values", "expected"), PAIRS)
def test_no_value_is_lost(tmp_path, tiny_vit, values, expected, kind, order):
    samples = [Sample(str(number), jpeg(), {"x": value}) for number, value in enumerate(values[::order])]
    source = {"shards": write_shards(tmp_path, values[::order]), "list": samples, "stream": iter(samples)}[kind]
    embed(source, tmp_path / "out", tiny_vit)
    assert repr(column_of_parts(tmp_path / "out")) == repr(expected[::order])


def test_the_parts_of_parquet_shards_agree_as_they_are_written(tmp_path, tiny_vit, monkeypatch):
    monkeypatch.setattr(extraction, "reconcile", lambda ledger: ledger.reload())
    embed(write_shards(tmp_path, [7, "bird", True]), tmp_path / "out", tiny_vit)
    assert column_of_parts(tmp_path / "out") == ["7", "bird", "true"]


def test_a_tar_does_not_take_the_types_of_a_parquet_file(tmp_path, tiny_vit):
    write_files(tmp_path, {"a.tar": tar_of({"a.jpg": jpeg(), "a.cls": b"5"})})
    pq.write_table(pa.table({"image": [jpeg()], "cls": [False]}), tmp_path / "b.parquet")
    embed([tmp_path / "a.tar", tmp_path / "b.parquet"], tmp_path / "out", tiny_vit)
    assert column_of_parts(tmp_path / "out", "cls") == ["5", "false"]


def test_lone_surrogates_in_values_column_names_and_reasons_are_escaped(tmp_path, tiny_vit):
    embed([Sample("a", jpeg(), {"x\ud83d": "hi \ud83d"}), Reject("b\ud83d", "gone: \ud83d")], tmp_path, tiny_vit)
    assert column_of_parts(tmp_path, "x\\ud83d") == ["hi \\ud83d"]
    assert pq.read_table(tmp_path / "_rejects").to_pylist() == [{"id": "b\\ud83d", "reason": "gone: \\ud83d"}]


def test_a_date_past_the_year_9999_is_kept(tmp_path, tiny_vit):
    days = pa.array([1, 3_000_000], pa.date32())
    pq.write_table(pa.table({"image": [jpeg()] * 2, "x": days}), tmp_path / "a.parquet")
    embed(tmp_path / "a.parquet", tmp_path / "out", tiny_vit)
    assert pq.read_table(tmp_path / "out")["x"].combine_chunks().equals(days)


def test_nanoseconds_are_kept(tmp_path, tiny_vit):
    pytest.importorskip("pandas")
    pq.write_table(pa.table({"image": [jpeg()], "x": pa.array([1001], pa.timestamp("ns"))}), tmp_path / "a.parquet")
    embed(tmp_path / "a.parquet", tmp_path / "out", tiny_vit)
    assert pq.read_table(tmp_path / "out")["x"].cast(pa.int64()).to_pylist() == [1001]


def test_times_that_no_one_unit_holds_become_text(tmp_path, tiny_vit):
    times = [pa.array([1700000000123456789], pa.timestamp("ns")), pa.array([2**40], pa.timestamp("s"))]
    for number, column in enumerate(times):
        pq.write_table(pa.table({"image": [jpeg()], "x": column}), tmp_path / f"{number}.parquet")
    embed(tmp_path / "*.parquet", tmp_path / "out", tiny_vit)
    assert column_of_parts(tmp_path / "out") == ['"2023-11-14 22:13:20.123456789"', '"1099511627776000 timestamp[ms]"']
