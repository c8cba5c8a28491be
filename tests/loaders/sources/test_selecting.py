"""`include` and `exclude`, on each kind of source."""

import gzip
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Reject, Sample, open_source
from patchline.loaders.sample import read_bytes
from patchline.loaders.sources import parquet, tar_archive
from patchline.loaders.sources.tar import TarShard
from tests.helpers import jpeg, tar_of, write_files

pytestmark = pytest.mark.filterwarnings("error:.*match nothing")

FILES = {f"{n}.jpg": jpeg(n, (16, 16)) for n in range(9)}
THIRDS = [dict(list(FILES.items())[start : start + 3]) for start in (0, 3, 6)]
KINDS = ["folder", "list", "tar", "tar.gz", "parquet", "parquet with ids", "folder and tars", "stream"]


class Stream:
    def __iter__(self):
        return iter(FILES.values())


def source_of(kind, folder):
    if kind == "stream":
        return Stream()
    if kind == "folder and tars":
        return [source_of("folder", folder / "a"), source_of("tar", folder / "b")]
    if kind in ("folder", "list"):
        write_files(folder, FILES | {"list.txt": "\n".join(FILES)})
        return folder if kind == "folder" else folder / "list.txt"
    for number, files in enumerate(THIRDS):
        if kind.startswith("tar"):
            write_files(folder, {f"{number}.{kind}": tar_of(files) if kind == "tar" else gzip.compress(tar_of(files))})
        else:
            ids = {"id": [int(name[0]) for name in files]} if kind.endswith("ids") else {}
            pq.write_table(pa.table({"image": list(files.values()), **ids}), folder / f"{number}.parquet", 2)
    return folder


def contents(source):
    return [(item.id, read_bytes(item, 2**20)) for item in source]


@pytest.mark.parametrize("kind", KINDS)
def test_a_subset_has_the_named_images_in_the_order_of_the_source(tmp_path, kind):
    source = source_of(kind, tmp_path)
    whole = contents(open_source(source))
    some = [whole[at] for at in (0, 2, -2)]
    ids = [id_ for id_, _ in reversed(some)]
    assert contents(open_source(source, include=ids)) == some
    assert contents(open_source(source, exclude=ids)) == [pair for pair in whole if pair not in some]
    assert contents(open_source(source, include=ids, exclude=ids[:1])) == some[:2]
    assert contents(open_source(open_source(source, include=ids), exclude=ids[-1:])) == some[1:]
    assert contents(open_source(source, exclude=[])) == whole
    if kind != "stream":  # This is how a Ray worker gets it.
        assert contents(pickle.loads(pickle.dumps(open_source(source, include=ids)))) == some


@pytest.mark.parametrize("kind", KINDS)
def test_ids_that_match_nothing_are_named(tmp_path, kind):
    source = source_of(kind, tmp_path)
    ids = [item.id for item in open_source(source)]
    unknown = [f"{ids[0]}x", "photos/1.jpg"]
    with pytest.warns(UserWarning, match="2 of the 3 ids of include match nothing in .*'photos/1.jpg'"):
        assert [item.id for item in open_source(source, include=[ids[0], *unknown])] == ids[:1]
    with pytest.warns(UserWarning, match="2 of the 2 ids of exclude match nothing"):
        assert [item.id for item in open_source(source, exclude=unknown)] == ids
    with pytest.raises(PatchlineError, match=r"2 of the 2 ids of include match nothing.* which is like '"):
        list(open_source(source, include=unknown))
    with pytest.raises(PatchlineError, match="include names no ids"):
        open_source(source, include=[])
    if kind != "stream":
        with pytest.raises(PatchlineError, match="exclude leaves no image"):
            open_source(source, exclude=ids)


def test_ids_are_spelled_as_in_an_output(tmp_path):
    write_files(tmp_path, {os.fsdecode(b"caf\xe9.jpg"): jpeg(), "b.jpg": jpeg()})
    assert [item.id for item in open_source(tmp_path, include=["caf\\xe9.jpg"])] == ["caf\\xe9.jpg"]
    samples = [Sample("\ud800", b""), Sample("b", b"")]
    assert [item.id for item in open_source(samples, exclude=["\\ud800"])] == ["b"]


def test_only_shards_with_a_named_id_are_opened_and_their_ids_only_once(tmp_path, monkeypatch, vit):
    opened = []
    open_shard = TarShard._open
    monkeypatch.setattr(TarShard, "_open", lambda shard: opened.append(shard.name) or open_shard(shard))
    source = source_of("tar", tmp_path)
    open_source(source, exclude=["1.tar/3.jpg"])
    subset = open_source(source, include=["1.tar/4.jpg", "1.tar/5.jpg"])
    assert len(patchline.Loader(subset, vit, batch_size=1, device="cpu", backend="pillow")) == 2
    assert [item.id for item in open_source([source, source / "0.tar"], include=[f"{source}/1.tar/4.jpg"]).parts[0]]
    assert opened == ["1.tar", f"{source}/1.tar"]


def test_choosing_rows_reads_no_images(tmp_path, monkeypatch):
    source = source_of("parquet with ids", tmp_path)
    monkeypatch.setattr(parquet.ParquetShard, "_batches", None)
    assert open_source(source, include=[1, 8]).count == 2


def test_a_subset_across_the_chunks_of_a_long_shard(tmp_path):
    write_files(tmp_path, {"a.tar": tar_of({f"{n}.jpg": b"x" for n in range(3500)})})
    for step in (1, 2, 1023, 1024, 3000):
        ids = [f"a.tar/{n}.jpg" for n in range(5, 3500, step)]
        (subset,) = open_source(tmp_path, include=ids).parts
        assert [item.id for item in subset] == ids
        assert [item.id for item in subset.slice(1, 1500)] == ids[1:1500]


def test_a_sparse_subset_keeps_no_temporary_copies(tmp_path):
    write_files(tmp_path, {f"{n}.tgz": gzip.compress(tar_of(FILES)) for n in range(5)})
    held = list(open_source(tmp_path, include=[f"{n}.tgz/3.jpg" for n in range(5)]))
    assert contents(held) == [(f"{n}.tgz/3.jpg", FILES["3.jpg"]) for n in range(5)]
    assert not [archive for archive in tar_archive._kept_open if str(tmp_path) in archive._path]


def test_a_shard_that_changes_later_never_gives_an_excluded_image(tmp_path):
    subset = open_source(write_files(tmp_path, {"a.tar": tar_of(THIRDS[0])}), exclude=["a.tar/0.jpg"])
    write_files(tmp_path, {"a.tar": tar_of({"1.jpg": b"", "0.jpg": b""})})
    assert [(type(item), item.id) for item in subset] == [(Reject, "a.tar#1"), (Reject, "a.tar#2")]


def test_a_shard_that_cannot_be_read_is_an_error_and_is_not_remembered(tmp_path, monkeypatch):
    def refuse(shard):
        raise PermissionError(13, "Permission denied")

    source = source_of("tar", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(TarShard, "_open", refuse)
        with pytest.raises(PatchlineError, match=r"0\.tar .*Permission denied"):
            open_source(source, exclude=["0.tar/1.jpg"])
    assert len(list(open_source(source, exclude=["0.tar/1.jpg"]))) == 8


def test_a_damaged_shard_that_may_hold_an_included_id_stays_a_reject(tmp_path):
    write_files(source_of("parquet", tmp_path), {"1.parquet": b"PAR1", "2.parquet": b"PAR1"})
    with pytest.warns(UserWarning, match="such as '1.parquet/0'"):
        subset = open_source(tmp_path, include=["0.parquet/1", "1.parquet/0"])
    assert [(type(item), item.id) for item in subset] == [(Sample, "0.parquet/1"), (Reject, "1.parquet")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_of_another_subset_is_refused(tmp_path, vit, kind):
    def loader(**subset):
        return patchline.Loader(open_source(source, **subset), vit, shuffle=True, device="cpu", backend="pillow")

    source = source_of(kind, tmp_path)
    ids = [item.id for item in open_source(source)]
    state = loader(exclude=ids[:1]).state_dict()
    loader(exclude=ids[:1]).load_state_dict(state)
    for other in (loader(), loader(exclude=ids[1:2]), loader(include=ids[:1])):
        with pytest.raises(PatchlineError, match="another data set or subset"):
            other.load_state_dict(state)
