"""Search queries through transformers, with each model's own prompt and padding."""

from typing import Any

import torch
from torch import Tensor

from patchline.encoders.transformers_parts import IMAGE_SIDE, load_without, quietly
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles

_QUERIES_AT_ONCE = 64
_GEMMA_CONTEXT = 8192


class TextSide:
    """Loads nothing until it is called."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._model: Any = None
        self._tokenizer: Any = None
        self._prompt = ""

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
        model, _ = load_without(files, IMAGE_SIDE, device, dtype)
        if model.config.model_type == "embedding_gemma2":
            prompts = (files.json("config_sentence_transformers.json") or {}).get("prompts", {})
            if "query" not in prompts:
                raise files.missing("query prompt (config_sentence_transformers.json)")
            self._prompt = prompts["query"]
        self._model = model

    def _encode(self, texts: list[str]) -> Tensor:
        model = self._model
        if model.config.model_type == "embedding_gemma2":
            inputs = self._tokenize([self._prompt + text for text in texts], "longest", _GEMMA_CONTEXT)
            tokens, mask = model(**inputs).last_hidden_state.float(), inputs["attention_mask"][..., None]
            return (tokens * mask).sum(1) / mask.sum(1)
        context = model.config.text_config.max_position_embeddings
        if model.config.model_type == "clip":
            return model.get_text_features(**self._tokenize(texts, "longest", context)).pooler_output
        # SigLIP was trained on lower-case text, padded to the full length and with no attention mask.
        inputs = self._tokenize([text.lower() for text in texts], "max_length", context)
        return model.get_text_features(input_ids=inputs["input_ids"]).pooler_output

    def _tokenize(self, texts: list[str], padding: str, context: int) -> dict[str, Tensor]:
        for text, ids in zip(texts, self._tokenizer(texts, verbose=False)["input_ids"], strict=True):
            if len(ids) > context:
                raise PatchlineError(f"{text!r:.60} has {len(ids)} tokens, but this model reads {context}: shorten it")
        length = {"max_length": context} if padding == "max_length" else {}
        inputs = self._tokenizer(
            texts, padding=padding, padding_side="right", return_attention_mask=True, return_tensors="pt", **length
        )
        return {key: inputs[key].to(self._model.device) for key in ("input_ids", "attention_mask")}
