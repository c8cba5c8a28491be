"""What `info` and `--dry-run` say of a model is true of the encoder that it gets."""

import shutil

import pytest
import torch

import patchline
from patchline.configs.build import build_job
from patchline.encoders.load import build_encoder, describe_route, feature_shape
from patchline.io.model_files import ModelFiles
from tests.fixtures.release_0_1 import cases
from tests.helpers import jpeg


@pytest.mark.parametrize("pooling", ["model", "tokens"])
@pytest.mark.parametrize(
    ("name", "route", "class_name"),
    [
        ("exactly", "patchline's packed vision transformer (ViT)", "Vit"),
        ("patch-budget", "patchline's packed vision transformer (SigLIP 2 NaFlex)", "Vit"),
        ("token-budget", "patchline's packed EmbeddingGemma 2, on the 3D QK-norm path", "EmbeddingGemma2"),
        ("pixel-range-qwen", "the transformers adapter (qwen3_vl)", "Adapter"),
    ],
)
def test_the_route_and_the_estimate_fit_the_encoder(tmp_path, name, route, class_name, pooling):
    case = cases.OUTPUTS[name]
    folder = shutil.copytree(cases.HERE / "models" / case.model, tmp_path / "model")
    files = ModelFiles(cases.write_processor(folder, case.processor))
    job = build_job({"features.pooling": pooling})
    encoder = build_encoder(files, torch.device("cpu"), job)
    (batch,) = patchline.Loader([jpeg(0, (640, 480))], encoder.processor, device="cpu", backend="pillow")
    vectors = encoder(batch).values if pooling == "tokens" else encoder(batch)
    if class_name != "Adapter":
        (folder / "model.safetensors").unlink()  # A packed encoder's estimate needs no weights.
    assert (describe_route(files), type(encoder).__name__) == (route, class_name)
    assert feature_shape(ModelFiles(folder), job) == (vectors.shape[1], len(vectors))
