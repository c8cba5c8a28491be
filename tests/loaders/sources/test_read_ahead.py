"""Shards are read in background threads: in order, a bounded way ahead, and only while they are wanted."""

import itertools
import threading
from concurrent.futures import CancelledError

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import Sample
from patchline.io.waiting import raise_if_stopped
from patchline.loaders.probe import compiled
from patchline.loaders.sources import parquet_rows
from patchline.loaders.sources.counts import count_shards
from patchline.loaders.sources.ranges import read_range
from patchline.loaders.sources.read_ahead import BUDGET_BYTES, BackgroundRead, read_ahead
from patchline.loaders.sources.tar import TarShard
from tests.helpers import tar_of, write_files


def source_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("patchline-source")}


@pytest.fixture
def shards(tmp_path):
    files = {f"{shard}.tar": tar_of({f"{n}.jpg": "x" for n in range(4)}) for shard in range(8)}
    return patchline.open_source(write_files(tmp_path, files))


def test_no_more_reads_start_than_the_budget_allows():
    started = []

    def chunks(number):
        started.append(number)
        yield [number]
        return [number]

    for turn, number in enumerate(read_ahead(BackgroundRead(chunks(n), BUDGET_BYTES // 3) for n in range(20))):
        assert number == turn // 2
        assert max(started) <= number + 3
    assert sorted(started) == list(range(20))


@pytest.mark.parametrize("ending", ["close", "drop", "cancel"])
def test_a_long_read_ends_with_its_consumer(ending):
    others, running, cancel = source_threads(), threading.Event(), threading.Event()

    def endless():
        yield ["first"]
        running.set()
        while True:
            raise_if_stopped()

    items = read_ahead([BackgroundRead(endless(), 1)], cancel)
    assert next(items) == "first"
    assert running.wait(20)
    assert source_threads() - others
    if ending == "close":
        items.close()
    elif ending == "drop":
        del items
    else:
        cancel.set()
        with pytest.raises(CancelledError):
            next(items)
    assert source_threads() <= others


def test_the_next_shard_is_opened_while_the_first_is_consumed(shards, monkeypatch):
    opened, read = {part.name: threading.Event() for part in shards.parts}, TarShard.__iter__
    monkeypatch.setattr(TarShard, "__iter__", lambda self: opened[self.name].set() or read(self))
    items = iter(shards)
    assert next(items).id == "0.tar/0.jpg"
    assert opened["1.tar"].wait(20)
    items.close()
    assert not opened["4.tar"].is_set()


def test_a_range_opens_only_its_own_shards(shards, monkeypatch):
    count_shards(shards.parts)
    opened, read = [], TarShard.__iter__
    monkeypatch.setattr(TarShard, "__iter__", lambda self: opened.append(self.name) or read(self))
    ids = [item.id for item in read_range(shards.parts, 31, 34, threading.Event())]
    assert (ids, sorted(opened)) == (["7.tar/3.jpg", "0.tar/0.jpg", "0.tar/1.jpg"], ["0.tar", "7.tar"])


def test_shards_are_counted_at_once(shards, monkeypatch):
    both, measure = threading.Barrier(2, timeout=20), TarShard.measure
    monkeypatch.setattr(TarShard, "measure", lambda self: both.wait() * 0 + measure(self))
    count_shards(shards.parts)
    assert [part.count for part in shards.parts] == [4] * 8


@pytest.mark.parametrize("has_extension", [True, False])
@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()], ids=str)
@pytest.mark.parametrize("group_rows", [7, 100, 300])
def test_any_range_of_parquet_rows(tmp_path, monkeypatch, has_extension, kind, group_rows):
    contents = [None if n % 50 == 9 else bytes([n % 256]) * n for n in range(300)]
    for name in "ab":
        table = pa.table({"image": pa.array(contents, kind), "n": range(300)})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=group_rows)
    monkeypatch.setattr(parquet_rows, "_STRETCH_ROWS", 20)
    if not has_extension:
        monkeypatch.setattr(compiled, "extension", None)
    source = patchline.open_source(tmp_path)
    whole = list(source)
    assert [item.id for item in whole] == [f"{name}.parquet/{n}" for name in "ab" for n in range(300)]
    assert [getattr(item, "image", None) for item in whole] == contents * 2
    assert whole[301] == Sample("b.parquet/1", b"\1", {"n": 1})
    for start, stop in itertools.combinations([0, 5, 70, 299, 300, 433], 2):
        assert list(read_range(source.parts, start, stop, threading.Event())) == whole[start:stop]


def test_a_huge_row_group_is_streamed(tmp_path, monkeypatch):
    pq.write_table(pa.table({"image": [n.to_bytes(1000) for n in range(1000)]}), tmp_path / "a.parquet")
    monkeypatch.setattr(parquet_rows, "_LARGEST_WHOLE_STRETCH", 100_000)
    monkeypatch.setattr(parquet_rows, "_STRETCH_BYTES", 100_000)
    monkeypatch.setattr(parquet_rows, "_CHUNK_BYTES", 50_000)
    (read,) = patchline.open_source(tmp_path).parts[0].reads(0, None)
    assert [len(chunk) for chunk in read.chunks] == [64] * 15


def test_rows_before_the_damage_in_a_row_group_are_kept(tmp_path):
    captions = pa.array([b"\xff" if n == 80 else b"text" for n in range(150)]).view(pa.string())
    pq.write_table(pa.table({"image": [b"x"] * 150, "caption": captions}), tmp_path / "a.parquet", row_group_size=100)
    kept = [isinstance(item, Sample) for item in patchline.open_source(tmp_path)]
    assert kept == [True] * 64 + [False] * 36 + [True] * 50
