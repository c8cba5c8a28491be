"""The C code lists and reads a tar file's members as `tarfile` does."""

import io
import os
import tarfile

import pytest

import patchline
from patchline.errors import BadImageError
from patchline.io.files import LocalFile
from patchline.loaders import native
from patchline.loaders.reading import read_many
from patchline.loaders.sources import tar_archive
from tests.helpers import jpeg, tar_of, write_files

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
NAMES = ["a.jpg", "./b.cls", "caf\udce9.jpg", "é.txt", "d" * 150 + "/" + "n" * 100, "x" * 100, "empty"]


def written(names, kind="pax", mtime=1.5):
    """With a fraction in its time, each PAX member gets an extended header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=FORMATS[kind], encoding="utf-8") as archive:
        for turn, name in enumerate(names):
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.mtime, info.size = mtime, (511 + turn % 3) * (info.isreg() and name != "empty")
            archive.addfile(info, io.BytesIO(b"x" * info.size))
    return buffer.getvalue()


def listing(path):
    members, damage = tar_archive.index(tar_archive.Archive(LocalFile(str(path))))
    return [(name, member.offset, member.size) for name, member in members], damage


def both_listings(folder, data):
    path = write_files(folder, {"a.tar": data}) / "a.tar"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "list_members", lambda *_: [])
        by_tarfile = listing(path)
    return listing(path), by_tarfile


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("mtime", [0, 1.5])
def test_long_names_folders_and_links_among_plain_members(tmp_path, kind, mtime):
    folder, link = tarfile.TarInfo("folder"), tarfile.TarInfo("link.jpg")
    folder.type, link.type, link.linkname = tarfile.DIRTYPE, tarfile.LNKTYPE, "a.jpg"
    ours, by_tarfile = both_listings(tmp_path, written([folder, *NAMES, link, "z.jpg"], kind, mtime))
    assert ours == by_tarfile
    assert [name for name, *_ in ours[0]] == [name.removeprefix("./") for name in [*NAMES, "link.jpg", "z.jpg"]]


@pytest.mark.parametrize("kind", FORMATS)
def test_tarfile_gets_only_the_end_of_an_ordinary_shard(tmp_path, kind, monkeypatch):
    names = [f"{n}.jpg" for n in range(native._MEMBERS_AT_ONCE + 5)]
    monkeypatch.setattr(tar_archive, "_header", lambda archive, at: (None, at + 512))
    members, damage = listing(write_files(tmp_path, {"a.tar": written(names, kind)}) / "a.tar")
    assert ([name for name, *_ in members], damage) == (names, [])


def with_checksum(data, at):
    header = data[at : at + 148] + b" " * 8 + data[at + 156 : at + 512]
    return data[: at + 148] + b"%06o\0 " % sum(header) + data[at + 156 :]


def test_they_agree_on_every_changed_field_and_every_cut(tmp_path):
    data = written(["a.jpg", "b.jpg"])[:4608]
    places = {0: range(100, 160), 512: range(20), 1024: [0, 5, *range(99, 160), *range(327, 348)]}
    files = [data[:length] for length in range(0, len(data), 128)]
    for block, offsets in places.items():
        for at, value in ((block + offset, value) for offset in offsets for value in b"\0 18\x80"):
            changed = data[:at] + bytes([value]) + data[at + 1 :]
            files.append(changed if block == 512 or 148 <= at - block < 156 else with_checksum(changed, block))
    for file in files:
        ours, by_tarfile = both_listings(tmp_path, file)
        assert ours == by_tarfile


def test_an_extended_header_of_an_absurd_size_costs_no_member(tmp_path):
    data = written(["a.jpg", "b.jpg"])
    (members, damage), _ = both_listings(tmp_path, with_checksum(data[:124] + b"\x80" + data[125:], 0))
    assert ([name for name, *_ in members], [at for at, _ in damage]) == (["a.jpg", "b.jpg"], [0])


def test_sidecars_of_any_size_and_content_arrive_unchanged(tmp_path):
    texts = ["", "\ufeffwith a mark", "long " * 20_000, jpeg(xmp=b"<a/>")]
    files = {name: x for n, text in enumerate(texts) for name, x in ((f"{n}.jpg", jpeg()), (f"{n}.txt", text))}
    source = patchline.open_source(write_files(tmp_path, {"a.tar": tar_of(files)}) / "a.tar")
    expected = ["", "with a mark", texts[2], texts[3].decode("utf-8", "backslashreplace")]
    assert [sample.metadata["txt"] for sample in source] == expected


def test_a_member_that_is_too_long_or_has_been_cut_off_is_rejected(tmp_path):
    path = write_files(tmp_path, {"a.tar": tar_of({"a.jpg": bytes(10), "b.jpg": bytes(50_000)})}) / "a.tar"
    samples = list(patchline.open_source(path))
    (first, second), _ = read_many(native.Reader(), samples, 10)
    assert (bytes(first), second.reason.partition(":")[0]) == (bytes(10), "too large")
    os.truncate(path, 20_000)
    assert read_many(native.Reader(), samples, 10**6)[0][1].reason.startswith("truncated")


@pytest.mark.parametrize("size", [2**80, -(2**80), -1])
def test_an_absurd_size_is_rejected(tmp_path, size):
    archive = tar_archive.Archive(LocalFile(str(write_files(tmp_path, {"a.tar": written(["a.jpg"])}) / "a.tar")))
    member = tar_archive.Member(archive, 512, size)
    assert native.Reader().read_ranges([member.range], 10**6)[0] == [None]
    with pytest.raises(BadImageError, match="truncated"):
        member.read(10**6)
