"""Checkpoints in open_clip's format: the text side of them all, and the image towers that are no plain ViT."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from patchline.encoders.adapter import LibraryEncoder, Outputs
from patchline.encoders.spec import EncoderSpec
from patchline.encoders.text import TextSide, too_long
from patchline.encoders.timm_adapter import library_of
from patchline.io.model_files import OPEN_CLIP_CONFIG, ModelFiles
from patchline.processors.plan import Grids

_VOCABULARIES = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")


def model_settings(files: ModelFiles) -> dict[str, Any]:
    return (files.json(OPEN_CLIP_CONFIG) or {})["model_cfg"]


def _local_name(files: ModelFiles) -> str:
    """Name our copy of the model's files, which are all of one revision, as open_clip takes it."""
    return f"local-dir:{files.folder_of(OPEN_CLIP_CONFIG)}"


def _create_model(files: ModelFiles) -> Any:
    files.require_weights()
    with library_of(files) as open_clip:
        return open_clip.create_model(_local_name(files), require_pretrained=True).eval().requires_grad_(False)


class OpenClipText(TextSide):
    """open_clip's own tokenizer, with its cleaning of the text, and its text tower."""

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        files = self._files
        with library_of(files) as open_clip:
            if model_settings(files).get("text_cfg", {}).get("hf_tokenizer_name"):
                fetched = {name for name in _VOCABULARIES + _TOKENIZER_SETTINGS if files.find(name)}
                if fetched.isdisjoint(_VOCABULARIES):
                    raise files.missing("tokenizer")
            self._tokenizer = open_clip.get_tokenizer(_local_name(files))
        model = _create_model(files)
        model.visual = None
        self._model = model.to(device, dtype)

    def _encode(self, texts: list[str], truncate: bool) -> Tensor:
        ids = self._tokenizer(texts)
        if not truncate:
            self._check_lengths(texts, ids)
        return self._model.encode_text(ids.to(next(self._model.parameters()).device))

    def _check_lengths(self, texts: list[str], ids: Tensor) -> None:
        """Refuse a text that the tokenizer has cut without a word. Given more room, it yields more tokens for it."""
        context = ids.shape[1]
        padding = self._tokenizer([""])[0, -2]  # Some tokenizers put a class token last.
        longer = self._tokenizer(texts, context_length=2 * context)
        for text, is_cut in zip(texts, (longer != padding).sum(1) > (ids != padding).sum(1), strict=True):
            if is_cut:
                raise too_long(text, f"more tokens than the {context} that this model reads")


class OpenClipAdapter(LibraryEncoder):
    """An open_clip model's image tower, such as a ConvNeXt."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec.processor, spec.features, 0, OpenClipText(spec.files))
        model = _create_model(spec.files)
        self.model = model.visual.to(spec.device, spec.dtype)
        self.dim = self._checked_dim(spec)
        self.logit_scale = float(model.logit_scale.exp())
        self.logit_bias = 0.0 if getattr(model, "logit_bias", None) is None else float(model.logit_bias)

    def outputs(self, inputs: Mapping[str, Tensor], grids: Grids) -> Outputs:
        result = self.model(inputs["pixel_values"].to(self.device))
        if isinstance(result, Tensor):
            return {"model": result}
        # A tower that also feeds a captioner returns its tokens too.
        return {"model": result["pooled"] if isinstance(result, dict) else result[0]}
