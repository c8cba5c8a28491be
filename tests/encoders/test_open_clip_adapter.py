"""Seeded checkpoints in open_clip's format, on both routes, against open_clip."""

import json

import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import patchline
from patchline import PatchlineError
from patchline.io.model_files import ModelFiles
from tests.encoders.test_text import save_tokenizer
from tests.helpers import PHOTOS, SAMPLES, relative_error, write_files
from tests.seeded_models import with_random_weights

TEXT = {"context_length": 8, "width": 8, "heads": 1, "layers": 1}
OWN = {"image_size": 64, "layers": 2, "width": 32, "head_width": 16}
TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 64}
TIMM = {"image_size": 64, "timm_model_name": "vit_base_patch16_siglip_224", "timm_model_kwargs": TINY}
PACKED = {
    "clip": {"vision_cfg": OWN, "quick_gelu": True},
    "clipa": {"vision_cfg": OWN | {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True}},
    "layer scales": {"vision_cfg": OWN | {"ls_init_value": 0.5, "norm_kwargs": {"eps": 0.1}}},
    "siglip": {
        "vision_cfg": TIMM | {"timm_pool": "map", "timm_proj": "none"},
        "embed_dim": 32,
        "custom_text": True,
        "init_logit_bias": -10,
    },
    "timm, projected": {"vision_cfg": TIMM | {"timm_pool": "map", "timm_proj_bias": True}},
    "timm's head": {"vision_cfg": TIMM | {"timm_pool": "avg", "timm_proj": None}},
}
THROUGH_OPEN_CLIP = {
    "qk norm": {"vision_cfg": OWN | {"qk_norm": True}},
    "mlp head": {"vision_cfg": TIMM | {"timm_pool": "map", "timm_proj": "mlp"}},
    "resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4}},
    "timm's resnet": {"vision_cfg": {"image_size": 64, "timm_model_name": "test_resnet"}, "init_logit_bias": -3},
}


def save(folder, settings):
    config = {"model_cfg": {"embed_dim": 24, "text_cfg": TEXT} | settings}
    write_files(folder, {"open_clip_config.json": json.dumps(config)})
    torch.manual_seed(0)
    model = with_random_weights(open_clip.create_model(f"local-dir:{folder}", load_weights=False))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", PACKED | THROUGH_OPEN_CLIP)
def test_features_are_open_clips(tmp_path, device, name):
    model = save(tmp_path, (PACKED | THROUGH_OPEN_CLIP)[name]).to(device)
    encoder = patchline.load_encoder(tmp_path, device=device, dtype="float32", normalize=False)
    (batch,) = patchline.Loader(PHOTOS[:2], encoder.processor, device=device, backend="pillow")
    assert type(encoder).__name__ == ("Vit" if name in PACKED else "OpenClipAdapter")
    assert relative_error(encoder(batch), model.encode_image(batch.to_hf()["pixel_values"])) < 1e-5
    expected = float(model.logit_scale.exp()), 0.0 if model.logit_bias is None else float(model.logit_bias)
    assert (encoder.logit_scale, encoder.logit_bias) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["clip", "resnet"])
def test_text_with_open_clips_own_tokenizer(tmp_path, device, name):
    model = save(tmp_path, (PACKED | THROUGH_OPEN_CLIP)[name]).to(device)
    encoder = patchline.load_encoder(tmp_path, device=device, dtype="float32")
    texts = ["A red Kite", "a " * 6, "a " * 7]
    expected = F.normalize(model.encode_text(open_clip.tokenize(texts, context_length=8).to(device)))
    assert relative_error(encoder.encode_text(texts[:2]), expected[:2]) < 1e-5
    assert relative_error(encoder.encode_text(texts, truncate=True), expected) < 1e-5
    with pytest.raises(PatchlineError, match="more tokens than the 8 that this model reads"):
        encoder.encode_text(texts)


@pytest.mark.parametrize("name", ["siglip", "clipa", "qk norm"])
def test_bfloat16(tmp_path, device, name):
    save(tmp_path, (PACKED | THROUGH_OPEN_CLIP)[name])
    exact, rounded = (patchline.load_encoder(tmp_path, device=device, dtype=dtype) for dtype in ("float32", "bfloat16"))
    (batch,) = patchline.Loader(PHOTOS[:2], exact.processor, device=device, backend="pillow")
    assert torch.cosine_similarity(rounded(batch), exact(batch)).min() > 0.999
    assert torch.cosine_similarity(rounded.encode_text("a kite"), exact.encode_text("a kite")) > 0.999
    assert rounded.logit_scale == exact.logit_scale


def test_text_with_the_tokenizer_in_the_models_files(tmp_path):
    text = TEXT | {"vocab_size": 16, "hf_tokenizer_name": str(tmp_path), "pool_type": "last"}
    model = save(tmp_path, PACKED["siglip"] | {"text_cfg": text | {"tokenizer_kwargs": {"clean": "canonicalize"}}})
    encoder = patchline.load_encoder(tmp_path, device="cpu")
    with pytest.raises(PatchlineError, match="has no tokenizer"):
        encoder.encode_text("a kite")
    save_tokenizer(tmp_path)
    expected = F.normalize(model.encode_text(torch.tensor([[4, 10, 11, 0, 0, 0, 0, 0], [4] * 8])))
    assert relative_error(encoder.encode_text(["A red Kite!", "a " * 8]), expected) < 1e-5
    with pytest.raises(PatchlineError, match="more tokens than the 8"):
        encoder.encode_text("a " * 9)


def test_the_commands(tmp_path, run):
    save(tmp_path / "model", PACKED["clip"])
    assert "packed vision transformer (open_clip)" in run("info", "model")[1]
    status, printed, _ = run("verify", SAMPLES, "--model", "model", "--set", "loader.backend=pillow")
    assert (status, "with open_clip" in printed) == (0, True)
    assert run("embed", SAMPLES, "-o", "out", "--model", "model", "--set", "loader.backend=pillow")[0] == 0
    status, printed, _ = run("search", "out", "a cat")
    assert (status, "cat.jpg" in printed) == (0, True)


def test_a_folder_is_known_by_its_config_and_weights(tmp_path):
    model = save(tmp_path, PACKED["clip"])
    versions = {ModelFiles(tmp_path).version()}
    save(tmp_path, PACKED["clip"] | {"quick_gelu": False})
    versions.add(ModelFiles(tmp_path).version())
    save_file(with_random_weights(model).state_dict(), tmp_path / "open_clip_model.safetensors")
    assert len(versions | {ModelFiles(tmp_path).version()}) == 3
