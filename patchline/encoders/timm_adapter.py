"""Checkpoints in timm's format, run by timm. `models/vit_modules` takes the plain ViTs among them."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from patchline.encoders.adapter import (
    LibraryEncoder,
    Outputs,
    from_feature_maps,
    from_sequences,
    proportional_grid,
    with_plain_embedding,
)
from patchline.encoders.heads import label_list, unnamed_labels, warn_of_classifier
from patchline.encoders.spec import EncoderSpec
from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles
from patchline.processors.plan import Grids


@contextlib.contextmanager
def library_of(files: ModelFiles) -> Iterator[Any]:
    """Yield timm or open_clip, and make its errors ours. Its random initialisation leaves the user's seed alone."""
    try:
        library = importlib.import_module(files.library)
    except ImportError as error:
        raise PatchlineError(
            f"model {files.name} needs {files.library} ({first_line(error)}): pip install 'patchline[timm]'"
        ) from error
    try:
        with torch.random.fork_rng(devices=[]):
            yield library
    except (PatchlineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise PatchlineError(
            f"{files.library} cannot load {files.name} ({cause}): check its files, or upgrade {files.library}"
        ) from error


def create_model(files: ModelFiles, *, pretrained: bool) -> Any:
    """Build timm's module from our copy of the model's files, which are all of one revision."""
    if pretrained:
        files.require_weights()
    with library_of(files) as timm:
        return timm.create_model(f"local-dir:{files.folder_of('config.json')}", pretrained=pretrained).eval()


def timm_labels(files: ModelFiles, model: Any) -> list[str]:
    """Return the classes that the config names, or else ImageNet's if their number is that of one of its subsets."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not model.num_classes:
        return []
    if names := model.pretrained_cfg.get("label_names"):
        labels = label_list(f"{files.name}/config.json", names)
        if len(labels) != model.num_classes:
            raise PatchlineError(
                f"{files.name}/config.json has {len(labels)} label_names for {model.num_classes} classes: fix them"
            )
        return labels
    if subset := infer_imagenet_subset(model):
        imagenet = ImageNetInfo(subset)
        return [imagenet.index_to_description(index) for index in range(model.num_classes)]
    return unnamed_labels(model.num_classes)


class TimmAdapter(LibraryEncoder):
    """A timm model. Its embedding is the input of its classifier."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec.processor, spec.features, 0)
        self.model = create_model(spec.files, pretrained=True).to(spec.device, spec.dtype).requires_grad_(False)
        self.dim = self._checked_dim(spec)
        if self.pooling == "logits":
            self.labels = timm_labels(spec.files, self.model)
        elif self.model.num_classes:
            warn_of_classifier(spec.files, spec.features)

    def _layers(self, inputs: Mapping[str, Tensor]) -> range:
        """Layers count from the end alone, because only some of timm's models list their stem as the first."""
        if not hasattr(self.model, "forward_intermediates"):
            return range(0)
        return range(-len(self.model.forward_intermediates(inputs["pixel_values"], intermediates_only=True)), 0)

    def outputs(self, inputs: Mapping[str, Tensor], grids: Grids) -> Outputs:
        pixels = inputs["pixel_values"].to(self.device)
        if self.layer is not None:
            return with_plain_embedding(self._from_layer(pixels))
        if self.pooling == "logits" and self.model.num_classes:
            return {"logits": self.model(pixels)}
        hidden = self.model.forward_features(pixels)
        embedding = self.model.forward_head(hidden, pre_logits=True)
        return {"model": embedding, **self._from_hidden_state(hidden, (pixels.shape[2], pixels.shape[3]))}

    def _from_layer(self, pixels: Tensor) -> Outputs:
        function = self.model.forward_intermediates
        has_leading = getattr(self.model, "num_prefix_tokens", 0) > 0
        if not (has_leading and "return_prefix_tokens" in inspect.signature(function).parameters):
            return from_feature_maps(function(pixels, indices=[self.layer], intermediates_only=True)[0])
        maps, leading = function(pixels, indices=[self.layer], intermediates_only=True, return_prefix_tokens=True)[0]
        outputs = from_feature_maps(maps)
        return outputs | {"cls": leading[:, 0]} if self._has_class_token else outputs

    @property
    def _has_class_token(self) -> bool:
        """Whether the first of the leading tokens is a class token. Some models have only registers."""
        return getattr(self.model, "cls_token", None) is not None

    def _from_hidden_state(self, hidden: Any, canvas: tuple[int, int]) -> Outputs:
        """Read the result of `forward_features`, as far as its shape and the model's own width show its layout."""
        width = self.model.num_features
        if not isinstance(hidden, Tensor):
            return {}
        if hidden.ndim == 4:
            is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC" or hidden.shape[1] != width
            maps = hidden.permute(0, 3, 1, 2) if is_channels_last else hidden
            return from_feature_maps(maps) if maps.shape[1] == width else {}
        grid = proportional_grid(hidden.shape[1] - getattr(self.model, "num_prefix_tokens", 0), canvas)
        if hidden.ndim != 3 or grid is None:
            return {}
        outputs = from_sequences(hidden, grid)
        return {name: output for name, output in outputs.items() if name != "cls" or self._has_class_token}
