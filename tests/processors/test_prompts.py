"""`to_hf(text=...)` against `AutoProcessor`, with a tokenizer of a few words."""

import pickle

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import patchline
from patchline import PatchlineError, Sample
from tests.helpers import picture, processor_folder

TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
TOKENS |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
# Each has its full processor's arguments, and its image processor's class and settings.
MODELS = {
    "Qwen2VL": ({}, "Qwen2VL", {}),
    "Gemma3": ({"image_seq_length": 4}, "Gemma3", {"size": {"height": 32, "width": 32}}),
    "Gemma4": ({}, "Gemma4", {"max_soft_tokens": 70}),
    "Llava": ({"patch_size": 32}, "CLIP", {}),
    "LlavaNext": ({"patch_size": 112}, "LlavaNext", {}),
    "SmolVLM": (
        {"image_seq_len": 3},
        "SmolVLM",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "CLIP": ({}, "CLIP", {}),
    "Siglip": ({}, "Siglip", {}),
    "Siglip2": ({}, "Siglip2", {"max_num_patches": 16}),
    "Pix2Struct": ({}, "Pix2Struct", {}),
}


def full_processor(name, **changes):
    arguments, family, settings = MODELS[name]
    words = ["<pad>", "<unk>", "a", "cat", "and", "rocket", *TOKENS.values()]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    parts = {
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", extra_special_tokens=TOKENS
        ),
        "image_processor": getattr(transformers, f"{family}ImageProcessor")(**settings | changes),
    }
    full = getattr(transformers, f"{name}Processor")
    if "video_processor" in full.get_attributes():
        parts["video_processor"] = getattr(transformers, f"{name}VideoProcessor")()
    if "feature_extractor" in full.get_attributes():
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    return full(**parts, **arguments)


def chats(counts):
    return [[picture(3 * at + n, (90 + 40 * at, 70 + 50 * n)) for n in range(count)] for at, count in enumerate(counts)]


def batch_of(processor, images, device="cpu"):
    samples = [Sample(f"chat-{at}", some) for at, some in enumerate(images)]
    with patchline.Loader(samples, processor, device=device, backend="pillow") as loader:
        [batch] = loader
    return batch


def assert_same(ours, theirs, device="cpu"):
    assert {value.device.type for value in ours.values()} == {device}
    ours, theirs = {key: value.cpu() for key, value in ours.items()}, dict(theirs)
    if "pixel_values" in theirs:  # On average within a twentieth of an 8-bit level, as in the tests of the plans.
        assert ours["pixel_values"].shape == theirs["pixel_values"].shape
        assert (ours.pop("pixel_values") - theirs.pop("pixel_values")).abs().mean() <= 0.05 / 255
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("counts", [(2, 0, 1), (0, 0)])
@pytest.mark.parametrize("name", ["Qwen2VL", "Gemma3", "Gemma4", "Llava", "LlavaNext", "SmolVLM"])
def test_image_tokens_are_expanded_as_by_the_auto_processor(tmp_path, device, name, counts):
    full, images = full_processor(name), chats(counts)
    full.save_pretrained(tmp_path)
    full = transformers.AutoProcessor.from_pretrained(tmp_path)
    text = ["a cat " + f"{full.image_token} and " * count + "a rocket " * at for at, count in enumerate(counts)]
    batch = batch_of(tmp_path, images, device)
    assert batch.processor.is_native
    theirs = full(text=text, images=images if any(counts) else None, padding=True, return_tensors="pt")
    assert_same(batch.to_hf(text=text), theirs, device)
    halved = pickle.loads(pickle.dumps(batch)).to_hf(torch.bfloat16, text=text)
    assert torch.equal(halved["input_ids"].cpu(), theirs["input_ids"])
    assert not any(counts) or halved["pixel_values"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["CLIP", "Siglip", "Pix2Struct"])
def test_a_model_without_image_tokens_takes_any_texts_and_the_tokenizers_options(name):
    full, images, text = full_processor(name), chats((1, 1)), ["a cat", "a rocket and a cat", "a"]
    batch = batch_of(patchline.load_processor(full), images)
    assert batch.processor.is_native == (name != "Pix2Struct")
    for options in ({}, {"padding": "max_length", "max_length": 9}):
        theirs = full(text=text, images=images, return_tensors="pt", **{"padding": True} | options)
        assert_same(batch.to_hf(text=text, **options), theirs)


def test_an_override_reaches_the_token_count():
    full, images, text = full_processor("Gemma4"), chats((1,)), ["a <image>"]
    batch = batch_of(patchline.load_processor(full, max_soft_tokens=140), images)
    assert_same(batch.to_hf(text=text), full(text=text, images=images, max_soft_tokens=140, return_tensors="pt"))


def test_a_setting_that_the_full_processor_imposes_is_not_passed_over():
    full, images = full_processor("Siglip2"), chats((1,))
    with pytest.raises(PatchlineError, match="give load_processor max_num_patches=256"):
        batch_of(patchline.load_processor(full), images).to_hf(text="a cat")
    batch = batch_of(patchline.load_processor(full, max_num_patches=256), images)
    assert_same(batch.to_hf(text="a cat"), full(text="a cat", images=images, padding=True, return_tensors="pt"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (["<image>", "<image> <image>"], {}, r"sample chat-0 has 2 image\(s\), but its prompt has 1 <image>"),
        (["a cat", "a rocket"], {}, r"sample chat-0 has 2 image\(s\), but its prompt has 0"),
        ("<image> <image> <image>", {}, r"1 prompt\(s\) for 2 sample"),
        ([[{"role": "user"}]] * 2, {}, "apply_chat_template"),
        (["<image> <image>", "<image>"], {"size": 32}, "give it to load_processor"),
        (["<image> <image>", "<image>"], {"truncation": True, "max_length": 3}, "refuses the text.*Mismatch"),
        (None, {"padding": True}, "only together with text"),
        (["<image><image>", "<image>"], {"return_tensors": "np"}, "always returns tensors"),
    ],
)
def test_mistakes(text, options, message):
    batch = batch_of(patchline.load_processor(full_processor("Llava")), chats((2, 1)))
    with pytest.raises(PatchlineError, match=message):
        batch.to_hf(text=text, **options)


def test_text_needs_a_tokenizer(tmp_path):
    for source in (processor_folder(tmp_path, "ViT"), {"image_processor_type": "ViTImageProcessor"}):
        with pytest.raises(PatchlineError, match="AutoProcessor"):
            batch_of(source, chats((1,))).to_hf(text="a cat")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["google/embeddinggemma-2", "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip2-base-patch16-224"]
)
def test_real_processors(model):
    full = transformers.AutoProcessor.from_pretrained(model)
    images = chats((2, 0, 1))
    text = [f"{getattr(full, 'image_token', '') * len(some)} What is this?" for some in images]
    theirs = full(text=text, images=images, padding=True, return_tensors="pt")
    assert_same(batch_of(model, images).to_hf(text=text), theirs)
