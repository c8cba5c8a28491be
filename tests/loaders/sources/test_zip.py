"""Zip files, as the tools of each system write them, and as they get damaged."""

import contextlib
import io
import random
import struct
import zipfile

import fsspec
import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.errors import BadImageError
from patchline.loaders.probe import compiled
from patchline.loaders.sources import zip as zip_source
from patchline.loaders.sources.zip_member import ZipMember
from patchline.text import without_secrets
from tests.helpers import assert_same_pixels, encode, jpeg, load_all, picture, reasons, write_files, zip_of

FILES = {"b/10.jpg": jpeg(0), "b/2.JPG": jpeg(1), "a/1.png": encode(picture(2), "PNG"), "a/bare": jpeg(3)}
IN_ORDER = ["a/1.png", "a/bare", "b/2.JPG", "b/10.jpg"]
FLAGS, CRC, SIZE, HEADER_OFFSET = 8, 16, 24, 42  # within an entry of the directory


def written(folder, content):
    return write_files(folder, {"x.zip": content}) / "x.zip"


def ids(source):
    return [item.id for item in patchline.open_source(source)]


def with_entry_changed(content, name, at, value):
    """The zip with bytes of one directory entry replaced. An entry's name follows its 46 fixed bytes."""
    start = content.rindex(name.encode()) - 46 + at
    return content[:start] + value + content[start + len(value) :]


@pytest.fixture(params=["extension", "python"])
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(compiled, "extension", None)
        monkeypatch.setattr(compiled, "_has_warned", True)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_gives_what_its_folder_does(tmp_path, vit, method, reader):
    pixels = load_all(written(tmp_path, zip_of(FILES, method)), vit, backend="pillow")[0]
    assert list(pixels) == [f"x.zip/{name}" for name in IN_ORDER]
    assert_same_pixels(pixels, load_all(write_files(tmp_path / "folder", FILES), vit, backend="pillow")[0])


def test_the_extension_alone_reads_sound_members_for_each_decoder(tmp_path, vit, route, monkeypatch):
    monkeypatch.delattr(ZipMember, "read")
    pixels = load_all(written(tmp_path, zip_of(FILES)), vit, **route)[0]
    assert_same_pixels(pixels, load_all([FILES[name] for name in IN_ORDER], vit, **route)[0])


def test_threads_unpack_a_large_chunk_around_a_damaged_member(tmp_path):
    contents = [random.Random(n).randbytes(300_000 + n) for n in range(30)]
    content = with_entry_changed(zip_of({f"n{n}.jpg": x for n, x in enumerate(contents)}), "n7.jpg", CRC, b"1234")
    ranges = [sample.image.range for sample in patchline.open_source(written(tmp_path, content))]
    block = bytearray(10**7)
    sizes = memoryview(compiled.extension.read_files(ranges, block, len(block))).cast("q").tolist()
    assert sizes == [-1 if n == 7 else len(x) for n, x in enumerate(contents)]
    assert block.startswith(b"".join(contents[:7] + contents[8:]))


def test_zip64_with_sizes_after_the_data_and_a_program_in_front(tmp_path, vit, monkeypatch, reader):
    class Pipe(io.BytesIO):
        seek = None

        def tell(self):
            raise OSError

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("1.jpg", f"{'long' * 300}.jpg"):
            archive.writestr(name, jpeg())
    assert b"PK\6\6" in pipe.getvalue()
    assert b"PK\7\x08" in pipe.getvalue()
    pixels = load_all(written(tmp_path, b"#!/bin/sh\n" + pipe.getvalue()), vit, backend="pillow")[0]
    assert_same_pixels(pixels, load_all([jpeg(), jpeg()], vit, backend="pillow")[0])


def test_litter_is_skipped(tmp_path):
    litter = ["__MACOSX/a/._1.jpg", "__MACOSX/1.jpg", "a/._1.jpg", ".DS_Store", "Thumbs.db", "notes.txt"]
    files = {"a/": "", "a/1.jpg": jpeg(), ".git/2.jpg": jpeg()} | dict.fromkeys(litter, "\0\5\26\7")
    source = patchline.open_source(written(tmp_path, zip_of(files)))
    assert ([item.id for item in source], source.skipped) == (["x.zip/a/1.jpg"], 7)


def test_names_as_each_system_writes_them(tmp_path):
    content = zip_of(dict.fromkeys(["./a.jpg", "b\\c.jpg", "dUU.jpg", "eL.jpg", "é.jpg", "../up.jpg"], jpeg()))
    content = content.replace(b"dUU.jpg", "dé.jpg".encode()).replace(b"eL.jpg", b"e\x82.jpg")
    expected = ["../up.jpg", "a.jpg", "b/c.jpg", "dé.jpg", "e\\x82.jpg", "é.jpg"]
    assert ids(written(tmp_path, content)) == [f"x.zip/{name}" for name in expected]


def test_a_repeated_name_is_a_reject(tmp_path):
    files = [("1.jpg", jpeg(0)), ("1.txt", "first"), ("1.jpg", jpeg(1)), ("1.txt", "second")]
    first, repeat = patchline.open_source(written(tmp_path, zip_of(files)))
    assert (first.id, first.image.read(10**6), first.metadata) == ("x.zip/1.jpg", jpeg(0), {"txt": "first"})
    assert (repeat.id, repeat.reason.partition(":")[0]) == ("x.zip/1.jpg#1", "duplicate")


def test_sidecars_become_columns(tmp_path, monkeypatch):
    files = {"1.left.jpg": jpeg(), "1.txt": "\ufeffa cat", "1.cls": "7\n", "2.jpg": jpeg(), "3.jpg": jpeg()}
    path = written(tmp_path, with_entry_changed(zip_of(files | {"3.json": "{}"}), "3.json", CRC, b"1234"))
    for source in (patchline.open_source(path), patchline.open_source(f"zip://*.jpg::{path}")):
        first, second, third = source
        assert (first.metadata, second.metadata, source.skipped) == ({"txt": "a cat", "cls": 7}, {}, 0)
        assert third.reason.startswith("damaged")
    monkeypatch.setattr(zip_source, "_MAX_SIDECARS_BYTES", 5)
    with pytest.raises(PatchlineError, match=r"the sidecars in x\.zip have over 5 bytes"):
        patchline.open_source(path)


def test_each_bad_member_is_a_reject_and_the_others_are_read(tmp_path, vit, reader):
    names = ["crc.jpg", "good.jpg", "locked.jpg", "longer.jpg", "shorter.jpg", "sound.jpg", "torn.jpg"]
    buffer = io.BytesIO(zip_of({name: jpeg(len(name)) for name in names} | {"zeros.jpg": bytes(10**6)}))
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("bzip.jpg", jpeg())
    content = with_entry_changed(buffer.getvalue(), "crc.jpg", CRC, b"1234")
    content = with_entry_changed(content, "locked.jpg", FLAGS, b"\1")
    content = with_entry_changed(content, "longer.jpg", SIZE, struct.pack("<I", 2000))
    content = with_entry_changed(content, "shorter.jpg", SIZE, struct.pack("<I", 90_000))
    torn = content.index(b"torn.jpg") + 20
    content = content[:torn] + bytes(50) + content[torn + 50 :]
    pixels, _, loader = load_all(written(tmp_path, content), vit, backend="pillow", max_file_bytes=100_000)
    assert_same_pixels(pixels, load_all([jpeg(8), jpeg(9)], vit, backend="pillow")[0])
    assert {id_[6:-4]: reason.partition(":")[0] for id_, reason in reasons(loader).items()} == {
        **dict.fromkeys(["crc", "longer", "shorter", "torn"], "damaged"),
        **dict.fromkeys(["bzip", "locked"], "unsupported"),
        "zeros": "too large",
    }
    assert "encrypted" in reasons(loader)["x.zip/locked.jpg"]


def test_members_that_share_their_bytes_are_unpacked_once(tmp_path, vit):
    content = zip_of(dict.fromkeys(["1.jpg", "2.jpg", "3.jpg"], jpeg()))
    for name in ("2.jpg", "3.jpg"):
        content = with_entry_changed(content, name, HEADER_OFFSET, bytes(4))
    pixels, _, loader = load_all(written(tmp_path, content), vit, backend="pillow")
    assert len(pixels) == 1
    assert ["zip bomb" in reason for reason in reasons(loader).values()] == [True, True]


def test_overwritten_bytes_give_the_right_image_or_a_reject(tmp_path):
    contents = [b"one" * 20, b"two" * 20]
    whole, generator = zip_of({"1.jpg": contents[0], "2.jpg": contents[1]}), random.Random(0)
    block, read = bytearray(1000), 0
    for _ in range(500):
        at = generator.randrange(len(whole))
        path = written(tmp_path, whole[:at] + generator.randbytes(2) + whole[at + 2 :])
        for item in patchline.open_source([path, jpeg()]):
            if isinstance(item, Sample) and isinstance(item.image, ZipMember):
                [size] = memoryview(compiled.extension.read_files([item.image.range], block, 1000)).cast("q")
                assert size == -1 or block[:size] in contents
                with contextlib.suppress(BadImageError):
                    assert item.image.read(1000) in contents
                    read += 1
    assert 300 < read < 1000


def test_a_cut_zip_is_one_reject_among_the_zips_of_a_folder(tmp_path):
    write_files(tmp_path, {"1.zip": zip_of(FILES)[:-30], "2.zip": zip_of({"a.jpg": jpeg()}), "3.zip": zip_of({})})
    cut, sample = patchline.open_source(tmp_path)
    assert (cut.id, cut.reason.partition(":")[0], sample.id) == ("1.zip/", "damaged", "2.zip/a.jpg")
    with pytest.raises(PatchlineError, match=r"3\.zip holds no images"):
        patchline.open_source(tmp_path / "3.zip")
    write_files(tmp_path, {"teaser.jpg": jpeg()})
    with pytest.warns(UserWarning, match=r"shards are not read: 1\.zip.*\*\*/\*\.zip"):
        patchline.open_source(tmp_path)


def test_a_pattern_within_a_zip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, zip_of(FILES | {"c[1].bmp": jpeg(), "top.jpg": jpeg()}))
    assert ids("zip://*.jpg::x.zip") == ["top.jpg"]
    assert ids("zip://*/*.{png,JPG}::x.zip") == ["a/1.png", "b/2.JPG"]
    assert ids("zip://c[1].bmp::x.zip") == ["zip://c[1].bmp::x.zip"]
    assert ids("zip://**/*.jpg::x.zip") == ["b/10.jpg", "top.jpg"]
    assert ids("zip://b/*::x.zip") == ids("zip://b::x.zip") == ["2.JPG", "10.jpg"]
    assert ids(["zip://[a]::x.zip", "zip://b/?.*::x.zip"]) == [
        "zip://::x.zip/a/1.png",
        "zip://::x.zip/a/bare",
        "zip://b::x.zip/2.JPG",
    ]
    for pattern, problem in {
        "zip://*.gif::x.zip": r"matches nothing in x\.zip, whose members are like 'top\.jpg'",
        "zip://**.jpg::x.zip": "must stand alone",
        "zip://*.jpg::y.zip": r"y\.zip does not exist",
        "zip://b::y.zip": "cannot be opened",
    }.items():
        with pytest.raises(PatchlineError, match=problem):
            patchline.open_source(pattern)


@pytest.mark.parametrize("top", ["", "data/train/"])
def test_class_folders(tmp_path, vit, top):
    files = {f"{top}{name}": content for name, content in (FILES | {"absent/": ""}).items()}
    path = written(tmp_path, zip_of(files | {"__MACOSX/._a": "", "README": ""}))
    for source in (path, f"zip://{top}*::{path}"):
        with patchline.Loader(source, vit, labels="folders", backend="pillow", device="cpu") as loader:
            assert loader.classes == ["a", "absent", "b"]
            assert next(iter(loader)).labels.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_over_http(site, vit, heeds_ranges):
    site.files["x.zip"] = zip_of({"large.txt": random.Random(0).randbytes(10**6)} | FILES, zipfile.ZIP_STORED)
    site.heeds_ranges = heeds_ranges
    pixels = load_all(f"{site.url}/x.zip?sig=1", vit, backend="pillow")[0]
    assert list(pixels) == [f"x.zip/{name}" for name in IN_ORDER]
    assert_same_pixels(pixels, load_all([FILES[name] for name in IN_ORDER], vit, backend="pillow")[0])
    assert site.sent < (200_000 if heeds_ranges else 4 * 10**6)
    assert ids(f"zip://b/*.jpg::{site.url}/x.zip?sig=1") == ["10.jpg"]
    assert without_secrets(f"zip://?.jpg::{site.url}/x.zip?sig=1") == f"zip://?.jpg::{site.url}/x.zip"


def test_a_server_that_fails_is_no_damage_of_the_zip(site):
    site.files |= {"x.zip": zip_of(FILES), "tiny.zip": b"PK"}
    source = patchline.open_source(f"{site.url}/x.zip")
    site.faults["x.zip"] = [403] * 9
    with pytest.raises(BadImageError, match="403"):
        next(iter(source)).image.read(10**6)
    [refused], [tiny] = (patchline.open_source(f"{site.url}/{name}") for name in site.files)
    assert ("403" in refused.reason, tiny.reason.partition(":")[0]) == (True, "damaged")


def test_in_an_fsspec_store(tmp_path, vit):
    fsspec.filesystem("memory").pipe(f"{tmp_path}/x.zip", zip_of(FILES))
    assert list(load_all(f"memory://{tmp_path}", vit, backend="pillow")[0]) == [f"x.zip/{name}" for name in IN_ORDER]


def test_shards_beside_its_images_give_a_warning(tmp_path):
    others = ["0.tar", "more/b.zip", "metadata.parquet", "._0.tar", "__MACOSX/0.tar"]
    path = written(tmp_path, zip_of({"teaser.jpg": jpeg()} | dict.fromkeys(others, b"shard")))
    with pytest.warns(UserWarning, match=r"x.zip has loose images, .*: 0.tar, more/b.zip\. To read them, unpack"):
        assert ids(path) == ["x.zip/teaser.jpg"]


def test_an_entry_that_swallows_the_later_ones_is_damage(tmp_path):
    comment_length = 32
    content = with_entry_changed(zip_of(FILES), "b/2.JPG", comment_length, b"\0\x10")
    [reject] = patchline.open_source(written(tmp_path, content))
    assert reject.reason.startswith("damaged: the zip file's directory is unreadable (an entry runs into")


def test_a_sidecar_that_states_a_huge_size_costs_only_its_image(tmp_path):
    content = zip_of({"a.jpg": jpeg(), "a.txt": b"a kite", "b.jpg": jpeg()})
    content = with_entry_changed(content, "a.txt", SIZE, struct.pack("<I", 2**31))
    reject, sample = patchline.open_source(written(tmp_path, content))
    assert (reject.reason.partition(":")[0], sample.id) == ("too large", "x.zip/b.jpg")
