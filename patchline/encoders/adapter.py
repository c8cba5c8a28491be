"""The encoder of models that have no packed one: transformers' own module, fed by `Batch.to_hf`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.encoders.base import Encoder, PatchTokens, check_features
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.encoders.transformers_parts import TEXT_SIDE, load_without
from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles
from patchline.processors.plan import Processor

Outputs = dict[Pooling, Tensor | PatchTokens]
_MOST_LEADING_TOKENS = 16  # class, distillation and register tokens


class Adapter(Encoder):
    """A transformers vision model, or a VLM's vision tower with its projector."""

    def __init__(
        self,
        files: ModelFiles,
        processor: Processor,
        features: FeaturesConfig,
        device: torch.device,
        dtype: torch.dtype,
        trust_remote_code: bool,
    ) -> None:
        super().__init__(processor, features, dim=0)
        self.model, self._has_pooler = load_without(files, TEXT_SIDE, device, dtype, trust_remote_code)
        if getattr(self.model.config, "mask_ratio", 0):
            raise PatchlineError(f"model {files.name} hides patches at random: set mask_ratio to 0 in its config.json")
        blank = _blank_batch(processor, device)
        try:  # Only running the model shows what it offers.
            with torch.no_grad():
                offered = self.outputs(blank.to_hf(dtype), blank.grids)
        except Exception as error:
            raise PatchlineError(
                f"model {files.name} does not run on its processor's output alone ({first_line(error)}): "
                "call it yourself with patchline.Loader and batch.to_hf()"
            ) from error
        widths = {name: (out.values if isinstance(out, PatchTokens) else out).shape[1] for name, out in offered.items()}
        self.dim = check_features(features, widths)

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        return self.outputs(batch.to_hf(self.dtype), batch.grids)[self.pooling]

    def outputs(self, inputs: Mapping[str, Tensor], grids: list[tuple[int, int]]) -> Outputs:
        """Run the model on the processor's tensors. Returns, for each pooling on offer, its vectors or tokens."""
        is_tower = hasattr(self.model, "get_image_features")
        function = self.model.get_image_features if is_tower else self.model.forward
        accepted = inspect.signature(function).parameters
        result = function(**{key: value.to(self.device) for key, value in inputs.items() if key in accepted})
        canvas = inputs["pixel_values"].shape[-2], inputs["pixel_values"].shape[-1]
        if is_tower:
            return self._from_tower(getattr(result, "pooler_output", result), grids, canvas)
        pooled = getattr(result, "image_embeds", getattr(result, "pooler_output", None)) if self._has_pooler else None
        outputs = self._from_hidden_state(result.last_hidden_state, canvas)
        if pooled is not None:
            return {"model": pooled.flatten(1), **outputs}
        return {"model": outputs["cls" if "cls" in outputs else "mean"], **outputs}

    def _from_tower(self, features: Any, grids: list[tuple[int, int]], canvas: tuple[int, int]) -> Outputs:
        """Read `get_image_features`: the tokens that a language model would get, or a two-tower model's embedding."""
        patches = self.processor.patches
        if isinstance(features, Tensor) and features.ndim == 2 and self.processor.kind in ("images", "naflex"):
            return {"model": features}
        values = features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features))
        if patches is not None:
            shrink = patches.merge * patches.pool
            tokens = PatchTokens(values, [(rows // shrink, columns // shrink) for rows, columns in grids])
        elif grid := _proportional_grid(len(values) // len(grids), canvas):
            tokens = PatchTokens(values, [grid] * len(grids))
        else:
            return dict.fromkeys(("model", "mean"), values.view(len(grids), -1, values.shape[1]).float().mean(1))
        if sum(tokens.counts) != len(values):
            raise PatchlineError(f"it gave {len(values)} tokens, where its processor implies {sum(tokens.counts)}")
        return dict.fromkeys(("model", "mean", "tokens"), tokens)

    def _from_hidden_state(self, hidden: Tensor, canvas: tuple[int, int]) -> Outputs:
        """Split the last hidden state into a class token and a grid of patch tokens, as far as its shape shows."""
        if hidden.ndim == 4:  # a convolutional network's [images, channels, rows, columns]
            maps = PatchTokens(
                hidden.permute(0, 2, 3, 1).flatten(0, 2), [(hidden.shape[2], hidden.shape[3])] * len(hidden)
            )
            return dict.fromkeys(("mean", "tokens"), maps)
        patch = getattr(self.model.config, "patch_size", None)
        count = hidden.shape[1]
        grid = (canvas[0] // patch, canvas[1] // patch) if isinstance(patch, int) else None
        if grid is None or not 0 <= count - math.prod(grid) <= _MOST_LEADING_TOKENS:
            grid = _proportional_grid(count, canvas)  # Swin, for one, merges patches between its stages.
        if grid is None:
            return {}
        leading = count - math.prod(grid)
        tokens = PatchTokens(hidden[:, leading:].flatten(0, 1), [grid] * len(hidden))
        outputs: Outputs = {"cls": hidden[:, 0], "mean": tokens} if leading else {"mean": tokens}
        if not hasattr(self.model.config, "mask_ratio"):  # An MAE shuffles its tokens even when it hides none.
            outputs["tokens"] = tokens
        return outputs


def build(spec: EncoderSpec) -> Adapter:
    return Adapter(spec.files, spec.processor, spec.features, spec.device, spec.dtype, spec.trust_remote_code)


def feature_size(spec: EncoderSpec) -> FeatureSize:
    """Load the model, because only running it shows how wide its features are."""
    return FeatureSize(build(spec).dim)


def _proportional_grid(count: int, canvas: tuple[int, int]) -> tuple[int, int] | None:
    """Return the grid of `count` tokens that has the image's aspect ratio, if there is one."""
    rows = math.isqrt(count * canvas[0] // canvas[1])
    return (rows, count // rows) if rows and rows * rows * canvas[1] == count * canvas[0] else None


def _blank_batch(processor: Processor, device: torch.device) -> Batch:
    """Make a batch of one black image."""
    height, width = processor.geometry(224, 224).canvas
    patches = processor.patches
    grid = (height // patches.size, width // patches.size) if patches else (1, 1)
    pixels = torch.zeros((math.prod(grid), patches.width) if patches else (1, 3, height, width), dtype=torch.uint8)
    return Batch(
        ids=[""], pixels=pixels.to(device), grids=[grid], sizes=[(224, 224)], metadata=[{}], processor=processor
    )
