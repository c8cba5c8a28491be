import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg, reasons, tar_of, write_files


def test_class_folders_are_numbered_as_in_torchvision(tmp_path, vit, route):
    datasets = pytest.importorskip("torchvision.datasets")
    write_files(tmp_path, {f"{name}/a.jpg": jpeg() for name in ("10", "2", "Zebra", "ant", "ant/deep", "a b", "été")})
    write_files(tmp_path, {"stray.jpg": jpeg(), "empty/notes.txt": ""})
    theirs = datasets.ImageFolder(tmp_path, allow_empty=True)
    loader = patchline.Loader(tmp_path, vit, labels="folders", shuffle=True, **route)
    (batch,) = loader
    assert loader.classes == theirs.classes
    assert (batch.labels.dtype, batch.labels.device) == (torch.int64, batch.pixels.device)
    assert dict(zip((str(tmp_path / id_) for id_ in batch.ids), batch.labels.tolist(), strict=True)) == dict(
        theirs.imgs
    )
    assert reasons(loader) == {"stray.jpg": "no label: it is in no class folder"}


@pytest.mark.filterwarnings("ignore:.*has loose images")
def test_columns(tmp_path, vit, device):
    rows = "path,n,score,code\na.jpg,1,2,007\nb.jpg,,0.5,1.5\n"
    write_files(tmp_path, {"a.jpg": jpeg(), "b.jpg": jpeg(), "list.csv": rows})

    def batches(labels, source="list.csv"):
        return list(patchline.Loader(tmp_path / source, vit, labels=labels, batch_size=1, device=device))

    scores = [batch.labels for batch in batches("score")]
    assert [(s.dtype, s.device.type, s.item()) for s in scores] == [(torch.float32, device, v) for v in (2, 0.5)]
    assert [batch.labels for batch in batches("code")] == [["007"], ["1.5"]]
    (batch,) = batches("n")
    assert (batch.labels.tolist(), batch.column("n").tolist(), batch.column("code")) == ([1], [1], ["007"])
    assert batch.to("cpu").labels.device.type == "cpu"

    write_files(tmp_path, {"a.tar": tar_of({"x.jpg": jpeg(), "x.cls": "7", "x.txt": "a kite"})})
    assert (batches("cls", "a.tar")[0].labels.tolist(), batches("txt", "a.tar")[0].labels) == ([7], ["a kite"])
    pq.write_table(pa.table({"image": [jpeg()], "y": [0.25]}), tmp_path / "a.parquet")
    assert batches("y", "a.parquet")[0].labels.tolist() == [0.25]
    for labels, source, message in [
        ("label", "list.csv", r"\['n', 'score', 'code'\]"),
        ("label", "a.parquet", r"\['y'\]"),
        ("label", "a.tar", "no value under 'label'"),
        ("folders", "a.tar", "not one folder"),
        ("folders", ".", "no subfolders"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            batches(labels, source)


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["1.1", "1.10"], ["1.1", "1.10"]), (["1e0", "+2", ".5", "NaN"], [1, 2, 0.5]), ([1.5, float("nan"), ""], [1.5])],
)
def test_decimals_and_blanks(vit, values, expected):
    samples = [patchline.Sample(str(n), jpeg(), {"y": value}) for n, value in enumerate(values)]
    (batch,) = patchline.Loader(samples, vit, labels="y", device="cpu", backend="pillow")
    assert list(batch.labels) == expected


def labelled(source, processor, labels, **options):
    loader = patchline.Loader(source, processor, labels=labels, device="cpu", backend="pillow", **options)
    return [batch.labels for batch in loader], loader


def test_a_key_of_a_json_sidecar(tmp_path, vit):
    sidecars = {
        "a": '{"label": 3, "scores": {"nsfw": 0.5}, "v1.2": "dotted"}',
        "b": '\ufeff{\r\n "label": 0\r\n}\r\n',
        "null": '{"label": null}',
        "other": '{"class": 1}',
        "cut": '{"label": 1',
        "list": "[1]",
        "deep": "[" * 100_000,
    }
    members = {f"{key}.json": text for key, text in sidecars.items()} | {
        f"{key}.jpg": jpeg() for key in [*sidecars, "bare"]
    }
    shard = write_files(tmp_path, {"s.tar": tar_of(members)}) / "s.tar"
    (labels,), loader = labelled(shard, vit, "json.label")
    assert (labels.dtype, labels.tolist()) == (torch.int64, [3, 0])
    assert reasons(loader) == {
        **{f"s.tar/{key}.jpg": "no label: it has no value under 'json.label'" for key in ("null", "other", "bare")},
        **{f"s.tar/{key}.jpg": "no label: its json is not a JSON object" for key in ("cut", "list", "deep")},
    }
    assert labelled(shard, vit, "json.scores.nsfw")[0][0].tolist() == [0.5]
    assert labelled(shard, vit, "json.v1.2")[0] == [["dotted"]]


def test_a_key_of_a_struct_or_of_a_column_of_json(tmp_path, vit):
    rows = [{"path": "a.jpg", "id": n, "meta": {"y": y}, "json": json.dumps({"y": y})} for n, y in enumerate((1, 0.5))]
    write_files(tmp_path, {"a.jpg": jpeg(), "list.jsonl": "\n".join(map(json.dumps, rows))})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for source, name in [("list.jsonl", "meta.y"), ("list.jsonl", "json.y"), ("a.parquet", "meta.y")]:
        labels, _ = labelled(tmp_path / source, vit, name, batch_size=1)
        assert [(label.dtype, label.item()) for label in labels] == [(torch.float32, 1), (torch.float32, 0.5)]
        with pytest.raises(PatchlineError, match="has no such column"):
            labelled(tmp_path / source, vit, "jsn.y")


@pytest.mark.filterwarnings("error:the labels under")
def test_one_dtype_for_all_batches(tmp_path, vit):
    def stream(*values):
        return (patchline.Sample(str(n), jpeg(), {"y": value}) for n, value in enumerate(values))

    def dtypes(source):
        return [getattr(labels, "dtype", list) for labels in labelled(source, vit, "y", batch_size=1)[0]]

    for name, value in {"1": 1, "2": 0.5, "3": 2}.items():
        pq.write_table(pa.table({"image": [jpeg()], "y": [value]}), tmp_path / f"{name}.parquet")
    assert dtypes(tmp_path) == dtypes(stream(0.5, 1, 2)) == [torch.float32] * 3
    with pytest.warns(UserWarning, match="were int64 in an earlier batch, and are float32"):
        assert dtypes(stream(1, 0.5, 2)) == [torch.int64, torch.float32, torch.float32]
    with pytest.warns(UserWarning, match="were int64 in an earlier batch, and are a list"):
        assert dtypes(stream(1, "cat")) == [torch.int64, list]


def test_class_folders_of_subsets_and_mixtures(tmp_path, vit):
    write_files(tmp_path, {f"{name}/1.jpg": jpeg() for name in ("a/cat", "a/dog", "b/ant", "b/dog")})
    (labels,), loader = labelled(patchline.open_source(tmp_path / "a", include=["dog/1.jpg"]), vit, "folders")
    assert (loader.classes, labels.tolist()) == (["cat", "dog"], [1])
    for first in (tmp_path / "a", patchline.open_source(tmp_path / "a")):
        (labels,), loader = labelled([first, tmp_path / "b"], vit, "folders", weights=[1, 1])
        assert (loader.classes, labels.tolist()) == (["ant", "cat", "dog"], [1, 0, 2, 2])


def test_numpy_numbers_count_as_pythons_do(vit):
    values = [np.int64(2), np.float32("nan"), np.float32(0.5)]
    samples = [patchline.Sample(str(at), jpeg(), {"y": value}) for at, value in enumerate(values)]
    loader = patchline.Loader(samples, vit, labels="y", batch_size=1, backend="pillow", device="cpu")
    assert [(batch.labels.dtype, batch.labels.item()) for batch in loader] == [(torch.float32, 2), (torch.float32, 0.5)]
    assert reasons(loader) == {"1": "no label: it has no value under 'y'"}


@pytest.mark.parametrize("labels", ["folders", "cls"])
def test_a_damaged_source_is_not_blamed_on_its_labels(tmp_path, vit, labels):
    write_files(tmp_path, {"a.zip": b"PK cut short"})
    with pytest.raises(PatchlineError, match=r"no usable image.*directory is unreadable"):
        patchline.Loader(tmp_path / "a.zip", vit, labels=labels)
