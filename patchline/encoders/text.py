"""Search queries through transformers, with each model's own prompt and padding."""

import functools
from typing import Any

import torch
from torch import Tensor

from patchline.encoders.transformers_parts import IMAGE_SIDE, load_without, quietly
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles

_QUERIES_AT_ONCE = 64
_GEMMA_CONTEXT = 8192


class TextSide:
    """A model's tokenizer and text tower, which load on the first call. Each subclass encodes as its model does."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._model: Any = None
        self._tokenizer: Any = None

    def __call__(self, texts: list[str], device: torch.device, dtype: torch.dtype) -> Tensor:
        if self._model is None or (self._model.device, self._model.dtype) != (device, dtype):
            self._load(device, dtype)
        chunks = (texts[at : at + _QUERIES_AT_ONCE] for at in range(0, len(texts), _QUERIES_AT_ONCE))
        return torch.cat([self._encode(chunk) for chunk in chunks])

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoTokenizer

        files = self._files
        # Without its files, transformers would build an empty tokenizer and say nothing.
        if not any(map(files.find, ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json"))):
            raise files.missing("tokenizer")
        with quietly(files) as origin:
            self._tokenizer = AutoTokenizer.from_pretrained(**origin, trust_remote_code=False)
        self._model, _ = load_without(files, IMAGE_SIDE, device, dtype)

    def _encode(self, texts: list[str]) -> Tensor:
        raise NotImplementedError

    def _tokenize(self, texts: list[str], padding: str, context: int) -> dict[str, Tensor]:
        """Tokenize texts onto the model's device. A text longer than `context` is an error, and is never cut."""
        for text, ids in zip(texts, self._tokenizer(texts, verbose=False)["input_ids"], strict=True):
            if len(ids) > context:
                raise PatchlineError(f"{text!r:.60} has {len(ids)} tokens, but this model reads {context}: shorten it")
        length = {"max_length": context} if padding == "max_length" else {}
        inputs = self._tokenizer(
            texts, padding=padding, padding_side="right", return_attention_mask=True, return_tensors="pt", **length
        )
        return {key: inputs[key].to(self._model.device) for key in ("input_ids", "attention_mask")}


class ClipText(TextSide):
    def _encode(self, texts: list[str]) -> Tensor:
        context = self._model.config.text_config.max_position_embeddings
        return self._model.get_text_features(**self._tokenize(texts, "longest", context)).pooler_output


class SiglipText(TextSide):
    """SigLIP was trained on lower-case text, padded to the full length and with no attention mask."""

    def _encode(self, texts: list[str]) -> Tensor:
        context = self._model.config.text_config.max_position_embeddings
        inputs = self._tokenize([text.lower() for text in texts], "max_length", context)
        return self._model.get_text_features(input_ids=inputs["input_ids"]).pooler_output


class EmbeddingGemmaText(TextSide):
    """EmbeddingGemma 2 reads a query after its `query` prompt, and averages the tokens of both."""

    @functools.cached_property
    def _prompt(self) -> str:
        prompts = (self._files.json("config_sentence_transformers.json") or {}).get("prompts", {})
        if "query" not in prompts:
            raise self._files.missing("query prompt (config_sentence_transformers.json)")
        return prompts["query"]

    def _encode(self, texts: list[str]) -> Tensor:
        inputs = self._tokenize([self._prompt + text for text in texts], "longest", _GEMMA_CONTEXT)
        tokens = self._model(**inputs).last_hidden_state.float()
        mask = inputs["attention_mask"][..., None]
        return (tokens * mask).sum(1) / mask.sum(1)
