"""Real weights of the classic models on the CPU, against transformers. `-s` shows the figures."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.image_utils import load_image

import patchline
from tests.helpers import PHOTOS

SIGLIP = "google/siglip2-base-patch16-224"
MODELS = [SIGLIP, "facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*has a trained classifier")]


@torch.no_grad()
def compare(name, paths):
    """Returns our encoder and features, and transformers' model and features."""
    model, processor = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoImageProcessor.from_pretrained(name),
    )
    inputs = processor([load_image(str(path)) for path in paths], return_tensors="pt")
    outputs = model.get_image_features(**inputs) if name == SIGLIP else model(**inputs)
    # The ViT checkpoint has no pooler.
    theirs = F.normalize(outputs.last_hidden_state[:, 0] if "/vit-" in name else outputs.pooler_output.flatten(1))
    encoder = patchline.load_encoder(name, device="cpu")
    (batch,), (same,) = (
        patchline.Loader(paths, encoder.processor, device="cpu", backend=b) for b in ("auto", "pillow")
    )
    torch.testing.assert_close(same.to_hf()["pixel_values"], inputs["pixel_values"])
    ours = encoder(batch)
    from_files, same_pixels = (torch.cosine_similarity(x.double(), theirs.double()) for x in (ours, encoder(same)))
    print(f"\n{name}: mean {from_files.mean():.6f}, worst {from_files.min():.6f}, same pixels {same_pixels.min():.8f}")
    assert from_files.mean() >= 0.9999
    assert from_files.min() >= 0.999
    assert same_pixels.min() >= 0.99999
    return encoder, ours, model, theirs


@torch.no_grad()
def assert_same_zero_shot(labels, allowed_misses, encoder, ours, model, theirs):
    texts = [f"this is a photo of {label}.".lower() for label in labels]
    ids = transformers.AutoTokenizer.from_pretrained(SIGLIP)(
        texts, padding="max_length", max_length=64, return_tensors="pt"
    )
    their_texts, our_texts = (
        F.normalize(model.get_text_features(ids["input_ids"]).pooler_output),
        encoder.encode_text(texts),
    )
    assert torch.cosine_similarity(our_texts, their_texts).min() >= 0.99999
    our_choice, their_choice = (ours @ our_texts.T).argmax(1), (theirs @ their_texts.T).argmax(1)
    right = int((our_choice == torch.arange(len(labels))).sum())
    print(f"zero-shot: {int((our_choice == their_choice).sum())} of {len(labels)} as transformers, {right} right")
    assert (our_choice != their_choice).sum() <= allowed_misses
    assert right > len(labels) * 0.7


@pytest.mark.parametrize("name", MODELS)
def test_the_sample_photos(name):
    results = compare(name, PHOTOS)
    if name == SIGLIP:
        assert_same_zero_shot([path.stem for path in PHOTOS], 0, *results)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_48_photos(outside_data, name):
    paths = sorted((outside_data / "photos").iterdir())
    results = compare(name, paths)
    if name == SIGLIP:
        assert_same_zero_shot([path.stem.partition("_")[2].replace("_", " ") for path in paths], 1, *results)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS[:2])
@torch.no_grad()
def test_16_bits_cost_no_more_than_in_transformers_and_float16_next_to_nothing(outside_data, name):
    exact = patchline.load_encoder(name, device="cpu")
    (batch,) = patchline.Loader(sorted((outside_data / "photos").iterdir())[::4], exact.processor, device="cpu")
    dtypes = ("bfloat16", "float16")
    features = {dtype: patchline.load_encoder(name, device="cpu", dtype=dtype)(batch) for dtype in dtypes}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    outputs = (model.vision_model if name == SIGLIP else model)(**batch.to_hf(torch.bfloat16))
    features["transformers"] = outputs.pooler_output
    expected = exact(batch).double()
    features["weights alone"] = exact.bfloat16().float()(batch)
    cosines = {way: float(torch.cosine_similarity(x.double(), expected).mean()) for way, x in features.items()}
    print(f"\n{name}:", {way: f"{cosine:.6f}" for way, cosine in cosines.items()})
    assert 1 - cosines["bfloat16"] <= 1.5 * (1 - cosines["transformers"])
    assert cosines["float16"] >= 0.9999
