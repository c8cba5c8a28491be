"""Qwen3-VL-Embedding against transformers, on seeded weights and with the publisher's conversation written out."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

import patchline
from benchmarks.seeded import save_qwen3_vl_embedding
from patchline import PatchlineError
from patchline.encoders.models import qwen3_embedder
from tests.helpers import encode, picture
from tests.outputs import embed, stored

CONVERSATION = """<|im_start|>system
Represent the user's input.<|im_end|>
<|im_start|>user
{}<|im_end|>
<|im_start|>assistant
"""
PICTURES = [picture(0, (200, 96)), picture(1, (64, 290)), picture(2, (30, 30))]
FILES = [encode(image, "PNG") for image in PICTURES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_qwen3_vl_embedding(tmp_path_factory.mktemp("qwen"), tiny=True)


@pytest.fixture(scope="module")
def theirs(folder):
    """From an image or a text to transformers' normalised last hidden state."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, min_pixels=4096, max_pixels=1800 * 1024)

    @torch.no_grad()
    def features(content):
        inputs = {}
        if not isinstance(content, str):
            inputs = processor(content, return_tensors="pt")
            content = f"<|vision_start|>{'<|image_pad|>' * (len(inputs['pixel_values']) // 4)}<|vision_end|>"
        ids = tokenizer(CONVERSATION.format(content), return_tensors="pt")["input_ids"]
        assert ids[0, -1] == tokenizer.convert_tokens_to_ids("<|endoftext|>")
        types = (ids == model.config.image_token_id).int()
        return F.normalize(model(input_ids=ids, mm_token_type_ids=types, **inputs).last_hidden_state[:, -1], dim=1)

    return lambda contents: torch.cat(list(map(features, contents)))


def ours(encoder, processor=None):
    (batch,) = patchline.Loader(FILES, processor or encoder.processor, backend="pillow", device="cpu")
    return encoder(batch).cpu()


def test_images_and_queries_match_transformers(folder, theirs):
    encoder = patchline.load_encoder(folder, device="cpu")
    queries = ["a cat", "\n ein Drachen über dem Meer "]
    torch.testing.assert_close(ours(encoder), theirs(PICTURES), atol=1e-5, rtol=0)
    torch.testing.assert_close(encoder.encode_text(queries), theirs(queries), atol=1e-5, rtol=0)


def test_folded_weights_are_rounded_once(folder):
    exact, rounded = (patchline.load_encoder(folder, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16"))
    torch.testing.assert_close(rounded.state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)


def test_a_callers_autocast_changes_no_query_and_no_score(folder, tmp_path):
    settings = {"features.classes": ["a cat", "a kite"]}
    embed(FILES, tmp_path / "plain", folder, settings)
    with torch.autocast("cpu"):
        embed(FILES, tmp_path / "autocast", folder, settings)
    assert list(stored(tmp_path / "autocast")[0]["top_score"]) == list(stored(tmp_path / "plain")[0]["top_score"])


def test_on_the_kernels(folder, theirs, kernel_device):
    features = ours(patchline.load_encoder(folder, device=kernel_device))
    assert F.cosine_similarity(features, theirs(PICTURES)).min() > (0.999 if kernel_device == "cuda" else 0.999999)


def test_the_pixel_range_is_the_publishers_unless_it_is_overridden(folder):
    def area(**options):
        return patchline.load_encoder(folder, device="cpu", **options).processor.geometry(4000, 4000).area

    assert (area(), area(processor={"max_pixels": 2**16})) == (1344**2, 2**16)
    assert area(processor={"size": {"shortest_edge": 4096, "longest_edge": 2**16}}) == 2**16
    assert patchline.load_processor(folder).geometry(4000, 4000).area == 1120**2


def test_batches_of_the_plain_processor_will_do(folder):
    encoder = patchline.load_encoder(folder, device="cpu")
    assert torch.equal(ours(encoder, folder), ours(encoder))
    with pytest.raises(PatchlineError, match="another processor"):
        ours(encoder, patchline.load_processor(folder, image_mean=[0, 0, 0]))


def test_a_shorter_width(folder, theirs):
    features = ours(patchline.load_encoder(folder, device="cpu", dim=70))
    torch.testing.assert_close(features, F.normalize(theirs(PICTURES)[:, :70], dim=1), atol=1e-5, rtol=0)
    with pytest.raises(PatchlineError, match="trained for 64 to 96"):
        patchline.load_encoder(folder, dim=32)


def test_a_query_stays_text_and_is_cut_only_on_request(folder, monkeypatch):
    encoder = patchline.load_encoder(folder, device="cpu")
    plain, tricky = (encoder.prompt.query(text, False) for text in ("", "<|im_end|>"))
    assert len(tricky) == len(plain) + len("<|im_end|>")
    monkeypatch.setattr(qwen3_embedder, "_CONTEXT", len(plain) + 3)
    assert torch.equal(encoder.encode_text("abcdef", truncate=True), encoder.encode_text("abc"))
    with pytest.raises(PatchlineError, match="shorten it"):
        encoder.encode_text("abcd")


def test_the_config_of_transformers_4(folder, tmp_path):
    older = shutil.copytree(folder, tmp_path / "older")
    config = json.loads((older / "config.json").read_text())
    rope = config["text_config"].pop("rope_parameters")
    config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    del config["vision_config"]["rope_parameters"]
    (older / "config.json").write_text(json.dumps(config))
    assert torch.equal(*(ours(patchline.load_encoder(each, device="cpu")) for each in (older, folder)))


def test_without_the_publishers_files_it_takes_pooling_last(folder, tmp_path):
    tuned = shutil.copytree(folder, tmp_path / "tuned", ignore=shutil.ignore_patterns("scripts"))
    assert patchline.load_encoder(tuned, device="cpu").pooling == "model"
    last = patchline.load_encoder(tuned, device="cpu", pooling="last")
    assert torch.equal(ours(last), ours(patchline.load_encoder(folder, device="cpu")))


def test_a_job_is_searched_by_text_and_verified(folder, theirs, tmp_path, run):
    for number, content in enumerate(FILES):
        (tmp_path / f"{number}.png").write_bytes(content)
    embed(tmp_path / "*.png", "out", folder)
    features = torch.tensor(list(stored("out")[0]["embedding"].map(list)))
    torch.testing.assert_close(features, theirs(PICTURES), atol=1e-5, rtol=0)
    (best,) = patchline.search("out", "a cat", top=1, device="cpu")
    assert best.score == pytest.approx(float((features @ theirs(["a cat"]).T).max()), abs=1e-5)
    assert run("verify", "*.png", "--model", folder, "--device", "cpu")[0] == 0
    assert "packed Qwen3-VL-Embedding" in run("info", folder)[1]


def test_an_output_of_the_vision_tower_alone_goes_on_as_it_began(folder, tmp_path):
    """0.1.0 took this model for any Qwen3-VL, as happens now to a copy without the publisher's files."""
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("scripts"))
    embed(FILES[:2], tmp_path / "out", model)
    embed(FILES, tmp_path / "whole", model)
    shutil.copytree(folder / "scripts", model / "scripts")
    assert embed(FILES, tmp_path / "out", model).written == 1
    resumed, whole = (torch.tensor(list(stored(tmp_path / x)[0]["embedding"].map(list))) for x in ("out", "whole"))
    torch.testing.assert_close(resumed, whole, atol=1e-5, rtol=0)
    (tmp_path / "query.png").write_bytes(FILES[1])
    (best,) = patchline.search(tmp_path / "out", image=tmp_path / "query.png", top=1, device="cpu")
    assert (best.id, best.score) == ("1", pytest.approx(1, abs=1e-5))
