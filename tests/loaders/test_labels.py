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
