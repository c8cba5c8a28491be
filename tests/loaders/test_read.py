"""The read stage. The C reader only ever saves time: what it leaves, Python reads or rejects."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from patchline import Reject, Sample
from patchline.loaders import read as read_module
from patchline.loaders.chunk import Route
from patchline.loaders.decode.cpu import decoder
from patchline.loaders.probe import compiled, prober
from patchline.loaders.read import BlockPool, Reader
from patchline.loaders.schedule.steps import Step
from tests.helpers import jpeg, load_all, tar_of, write_files


def read_in_c(paths, limit=10**6, room=10**6):
    block = np.empty(room, np.uint8)
    sizes = np.frombuffer(compiled.extension.read_files(paths, block, limit), np.int64)
    ends = sizes.clip(0).cumsum()
    return [None if size < 0 else bytes(block[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


def new_reader(max_samples=8, limit=10**6):
    return Reader(max_samples, limit, None, ThreadPoolExecutor(1))


def read(reader, images):
    step = Step([x if isinstance(x, Reject) else Sample(str(n), x) for n, x in enumerate(images)])
    return [chunk for unread in reader.unread_chunks([step], join=False) for chunk in reader(unread)]


def steps_of(*lengths):
    return [Step([Sample(f"{tag}/{n}", b"x") for n in range(length)], tag) for tag, length in enumerate(lengths)]


def layout(chunks):
    return [[(part.step.tag, part.rows, part.ends_step) for part in chunk.steps] for chunk in chunks]


def test_it_reads_regular_files_within_the_limit_and_leaves_the_rest(tmp_path):
    write_files(tmp_path, {"a": b"first", "large": bytes(11), "empty": b"", "caf\udce9": b"last"})
    os.mkfifo(tmp_path / "pipe")
    paths = [str(tmp_path / name) for name in ("a", "large", "missing", "pipe", ".", "empty", "caf\udce9")]
    assert read_in_c(paths, 10) == [b"first", None, None, None, None, b"", b"last"]


def test_it_stops_before_the_first_file_that_no_longer_fits(tmp_path):
    write_files(tmp_path, {"a": b"first", "b": b"x"})
    assert read_in_c([str(tmp_path / name) for name in "abab"], room=10) == [b"first", b"x"]


@pytest.mark.parametrize("ending", ["\0b", "\ud800"])
def test_a_path_that_no_file_can_have_is_taken_for_no_other(tmp_path, ending):
    path = str(write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg")
    assert read_in_c([path + ending, path]) == [None, jpeg()]
    (chunk,) = read(new_reader(), [path + ending, path])
    assert list(map(type, chunk.samples)) == [Reject, Sample]


def test_memory_is_used_again_only_once_no_file_needs_it(tmp_path):
    write_files(tmp_path, {name: name * 200_000 for name in "ab"})
    reader, (a, b) = new_reader(), ([str(tmp_path / name)] * 2 for name in "ab")
    kept = read(reader, a)[0].contents[1]
    blocks = {read(reader, b)[0].contents[0].ctypes.data for _ in range(5)}
    assert bytes(kept) == b"a" * 200_000
    assert len(blocks) == 1


@pytest.mark.parametrize("has_extension", [True, False])
def test_each_sample_keeps_its_row_as_bytes_or_as_a_reject(tmp_path, monkeypatch, has_extension):
    if not has_extension:
        monkeypatch.setattr(compiled, "extension", None)
    write_files(tmp_path, {"a": b"file", "large": bytes(11)})
    images = [tmp_path / "a", b"bytes", Reject("2", "given: so"), tmp_path / "missing", tmp_path / "large", bytes(11)]
    (chunk,) = read(new_reader(limit=10), [*images, str(tmp_path / "a")])
    assert list(map(bytes, chunk.contents)) == [b"file", b"bytes", b"", b"", b"", b"", b"file"]
    causes = {x.id: x.reason.partition(":")[0] for x in chunk.samples if isinstance(x, Reject)}
    assert causes == {"2": "given", "3": "not found", "4": "too large", "5": "too large"}
    assert chunk.rows_on(Route.REJECTED).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("has_extension", [True, False])
def test_large_files_come_as_several_chunks_of_about_a_block(tmp_path, monkeypatch, has_extension):
    monkeypatch.setattr(read_module, "_LARGEST_BLOCK", 100)
    if not has_extension:
        monkeypatch.setattr(compiled, "extension", None)
    files = {str(n): bytes([n]) * length for n, length in enumerate([40, 40, 40, 250, 40, 40, 40, 40])}
    write_files(tmp_path, files)
    chunks = read(new_reader(), [tmp_path / name for name in files])
    assert [bytes(content) for chunk in chunks for content in chunk.contents] == list(files.values())
    assert [sample.id for chunk in chunks for sample in chunk.samples] == list(files)
    assert [part.ends_step for chunk in chunks for part in chunk.steps] == [False] * (len(chunks) - 1) + [True]
    assert len(chunks) > 1
    assert all(sum(sorted(map(len, chunk.contents))[:-1]) <= BlockPool(8).block_bytes for chunk in chunks)


def test_light_steps_are_joined_and_heavy_ones_are_cut():
    joined = layout(new_reader(4).unread_chunks(steps_of(2, 2, 1, 0, 9), join=True))
    assert joined[:2] == [[(0, 2, True), (1, 2, True)], [(2, 1, True), (3, 0, True)]]
    assert joined[2:] == [[(4, 3, False)], [(4, 3, False)], [(4, 3, True)]]
    assert layout(new_reader(4).unread_chunks(steps_of(1, 1), join=False)) == [[(0, 1, True)], [(1, 1, True)]]


def test_the_steps_before_a_sources_error_are_delivered():
    def failing():
        yield from steps_of(1, 1)
        raise KeyError

    chunks = new_reader().unread_chunks(failing(), join=True)
    assert layout([next(chunks)]) == [[(0, 1, True), (1, 1, True)]]
    with pytest.raises(KeyError):
        next(chunks)


def test_every_source_of_an_upright_photo_spares_python_and_gives_the_same_pixels(tmp_path, vit, monkeypatch):
    pytest.importorskip("nvidia.dali")
    tags = Image.Exif()
    tags.update({0x0112: 1})
    files = {"0.jpg": jpeg(0, exif=tags), "1.jpg": jpeg(1, exif=tags, restart_marker_rows=1), "2.jpg": jpeg(2)}
    contents, originals = list(files.values()), [bytearray(data) for data in files.values()]
    write_files(tmp_path, {"a.tar": tar_of(files), "a.tar.gz": gzip.compress(tar_of(files))})
    sources = [contents, tmp_path / "a.tar", tmp_path / "a.tar.gz", write_files(tmp_path / "folder", files)]
    expected = torch.stack(list(load_all(contents, vit, backend="pillow")[0].values()))
    monkeypatch.delattr(prober, "open_image")
    monkeypatch.delattr(decoder, "decode_file")
    for source in sources:
        assert torch.equal(torch.stack(list(load_all(source, vit)[0].values())), expected)
    assert contents == originals
