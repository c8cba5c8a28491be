"""What one model makes of a batch: its features, and the labels and scores that follow from them."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Job
from patchline.encoders.base import OWN_EMBEDDINGS, Encoder, PatchTokens
from patchline.errors import PatchlineError
from patchline.pipelines.extract.captions import caption_of
from patchline.pipelines.extract.models import PinnedModel
from patchline.pipelines.store.rows import ModelColumns, feature_columns

_TEXT_SETTINGS = ("match", "classes")
_NO_CAPTION = "a photo"  # It takes a missing caption's place in a batch, and its score is not stored.


@dataclasses.dataclass(frozen=True)
class Extracted:
    """One model's results for a batch, which the device may still be computing or copying to the host."""

    tensors: dict[str, Tensor]  # by column. `top_label` holds indices.
    grids: list[tuple[int, int]] | None  # the rows and columns of each image's tokens, with `pooling=tokens`
    labels: Any  # an Arrow array of the names that `top_label` indexes
    lacks_caption: np.ndarray | None

    def columns(self) -> tuple[dict[str, Any], np.ndarray]:
        """Once the copy is complete, make the Arrow columns, and a mask of the rows that are finite."""
        arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        columns, finite = feature_columns(arrays["embedding"], self.grids)
        if "top_label" in arrays:
            columns["top_label"] = self.labels.take(arrays["top_label"])
        for name, nulls in {"top_score": None, "match_score": self.lacks_caption}.items():
            if name in arrays:
                columns[name] = pa.array(arrays[name], mask=nulls)
                finite &= np.isfinite(arrays[name])
        return columns, finite


class Extractor:
    """Call it with a batch from its encoder's processor. It queues the work on the device."""

    def __init__(self, key: str | None, encoder: Encoder, features: FeaturesConfig) -> None:
        self.encoder = encoder
        self.columns = ModelColumns(key, features, encoder.dim)
        self._dtype = getattr(torch, features.dtype)
        self._match = features.match
        self._labels = pa.array(features.classes or encoder.labels or [], pa.string())
        self._classes = F.normalize(encoder.encode_text(features.classes)) if features.classes else None
        self._has_warned = False
        if features.match:
            encoder.encode_text(_NO_CAPTION)  # A text side that does not load must fail before anything is written.

    def __call__(self, batch: Batch) -> Extracted:
        result = self.encoder(batch)
        features, grids = (result.values, result.grids) if isinstance(result, PatchTokens) else (result, None)
        tensors = {"embedding": features.to(self._dtype)}
        lacks_caption = None
        if self.encoder.pooling == "logits":
            tensors["top_label"] = features.argmax(1)
        if self._classes is not None:
            with torch.autocast(features.device.type, enabled=False):  # The caller's would round the cosines.
                cosines = F.normalize(features) @ self._classes.T
            tensors["top_label"] = cosines.argmax(1)
            tensors["top_score"] = self._class_scores(cosines).amax(1)
        if self._match:
            captions = self._captions(batch, self._match)
            lacks_caption = np.array([caption is None for caption in captions])
            texts = self.encoder.encode_text([caption or _NO_CAPTION for caption in captions], truncate=True)
            tensors["match_score"] = F.cosine_similarity(features, texts)
        on_host = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        return Extracted(on_host, grids, self._labels, lacks_caption)

    def _class_scores(self, cosines: Tensor) -> Tensor:
        """Score as the model was trained to: SigLIP by a sigmoid, CLIP by a softmax, and others by the cosine."""
        scale = self.encoder.logit_scale or 1.0
        if self.encoder.logit_bias:
            return torch.sigmoid(cosines * scale + self.encoder.logit_bias)
        return cosines if scale == 1.0 else torch.softmax(cosines * scale, 1)

    def _captions(self, batch: Batch, column: str) -> list[str | None]:
        captions = [caption_of(row, column) for row in batch.metadata]
        if None in captions and not self._has_warned:
            self._has_warned = True
            example = batch.ids[captions.index(None)]
            warnings.warn(f"images with no text under {column!r}, such as {example}, get no score", stacklevel=1)
        return captions


def make_extractors(job: Job, models: Sequence[PinnedModel], encoders: Sequence[Encoder]) -> list[Extractor]:
    """Pair models with their encoders. A text setting that is for all `models` goes to those with a text side."""
    extractors = []
    for model, encoder in zip(models, encoders, strict=True):
        features = model.job.features
        if not _reads_text(encoder):
            its_own = job.features if model.key is None else job.models[model.key].features
            _refuse_text_settings(its_own, f"{model.job.model.name} has none")
            features = features.model_copy(update=dict.fromkeys(_TEXT_SETTINGS))
        extractors.append(Extractor(model.key, encoder, features))
    if not any(map(_reads_text, encoders)):
        _refuse_text_settings(job.features, "none of the models has one")
    return extractors


def _reads_text(encoder: Encoder) -> bool:
    return encoder.logit_scale is not None and encoder.pooling in OWN_EMBEDDINGS and encoder.layer is None


def _refuse_text_settings(features: FeaturesConfig, cause: str) -> None:
    for name in _TEXT_SETTINGS:
        if getattr(features, name):
            raise PatchlineError(
                f"features.{name} needs a text side in the space of the features, and {cause}: "
                "use a model such as SigLIP or CLIP, with the pooling model and no layer"
            )
