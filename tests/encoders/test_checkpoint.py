"""Each way of storing weights gives the same features, on the packed route and through the adapter."""

import pytest
import torch
from safetensors.torch import load_file

import patchline
from patchline import PatchlineError
from patchline.io.model_files import ModelFiles
from tests.encoders import test_open_clip_adapter, test_timm_adapter
from tests.helpers import jpeg
from tests.seeded_models import SMALL, TOKENS, saved, seeded

SIZE = {"image_size": 32, "patch_size": 16}
TWO_TOWERS = {"text_config": SMALL | TOKENS, "vision_config": SMALL | SIZE}
SQUARE = {"size": {"height": 32, "width": 32}}


def features(folder, **options):
    encoder = patchline.load_encoder(folder, device="cpu", **options)
    (batch,) = patchline.Loader([jpeg()], encoder.processor, device="cpu", backend="pillow")
    return encoder(batch)


@pytest.mark.parametrize("class_name", ["ViTModel", "DeiTModel"])
@pytest.mark.parametrize("way", ["pickle", "pickle that is no zip", "fp16", "fp16 in shards"])
def test_ways_of_storing_weights(tmp_path, class_name, way):
    model = seeded(class_name, **SMALL, image_size=32).half()
    expected = features(saved(tmp_path, model, "ViT", size=32))
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    without_weights = ModelFiles(tmp_path).version()
    if way.startswith("pickle"):
        torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=way == "pickle")
    else:
        model.save_pretrained(tmp_path, variant="fp16", max_shard_size="60kB" if "shards" in way else "1GB")
    assert torch.equal(features(tmp_path), expected)
    assert ModelFiles(tmp_path).version() != without_weights


def resave(folder, change):
    """Replace a folder's weights with a pickle of `change(weights)`."""
    (path,) = folder.glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    torch.save(change(weights), folder / path.name.replace("model.safetensors", "pytorch_model.bin"))


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def without(start, weights):
    return {name: tensor for name, tensor in weights.items() if not name.startswith(start)}


def save_transformers(folder, class_name, settings):
    return saved(folder, seeded(class_name, **settings), "ViT", **SQUARE)


WRAPPERS = {
    "compiled": lambda weights: prefixed("_orig_mod.", weights),
    "in a module with other parts": lambda weights: prefixed("module.net.", weights) | {"loss.weight": torch.ones(3)},
    "in a training checkpoint": lambda weights: {"epoch": 3, "state_dict": weights, "optimizer": {"state": {}}},
}
WITH_HEADS = {
    "clip": (save_transformers, "CLIPModel", TWO_TOWERS | {"projection_dim": 32}),
    "siglip": (save_transformers, "SiglipModel", TWO_TOWERS),
    "vit with a pooler": (save_transformers, "ViTModel", SMALL | SIZE),
    "vit classifier": (save_transformers, "ViTForImageClassification", SMALL | SIZE),
    "timm classifier": (test_timm_adapter.save, "test_vit", {}),
    "open_clip": (test_open_clip_adapter.save, test_open_clip_adapter.PACKED["clip"]),
    "open_clip with timm's tower": (test_open_clip_adapter.save, test_open_clip_adapter.PACKED["timm, projected"]),
}


def results(folder, **options):
    encoder = patchline.load_encoder(folder, device="cpu", **options)
    return encoder(jpeg()).tolist(), encoder.logit_scale, encoder.logit_bias


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", WITH_HEADS)
def test_a_model_saved_inside_a_wrapper_keeps_its_heads(tmp_path, name, wrapper):
    save, *arguments = WITH_HEADS[name]
    save(tmp_path, *arguments)
    pooling = "logits" if "classifier" in name else "model"
    expected = results(tmp_path, pooling=pooling)
    resave(tmp_path, WRAPPERS[wrapper])
    assert results(tmp_path, pooling=pooling) == expected


def test_the_adapter_finds_the_logit_scale_under_the_prefix_that_transformers_strips(tmp_path):
    save_transformers(tmp_path, "SiglipModel", TWO_TOWERS | {"vision_config": SMALL | SIZE | {"hidden_act": "mish"}})
    expected = results(tmp_path)
    resave(tmp_path, lambda weights: prefixed("siglip.", weights))
    assert results(tmp_path) == expected


@pytest.mark.parametrize("pooling", ["model", "logits"])
def test_the_adapter_names_a_prefix_that_it_does_not_know(tmp_path, pooling):
    save_transformers(tmp_path, "DeiTForImageClassification", SMALL | SIZE)
    resave(tmp_path, WRAPPERS["compiled"])
    with pytest.raises(PatchlineError, match=r"the weights lack .* such as _orig_mod\..*save_pretrained"):
        features(tmp_path, pooling=pooling)


@pytest.mark.parametrize("family", ["ViT", "DeiT"])
def test_a_head_of_another_size_than_the_configs(tmp_path, family):
    save_transformers(tmp_path, f"{family}ForImageClassification", SMALL | SIZE | {"num_labels": 3})
    resave(tmp_path, lambda weights: weights | {"classifier.weight": torch.ones(5, 32)})
    with pytest.raises(PatchlineError, match=r"classifier\.weight is \[5, 32\], but config\.json implies \[3, 32\]"):
        features(tmp_path, pooling="logits")


@pytest.mark.parametrize("used", ["", "student."])
def test_of_two_copies_a_warning_names_the_one_that_is_used(tmp_path, used):
    expected = features(save_transformers(tmp_path, "Dinov2Model", SMALL | SIZE))
    resave(tmp_path, lambda weights: {f"teacher.{name}": -x for name, x in weights.items()} | prefixed(used, weights))
    with pytest.warns(UserWarning, match=rf"{used}\*, teacher\.\*.* uses {used}\*"):
        assert torch.equal(features(tmp_path), expected)


@pytest.mark.parametrize(
    ("class_name", "settings"), [("CLIPModel", TWO_TOWERS), ("CLIPVisionModelWithProjection", SMALL | SIZE)]
)
def test_a_clip_that_lost_its_projection_says_so(tmp_path, class_name, settings):
    save_transformers(tmp_path, class_name, settings)
    resave(tmp_path, lambda weights: without("visual_projection", weights))
    with pytest.warns(UserWarning, match="the weights lack visual_projection"):
        assert features(tmp_path).shape == (1, SMALL["hidden_size"])


def test_a_model_without_a_processor_takes_the_class_that_is_named(tmp_path):
    expected = features(saved(tmp_path, seeded("ViTModel", **SMALL, image_size=32), "ViT", size=32))
    (tmp_path / "preprocessor_config.json").unlink()
    assert torch.equal(
        features(tmp_path, processor={"image_processor_type": "ViTImageProcessor", "size": 32}), expected
    )
