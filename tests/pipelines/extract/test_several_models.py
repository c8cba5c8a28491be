"""`models`, and the scores and labels of a model with a text side."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import patchline
from patchline import PatchlineError, Sample
from tests.encoders.test_text import WORDS, save_tokenizer
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import QUICK, embed, photos, snapshot, stored
from tests.own_models import network
from tests.pipelines.extract.test_own_models import Returning, pixels
from tests.seeded_models import SMALL, TOKENS, saved, seeded

CLASSES = ["a kite", "red", "a red query"]
CONTEXT = 8


def saved_siglip(folder):
    """transformers' model, and its folder."""
    text_config = SMALL | TOKENS | {"max_position_embeddings": CONTEXT}
    model = seeded("SiglipModel", text_config=text_config, vision_config=SMALL | {"image_size": 48})
    folder = saved(folder, model, "Siglip", size={"height": 48, "width": 48})
    save_tokenizer(folder)
    return model, folder


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return saved_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def models(siglip, tiny_vit):
    return {"siglip": siglip[1], "vit": tiny_vit}


def embed_all(source, output, models, settings=(), **options):
    return patchline.embed(
        source, output, models=models, settings=QUICK | dict(settings), **{"device": "cpu"} | options
    )


@torch.no_grad()
def transformers_outputs(siglip, source, texts):
    model, folder = siglip
    rows = [[WORDS[word] for word in text.split()][:CONTEXT] for text in texts]
    ids = torch.tensor([row + [0] * (CONTEXT - len(row)) for row in rows])
    return model(input_ids=ids, pixel_values=pixels(source, folder))


def test_each_column_is_what_its_model_gives_alone(tmp_path, models, tiny_vit, device):
    source = write_files(tmp_path / "in", photos(7, bad_every=5))
    models |= {"tokens": tiny_vit, "mine": (network(), tiny_vit)}
    own = {"tokens": {"features.pooling": "tokens"}, "mine": {"features.pooling": "logits"}}
    shared = {"features.dtype": "float16"}
    embed_all(source, tmp_path / "out", models, shared | {"models": own}, device=device)
    rows, rejects = stored(tmp_path / "out")
    assert list(rows) == [*models, "width", "height", "tokens_grid_rows", "tokens_grid_columns", "mine_top_label"]
    assert list(rejects.index) == ["001.jpg", "006.jpg"]
    for key, model in models.items():
        embed(source, tmp_path / key, model, shared | own.get(key, {}), device=device)
        for name, column in stored(tmp_path / key)[0].drop(columns=["width", "height"]).items():
            together = rows[key if name == "embedding" else f"{key}_{name}"]
            assert list(together.index) == list(column.index)
            for ours, alone in zip(together, column, strict=True):
                np.testing.assert_array_equal(*(np.hstack(x) if name == "embedding" else x for x in (ours, alone)))


def test_shards_resume_and_a_refresh_complete_an_output(tmp_path, models):
    source, out = write_files(tmp_path / "in", photos(10)), tmp_path / "out"
    embed_all(source, tmp_path / "whole", models)
    assert not embed_all(source, out, models, {"run.shard": "1/2"}).finished
    assert embed_all(source, out, dict(reversed(models.items())), {"run.shard": "0/2"}).finished
    assert embed_all(source, out, models).written == 0
    (out / "part-000001-0000.parquet").write_bytes(b"damaged")
    assert embed_all(source, out, models, refresh=True).written == 4
    for key in models:
        np.testing.assert_allclose(*(np.stack(stored(x)[0][key]) for x in (out, tmp_path / "whole")), atol=1e-6)


def test_other_models_or_settings_are_refused(tmp_path, models, tiny_vit):
    out = tmp_path / "out"
    embed_all([jpeg()], out, models)
    before = snapshot(out)
    for others, settings, message in [
        (None, {"model": tiny_vit}, "models is siglip, vit there and not set here"),
        ({"vit": tiny_vit}, {}, "models is siglip, vit there and vit here"),
        (models | {"siglip": tiny_vit}, {}, "for siglip, model is"),
        (models, {"models.vit.features.pooling": "mean"}, "for vit, features.pooling is model there and mean here"),
        (models, {"models.vit.features.layer": -2}, "for vit, features.layer is None there and -2 here"),
        (models, {"models.siglip.features.classes": CLASSES}, "for siglip, features.classes is None there"),
        (models, {"models.vit.processor.resample": 0}, "for vit, processor resample"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            embed_all([jpeg()], out, others, settings)
    assert snapshot(out) == before


def test_a_model_that_fails_on_an_image_rejects_its_row_and_one_short_of_memory_halves_all(tmp_path, tiny_vit):
    def fragile(x):
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return x.mean((2, 3)) / (x.amin((1, 2, 3)) < 1)[:, None]

    images = [jpeg(0), np.full((9, 9, 3), 255, np.uint8), jpeg(1), jpeg(2)]
    models = {"vit": tiny_vit, "mine": Returning(fragile)}
    report = embed_all(images, tmp_path / "out", models, {"loader.batch_size": 4}, processor=tiny_vit)
    assert report.shrunk_batches
    assert [(reject.id, reject.reason[:21]) for reject in report.rejects] == [("1", "non-finite: mine gave")]
    embed(images, tmp_path / "alone", tiny_vit)
    alone = stored(tmp_path / "alone")[0]["embedding"].drop("1")
    np.testing.assert_allclose(np.stack(stored(tmp_path / "out")[0]["vit"]), np.stack(alone), atol=1e-5)


def test_captions_and_classes_are_scored_as_transformers_scores_them(tmp_path, siglip, models, device):
    captions = ["a red kite", "", "kite " * 30, "red"]
    source = [Sample(str(n), jpeg(n), {"caption": text, "Vit": n}) for n, text in enumerate(captions)]
    settings = {"features.match": "caption", "features.classes": CLASSES, "model.dtype": "float32"}
    with pytest.warns(UserWarning, match="no text under 'caption', such as 1"):
        embed_all(source, tmp_path, models, settings | {"features.normalize": False}, device=device)
    rows = stored(tmp_path)[0]
    assert list(rows)[4:] == ["siglip_top_label", "siglip_top_score", "siglip_match_score", "caption", "source_Vit"]
    paired = transformers_outputs(siglip, source, captions)
    cosines = F.cosine_similarity(paired.image_embeds, paired.text_embeds).index_fill(0, torch.tensor(1), np.nan)
    np.testing.assert_allclose(rows["siglip_match_score"], cosines, atol=1e-4)
    best = transformers_outputs(siglip, source, CLASSES).logits_per_image.sigmoid().max(1)
    assert list(rows["siglip_top_label"]) == [CLASSES[index] for index in best.indices]
    np.testing.assert_allclose(rows["siglip_top_score"], best.values, atol=1e-4)


def test_a_caption_may_be_a_key_in_a_shards_json(tmp_path, siglip):
    files = {"a.jpg": jpeg(), "a.json": json.dumps({"caption": "red kite", "tags": ["red"]})}
    shard = write_files(tmp_path, {"0.tar": tar_of(files)}) / "0.tar"
    for column, message in [("txt", r"no text there: use one of \['json'\]"), ("json.tags", "one text for each")]:
        with pytest.raises(PatchlineError, match=message):
            embed(shard, tmp_path / "out", siglip[1], {"features.match": column})
    embed(shard, tmp_path / "out", siglip[1], {"features.match": "json.caption"})
    paired = transformers_outputs(siglip, shard, ["red kite"])
    rows = pd.read_parquet(tmp_path / "out")
    assert list(rows) == ["id", "embedding", "width", "height", "match_score", "json"]
    np.testing.assert_allclose(rows["match_score"], (paired.image_embeds * paired.text_embeds).sum(1), atol=1e-5)


def test_text_settings_need_a_text_side(tmp_path, models, tiny_vit):
    for given, settings in [
        (None, {"model": tiny_vit, "features.classes": CLASSES}),
        ({"vit": tiny_vit}, {"features.classes": CLASSES}),
        (models, {"models.vit.features.classes": CLASSES}),
        (models, {"features.classes": CLASSES, "features.pooling": "mean"}),
    ]:
        with pytest.raises(PatchlineError, match=r"features\.classes needs a text side"):
            embed_all([jpeg()], tmp_path / "out", given, settings)
    assert not (tmp_path / "out").exists()


def test_every_command_takes_several_models(run, tmp_path, siglip, tiny_vit):
    job = "source: ../in\noutput: ../out\nmodels:\n  siglip: ./siglip\nloader:\n  backend: pillow\n"
    write_files(tmp_path, {"jobs/job.yaml": job} | {f"in/{name}": data for name, data in photos(3).items()})
    (tmp_path / "jobs/siglip").symlink_to(siglip[1])
    vit = "--set", f"models.vit={tiny_vit}", "--set", "run.device=cpu"
    planned = json.loads(run("run", "jobs/job.yaml", *vit, "--dry-run", "--json")[1])
    assert (list(planned["models"]), planned["output_bytes"]) == (["siglip", "vit"], 3 * (40 + 2 * 32 * 4))
    assert run("run", "jobs/job.yaml", *vit)[0] == 0
    both = *vit, "--set", f"models.siglip={siglip[1]}", "--set", "loader.backend=pillow"
    assert "Nothing new" in run("embed", "in", "-o", "out", *both)[1]
    assert f"models.vit.model {tiny_vit}" in " ".join(run("info", "out")[1].split())
    status, printed, _ = run("verify", "in", *both)
    assert (status, printed.count("OK: every image has pixel error <= 0.5 and cosine")) == (0, 2)
    assert "features under siglip, vit: name one with --column" in run("search", "out", "red")[2]
    assert "siglip, vit, and none under 'clip'" in run("search", "out", "red", "--column", "clip")[2]
    found = run("search", "out", "red", "--column", "siglip", "--json", "--html", "page.html", "--device", "cpu")
    paired = transformers_outputs(siglip, "in", ["red"])
    expected = (paired.image_embeds @ paired.text_embeds[0]).sort(descending=True).values
    np.testing.assert_allclose([match["score"] for match in json.loads(found[1])], expected, atol=1e-5)
    found = run("search", "out", "--image", "in/001.jpg", "--column", "vit", "--top", 1, "--device", "cpu")
    assert found[1].split() == ["1.0000", "001.jpg"]
    with pytest.raises(PatchlineError, match="no single processor"):
        patchline.Loader.from_config("jobs/job.yaml")
