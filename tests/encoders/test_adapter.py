import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import patchline
from patchline import PatchlineError
from tests.helpers import jpeg, relative_error, write_files
from tests.seeded_models import MROPE, SMALL, TEXT, TOWER, VISION_CONFIGS, saved, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*has a trained classifier")

FILES = [jpeg(0, (200, 120)), jpeg(1, (90, 260))]
SQUARE = {"size": {"height": 64, "width": 64}}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
GEMMA3 = {"text_config": TEXT, "vision_config": SMALL | {"image_size": 64, "patch_size": 8}, "mm_tokens_per_image": 16}


def encode(folder, device="cpu", **options):
    encoder = patchline.load_encoder(folder, device=device, dtype="float32", **options)
    (batch,) = patchline.Loader(FILES, encoder.processor, device=device, backend="pillow")
    return encoder, batch, encoder(batch)


@pytest.mark.parametrize(
    ("name", "family", "processor", "grids"),
    [
        ("Qwen3VL", "Qwen2VL", {"patch_size": 16}, [(4, 6), (8, 3)]),
        ("GlmOcr", "Glm46V", {}, [(4, 7), (9, 3)]),
        ("Gemma4", "Gemma4", {"max_soft_tokens": 70}, [(6, 10), (14, 4)]),
        ("Gemma3", "Gemma3", SQUARE, [(4, 4), (4, 4)]),
    ],
)
def test_the_vision_tower_of_a_language_model(tmp_path, device, name, family, processor, grids):
    model = seeded(f"{name}ForConditionalGeneration", **VISION_CONFIGS.get(name, GEMMA3))
    weights = load_file(saved(tmp_path, model, family, **processor) / "model.safetensors")
    # Loading any of the language model's weights would now fail on its shape.
    spoiled = {key: torch.zeros(1) for key in weights if "language_model" in key or "lm_head" in key}
    assert spoiled
    save_file(weights | spoiled, tmp_path / "model.safetensors", {"format": "pt"})
    encoder, batch, tokens = encode(tmp_path, device, pooling="tokens")
    assert not [key for key in encoder.state_dict() if "language_model" in key]
    inputs = {key: value for key, value in batch.to_hf().items() if not key.startswith("num_")}
    with torch.no_grad():
        expected = [image.flatten(0, -2) for image in model.to(device).model.get_image_features(**inputs).pooler_output]
    assert tokens.grids == grids
    assert relative_error(tokens.values, torch.cat(expected)) < 1e-5
    assert relative_error(encode(tmp_path, device)[2], F.normalize(torch.stack([x.mean(0) for x in expected]))) < 1e-5


@pytest.mark.parametrize(
    ("class_name", "settings", "family", "grid"),
    [
        ("Sapiens2Model", VISION_CONFIGS["Sapiens2"], "Sapiens2", (4, 4)),
        ("ResNetForImageClassification", RESNET, "ViT", (8, 8)),
        (
            "SwinModel",
            {"image_size": 64, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
            "ViT",
            (8, 8),
        ),
    ],
    ids=["sapiens2", "resnet", "swin"],
)
def test_vision_models(tmp_path, device, class_name, settings, family, grid):
    model = seeded(class_name, **settings)
    encoder, batch, features = encode(saved(tmp_path, model, family, **SQUARE), device, normalize=False)
    with torch.no_grad():
        outputs = getattr(model, "resnet", model).to(device)(**batch.to_hf())
    assert features.shape == (2, encoder.dim)
    assert relative_error(features, outputs.pooler_output.flatten(1)) < 1e-5
    hidden = outputs.last_hidden_state
    maps = hidden.permute(0, 2, 3, 1) if hidden.ndim == 4 else hidden[:, -grid[0] * grid[1] :].unflatten(1, grid)
    assert relative_error(torch.stack(encode(tmp_path, device, pooling="tokens")[2].unpack()), maps) < 1e-5


def test_a_layer_is_transformers_hidden_state(tmp_path, tiny_model):
    model = seeded("ResNetModel", **RESNET)
    _, batch, tokens = encode(saved(tmp_path, model, "ViT", **SQUARE), pooling="tokens", layer=-3)
    maps = model(**batch.to_hf(), output_hidden_states=True).hidden_states[-3].detach()
    assert relative_error(torch.stack(tokens.unpack()), maps.permute(0, 2, 3, 1)) < 1e-5
    with pytest.raises(PatchlineError, match="layer is -4, but this model has layers -3 to 2"):
        encode(tmp_path, layer=-4)
    with pytest.raises(PatchlineError, match="layer is -1, but this model offers only its output"):
        encode(tiny_model, layer=-1)


@pytest.mark.parametrize(
    ("name", "family", "processor"),
    [("Qwen2_5_VL", "Qwen2VL", {}), ("GlmOcr", "Glm46V", {}), ("Gemma3", "Gemma3", SQUARE)],
)
def test_the_shards_of_a_language_model_are_not_needed(tmp_path, name, family, processor):
    qwen = {"text_config": TEXT | MROPE, "vision_config": TOWER | {"fullatt_block_indexes": [1]}}
    model = seeded(f"{name}ForConditionalGeneration", **(VISION_CONFIGS | {"Qwen2_5_VL": qwen}).get(name, GEMMA3))
    expected = encode(saved(tmp_path, model, family, **processor))[2]
    weights = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    vision = {key: value for key, value in weights.items() if re.search("visual|vision|projector", key)}
    save_file(vision, tmp_path / "vision.safetensors", {"format": "pt"})
    shards = {key: "vision.safetensors" if key in vision else "absent.safetensors" for key in weights}
    write_files(tmp_path, {"model.safetensors.index.json": json.dumps({"metadata": {}, "weight_map": shards})})
    assert torch.equal(encode(tmp_path)[2], expected)


def test_weights_that_would_be_random_are_never_used(tmp_path):
    model = seeded("DeiTForImageClassification", **SMALL, image_size=64)
    _, batch, features = encode(saved(tmp_path, model, "ViT", **SQUARE), normalize=False)  # It has no pooler.
    assert relative_error(features, model.deit(**batch.to_hf()).last_hidden_state[:, 0].detach()) < 1e-5
    weights = load_file(tmp_path / "model.safetensors")
    del weights["deit.layernorm.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(PatchlineError, match=r"the weights lack layernorm\.weight"):
        encode(tmp_path)


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, trace = saved(tmp_path / "model", seeded("ResNetModel", **RESNET), "ViT", **SQUARE), tmp_path / "ran"
    expected = encode(folder)[2]
    code = f"""
import transformers
open({str(trace)!r}, "w").close()
class Config(transformers.ResNetConfig):
    model_type = "own_net"
class Net(transformers.ResNetModel):
    config_class = Config
"""
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own_net", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Net"}}
    write_files(folder, {"own.py": code, "config.json": json.dumps(config)})
    with pytest.raises(PatchlineError, match=r"model\.trust_remote_code=true"):
        encode(folder)
    assert not trace.exists()
    assert torch.equal(encode(folder, trust_remote_code=True)[2], expected)
    assert trace.exists()
