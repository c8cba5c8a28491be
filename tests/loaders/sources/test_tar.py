"""The compiled extension and the `tarfile` fallback find the same inputs in a shard, sound or damaged."""

import gc
import io
import itertools
import os
import random
import tarfile

import pytest

import patchline
from patchline import Sample
from patchline.errors import BadImageError
from patchline.io.files import LocalFile
from patchline.loaders.probe import compiled
from patchline.loaders.sources.tar import TarShard
from patchline.loaders.sources.tar_archive import Archive, TarMember
from tests.helpers import jpeg, tar_of, write_files

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
NAMES = ["a.jpg", "./b.png", "caf\udce9.jpg", "é.jpg", "d" * 150 + "/" + "n" * 96 + ".jpg", "x" * 96 + ".jpg"]


def written(names, kind="pax", mtime=1.5):
    """With a fraction in its time, each PAX member gets an extended header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=FORMATS[kind], encoding="utf-8") as archive:
        for turn, name in enumerate(names):
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.mtime, info.size = mtime, (511 + turn % 3) * info.isreg()
            archive.addfile(info, io.BytesIO(b"x" * info.size))
    return buffer.getvalue()


def link(name, target):
    info = tarfile.TarInfo(name)
    info.type = tarfile.LNKTYPE
    info.linkname = target
    return info


def read(path):
    """Each sample's id, offset, size and metadata in order, the rejects, and the number of skipped members."""
    shard = TarShard("a.tar", LocalFile(str(path)))
    items = list(shard)
    assert shard.measure() == len(items)
    samples = [(x.id[6:], *x.image.range[1:], list(x.metadata.items())) for x in items if isinstance(x, Sample)]
    return samples, [(x.id, x.reason.partition(":")[0]) for x in items if not isinstance(x, Sample)], shard.skipped


def read_both_ways(folder, data, only_samples=False):
    assert compiled.extension is not None
    path = write_files(folder, {"a.tar": data}) / "a.tar"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "extension", None)
        by_tarfile = read(path)
    compared = slice(1 if only_samples else None)
    assert read(path)[compared] == by_tarfile[compared]
    return by_tarfile


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("mtime", [0, 1.5])
def test_long_names_folders_and_links_among_plain_members(tmp_path, kind, mtime):
    folder = tarfile.TarInfo("folder.jpg")
    folder.type = tarfile.DIRTYPE
    links = [link("link.jpg", "./a.jpg" if kind == "ustar" else NAMES[4]), link("dangling.jpg", "absent")]
    samples, rejects, skipped = read_both_ways(tmp_path, written([folder, *NAMES, *links, "z.jpg", "x"], kind, mtime))
    assert [name for name, *_ in samples] == ["a.jpg", "b.png", "caf\\xe9.jpg", *NAMES[3:], "link.jpg", "z.jpg"]
    assert samples[-2][1:] == samples[0 if kind == "ustar" else 4][1:]
    assert (rejects, skipped) == ([], 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_extension_reads_a_long_shard_without_tarfile(tmp_path, kind, monkeypatch):
    names = [f"{n}.jpg" for n in range(1030)]
    path = write_files(tmp_path, {"a.tar": written(names, kind)}) / "a.tar"
    monkeypatch.delattr(tarfile, "TarFile")
    samples, rejects, _ = read(path)
    assert ([name for name, *_ in samples], rejects) == (names, [])


def with_checksum(data, at):
    header = data[at : at + 148] + b" " * 8 + data[at + 156 : at + 512]
    return data[: at + 148] + b"%06o\0 " % sum(header) + data[at + 156 :]


def tarfile_refuses_odd_records():
    """Newer releases of Python call a malformed PAX record damage. Older ones ignore it, as the extension does."""
    try:
        tarfile.TarFile(fileobj=io.BytesIO(written(["a.jpg"]).replace(b"mtime=", b"mtime "))).close()
    except tarfile.TarError:
        return True
    return False


def test_they_agree_on_every_changed_field_and_every_cut(tmp_path):
    data = written(["a.jpg", "b.jpg"])[:4608]
    places = {0: range(100, 160), 512: range(20), 1024: [0, 5, *range(99, 160), *range(327, 348)]}
    files = [data[:length] for length in range(0, len(data), 128)]
    with_odd_records = []
    for block, offsets in places.items():
        for at, value in ((block + offset, value) for offset in offsets for value in b"\0 18\x80\xff"):
            changed = data[:at] + bytes([value]) + data[at + 1 :]
            if block == 512:
                with_odd_records.append(changed)
            else:
                files.append(changed if 148 <= at - block < 156 else with_checksum(changed, block))
    for at, kind in itertools.product((0, 1024), b"257LKSXgxV"):
        changed = with_checksum(data[: at + 156] + bytes([kind]) + data[at + 157 :], at)
        (with_odd_records if kind in b"Xgx" else files).append(changed)
    assert len({repr(read_both_ways(tmp_path, file)) for file in files}) > 20
    only_samples = tarfile_refuses_odd_records()
    for file in with_odd_records:
        read_both_ways(tmp_path, file, only_samples)


@pytest.mark.parametrize("seed", range(20))
def test_they_pair_any_names_alike(tmp_path, seed):
    generator = random.Random(seed)
    stems = ["a", "a.b", "d/a", "d.e/a", "./a", "", "d/", ".a", "a.jpg"]
    endings = ["", ".jpg", ".JPG", ".txt", ".TXT", ".json", ".cls", ".bin", "txt"]
    names = [generator.choice(stems) + generator.choice(endings) for _ in range(40)]
    contents = ["7", " -3\n", "cat", "", b"\xff\xd8\xff"]
    shards = [tar_of({name: generator.choice(contents)}) for name in names]
    members = b"".join(shard[: -(-len(shard.rstrip(b"\0")) // 512) * 512] for shard in shards)
    samples, rejects, _ = read_both_ways(tmp_path, members + bytes(1024))
    assert len({name for name, *_ in samples}) == len(samples) > 0
    assert all(cause == "duplicate" for _, cause in rejects)


def appended(*members):
    """A tar file of (name, text) pairs, in which a name may repeat."""
    return b"".join(tar_of({name: text})[:1024] for name, text in members) + bytes(1024)


def test_a_repeated_name_is_a_reject_and_the_first_image_keeps_its_own_sidecars(tmp_path):
    first = [("a.cls", "1"), ("a.jpg", "a"), ("a.txt", "first"), ("b.jpg", "b"), ("b.txt", "draft")]
    second = [("a.cls", "2"), ("./a.jpg", "other"), ("a.txt", "second"), ("b.txt", "final"), ("a.jpg", "third")]
    samples, rejects, _ = read_both_ways(tmp_path, appended(*first, *second))
    assert samples == [("a.jpg", 1536, 1, [("cls", 1), ("txt", "first")]), ("b.jpg", 3584, 1, [("txt", "final")])]
    assert rejects == [("a.tar/a.jpg#2", "duplicate"), ("a.tar/a.jpg#3", "duplicate")]


def test_a_repeat_far_from_the_first_is_a_reject_in_any_range(tmp_path):
    names = [f"{n}.jpg" for n in range(1030)]
    samples, rejects, _ = read_both_ways(tmp_path, written([*names, link("3.jpg", "3.jpg")], "gnu", 0))
    assert (len(samples), rejects) == (1030, [("a.tar/3.jpg#1030", "duplicate")])
    (shard,) = patchline.open_source(tmp_path / "a.tar").parts
    assert [item.id for item in shard.slice(1029, 1031)] == ["a.tar/1029.jpg", "a.tar/3.jpg#1030"]


def test_a_long_name_that_states_four_gibibytes_is_damage(tmp_path):
    data = written(["n" * 150 + ".jpg", "b.jpg"], "gnu", 0)
    samples, rejects, _ = read_both_ways(tmp_path, with_checksum(data[:124] + b"%011o\0" % 2**32 + data[136:], 0))
    assert ([name for name, *_ in samples], rejects) == (["b.jpg"], [("a.tar@0", "damaged")])


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ({"size": "100"}, ("a.jpg", 1536, 100, [])),
        ({"path": "other.jpg/"}, ("other.jpg", 1536, 511, [])),
        ({"GNU.sparse.name": "real.jpg", "GNU.sparse.realsize": "9000"}, ("real.jpg", 1536, 9000, [])),
    ],
)
def test_pax_records_replace_the_headers_fields(tmp_path, records, expected):
    info = tarfile.TarInfo("a.jpg")
    info.pax_headers = records
    samples, rejects, _ = read_both_ways(tmp_path, written([info, "b.jpg"]))
    assert (samples[0], samples[1][0], rejects) == (expected, "b.jpg", [])


def test_a_size_in_base_256(tmp_path):
    data = written(["a.jpg", "b.jpg"], "gnu", 0)
    changed = with_checksum(data[:124] + b"\x80" + (511).to_bytes(11) + data[136:], 0)
    assert read_both_ways(tmp_path, changed) == ([("a.jpg", 512, 511, []), ("b.jpg", 1536, 512, [])], [], 0)


def test_an_extended_header_of_an_absurd_size_costs_no_member(tmp_path):
    data = written(["a.jpg", "b.jpg"])
    samples, rejects, _ = read_both_ways(tmp_path, with_checksum(data[:124] + b"\x80" + data[125:], 0))
    assert ([name for name, *_ in samples], rejects) == (["a.jpg", "b.jpg"], [("a.tar@0", "damaged")])


@pytest.mark.parametrize(("length", "rejects"), [(2**20 - 2048, []), (2**20, [("a.tar@0", "damaged")])])
def test_extension_headers_are_limited_to_a_mebibyte(tmp_path, length, rejects):
    info = tarfile.TarInfo("a.jpg")
    info.pax_headers = {"comment": "x" * length}
    samples, found, _ = read_both_ways(tmp_path, written([info]))
    assert ([name for name, *_ in samples], found) == (["a.jpg"], rejects)


def test_an_endless_chain_of_extension_headers_is_damage(tmp_path):
    data = written(["a.jpg"])
    samples, rejects, _ = read_both_ways(tmp_path, data[:1024] * 100 + data)
    assert ([name for name, *_ in samples], rejects) == (["a.jpg"], [("a.tar@0", "damaged")])


def test_sidecars_of_any_size_and_content_arrive_unchanged(tmp_path):
    texts = ["", "\ufeffwith a mark", "long " * 20_000, jpeg(xmp=b"<a/>")]
    files = {name: x for n, text in enumerate(texts) for name, x in ((f"{n}.jpg", jpeg()), (f"{n}.txt", text))}
    expected = ["", "with a mark", texts[2], texts[3].decode("utf-8", "backslashreplace")]
    assert [metadata for *_, metadata in read_both_ways(tmp_path, tar_of(files))[0]] == [[("txt", x)] for x in expected]


def test_a_sidecar_that_is_too_long_or_cut_off_costs_only_its_image(tmp_path):
    files = {"a.jpg": "a", "a.cls": "1", "a.txt": bytes(2**24 + 1), "b.jpg": "b", "b.cls": "2", "c.jpg": "c"}
    data = tar_of(files | {"c.txt": "the caption"})
    samples, rejects, _ = read_both_ways(tmp_path, data[: data.index(b"caption")])
    assert [(name, metadata) for name, *_, metadata in samples] == [("b.jpg", [("cls", 2)])]
    assert rejects[:2] == [("a.tar/a.jpg", "too large"), ("a.tar/c.jpg", "truncated")]


def test_a_member_that_is_too_long_or_has_been_cut_off_is_rejected(tmp_path):
    path = write_files(tmp_path, {"a.tar": tar_of({"a.jpg": bytes(10), "b.jpg": bytes(50_000)})}) / "a.tar"
    first, second = (sample.image for sample in patchline.open_source(path))
    descriptor, offset, size = first.range
    assert first.read(10) == os.pread(descriptor, size, offset) == bytes(10)
    with pytest.raises(BadImageError, match=r"^too large"):
        second.read(10)
    os.truncate(path, 20_000)
    with pytest.raises(BadImageError, match=r"^truncated"):
        second.read(10**6)


@pytest.mark.parametrize("size", [2**80, -(2**80), -1])
def test_an_absurd_size_is_rejected(tmp_path, size):
    archive = Archive(LocalFile(str(write_files(tmp_path, {"a.tar": written(["a.jpg"])}) / "a.tar")))
    with pytest.raises(BadImageError, match="truncated"):
        TarMember(archive, 512, size).read(10**6)


def test_the_garbage_collector_does_not_see_samples(tmp_path):
    (sample,) = patchline.open_source(write_files(tmp_path, {"a.tar": written(["a.jpg"])}) / "a.tar")
    assert sample == Sample("a.tar/a.jpg", sample.image, {})
    assert not any(map(gc.is_tracked, (sample, sample.image, sample.image.range)))


@pytest.mark.parametrize(
    ("sparse_map", "first", "rejects"),
    [
        (b"1\n0\n3\n", ("real.jpg", 2048, 3, []), []),
        (b"1\n0\nx\n", ("stored.jpg", 1536, 515, []), [("a.tar@0", "damaged")]),
    ],
)
def test_the_map_before_a_sparse_file_is_passed_over(tmp_path, sparse_map, first, rejects):
    info = tarfile.TarInfo("stored.jpg")
    info.size = 515
    fields = {"major": "1", "minor": "0", "name": "real.jpg", "realsize": "3"}
    info.pax_headers = {f"GNU.sparse.{key}": value for key, value in fields.items()}
    data = info.tobuf() + sparse_map.ljust(512, b"\0") + b"abc".ljust(1536, b"\0")
    assert read_both_ways(tmp_path, data) == ([first], rejects, 0)
