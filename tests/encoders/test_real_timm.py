"""Real weights from files on the CPU, against timm, open_clip and transformers' classifiers. `-s` shows the figures."""

import open_clip
import pytest
import timm
import torch
import transformers
from transformers.image_utils import load_image

import patchline
from patchline.io.model_files import ModelFiles

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*has a trained classifier")]


@pytest.fixture
def paths(outside_data):
    return sorted((outside_data / "photos").iterdir())


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pixels(transform, paths):
    return torch.stack([transform(load_image(str(path))) for path in paths])


def assert_close(name, paths, theirs, **options):
    encoder = patchline.load_encoder(name, device="cpu", **options)
    ours = torch.cat([encoder(batch) for batch in patchline.Loader(paths, encoder.processor, device="cpu")])
    cosines = torch.cosine_similarity(ours.double(), theirs.double())
    print(f"\n{name} {options}, {type(encoder).__name__}: mean {cosines.mean():.6f}, worst {cosines.min():.6f}")
    assert cosines.mean() >= 0.9999
    assert cosines.min() >= 0.999
    return encoder, ours


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"])
def test_timm(paths, name):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    hidden = model.forward_features(
        pixels(timm.data.create_transform(**timm.data.resolve_model_data_config(model)), paths)
    )
    assert_close(name, paths, model.forward_head(hidden, pre_logits=True))
    encoder, logits = assert_close(name, paths, model.forward_head(hidden), pooling="logits")
    assert torch.equal(logits.argmax(1), model.forward_head(hidden).argmax(1))
    assert encoder.labels[0] == "tench, Tinca tinca"


def test_open_clip(paths):
    name = "timm/ViT-B-16-SigLIP2"
    model, transform = open_clip.create_model_from_pretrained(f"hf-hub:{name}")
    encoder, _ = assert_close(name, paths, model.eval().encode_image(pixels(transform, paths)))
    texts = [f"A photo of {path.stem.partition('_')[2]}." for path in paths[:8]]
    ours = encoder.encode_text(texts)
    # By the Hub id, transformers would ask for a config.json, and it takes a mirror's bare 404 for a lost connection.
    tokenizer = open_clip.get_tokenizer(f"local-dir:{ModelFiles(name).folder_of('tokenizer.json')}")
    cosines = torch.cosine_similarity(ours, model.encode_text(tokenizer(texts)))
    print(f"texts: worst {cosines.min():.6f}")
    assert cosines.min() >= 0.99999
    expected = float(model.logit_scale.exp()), float(model.logit_bias)
    assert (encoder.logit_scale, encoder.logit_bias) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_transformers_classifiers(paths, name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    theirs = model(**processor([load_image(str(path)) for path in paths], return_tensors="pt")).logits
    encoder, logits = assert_close(name, paths, theirs, pooling="logits")
    expected = [model.config.id2label[index] for index in theirs.argmax(1).tolist()]
    assert [encoder.labels[index] for index in logits.argmax(1)] == expected
