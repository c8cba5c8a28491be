import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import patchline
from patchline import PatchlineError, Sample
from tests.helpers import encode, jpeg, processor_folder, reasons, tar_of, write_files

IDS = np.random.default_rng(0).integers(0, 200, (24, 32), np.uint8)
IMAGE, PNG = jpeg(0, (32, 24)), encode(Image.fromarray(IDS), "PNG")


@pytest.fixture
def same_size(tmp_path):
    return processor_folder(tmp_path / "model", "ViT", size={"height": 24, "width": 32})


def load(values, model, **options):
    """The batch of the values that are good, and the reasons of the others by their place."""
    source = [Sample(str(at), IMAGE, {"column": value}) for at, value in enumerate(values)]
    with patchline.Loader(source, model, device="cpu", **options) as loader:
        [batch] = loader
    return batch, {int(id_): reason for id_, reason in reasons(loader).items()}


def test_every_form_of_a_mask_keeps_its_ids(tmp_path, same_size, site):
    palette = Image.fromarray(IDS)
    palette.putpalette(np.random.default_rng(1).bytes(768))
    path = write_files(tmp_path, {"mask.png": PNG}) / "mask.png"
    site.files["mask.png"] = PNG
    files = [PNG, bytearray(PNG), path, str(path), f"{site.url}/mask.png", encode(palette, "PNG", transparency=0)]
    structs = [{"bytes": PNG, "path": "elsewhere.png"}, {"bytes": None, "path": str(path)}]
    images = [palette, *map(Image.fromarray(IDS).convert, ["LA", "RGB", "RGBA", "I", "F"])]
    arrays = [IDS, IDS[..., None], IDS.astype(">i8"), IDS.tolist(), torch.from_numpy(IDS)[None]]
    deep, deeper = IDS.astype(np.uint16) * 300, IDS.astype(np.int32) * 84_000
    others = [encode(Image.fromarray(deep), "PNG"), deeper, encode(Image.fromarray(IDS > 99), "PNG")]
    plain = [*files, *structs, *images, *arrays]
    batch, rejects = load([*plain, *others], same_size, masks="column")
    assert (rejects, batch.masks.dtype) == ({}, torch.int64)
    np.testing.assert_array_equal(batch.masks, [IDS] * len(plain) + [deep, deeper, IDS > 99])


@pytest.mark.parametrize("name", ["folder", "shard.tar", "list.csv"])
def test_masks_names_the_files_beside_the_images(tmp_path, same_size, name):
    files = {"x.jpg": IMAGE, "x.mask.png": PNG}
    write_files(tmp_path / "folder", files)
    write_files(tmp_path, {"shard.tar": tar_of(files), "list.csv": "image,mask\nfolder/x.jpg,folder/x.mask.png"})
    write_files(tmp_path, {"job.yaml": f"source: {name}\nmodel: {same_size}\nloader.masks: mask"})
    direct = patchline.Loader(tmp_path / name, same_size, masks="mask")
    for loader in (direct, patchline.Loader.from_config(tmp_path / "job.yaml")):
        [batch] = loader
        np.testing.assert_array_equal(batch.masks.cpu(), [IDS])
        assert loader.rejects == []


def test_a_bad_mask_is_a_reject(tmp_path, same_size):
    only_alpha = Image.new("RGBA", (32, 24))
    only_alpha.putalpha(Image.fromarray(IDS))
    cases = [
        (None, "no mask: it has no value under 'column'"),
        (encode(Image.new("L", (33, 24)), "PNG"), "bad mask: it is 33 x 24, but its image is 32 x 24"),
        (IDS.T, "bad mask: it is 24 x 32, but its image is 32 x 24"),
        (IMAGE, "bad mask: it has colours"),
        (only_alpha, "bad mask: it has colours"),
        (IDS / 2, "bad mask: its class ids must be whole"),
        (IDS * np.nan, "bad mask: its class ids must be whole"),
        (IDS.astype(int) - 100, "bad mask: its class ids must be whole"),
        (IDS.astype(int) << 24, "bad mask: its class ids must be whole"),
        (PNG[:200], "bad mask: truncated"),
        (PNG[:99] + bytes([PNG[99] ^ 1]) + PNG[100:], "bad mask: damaged"),
        (b"", "bad mask: empty"),
        (tmp_path / "missing.png", "bad mask: not found"),
        (7, "bad mask: it must be an image file"),
        ({"counts": "61X3", "size": [24, 32]}, "bad mask: it must be an image file"),
        ([[1, 2], [3]], "bad mask: it must be an image file"),
    ]
    batch, rejects = load([value for value, _ in cases] + [PNG], same_size, masks="column")
    assert [rejects[at][: len(start)] for at, (_, start) in enumerate(cases)] == [start for _, start in cases]
    np.testing.assert_array_equal(batch.masks, [IDS])


@pytest.mark.parametrize(
    ("box_format", "box"), [("xyxy", [2, 4, 12, 10]), ("xywh", [2, 4, 10, 6]), ("cxcywh", [7, 7, 10, 6])]
)
def test_every_form_of_boxes_gives_corners(same_size, box_format, box):
    forms = [box, [box], (tuple(box),), np.float32([box]), torch.tensor([box]), json.dumps([box]), [np.array(box)]]
    batch, rejects = load([*forms, [], np.empty((0, 4))], same_size, boxes="column", box_format=box_format)
    assert [boxes.tolist() for boxes in batch.boxes] == [[[2, 4, 12, 10]]] * len(forms) + [[], []]
    assert (rejects, batch.boxes[-1].shape, batch.masks) == ({}, (0, 4), None)


def test_boxes_are_clipped_and_those_without_area_dropped(same_size):
    boxes = [[40, 0, 50, 9], [-5, 20, 9.5, 99], [3, 3, 3, 8], [1, 2, 3, 4]]
    batch, _ = load([boxes], same_size, boxes="column")
    assert (batch.boxes[0].tolist(), batch.box_indices[0].tolist()) == ([[0, 20, 9.5, 24], [1, 2, 3, 4]], [1, 3])


def test_a_box_that_is_not_four_numbers_is_a_reject(same_size):
    good = [1, 2, 3, 4]
    bad = [
        [1, 2, 3],
        [good, [1, 2]],
        [[*good, 5]],
        [[]],
        list("1234"),
        [1, 2, 3, None],
        [1, 2, 3, np.nan],
        "1 2",
        7,
        {},
    ]
    _, rejects = load([*bad, [9, 9, 2, 2], None, good], same_size, boxes="column")
    assert all(rejects[at].startswith("bad boxes: each must be four numbers") for at in range(len(bad)))
    assert rejects[len(bad)] == "bad boxes: [9, 9, 2, 2] has a negative width or height as xyxy. Check box_format"
    assert rejects[len(bad) + 1].startswith("no boxes")


def test_boxes_in_shares_of_the_image_are_a_reject(same_size):
    values = [[[0.5, 0.5, 0.2, 1.0]], [[0.5, 0.5, 0.2, 0.2], [9, 9, 4, 4]], [1, 1, 1, 1]]
    _, rejects = load(values, same_size, boxes="column", box_format="cxcywh")
    assert list(rejects) == [0]
    assert rejects[0].startswith("bad boxes: they must be in pixels")


def test_errors_name_the_sample(same_size):
    for image, columns, cause in [
        (IMAGE, {"bbox": [1]}, "bad boxes"),
        (IMAGE, {"box": []}, r"no boxes.*its columns are \['box'\]"),
        ([IMAGE, IMAGE], {"bbox": []}, "unsupported.*it has 2"),
        ([], {"bbox": []}, "unsupported.*it has 0"),
    ]:
        with pytest.raises(PatchlineError, match=f"sku-7: {cause}"):
            list(patchline.Loader([Sample("sku-7", image, columns)], same_size, boxes="bbox", strict=True))


@pytest.mark.parametrize("objects", [{"bbox": [[2, 4, 10, 6]], "id": [1]}, [{"bbox": [2, 4, 10, 6], "id": 1}]])
def test_a_job_file_reads_both_from_parquet(tmp_path, same_size, objects):
    row = {
        "image": {"bytes": IMAGE, "path": "a.jpg"},
        "annotation": {"bytes": PNG, "path": "a.png"},
        "objects": objects,
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data.parquet")
    loader = "{masks: annotation, boxes: objects.bbox, box_format: xywh}"
    write_files(tmp_path, {"job.yaml": f"source: data.parquet\nmodel: {same_size}\nloader: {loader}"})
    [batch] = patchline.Loader.from_config(tmp_path / "job.yaml", device="cpu")
    np.testing.assert_array_equal(batch.masks, [IDS])
    assert batch.boxes[0].tolist() == [[2, 4, 12, 10]]
