"""A machine that runs out of file handles or disk space loses no input, and blames none."""

import contextlib
import errno
import gc
import gzip
import os
import resource
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from patchline.errors import BadImageError, JobError
from patchline.io.files import unreadable
from patchline.loaders.sample import read_bytes
from tests.helpers import jpeg, load_all, tar_of, write_files


@contextlib.contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_more_shuffled_shards_than_file_handles(tmp_path, vit, monkeypatch, pack):
    images = {"a.jpg": jpeg(0, (16, 16)), "b.jpg": jpeg(1, (16, 16))}
    shards = write_files(tmp_path / "shards", {f"{n}.tar": pack(tar_of(images)) for n in range(1500)})
    expected = load_all(write_files(tmp_path / "loose", images), vit, backend="pillow")[0]
    (tmp_path / "copies").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "copies"))
    with limited(resource.RLIMIT_NOFILE, 1024):
        pixels, _, loader = load_all(shards, vit, backend="pillow", shuffle=True, shuffle_buffer=3000, threads=2)
    assert (len(pixels), loader.rejects) == (3000, [])
    assert all(values.equal(expected[id_.partition("/")[2]]) for id_, values in pixels.items())
    del loader
    gc.collect()
    assert not list((tmp_path / "copies").glob("*.tar"))


def test_a_shard_that_is_replaced_while_it_is_closed_is_not_misread(tmp_path, monkeypatch):
    monkeypatch.setattr("patchline.loaders.sources.tar_archive._may_keep_another_open", lambda: False)
    write_files(tmp_path, {"a.tar": tar_of({"a.jpg": "old"}), "new": tar_of({"b.jpg": "new"})})
    (sample,) = patchline.open_source(tmp_path / "a.tar")
    assert read_bytes(sample, 10) == b"old"
    os.replace(tmp_path / "new", tmp_path / "a.tar")
    with pytest.raises(BadImageError, match="was replaced"):
        read_bytes(sample, 10)


def test_a_temporary_file_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    path = write_files(tmp_path, {"a.tgz": gzip.compress(tar_of({"a.jpg": jpeg()}))}) / "a.tgz"
    message = r"a\.tgz cannot be copied to a temporary file.*TMPDIR"
    with pytest.raises(PatchlineError, match=message), limited(resource.RLIMIT_FSIZE, 1000):
        list(patchline.open_source(path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(PatchlineError, match=message):
        list(patchline.open_source(path))


@pytest.mark.parametrize("name", ["folder", "a.jpg", "a.tar", "a.parquet", "a.txt"])
@pytest.mark.parametrize("is_open", [False, True])
def test_no_file_handle_is_an_error(tmp_path, monkeypatch, name, is_open):
    monkeypatch.setattr("patchline.loaders.sources.read_ahead.usable_cores", lambda: 2)  # Counting them opens a file.
    write_files(tmp_path, {"folder/a.jpg": "a", "a.jpg": "a", "a.tar": tar_of({"a.jpg": "a"}), "a.txt": "a.jpg"})
    pq.write_table(pa.table({"image": [b"a"]}), tmp_path / "a.parquet")

    def read(source):
        return [read_bytes(sample, 10) for sample in patchline.open_source(source)]

    source = patchline.open_source(tmp_path / name) if is_open else tmp_path / name
    assert read(source) == [b"a"]
    with pytest.raises(JobError, match=r"Too many open files.*ulimit -n"), limited(resource.RLIMIT_NOFILE, 0):
        read(source)


def test_a_shortage_inside_a_clients_own_error():
    error = ConnectionError("no connection")
    assert unreadable(error) == "unreadable: no connection"
    error.__cause__ = OSError(errno.ENOSPC, "full")
    with pytest.raises(JobError, match="free some disk space"):
        unreadable(error)
