"""Each way of storing weights gives the same features, on the packed route and through the adapter."""

import pytest
import torch
from safetensors.torch import load_file

import patchline
from patchline.io.model_files import ModelFiles
from tests.helpers import jpeg
from tests.seeded_models import SMALL, saved, seeded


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


def test_a_model_without_a_processor_takes_the_class_that_is_named(tmp_path):
    expected = features(saved(tmp_path, seeded("ViTModel", **SMALL, image_size=32), "ViT", size=32))
    (tmp_path / "preprocessor_config.json").unlink()
    assert torch.equal(
        features(tmp_path, processor={"image_processor_type": "ViTImageProcessor", "size": 32}), expected
    )
