"""A checkpoint's trained head: its logits and labels, and the warning where it is left out."""

import json
import warnings

import pytest
import torch

import patchline
from patchline import PatchlineError
from patchline.configs.build import build_job
from patchline.encoders.load import describe_route, feature_shape
from patchline.io.model_files import ModelFiles
from tests.helpers import jpeg, relative_error
from tests.seeded_models import SMALL, TOKENS, saved, seeded

FILES = [jpeg(0, (200, 120)), jpeg(1, (90, 260))]
LABELS = [f"class {index}" for index in range(11)]  # As text, 10 sorts before 2.
VISION = SMALL | {"image_size": 32, "patch_size": 16}
TOWERS = {"vision_config": VISION, "text_config": SMALL | TOKENS}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
CLASSIFIERS = {
    "ViT": VISION,
    "Dinov2": VISION,
    "Dinov2WithRegisters": VISION,
    "Siglip": TOWERS,
    "Siglip2": TOWERS | {"vision_config": SMALL | {"num_patches": 16}},
    "CLIP": TOWERS,
    "ResNet": RESNET,
    "DeiT": VISION,
}


def classifier(folder, name, **settings):
    settings = settings or {"id2label": dict(enumerate(LABELS))}
    model = seeded(f"{name}ForImageClassification", **CLASSIFIERS[name], **settings)
    if name == "Siglip2":
        return model, saved(folder, model, "Siglip2", max_num_patches=20)
    return model, saved(folder, model, "ViT", size=32)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_logits_and_labels_are_transformers(tmp_path, device, name):
    model, folder = classifier(tmp_path, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*classifier")
        encoder = patchline.load_encoder(folder, device=device, dtype="float32", pooling="logits")
    (batch,) = patchline.Loader(FILES, encoder.processor, device=device, backend="pillow")
    assert relative_error(encoder(batch), model.to(device)(**batch.to_hf()).logits.detach()) < 1e-5
    assert (encoder.labels, encoder.dim) == (LABELS, 11)
    assert type(encoder).__name__ == ("Adapter" if name in ("ResNet", "DeiT") else "Vit")
    assert feature_shape(ModelFiles(folder), build_job({"features.pooling": "logits"})) == (11, 1)


@pytest.mark.parametrize("name", ["ViT", "ResNet"])
def test_a_classifier_is_not_left_out_without_a_word(tmp_path, name):
    model, folder = classifier(tmp_path, name, num_labels=2)
    assert "trained classifier" in describe_route(ModelFiles(folder))
    with pytest.warns(UserWarning, match="has a trained classifier"):
        patchline.load_encoder(folder, device="cpu")
    model.config.architectures = None  # as beside a `state_dict()` that was saved by hand
    model.config.save_pretrained(folder)
    with pytest.warns(UserWarning, match="has a trained classifier.*set pooling to logits"):
        assert patchline.load_encoder(folder, device="cpu").labels is None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*classifier")
        patchline.load_encoder(folder, device="cpu", pooling="mean")
    assert patchline.load_encoder(folder, device="cpu", pooling="logits").labels == ["LABEL_0", "LABEL_1"]


def test_the_head_of_another_task_is_named(tmp_path):
    settings = {"depth_multiplier": 0.25, "image_size": 32}
    folder = saved(tmp_path, seeded("MobileNetV2ForSemanticSegmentation", **settings), "ViT", size=32)
    with pytest.warns(UserWarning, match="is a MobileNetV2ForSemanticSegmentation") as caught:
        patchline.load_encoder(folder, device="cpu")
    assert not any("logits" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("class_name", "settings"), [("ViTModel", VISION), ("ResNetModel", RESNET), ("DINOv3ViTModel", VISION)]
)
def test_logits_need_a_trained_classifier(tmp_path, class_name, settings):
    folder = saved(tmp_path, seeded(class_name, **settings), "ViT", size=32)
    with pytest.raises(PatchlineError, match="has no trained classifier"):
        patchline.load_encoder(folder, device="cpu", pooling="logits")
    with pytest.raises(PatchlineError, match="has no trained classifier"):
        feature_shape(ModelFiles(folder), build_job({"features.pooling": "logits"}))


def test_classes_that_are_not_numbered_from_zero_stop_only_logits(tmp_path):
    _, folder = classifier(tmp_path, "ViT", num_labels=2)
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {"1": "cat", "2": "dog"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert patchline.load_encoder(folder, device="cpu", pooling="cls").dtype == torch.float32
    with pytest.raises(PatchlineError, match="must be numbered from 0"):
        patchline.load_encoder(folder, device="cpu", pooling="logits")
