"""The vision towers of models whose processors cut tiles, against transformers on each image alone."""

import pytest
import torch
import torch.nn.functional as F

import patchline
from patchline import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import reference_image, reference_processor
from tests.helpers import jpeg, relative_error
from tests.seeded_models import SMALL, TEXT, saved, seeded

FILES = [jpeg(0, (200, 120)), jpeg(1, (30, 100)), jpeg(2, (32, 32))]
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TILE = {"size": {"height": 32, "width": 32}}
PINPOINTS = {"image_grid_pinpoints": [[32, 64], [64, 32], [96, 32]]}
MODELS = {
    "SmolVLM": ("SmolVLM", {"pad_token_id": 0}, {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
    "LlavaNext": ("LlavaNext", PINPOINTS, TILE | PINPOINTS | {"crop_size": 32}),
    "LlavaOnevision": ("LlavaOnevision", PINPOINTS, TILE | PINPOINTS),
    "InternVL": ("GotOcr2", {}, TILE | {"crop_to_patches": True}),
}


def saved_model(folder, name):
    family, config, settings = MODELS[name]
    model = seeded(f"{name}ForConditionalGeneration", text_config=dict(TEXT), vision_config=dict(VISION), **config)
    saved(folder, model, family, resample=3, **settings)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_an_image_is_the_mean_of_its_tokens(tmp_path, device, name):
    model = saved_model(tmp_path, name)
    encoder = patchline.load_encoder(tmp_path, device=device, dtype="float32")
    (batch,) = patchline.Loader(FILES, encoder.processor, device=device, backend="pillow")
    theirs = reference_processor(ModelFiles(tmp_path), {})
    for file, features in zip(FILES, encoder(batch).cpu(), strict=True):
        inputs = theirs(reference_image(file), return_tensors="pt")
        inputs.pop("num_patches", None)
        with torch.no_grad():
            tokens = torch.cat(list(model.model.get_image_features(**inputs).pooler_output))
        assert relative_error(F.normalize(features, dim=0), F.normalize(tokens.mean(0), dim=0)) < 1e-4


def test_tiles_have_no_grid_of_tokens(tmp_path):
    saved_model(tmp_path, "SmolVLM")
    with pytest.raises(PatchlineError, match="offers only model, mean"):
        patchline.load_encoder(tmp_path, device="cpu", pooling="tokens")


def test_onevision_does_not_encode_the_images_of_one_sample_apart(tmp_path):
    saved_model(tmp_path, "LlavaOnevision")
    encoder = patchline.load_encoder(tmp_path, device="cpu", dtype="float32")
    (batch,) = patchline.Loader([patchline.Sample("pair", FILES[:2])], encoder.processor, device="cpu")
    with pytest.raises(PatchlineError, match="a sample of its own"):
        encoder(batch)


def test_a_model_without_a_language_side_is_refused_tiles(tmp_path):
    saved(tmp_path, seeded("SwinModel", image_size=32, embed_dim=8, depths=[1], num_heads=[1]), "GotOcr2", **TILE)
    with pytest.raises(PatchlineError, match="cuts images into tiles"):
        patchline.load_encoder(tmp_path, device="cpu")
