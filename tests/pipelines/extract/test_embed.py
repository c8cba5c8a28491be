import datetime
import gc
import json
import time
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError, Sample
from patchline.encoders.models.embedding_gemma import EmbeddingGemma2
from patchline.encoders.models.vit import Vit
from patchline.loaders.decode.decoders import Decoders
from patchline.loaders.read import Reader
from patchline.pipelines.store.writer import Writer
from tests.helpers import SAMPLES, bad_files, jpeg, write_files

SMALL_PARTS = {"output.rows_per_part": 3, "loader.batch_size": 2}


def embed(source, output, model, device="cpu", **options):
    return patchline.embed(source, output, model=model, device=device, **options)


def manifest(output):
    return json.loads((output / "_manifest.json").read_text())


def test_format_1(tmp_path, tiny_model, device):
    calls, out = [], tmp_path / "new/out"
    settings = {"output.rows_per_part": 2, "loader.batch_size": 2, "features.dim": 128}
    report = embed(SAMPLES, out, tiny_model, device, settings=settings, progress=lambda *call: calls.append(call))
    assert (report.inputs, report.embedded, report.rejects, report.skipped) == (4, 4, [], 1)
    assert (calls[0], calls[-1]) == ((0, 4), (4, 4))
    assert sorted(path.name for path in out.iterdir()) == [
        "_manifest.json",
        "_plans",
        "_rejects",
        "part-000000-0000.parquet",
        "part-000001-0000.parquet",
    ]
    assert pq.read_table(out).schema == pa.schema(
        {"id": pa.string(), "embedding": pa.list_(pa.float32(), 128), "width": pa.int32(), "height": pa.int32()}
    )
    frame = pd.read_parquet(out)
    assert frame[["id", "width", "height"]].to_numpy().tolist()[1] == ["cat.jpg", 451, 300]
    encoder = patchline.load_encoder(tiny_model, device=device, dim=128)
    expected = torch.cat(
        [encoder(batch) for batch in patchline.Loader(SAMPLES, encoder.processor, batch_size=2, device=device)]
    )
    assert np.array_equal(np.stack(frame["embedding"]), expected.cpu())
    assert list(pd.read_parquet(out / "_rejects")) == ["id", "reason"]
    stored = manifest(out)
    assert (stored["format_version"], stored["finished"], stored["model"]) == (1, True, str(tiny_model))
    assert stored["counts"] == {"inputs": 4, "embedded": 4, "rejected": 0}
    assert (stored["config"]["features"]["dim"], stored["config"]["loader"]["backend"]) == (128, report.backend)


def test_patch_tokens_in_float16(tmp_path, tiny_model, device):
    files, settings = [jpeg(0, (200, 120)), jpeg(1, (90, 260))] * 2, {"features.dim": 128, "features.pooling": "tokens"}
    embed(files, tmp_path, tiny_model, device, settings=SMALL_PARTS | settings | {"features.dtype": "float16"})
    assert pq.read_table(tmp_path).schema.field("embedding").type == pa.list_(pa.list_(pa.float16(), 128))
    encoder = patchline.load_encoder(tiny_model, device=device, pooling="tokens", dim=128)
    (batch,) = patchline.Loader(files[:2], encoder.processor, device=device)
    for row, expected in zip(pd.read_parquet(tmp_path).itertuples(), encoder(batch).unpack() * 2, strict=True):
        assert np.array_equal(
            np.stack(row.embedding).reshape(row.grid_rows, row.grid_columns, -1), expected.half().cpu()
        )
    assert manifest(tmp_path)["config"]["features"] == dict.fromkeys(("layer", "match", "classes")) | {
        "pooling": "tokens",
        "normalize": False,
        "dim": 128,
        "dtype": "float16",
    }


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_duckdb_reads_the_output(tmp_path, tiny_model, dtype):
    import duckdb

    embed(SAMPLES, tmp_path, tiny_model, settings=SMALL_PARTS | {"features.dtype": dtype})
    query = "select count(*), min(len(embedding)) from read_parquet(?)"
    assert duckdb.connect().execute(query, [f"{tmp_path}/*.parquet"]).fetchone() == (4, 768)


def test_ten_percent_bad_files_change_nothing_for_the_good(tmp_path, tiny_model, device):
    bad = {name: data for name, (data, _) in bad_files().items()}
    good = {
        f"{name}.{n}.jpg": jpeg(9 * index + n, (120 + 9 * n, 90)) for index, name in enumerate(bad) for n in range(9)
    }
    # Of every ten names one is bad, so both runs have the same good files in each batch, and agree to the bit.
    settings = {"loader.batch_size": 18}
    embed(write_files(tmp_path / "in", good), tmp_path / "clean", tiny_model, device, settings=settings)
    settings = {"loader.batch_size": 20}
    report = embed(write_files(tmp_path / "in", bad), tmp_path / "mixed", tiny_model, device, settings=settings)
    assert (report.inputs, report.embedded) == (len(good) + len(bad), len(good))
    assert set(pd.read_parquet(tmp_path / "mixed/_rejects")["id"]) == set(bad)
    assert pq.read_table(tmp_path / "mixed").equals(pq.read_table(tmp_path / "clean"))


def test_carried_columns_agree_across_parts(tmp_path, tiny_model):
    rows = [{"Width": "wide", "n": 1, "mixed": 1, "odd": {}}] * 3 + [{"n": 2.5, "mixed": "a", "late": [1]}]
    embed(
        [Sample(str(index), jpeg(), row) for index, row in enumerate(rows)], tmp_path, tiny_model, settings=SMALL_PARTS
    )
    assert pq.read_table(tmp_path).drop_columns(["id", "embedding", "height"]).to_pylist()[2:] == [
        {"width": 120, "source_Width": "wide", "n": 1.0, "mixed": "1", "odd": "{}", "late": None},
        {"width": 120, "source_Width": None, "n": 2.5, "mixed": "a", "odd": None, "late": [1]},
    ]


def test_parquet_columns_keep_their_types(tmp_path, tiny_model):
    columns = {
        "small": pa.array([1], pa.int8()),
        "when": pa.array([datetime.datetime(2026, 1, 2)], pa.timestamp("ms")),
        "box": pa.array([[0.5]], pa.list_(pa.float32())),
        "pairs": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32())),
    }
    pq.write_table(pa.table({"image": [jpeg()], **columns}), tmp_path / "in.parquet")
    embed(tmp_path / "in.parquet", tmp_path / "out", tiny_model)
    assert pq.read_table(tmp_path / "out", columns=list(columns)).equals(
        pq.read_table(tmp_path / "in.parquet", columns=list(columns))
    )


def test_non_finite_features_are_rejects(tmp_path, tiny_model, monkeypatch):
    encode = EmbeddingGemma2._encode
    monkeypatch.setattr(
        EmbeddingGemma2,
        "_encode",
        lambda self, batch: encode(self, batch) / (batch.sizes[0] != (90, 200)),
    )
    report = embed([jpeg(0, (90, 200)), jpeg()], tmp_path / "some", tiny_model)
    assert [reject.id for reject in report.rejects] == ["0"]
    assert list(pd.read_parquet(tmp_path / "some")["id"]) == ["1"]
    with pytest.raises(PatchlineError, match=r"no usable image.*NaN or infinity"):
        embed([jpeg(0, (90, 200))], tmp_path / "none", tiny_model)


def test_a_stopped_run_keeps_its_rows_and_says_that_it_did_not_finish(tmp_path, tiny_model):
    with pytest.raises(PatchlineError, match="2: empty"):
        embed([jpeg(), jpeg(), b"", jpeg()], tmp_path, tiny_model, strict=True)
    assert list(pd.read_parquet(tmp_path)["id"]) == ["0", "1"]
    assert manifest(tmp_path)["finished"] is False


def test_a_run_in_which_nothing_decodes_fails_every_time(tmp_path, tiny_model):
    for _ in range(2):
        with pytest.raises(PatchlineError, match=r"no usable image.*empty"):
            embed([b""], tmp_path, tiny_model)


def test_pixels_are_freed_without_the_garbage_collector(tmp_path, tiny_model, monkeypatch):
    """Otherwise they fill the GPU between its runs, and a forked DataLoader worker aborts when it collects them."""
    encode, seen = EmbeddingGemma2._encode, []

    def watched(self, batch):
        seen.append(weakref.ref(batch.pixels))
        return encode(self, batch)

    monkeypatch.setattr(EmbeddingGemma2, "_encode", watched)
    gc.disable()
    try:
        embed([jpeg(0), b"", jpeg(1)[:900], jpeg(2)], tmp_path, tiny_model)
        assert [pixels() is None for pixels in seen] == [True, True]
    finally:
        gc.enable()


def test_running_out_of_memory_shrinks_the_batch(tmp_path, tiny_model, device, monkeypatch):
    files, settings = [jpeg(n, (120 + 9 * n, 90)) for n in range(24)], {"loader.batch_size": 8}
    embed(files, tmp_path / "roomy", tiny_model, device, settings=settings)
    encode, tried = EmbeddingGemma2._encode, []

    def with_room_for_two(self, batch):
        tried.append(len(batch))
        if len(batch) > 2 or "21" in batch.ids:
            raise torch.OutOfMemoryError
        return encode(self, batch)

    monkeypatch.setattr(EmbeddingGemma2, "_encode", with_room_for_two)
    report = embed(files, tmp_path / "tight", tiny_model, device, settings=settings)
    assert (report.shrunk_batches, tried.count(8), tried.count(4)) == (True, 1, 1)
    assert [(reject.id, reject.reason.partition(":")[0]) for reject in report.rejects] == [("21", "out of memory")]
    tight, roomy = (pd.read_parquet(tmp_path / name).set_index("id")["embedding"] for name in ("tight", "roomy"))
    np.testing.assert_allclose(np.stack(tight), np.stack(roomy.drop("21")), atol=1e-5)


def test_running_out_of_memory_in_the_decoder_shrinks_the_batch_too(tmp_path, tiny_vit, monkeypatch):
    decode = Decoders._decode

    def with_room_for_three(self, chunk, *rest):
        if len(chunk.live_rows()) > 3:
            raise torch.OutOfMemoryError
        return decode(self, chunk, *rest)

    monkeypatch.setattr(Decoders, "_decode", with_room_for_three)
    report = embed([b""] * 7 + [jpeg()] * 20, tmp_path, tiny_vit, settings={"loader.batch_size": 8})
    assert (report.shrunk_batches, report.inputs, list(pd.read_parquet(tmp_path)["id"].astype(int))) == (
        True,
        27,
        [*range(7, 27)],
    )


def test_batches_of_large_pictures_end_early(tmp_path, tiny_vit, monkeypatch):
    sizes, encode = [], Vit._encode
    monkeypatch.setattr(Vit, "_encode", lambda self, batch: sizes.append(len(batch)) or encode(self, batch))
    settings = {"loader.batch_size": 5, "loader.max_batch_pixels": 2 * 32**2}
    assert (embed([jpeg()] * 7, tmp_path, tiny_vit, settings=settings).embedded, sizes) == (7, [2, 2, 1, 2])


def test_a_device_that_stays_full_stops_the_run(tmp_path, tiny_vit, monkeypatch):
    def full(self, batch):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Vit, "_encode", full)
        with pytest.raises(PatchlineError, match="even alone: free it"):
            embed([jpeg()] * 9, tmp_path, tiny_vit, settings={"loader.batch_size": 8})
    assert embed([jpeg()] * 9, tmp_path, tiny_vit).embedded == 9


@pytest.mark.parametrize("stage", ["reading", "decoding", "encoder", "writing"])
def test_waiting_is_counted_under_its_stage(tmp_path, tiny_vit, monkeypatch, stage):
    stages = {"reading": (Reader, "__call__"), "decoding": (Decoders, "_decode"), "encoder": (Vit, "_encode")}
    owner, name = stages.get(stage, (Writer, "_commit"))
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(0.3) or original(*arguments))
    report = embed([jpeg()], tmp_path, tiny_vit, settings={"loader.backend": "pillow"})
    assert report.stage_seconds[stage] > 0.1
    assert report.stage_seconds[report.limited_by] == max(report.stage_seconds.values())
    assert report.advice
