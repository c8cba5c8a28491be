"""The real EmbeddingGemma 2 on the CPU, against sentence-transformers. `-s` shows the figures."""

import pytest
import torch
from transformers.image_utils import load_image

import patchline
from tests.helpers import PHOTOS

MODEL = "google/embeddinggemma-2"
pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def theirs():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": torch.float32})


def compare(theirs, paths, tokens):
    encoder = patchline.load_encoder(MODEL, device="cpu", processor={"max_soft_tokens": tokens})
    image_processor = theirs[0].processor.image_processor
    image_processor.max_soft_tokens = tokens
    from_files, same_pixels = [], []
    for batch in patchline.Loader(paths, encoder.processor, batch_size=1, device="cpu"):
        image = load_image(batch.ids[0])
        expected = theirs.encode(image, convert_to_tensor=True).double()
        pixels = image_processor(image, return_tensors="pt")["pixel_values"][0, : len(batch.pixels)]
        their_batch = patchline.Batch(**vars(batch) | {"pixels": (pixels * 255).round().byte()})
        for cosines, given in ((from_files, batch), (same_pixels, their_batch)):
            cosines.append(float(torch.cosine_similarity(encoder(given)[0].double(), expected, dim=0)))
    mean = sum(from_files) / len(paths)
    print(f"\n{tokens} tokens, {len(paths)} photos: mean {mean:.6f}, worst {min(from_files):.6f}")
    print(f"with the same pixels: worst {min(same_pixels):.8f}")
    assert len(from_files) == len(paths)
    assert mean >= 0.9999
    assert min(from_files) >= 0.999
    assert min(same_pixels) >= 0.99999


def test_the_sample_photos(theirs):
    compare(theirs, PHOTOS, 70)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "step"), [(70, 1), (280, 4), (1120, 48)])
def test_photos_of_several_shapes(theirs, outside_data, tokens, step):
    compare(theirs, sorted((outside_data / "photos").iterdir())[::step], tokens)


def test_text_queries(theirs):
    texts = ["A cat", "a rocket on its launch pad at dusk"]
    ours = patchline.load_encoder(MODEL, device="cpu", dim=256).encode_text(texts)
    expected = theirs.encode_query(texts, convert_to_tensor=True, truncate_dim=256)
    assert torch.cosine_similarity(ours, expected).min() >= 0.99999
    torch.testing.assert_close(ours.norm(dim=1), torch.ones(2))
