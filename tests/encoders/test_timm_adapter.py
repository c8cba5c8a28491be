"""Seeded checkpoints in timm's format, on both routes, against timm."""

import json
import sys

import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from transformers.image_utils import load_image

import patchline
from patchline import PatchlineError
from patchline.encoders.load import describe_route
from patchline.io.model_files import ModelFiles
from tests.helpers import PHOTOS, SAMPLES, relative_error, write_files
from tests.seeded_models import with_random_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*has a trained classifier")

LABELS = ["cat", "dog", "eel"]
TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2}
VIT = "vit_tiny_patch16_224"
PACKED = {
    "class token": (VIT, TINY | {"img_size": 64}),
    "mean": (VIT, TINY | {"global_pool": "avg", "qkv_bias": False, "reg_tokens": 2}),
    "mean, norm first": (VIT, TINY | {"global_pool": "avg", "fc_norm": False}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", TINY),
    "siglip": ("vit_base_patch16_siglip_224", TINY | {"act_layer": "gelu_tanh"}),
    "registers and layer scales": ("vit_small_patch14_reg4_dinov2", TINY | {"patch_size": 16}),
    "no class token": ("vit_medium_patch16_reg4_gap_256", TINY),
    "deit3": ("deit3_small_patch16_224", TINY),
}
THROUGH_TIMM = {
    "qk norm": (VIT, TINY | {"qk_norm": True}),
    "max": (VIT, TINY | {"global_pool": "max"}),
    "mean with the class token": (VIT, TINY | {"global_pool": "avg", "pool_include_prefix": True}),
    "attention without the class token": (VIT, TINY | {"global_pool": "map"}),
    "rms norm": (VIT, TINY | {"norm_layer": "rmsnorm"}),
    "mish": (VIT, TINY | {"act_layer": "mish"}),
    "distilled": ("deit_tiny_distilled_patch16_224", TINY),
    "eva": ("eva02_tiny_patch14_224", TINY | {"patch_size": 16, "img_size": 64}),
    "resnet": ("test_resnet", {}),
    "swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}),
}


def save(folder, architecture, arguments):
    """Write a checkpoint as timm's Hub models have it, and return timm's own reading of it."""
    fixed = not architecture.endswith("resnet")
    config = {"architecture": architecture, "num_classes": 3, "label_names": LABELS, "model_args": arguments}
    config["pretrained_cfg"] = {"input_size": [3, 64, 64], "fixed_input_size": fixed, "crop_pct": 0.9}
    write_files(folder, {"config.json": json.dumps(config)})
    torch.manual_seed(0)
    save_file(with_random_weights(timm.create_model(f"local-dir:{folder}")).state_dict(), folder / "model.safetensors")
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)


def encode(folder, device="cpu", **options):
    encoder = patchline.load_encoder(folder, device=device, dtype="float32", normalize=False, **options)
    (batch,) = patchline.Loader(PHOTOS[:2], encoder.processor, device=device, backend="pillow")
    return encoder, batch.to_hf()["pixel_values"], encoder(batch)


@pytest.mark.parametrize("name", PACKED | THROUGH_TIMM)
def test_features_are_timms(tmp_path, device, name):
    model = save(tmp_path, *(PACKED | THROUGH_TIMM)[name]).to(device)
    encoder, pixels, embedding = encode(tmp_path, device)
    assert type(encoder).__name__ == ("Vit" if name in PACKED else "TimmAdapter")
    hidden = model.forward_features(pixels)
    assert relative_error(embedding, model.forward_head(hidden, pre_logits=True)) < 1e-5
    encoder, _, logits = encode(tmp_path, device, pooling="logits")
    assert relative_error(logits, model(pixels)) < 1e-5
    assert encoder.labels == LABELS
    maps = {"resnet": hidden.movedim(1, -1), "swin": hidden}.get(name, hidden[:, -16:])
    assert relative_error(encode(tmp_path, device, pooling="tokens")[2].values, maps.flatten(0, -2)) < 1e-5
    maps = model.forward_intermediates(pixels, intermediates_only=True)[-2].movedim(1, -1)
    tokens = encode(tmp_path, device, pooling="tokens", layer=-2)[2]
    assert relative_error(torch.stack(tokens.unpack()), maps) < 1e-5


@pytest.mark.parametrize("name", ["mean", "siglip", "eva", "resnet"])
def test_bfloat16(tmp_path, device, name):
    save(tmp_path, *(PACKED | THROUGH_TIMM)[name])
    encoder = patchline.load_encoder(tmp_path, device=device, dtype="bfloat16", pooling="logits")
    (batch,) = patchline.Loader(PHOTOS[:2], encoder.processor, device=device, backend="pillow")
    assert torch.cosine_similarity(encoder(batch), encode(tmp_path, device, pooling="logits")[2]).min() > 0.999


def test_a_vit_of_any_size_interpolates_its_positions_as_timm_does(tmp_path):
    model = save(tmp_path, VIT, TINY | {"dynamic_img_size": True, "img_size": 64})
    encoder, pixels, logits = encode(tmp_path, pooling="logits", processor={"input_size": [3, 48, 96]})
    assert type(encoder).__name__ == "Vit"
    assert relative_error(logits, model(pixels)) < 1e-5


@pytest.mark.parametrize("name", ["class token", "resnet"])
def test_a_fine_tune_that_transformers_saved(tmp_path, name):
    import transformers

    save(tmp_path / "timm", *(PACKED | THROUGH_TIMM)[name])
    transformers.TimmWrapperForImageClassification.from_pretrained(tmp_path / "timm").save_pretrained(tmp_path / "hf")
    encoder, _, logits = encode(tmp_path / "hf", pooling="logits")
    assert torch.equal(logits, encode(tmp_path / "timm", pooling="logits")[2])
    assert encoder.labels == LABELS


@pytest.mark.parametrize(("name", "route"), [("class token", "packed vision transformer"), ("resnet", "timm adapter")])
def test_the_commands(tmp_path, run, name, route):
    model = save(tmp_path / "model", *(PACKED | THROUGH_TIMM)[name])
    assert route in run("info", "model")[1]
    status, printed, _ = run("verify", SAMPLES, "--model", "model", "--set", "loader.backend=pillow")
    assert (status, "with timm" in printed) == (0, True)
    job = {"source": str(SAMPLES), "model": "model", "output": "out", "features": {"pooling": "logits"}}
    write_files(tmp_path, {"job.yaml": json.dumps(job | {"loader": {"backend": "pillow"}, "run": {"device": "cpu"}})})
    assert run("run", "job.yaml")[0] == 0
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(load_image(str(path))) for path in PHOTOS]))
    stored = pd.read_parquet(tmp_path / "out").sort_values("id")["embedding"]
    assert torch.cosine_similarity(torch.tensor([row.tolist() for row in stored]), expected).min() > 0.9999


def test_loading_leaves_the_seed_alone(tmp_path):
    save(tmp_path, *THROUGH_TIMM["resnet"])
    before = torch.get_rng_state()
    patchline.load_encoder(tmp_path, device="cpu")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_that_cannot_be_loaded_says_why(tmp_path, monkeypatch):
    save(tmp_path, *THROUGH_TIMM["resnet"])
    with pytest.raises(PatchlineError, match="layer is 1, but this model has layers -5 to -1"):
        encode(tmp_path, layer=1)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["fc.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(PatchlineError, match=r"timm cannot load .*Missing key.*fc\.weight"):
        encode(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert describe_route(ModelFiles(tmp_path)).startswith("the timm adapter (test_resnet)")
    with pytest.raises(PatchlineError, match="has no weights"):
        encode(tmp_path)
    write_files(tmp_path, {"config.json": json.dumps({"architecture": "next_years_net"}), "model.safetensors": b""})
    with pytest.raises(PatchlineError, match=r"Unknown model \(next_years_net\).*upgrade timm"):
        encode(tmp_path)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert patchline.load_processor(tmp_path).geometry(300, 400).canvas == (224, 224)
    with pytest.raises(PatchlineError, match=r"needs timm .*patchline\[timm\]"):
        encode(tmp_path)
