import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import patchline
from patchline import PatchlineError
from tests.helpers import SAMPLES, jpeg, processor_folder, tar_of, write_files
from tests.outputs import embed, photos, stored

SIGLIP = "google/siglip2-base-patch16-224"
HOSTILE = '"><script>alert(1)<img src=x>&amp;.jpg'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("settings", [{}, {"features.dtype": "float16", "features.normalize": False}])
def test_the_ranking_is_the_cosine_over_all_parts(tmp_path, tiny_vit, settings):
    files = photos(30, bad_every=7)
    embed(list(files.values()), tmp_path, tiny_vit, settings)
    rows = stored(tmp_path)[0]["embedding"]
    vectors = torch.nn.functional.normalize(torch.tensor(np.stack(rows)).float())
    scores, order = (vectors @ vectors[rows.index.get_loc("9")]).sort(descending=True)
    matches = patchline.search(tmp_path, image=files["009.jpg"], top=6, device="cpu")
    assert [match.id for match in matches] == list(rows.index[order[:6].numpy()])
    assert [match.score for match in matches] == pytest.approx(scores[:6].tolist(), abs=1e-3)
    assert len(patchline.search(tmp_path, image=files["009.jpg"], top=99, device="cpu")) == len(rows)


def test_a_query_in_memory_finds_what_its_file_does(tmp_path, tiny_vit):
    files = list(photos(5).values())
    embed(files, tmp_path, tiny_vit)
    expected = patchline.search(tmp_path, image=files[3], device="cpu")
    pixels = np.array(Image.open(io.BytesIO(files[3])))
    for query in (Image.fromarray(pixels), pixels, torch.from_numpy(pixels), io.BytesIO(files[3])):
        assert patchline.search(tmp_path, image=query, device="cpu") == expected
    for query, message in ((pixels / 255, "the query: .*Scale it to uint8"), (files, "the query is a list: give one")):
        with pytest.raises(PatchlineError, match=message):
            patchline.search(tmp_path, image=query, device="cpu")


@pytest.mark.parametrize("source", ["in", "in.tar", "in.parquet"])
def test_the_page_is_self_contained_and_ids_stay_text(run, tmp_path, tiny_vit, monkeypatch, source):
    files = photos(6) | {HOSTILE: jpeg(77)}
    write_files(tmp_path, {f"in/{name}": data for name, data in files.items()} | {"in.tar": tar_of(files)})
    pq.write_table(pa.table({"id": list(files), "image": list(files.values())}), "in.parquet")
    embed(source, "out", tiny_vit)
    monkeypatch.chdir("in")
    code, out, _ = run("search", "../out", "--image", HOSTILE, "--top", 3, "--html", "page.html", "--json")
    page, best = Page("page.html"), json.loads(out)[0]["id"]
    assert (code, best.endswith(HOSTILE), best in page.texts, "script" in page.tags) == (0, True, True, False)
    assert [source[:23] for source in page.sources] == ["data:image/jpeg;base64,"] * 4
    assert "exists, and is not a page" in run("search", "../out", "--image", HOSTILE, "--html", "000.jpg")[2]
    assert "inside the output" in run("search", "../out", "--image", HOSTILE, "--html", "../out/page.html")[2]

    (tmp_path / source).rename(tmp_path / "moved")
    assert "without 7 thumbnails" in run("search", tmp_path / "out", "--image", HOSTILE, "--html", "page.html")[2]


def test_mistakes(tmp_path, tiny_vit, tiny_model):
    model = shutil.copytree(tiny_vit, tmp_path / "model")
    embed([jpeg()], tmp_path / "out", model)
    embed([jpeg()], tmp_path / "tokens", model, {"features.pooling": "tokens"})
    for output, options, message in [
        ("out", {}, "either a text"),
        ("out", {"text": "a cat", "image": jpeg()}, "either a text"),
        ("out", {"text": "a cat"}, "no text side"),
        ("out", {"image": tmp_path / "no.jpg"}, r"no\.jpg: not found"),
        ("out", {"image": jpeg(), "model": tiny_model}, "was made with"),
        ("tokens", {"image": jpeg()}, "holds patch tokens"),
        ("model", {"image": jpeg()}, r"has no _manifest\.json"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            patchline.search(tmp_path / output, device="cpu", **options)
    processor_folder(model, "ViT", size=32, resample=3)
    with pytest.raises(PatchlineError, match="not the one that the output was made with"):
        patchline.search(tmp_path / "out", image=jpeg(), device="cpu")
    shutil.rmtree(model)
    with pytest.raises(PatchlineError, match="name its folder with --model"):
        patchline.search(tmp_path / "out", image=jpeg(), device="cpu")
    assert patchline.search(tmp_path / "out", image=jpeg(), model=tiny_vit, device="cpu")[0].id == "0"


@pytest.mark.hub
def test_text_search_over_the_samples(run):
    run("embed", SAMPLES, "-o", "out", "--model", SIGLIP)
    assert run("search", "out", "a rocket on its launch pad", "--top", 1)[1].split()[1:] == ["rocket.jpg"]


@pytest.mark.hub
@pytest.mark.slow
def test_class_names_find_their_photos_as_often_as_with_transformers(tmp_path, outside_data):
    from transformers import AutoModel, AutoProcessor
    from transformers.image_utils import load_image

    paths = sorted((outside_data / "photos").iterdir())
    names = [path.stem.partition("_")[2].replace("_", " ").lower() for path in paths]
    patchline.embed(outside_data / "photos", tmp_path, model=SIGLIP, device="cpu")
    ours = [patchline.search(tmp_path, name, top=1, device="cpu")[0].id for name in names]
    inputs = AutoProcessor.from_pretrained(SIGLIP)(
        text=names,
        images=[load_image(str(path)) for path in paths],
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    with torch.no_grad():
        theirs = [paths[index].name for index in AutoModel.from_pretrained(SIGLIP)(**inputs).logits_per_text.argmax(1)]
    right = [sum(found == path.name for found, path in zip(side, paths, strict=True)) for side in (ours, theirs)]
    print("\nright photo first, of 48: {} with patchline, {} with transformers".format(*right))
    assert right[0] >= right[1]
