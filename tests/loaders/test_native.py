"""The C reader only ever saves time: what it leaves, Python reads or rejects."""

import functools
import os

import pytest
import torch

from patchline.loaders import native
from tests.helpers import bad_files, jpeg, load_all, reasons, write_files


def test_it_reads_regular_files_within_the_limit_and_leaves_the_rest(tmp_path):
    write_files(tmp_path, {"a": b"first", "large": bytes(11), "empty": b"", "caf\udce9": b"last"})
    os.mkfifo(tmp_path / "pipe")
    paths = [str(tmp_path / name) for name in ("a", "large", "missing", "pipe", ".", "empty", "caf\udce9")]
    assert native.Reader().read(paths, 10) == [b"first", None, None, None, None, None, b"last"]


@pytest.mark.parametrize("ending", ["\0b", "\ud800"])
def test_a_path_that_no_file_can_have_is_taken_for_no_other(tmp_path, ending):
    path = str(write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg")
    assert native.Reader().read([path + ending, path], 10**6) == [None, None]


def test_memory_is_used_again_only_once_no_file_needs_it(tmp_path):
    write_files(tmp_path, {name: name * 200_000 for name in "ab"})
    reader, (a, b) = native.Reader(), ([str(tmp_path / name)] * 2 for name in "ab")
    kept = reader.read(a, 10**6)[1]
    blocks = {id(reader.read(b, 10**6)[0].obj.base) for _ in range(5)}
    assert kept == b"a" * 200_000
    assert len(blocks - {id(kept.obj.base)}) == 1


def test_without_a_compiler_the_results_are_the_same(tmp_path, vit, monkeypatch):
    files = {f"{n}.jpg": jpeg(n, subsampling=n) for n in range(3)} | {k: v for k, (v, _) in bad_files().items()}
    expected, _, with_compiler = load_all(write_files(tmp_path, files), vit)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(native, "_build", functools.cache(native._build.__wrapped__))
    with pytest.warns(UserWarning, match="install a C compiler"):
        pixels, _, loader = load_all(tmp_path, vit)
    assert reasons(loader) == reasons(with_compiler)
    assert list(pixels) == ["0.jpg", "1.jpg", "2.jpg"]
    assert all(torch.equal(pixels[name], expected[name]) for name in pixels)
