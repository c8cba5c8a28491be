"""The C reader only ever saves time: what it leaves, Python reads or rejects."""

import functools
import gzip
import io
import os

import pytest
import torch
from patchline.loaders.jpeg import probe_jpeg
from PIL import Image

from patchline.errors import BadImageError
from patchline.loaders import native, prepare
from tests.helpers import bad_files, jpeg, load_all, reasons, tar_of, write_files


def read(paths, limit=10**6):
    files, _ = native.Reader().read(paths, limit)
    return [None if file is None else bytes(file) for file in files]


def test_it_reads_regular_files_within_the_limit_and_leaves_the_rest(tmp_path):
    write_files(tmp_path, {"a": b"first", "large": bytes(11), "empty": b"", "caf\udce9": b"last"})
    os.mkfifo(tmp_path / "pipe")
    paths = [str(tmp_path / name) for name in ("a", "large", "missing", "pipe", ".", "empty", "caf\udce9")]
    assert read(paths, 10) == [b"first", None, None, None, None, None, b"last"]


@pytest.mark.parametrize("ending", ["\0b", "\ud800"])
def test_a_path_that_no_file_can_have_is_taken_for_no_other(tmp_path, ending):
    path = str(write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg")
    assert read([path + ending, path]) == [None, None]


def test_memory_is_used_again_only_once_no_file_needs_it(tmp_path):
    write_files(tmp_path, {name: name * 200_000 for name in "ab"})
    reader, (a, b) = native.Reader(), ([str(tmp_path / name)] * 2 for name in "ab")
    kept = reader.read(a, 10**6)[0][1]
    blocks = {reader.read(b, 10**6)[0][0].ctypes.data for _ in range(5)}
    assert bytes(kept) == b"a" * 200_000
    assert len(blocks) == 1


def test_the_last_marker_is_found_at_any_distance_from_the_end():
    files = [bytes(300) + b"\xff\xc4" + b"\xff\0\1" * (n // 3) + bytes(n % 3) + b"\xff\xd9" for n in range(600)]
    assert {found[3] for found in native.inspect_jpegs(files)} == {300}


def with_exif(orientation, endian=">", **options):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "camera"} | ({0x0112: orientation} if orientation else {}))
    return jpeg(size=(40, 24), exif=tags, **options)


def as_read(folder, files):
    write_files(folder, {str(n): data for n, data in enumerate(files)})
    return read([str(folder / str(n)) for n in range(len(files))])


@pytest.mark.parametrize("endian", "<>")
def test_an_upright_photo_with_metadata_becomes_plain_and_others_stay_as_they_are(tmp_path, endian):
    spellings = (b'<a tiff:Orientation="%d"/>', b"<a><tiff:Orientation>%d</tiff:Orientation></a>")
    upright = [with_exif(1, endian), with_exif(None, endian), *(with_exif(1, xmp=xmp % 1) for xmp in spellings)]
    others = [*(with_exif(n, endian) for n in range(2, 9)), *(with_exif(None, xmp=xmp % 6) for xmp in spellings)]
    assert [found[:2] for found in native.inspect_jpegs(as_read(tmp_path, upright))] == [[24, 40]] * 4
    assert as_read(tmp_path, others) == others


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("orientation", [1, 6])
def test_no_changed_byte_of_the_metadata_loses_an_orientation(tmp_path, orientation):
    def is_turned(data):
        try:
            found = probe_jpeg(data, len(data))
        except BadImageError as error:
            return str(error)
        return found and found.turned

    data = with_exif(orientation)
    places = range(2, data.index(b"\xff\xdb"))
    files = [data[:at] + bytes([value]) + data[at + 1 :] for at in places for value in {0, 1, 6, 0xE1, 0xFF}]
    changed = [(old, new) for old, new in zip(files, as_read(tmp_path, files), strict=True) if old != new]
    assert changed
    for old, new in changed:
        assert not is_turned(old)
        assert not is_turned(new)
        assert Image.open(io.BytesIO(old)).getexif().get(0x0112, 1) == 1


def test_every_source_of_an_upright_photo_spares_python_and_gives_the_same_pixels(tmp_path, vit, monkeypatch):
    pytest.importorskip("nvidia.dali")
    tags = Image.Exif()
    tags.update({0x0112: 1})
    files = {"0.jpg": jpeg(0, exif=tags), "1.jpg": jpeg(1, exif=tags, restart_marker_rows=1), "2.jpg": jpeg(2)}
    contents, originals = list(files.values()), [bytearray(data) for data in files.values()]
    write_files(tmp_path, {"a.tar": tar_of(files), "a.tar.gz": gzip.compress(tar_of(files))})
    sources = [contents, tmp_path / "a.tar", tmp_path / "a.tar.gz", write_files(tmp_path / "folder", files)]
    with monkeypatch.context() as patch:
        patch.setattr(native, "_library", lambda: None)
        expected = torch.stack(list(load_all(contents, vit)[0].values()))
    monkeypatch.delattr(prepare, "probe_jpeg")
    for source in sources:
        assert torch.equal(torch.stack(list(load_all(source, vit)[0].values())), expected)
    assert contents == originals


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
