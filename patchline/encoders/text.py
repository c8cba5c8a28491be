"""Search queries through transformers, with each model's own prompt and padding."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from patchline.encoders.checkpoint import Checkpoint
from patchline.encoders.transformers_parts import IMAGE_SIDE, load_without, quietly
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles

_QUERIES_AT_ONCE = 64
_GEMMA_CONTEXT = 8192
_QUOTED_CHARACTERS = 60


def check_lengths(texts: list[str], token_ids: list[list[int]], context: int) -> None:
    """Refuse a text that has more tokens than the model reads."""
    for text, ids in zip(texts, token_ids, strict=True):
        if len(ids) > context:
            raise too_long(text, f"{len(ids)} tokens, but this model reads {context}")


def too_long(text: str, length: str) -> PatchlineError:
    start = text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
    return PatchlineError(f"{start!r} has {length}: shorten it, or pass truncate=True")


def logit_scale_and_bias(weights: Checkpoint, prefix: str) -> tuple[float, float]:
    """Read how a two-tower model scores a cosine. A checkpoint stores the scale's logarithm, or neither number."""
    scale, bias = weights.nearest(prefix, "logit_scale"), weights.nearest(prefix, "logit_bias")
    return math.exp(weights.number(scale)) if scale else 1.0, weights.number(bias) if bias else 0.0


class TextSide:
    """A model's tokenizer and text tower, which load on the first call. Each subclass encodes as its model does."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._model: Any = None
        self._tokenizer: Any = None
        self._place: tuple[torch.device, torch.dtype] | None = None

    def __call__(self, texts: list[str], device: torch.device, dtype: torch.dtype, truncate: bool) -> Tensor:
        if self._place != (device, dtype):
            self._load(device, dtype)
            self._place = device, dtype
        chunks = (texts[at : at + _QUERIES_AT_ONCE] for at in range(0, len(texts), _QUERIES_AT_ONCE))
        return torch.cat([self._encode(chunk, truncate) for chunk in chunks])

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoTokenizer

        files = self._files
        # Without its files, transformers would build an empty tokenizer and say nothing.
        if not any(map(files.find, ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json"))):
            raise files.missing("tokenizer")
        with quietly(files) as origin:
            self._tokenizer = AutoTokenizer.from_pretrained(**origin, trust_remote_code=False)
        self._model = load_without(files, IMAGE_SIDE, device, dtype).model

    def _encode(self, texts: list[str], truncate: bool) -> Tensor:
        raise NotImplementedError

    def _tokenize(self, texts: list[str], padding: str, context: int, truncate: bool) -> dict[str, Tensor]:
        """Tokenize texts onto the model's device. A text longer than `context` is cut with `truncate`, or refused."""
        if not truncate:
            check_lengths(texts, self._tokenizer(texts, verbose=False)["input_ids"], context)
        inputs = self._tokenizer(
            texts,
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=context,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {key: inputs[key].to(self._model.device) for key in ("input_ids", "attention_mask")}


class ClipText(TextSide):
    def _encode(self, texts: list[str], truncate: bool) -> Tensor:
        context = self._model.config.text_config.max_position_embeddings
        return self._model.get_text_features(**self._tokenize(texts, "longest", context, truncate)).pooler_output


class SiglipText(TextSide):
    """SigLIP was trained on lower-case text, padded to the full length and with no attention mask."""

    def _encode(self, texts: list[str], truncate: bool) -> Tensor:
        context = self._model.config.text_config.max_position_embeddings
        inputs = self._tokenize([text.lower() for text in texts], "max_length", context, truncate)
        return self._model.get_text_features(input_ids=inputs["input_ids"]).pooler_output


class EmbeddingGemmaText(TextSide):
    """EmbeddingGemma 2 reads a query after its `query` prompt, and averages the tokens of both."""

    @functools.cached_property
    def _prompt(self) -> str:
        prompts = (self._files.json("config_sentence_transformers.json") or {}).get("prompts", {})
        if "query" not in prompts:
            raise self._files.missing("query prompt (config_sentence_transformers.json)")
        return prompts["query"]

    def _encode(self, texts: list[str], truncate: bool) -> Tensor:
        inputs = self._tokenize([self._prompt + text for text in texts], "longest", _GEMMA_CONTEXT, truncate)
        tokens = self._model(**inputs).last_hidden_state.float()
        mask = inputs["attention_mask"][..., None]
        return (tokens * mask).sum(1) / mask.sum(1)
