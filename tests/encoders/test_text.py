"""Text queries of seeded models, against transformers on each query alone."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import patchline
from tests.helpers import relative_error
from tests.seeded_models import SMALL, TOKENS, saved, seeded

WORDS = {"<pad>": 0, "<unk>": 1, "query": 3, "a": 4, "red": 10, "kite": 11, "Kite": 12}
QUERIES = ["a red Kite", "kite"]


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel(WORDS, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)


def ids(text):
    return torch.tensor([[WORDS[word] for word in text.split()]])


@torch.no_grad()
def test_embedding_gemma_puts_its_prompt_first_and_averages_without_the_padding(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    save_tokenizer(folder)
    with pytest.raises(patchline.PatchlineError, match="query prompt"):
        patchline.load_encoder(folder, device="cpu").encode_text(QUERIES)
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "query "}}))
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    expected = torch.cat([model(input_ids=ids(f"query {text}")).last_hidden_state.mean(1) for text in QUERIES])
    features = patchline.load_encoder(folder, device="cpu").encode_text(QUERIES)
    assert relative_error(features, F.normalize(expected)) < 1e-5


@torch.no_grad()
def test_siglip_reads_lower_case_padded_to_its_full_length(tmp_path):
    text_config = SMALL | TOKENS | {"max_position_embeddings": 8}
    model = seeded("SiglipModel", text_config=text_config, vision_config=SMALL | {"image_size": 32})
    save_tokenizer(saved(tmp_path, model, "Siglip", size={"height": 32, "width": 32}))
    padded = torch.cat([F.pad(ids(text.lower()), (0, 8 - len(text.split()))) for text in QUERIES])
    expected = model.get_text_features(input_ids=padded).pooler_output
    features = patchline.load_encoder(tmp_path, device="cpu").encode_text(QUERIES)
    assert relative_error(features, F.normalize(expected)) < 1e-5
    encoder = patchline.load_encoder(tmp_path, device="cpu")
    with pytest.raises(patchline.PatchlineError, match=r"has 9 tokens, but this model reads 8.*truncate=True"):
        encoder.encode_text("a " * 8 + "kite")
    assert torch.equal(encoder.encode_text("a " * 8 + "kite", truncate=True), encoder.encode_text("a " * 8))
