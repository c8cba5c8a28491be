import hashlib
import pickle
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from patchline.loaders.sources import parquet_rows
from patchline.pipelines.store.columns import ColumnTypes, carried_columns
from tests.helpers import jpeg


def test_the_ranges_of_one_row_group_read_it_once_and_hold_little_of_it(tmp_path, monkeypatch):
    images = [random.Random(n).randbytes(8000) for n in range(4000)]
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": images}), path, write_batch_size=16)
    (shard,) = patchline.open_source(path).parts
    before = pa.total_allocated_bytes()
    held = []
    read_group = parquet_rows._read_group

    def watched(*arguments):
        for rows in read_group(*arguments):
            held.append(pa.total_allocated_bytes() - before)
            yield rows

    monkeypatch.setattr(parquet_rows, "_read_group", watched)
    tasks = [(pickle.loads(pickle.dumps(shard)), start) for start in range(0, 4000, 500)]
    assert [sample.image for copy, start in tasks for sample in copy.slice(start, start + 500)] == images
    assert len(held) == 63  # batches of 64 rows
    assert max(held) < path.stat().st_size / 4
    for start in (2000, 100, 3000, 3900):
        assert [sample.image for sample in shard.slice(start, start + 100)] == images[start : start + 100]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, 3_000_000, None], pa.date32()),
        pa.array([1, 2**60, None], pa.timestamp("us", "UTC")),
        pa.array([1000, 1001, None], pa.time64("ns")),
        pa.array([[1], [3_000_000], None], pa.list_(pa.date32())),
    ],
    ids=lambda column: str(column.type),
)
def test_dates_and_times_that_python_cannot_hold_are_carried(tmp_path, column):
    pq.write_table(pa.table({"image": [b"x"] * 3, "when": column}), tmp_path / "a.parquet")
    source = patchline.open_source(tmp_path / "a.parquet")
    types = ColumnTypes(source.column_types, {})
    assert carried_columns([sample.metadata for sample in source], types)["when"].equals(column)


def test_a_hash_is_not_taken_for_the_image(tmp_path):
    digest = hashlib.sha256(b"").digest()
    pq.write_table(pa.table({"path": ["a.jpg"], "sha256": [digest]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"path": ["a.jpg"], "jpg": [jpeg(0, (8, 8))]}), tmp_path / "b.parquet")
    by_path, by_bytes = patchline.open_source(tmp_path)
    assert (by_path.image.location, by_path.metadata) == (str(tmp_path / "a.jpg"), {"sha256": digest})
    assert by_bytes.image == jpeg(0, (8, 8))


def test_files_whose_own_ids_collide_can_be_numbered_by_row(tmp_path):
    for name in "ab":
        pq.write_table(pa.table({"id": [7], "image": [b"x"]}), tmp_path / f"{name}.parquet")
    with pytest.raises(PatchlineError, match=r"duplicate ids: '7'.*row numbers"):
        list(patchline.open_source(tmp_path))
    rows = {sample.id: sample.metadata for sample in patchline.open_source(tmp_path, id_column="")}
    assert rows == {"a.parquet/0": {"id": 7}, "b.parquet/0": {"id": 7}}


_WITHOUT_PANDAS = """
import sys

class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)

import patchline
from patchline.pipelines.store.columns import ColumnTypes, carried_columns

sys.meta_path.insert(0, NoPandas())
source = patchline.open_source(sys.argv[1])
column = carried_columns([sample.metadata for sample in source], ColumnTypes(source.column_types, {}))["when"]
print(column.type, column.cast("int64").to_pylist(), "pandas" in sys.modules)
"""


def test_nanoseconds_are_carried_without_pandas(tmp_path):
    when = pa.array([1000, 1001], pa.timestamp("ns"))
    pq.write_table(pa.table({"image": [b"x"] * 2, "when": when}), tmp_path / "a.parquet")
    output = subprocess.check_output([sys.executable, "-c", _WITHOUT_PANDAS, tmp_path / "a.parquet"], text=True)
    assert output == "timestamp[ns] [1000, 1001] False\n"
