"""Arrow tables and data frames."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Reject
from patchline.loaders.sample import read_bytes
from tests.helpers import assert_same_pixels, encode, jpeg, load_all, picture, write_files

JPEGS = [jpeg(seed) for seed in range(4)]


def rows(source, **options):
    return [
        (x.id, x.reason.partition(":")[0]) if isinstance(x, Reject) else (x.id, read_bytes(x, 10**6), dict(x.metadata))
        for x in patchline.open_source(source, **options)
    ]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_sliced_chunks_of_each_binary_type(vit, kind):
    chunks = [pa.array([b"before", JPEGS[0], None], kind)[1:], pa.array([], kind), pa.array(JPEGS[1:], kind)[:2]]
    table = pa.table({"jpg": pa.chunked_array(chunks), "sha": [b"1"] * 4})
    expected = [(str(row), content, {"sha": b"1"}) for row, content in zip((0, 2, 3), JPEGS, strict=False)]
    assert rows(table) == [expected[0], ("1", "empty"), *expected[1:]]
    assert_same_pixels(load_all(table, vit, backend="pillow")[0], load_all(JPEGS[:3], vit, backend="pillow")[0])


def test_bytes_or_paths_in_a_struct_and_stated_ids(tmp_path):
    path = str(write_files(tmp_path, {"b.jpg": JPEGS[1]}) / "b.jpg")
    cells = [{"bytes": JPEGS[0], "path": "a.jpg"}, {"bytes": None, "path": path}, None, {"bytes": JPEGS[2]}]
    table = pa.table({"photo": cells, "id": [7, 8, 9, None]})
    assert rows(table) == rows(table.to_batches()[0])
    assert rows(table) == [
        ("7", JPEGS[0], {"path": "a.jpg"}),
        ("8", JPEGS[1], {"path": path}),
        ("9", "empty"),
        ("row 3", "empty"),
    ]
    assert [row[:2] for row in rows(table.to_pandas(), id_column="")] == [
        ("0", JPEGS[0]),
        ("1", JPEGS[1]),
        ("2", "empty"),
        ("3", JPEGS[2]),
    ]


def test_a_data_frame_of_objects(vit):
    images = [picture(0), np.asarray(picture(1)), np.nan, JPEGS[2]]
    columns = {
        "image": images,
        "kind": pd.Categorical(list("abab")),
        "n": pd.array([1, None, 3, 4]),
        5: [{}, 1, 2, "x"],
    }
    frame = pd.DataFrame(columns, index=pd.Index(list("wxyz"), name="id"))
    pixels, metadata, loader = load_all(frame, vit, backend="pillow", labels="kind")
    assert metadata == {
        "w": {"kind": "a", "n": 1, "5": {}},
        "x": {"kind": "b", "n": None, "5": 1},
        "z": {"kind": "b", "n": 4, "5": "x"},
    }
    assert [reject.id for reject in loader.rejects] == ["y"]
    files = [encode(picture(0), "PNG"), encode(picture(1), "PNG"), JPEGS[2]]
    assert_same_pixels(pixels, load_all(files, vit, backend="pillow")[0])


def test_paths_win_over_hashes_and_arrays_and_a_series_is_still_a_list_of_paths(tmp_path):
    path = str(write_files(tmp_path, {"a.jpg": JPEGS[0]}) / "a.jpg")
    frame = pd.DataFrame({"sha": [b"12"], "mask": [np.zeros((9, 9), np.uint8)], "File Path": [path]}, index=[17])
    assert [row[:2] for row in rows(frame)] == [("0", JPEGS[0])]
    assert rows(frame["File Path"]) == [(path, JPEGS[0], {})]


def test_doubts_are_errors():
    two = pa.table({"left": JPEGS[:1], "right": JPEGS[1:2]})
    assert rows(two, image_column="right") == [("0", JPEGS[1], {"left": JPEGS[0]})]
    for table, problem in [
        (two, r"which of \['left', 'right'\] holds the images"),
        (two[:0], "has no rows"),
        (pd.DataFrame([[JPEGS[0], 1, 2]], columns=["image", "n", "n"]), r"the columns \['n'\] twice"),
        (pa.table({"image": JPEGS[:2], "id": [1, 1]}), "duplicate ids"),
        (pa.table({"image": [[1, 2]]}), "has a int as its image"),
    ]:
        with pytest.raises(PatchlineError, match=problem):
            patchline.open_source(table)


def test_a_sample_is_sent_to_another_process_without_the_rest_of_its_table():
    table = pa.table({"image": JPEGS * 50, "mask": [bytes([n]) * 2000 for n in range(200)], "n": range(200)})
    sent = pickle.dumps(list(patchline.open_source(table))[5])
    assert len(sent) < len(JPEGS[1]) + 3000
    assert pickle.loads(sent) == patchline.Sample("5", JPEGS[1], {"mask": b"\5" * 2000, "n": 5})


def test_a_column_named_image_wins_over_masks(recwarn):
    frame = pd.DataFrame({"mask": [picture(1).convert("L")], "Image": [np.asarray(picture(0))]})
    [sample] = patchline.open_source(frame)
    assert np.array_equal(sample.image.values, picture(0))
    assert list(sample.metadata) == ["mask"]
    assert not recwarn


def test_images_beside_a_column_of_paths_named_image_give_a_warning(tmp_path, recwarn):
    write_files(tmp_path, {"a.jpg": JPEGS[0]})
    table = pa.table({"image": [str(tmp_path / "a.jpg")], "mask": [JPEGS[1]]})
    pq.write_table(table, tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        with pytest.warns(UserWarning, match="from the column 'mask', and not from 'image'"):
            assert rows(source)[0][1] == JPEGS[1]
        assert [rows(source, image_column=column)[0][1] for column in ("image", "mask")] == JPEGS[:2]
    assert not recwarn


def test_lists_that_cannot_be_joined_name_the_way_out():
    table = pa.table({"image": JPEGS})
    with pytest.raises(PatchlineError, match=r"two tables without an id column.*concatenate"):
        patchline.open_source([table, table])
    with pytest.raises(PatchlineError, match=r"entry 1 of the source, .* is a stream.*weights"):
        patchline.open_source([table, patchline.open_source(iter(JPEGS))])
