import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg, load_all, reasons, tar_of, write_files

IMAGES = {f"{index}.jpg": jpeg(index) for index in range(6)}


def test_webdataset(tmp_path, vit):
    long = "d" * 120 + "/é.jpg"
    first = {"./a.cls": "7\n", "b.v1.2.JPG": jpeg(1), "./a.jpg": jpeg(0), "b.v1.2.json": '{"x": 1}', "._a.jpg": "\0"}
    second = {"a.left.jpg": jpeg(2), "a.right.jpg": jpeg(3), "a.txt": "both", "a.right.txt": "right", long: jpeg(4)}
    write_files(tmp_path, {"s-09.tar": tar_of(first), "s-10.tar": tar_of(second), "s-11.tar": tar_of(IMAGES)})
    pixels, metadata, loader = load_all(f"{tmp_path}/s-{{09..10}}.tar", vit)
    assert metadata == {
        "s-09.tar/b.v1.2.JPG": {"json": '{"x": 1}'},
        "s-09.tar/a.jpg": {"cls": 7},
        "s-10.tar/a.left.jpg": {"txt": "both"},
        "s-10.tar/a.right.jpg": {"txt": "right"},
        f"s-10.tar/{long}": {},
    }
    assert (loader.skipped, loader.rejects) == (1, [])
    assert torch.equal(pixels["s-09.tar/a.jpg"], load_all([jpeg(0)], vit)[0]["0"])
    assert list(load_all(tmp_path / "s-09.tar", vit)[0]) == list(pixels)[:2]
    assert len(load_all(tmp_path, vit)[0]) == 11


def overwrite_header(filler):
    def damage(data):
        at = data.index(b"2.jpg\0")
        return data[:at] + filler * 512 + data[at + 512 :]

    return damage


@pytest.mark.parametrize(
    ("damage", "kept", "causes"),
    [
        (gzip.compress, "012345", []),
        (overwrite_header(b"x"), "01345", ["damaged"]),
        (overwrite_header(b"\0"), "01345", ["damaged"]),
        (lambda data: data[: data.index(b"3.jpg\0") + 1000], "012", ["truncated", "truncated"]),
        (lambda data: data[: data.index(b"3.jpg\0")], "012", ["truncated"]),
        (lambda data: gzip.compress(data, 0)[: data.index(b"3.jpg\0") + 100], "012", ["damaged", "unreadable"]),
        (lambda data: b"<html>", "", ["damaged"]),
        (lambda data: b"", "", ["truncated"]),
    ],
)
def test_a_damaged_tar_costs_only_its_unreadable_part(tmp_path, vit, damage, kept, causes):
    write_files(tmp_path, {"a.tar": damage(tar_of(IMAGES)), "b.tar": tar_of({"z.jpg": jpeg()})})
    pixels, _, loader = load_all(f"{tmp_path}/*.tar", vit)
    assert list(pixels) == [*(f"a.tar/{digit}.jpg" for digit in kept), "b.tar/z.jpg"]
    assert [reject.reason.partition(":")[0] for reject in loader.rejects] == causes
    assert all(reject.id.startswith("a.tar") for reject in loader.rejects)


def test_parquet_with_hugging_faces_struct(tmp_path, vit):
    images = [{"bytes": jpeg(), "path": "x.jpg"}, {"bytes": None, "path": "beside.jpg"}, None]
    pq.write_table(pa.table({"image": images, "label": [4, 5, 6]}), tmp_path / "t.parquet")
    _, metadata, loader = load_all(write_files(tmp_path, {"beside.jpg": jpeg()}) / "t.parquet", vit)
    assert metadata == {"t.parquet/0": {"label": 4, "path": "x.jpg"}, "t.parquet/1": {"label": 5, "path": "beside.jpg"}}
    assert list(reasons(loader)) == ["t.parquet/2"]


def test_parquet_columns(tmp_path, vit):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"id": [8, 9], "jpg": [jpeg()] * 2, "hash": [b"a", b"b"], "kind": ["x", "x"]}), path)
    with pytest.raises(PatchlineError, match=r"which of \['jpg', 'hash'\].*source\.image_column"):
        patchline.open_source(path)
    with pytest.raises(PatchlineError, match="no column 'png'"):
        patchline.open_source(path, image_column="png")
    assert load_all(patchline.open_source(path, image_column="jpg"), vit)[1]["9"] == {"hash": b"b", "kind": "x"}
    with pytest.raises(PatchlineError, match="duplicate ids: 'x'"):
        load_all(patchline.open_source(path, image_column="jpg", id_column="kind"), vit)


def test_a_damaged_parquet_file_costs_only_its_unreadable_part(tmp_path, vit):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"bytes": list(IMAGES.values())}), path, row_group_size=2, use_dictionary=False)
    data, at = path.read_bytes(), pq.ParquetFile(path).metadata.row_group(1).column(0).data_page_offset
    write_files(tmp_path, {"a.parquet": data[:at] + b"\xff" * 40 + data[at + 40 :], "b.parquet": data[:-20]})
    pixels, _, loader = load_all(tmp_path, vit)
    assert list(pixels) == [f"a.parquet/{row}" for row in (0, 1, 4, 5)]
    assert list(reasons(loader)) == ["a.parquet/2", "a.parquet/3", "b.parquet"]


def test_shards_beside_a_loose_image_are_named_with_the_way_to_read_them(tmp_path):
    write_files(tmp_path, {"00000.tar": tar_of(IMAGES), "teaser.png": jpeg()})
    with pytest.warns(UserWarning, match=r"not read: 00000\.tar") as caught:
        assert [item.id for item in patchline.open_source(tmp_path)] == ["teaser.png"]
    pattern = str(caught[0].message).split("'")[1]
    assert [item.id for item in patchline.open_source(pattern)] == [f"00000.tar/{name}" for name in IMAGES]
