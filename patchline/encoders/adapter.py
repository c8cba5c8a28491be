"""The encoder of models that have no packed one: transformers' own module, fed by `Batch.to_hf`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor

from patchline.batch import Batch
from patchline.batch_ops import split_batch
from patchline.configs.job import Pooling
from patchline.encoders.base import Encoder, PatchTokens, TextTower, check_features
from patchline.encoders.blank import blank_batch
from patchline.encoders.heads import stored_labels, warn_of_classifier
from patchline.encoders.shapes import PATCH_KINDS, is_encoded_singly
from patchline.encoders.spec import EncoderSpec, FeatureSize
from patchline.encoders.text import logit_scale_and_bias
from patchline.encoders.transformers_parts import TEXT_SIDE, load_without
from patchline.errors import JobError, PatchlineError, first_line
from patchline.processors.fallback import mapped
from patchline.processors.families.family import TileKind
from patchline.processors.plan import Grids
from patchline.processors.video.plan import VideoPlan

Outputs = dict[Pooling, Tensor | PatchTokens]
_MOST_LEADING_TOKENS = 16  # class, distillation and register tokens
_TILED = get_args(TileKind)


class LibraryEncoder(Encoder):
    """Another library's module, fed by `Batch.to_hf`. Each subclass reads its library's outputs."""

    model: Any

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        if len(batch) > 1 and is_encoded_singly(self.processor):
            return _joined([self._encode(single) for single in split_batch(batch, 1)])
        result = self.outputs(batch.to_hf(self.dtype), batch.grids).get(self.pooling)
        if result is None or len(result.grids if isinstance(result, PatchTokens) else result) != len(batch):
            raise JobError(
                f"{batch.ids[0]}: the model's output for this image's size or tiles has no {self.pooling!r} that "
                "patchline can read. Call the model yourself with patchline.Loader and batch.to_hf()"
            )
        return result

    def outputs(self, inputs: Mapping[str, Tensor], grids: Grids) -> Outputs:
        """Run the model on the processor's tensors. Returns, for each pooling on offer, its vectors or tokens."""
        raise NotImplementedError

    def _layers(self, inputs: Mapping[str, Tensor]) -> range:
        """Run the model to find the values that `layer` may take."""
        return range(0)

    def _checked_dim(self, spec: EncoderSpec) -> int:
        """Return the feature width, or refuse the choice of features. Only running the model shows what it offers."""
        blank = blank_batch(spec.processor, spec.device)
        inputs = blank.to_hf(spec.dtype)
        try:
            with torch.no_grad():
                layers = range(0) if self.layer is None else self._layers(inputs)
                offered = self.outputs(inputs, blank.grids) if self.layer is None or self.layer in layers else {}
        except Exception as error:
            raise PatchlineError(
                f"model {spec.files.name} does not run on its processor's output alone ({first_line(error)}): "
                "call it yourself with patchline.Loader and batch.to_hf()"
            ) from error
        widths = {name: (out.values if isinstance(out, PatchTokens) else out).shape[1] for name, out in offered.items()}
        return check_features(spec.features, widths, layers=layers)


def _joined(results: list[Any]) -> Tensor | PatchTokens:
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return PatchTokens(torch.cat([each.values for each in results]), [each.grids[0] for each in results])


class Adapter(LibraryEncoder):
    """A transformers vision model or image classifier, or a VLM's vision tower with its projector."""

    def __init__(self, spec: EncoderSpec, text: TextTower | None = None) -> None:
        super().__init__(spec.processor, spec.features, 0, text)
        files = spec.files
        as_classifier = self.pooling == "logits"
        loaded = load_without(files, TEXT_SIDE, spec.device, spec.dtype, spec.trust_remote_code, as_classifier)
        self.model = loaded.model
        self._has_pooler = loaded.has_pooler
        if getattr(self.model.config, "mask_ratio", 0):
            raise PatchlineError(f"model {files.name} hides patches at random: set mask_ratio to 0 in its config.json")
        if self.processor.kind in _TILED and not self._is_tower:
            raise PatchlineError(
                f"the processor of {files.name} cuts images into tiles, and the model has no get_image_features that "
                "reads them: call it yourself with patchline.Loader and batch.to_hf()"
            )
        self.dim = self._checked_dim(spec)
        if as_classifier:
            self.labels = stored_labels(files, spec.config)
        elif loaded.left_out_a_classifier:
            warn_of_classifier(spec.files, spec.features)
        if text is not None:  # The checkpoint is read again, since the module's copies are rounded to its dtype.
            prefix = f"{self.model.base_model_prefix}."
            self.logit_scale, self.logit_bias = logit_scale_and_bias(spec.checkpoint(), prefix)

    @property
    def _is_tower(self) -> bool:
        return hasattr(self.model, "get_image_features")

    @property
    def _is_encoder_decoder(self) -> bool:
        return bool(getattr(self.model.config, "is_encoder_decoder", False)) and not self._is_tower

    def reads_clips(self, plan: VideoPlan) -> bool:
        """Whether the tower has a way of its own for video. If not, a clip gets the mean over its frames."""
        return plan.family is not None and hasattr(self.model, "get_video_features")

    def _check_video(self, plan: VideoPlan) -> None:
        if not self.reads_clips(plan) or self.pooling == "tokens":
            super()._check_video(plan)
        elif self.layer is not None:
            raise PatchlineError(f"layer is {self.layer}, but for video this model offers only its output: drop it")

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor | PatchTokens:
        if not self.reads_clips(plan):
            return super()._encode_clips(batch, plan)
        return torch.cat([self.clip_features(clip.to_hf(self.dtype)) for clip in split_batch(batch, 1)])

    def clip_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the mean of the tokens that the language model would get for one clip."""
        result = self._run(inputs, self.model.get_video_features)
        return _packed(getattr(result, "pooler_output", result)).float().mean(0, keepdim=True)

    def _run(self, inputs: Mapping[str, Tensor], function: Callable[..., Any] | None = None) -> Any:
        function = function or (self.model.get_image_features if self._is_tower else self.model.forward)
        accepted = inspect.signature(function).parameters
        options = {} if self.layer is None else {"output_hidden_states": True}
        arguments = {key: value for key, value in inputs.items() if key in accepted}
        return function(**mapped(lambda tensor: tensor.to(self.device), arguments), **options)

    def _layers(self, inputs: Mapping[str, Tensor]) -> range:
        # The hidden states of patches and tiles lie in each model's own order.
        if self.processor.kind not in ("images", "padded") or self._is_encoder_decoder:
            return range(0)
        count = len(getattr(self._run(inputs), "hidden_states", None) or ())
        return range(-count, count)

    def outputs(self, inputs: Mapping[str, Tensor], grids: Grids) -> Outputs:
        result = self._run(inputs)
        if self.pooling == "logits":
            return {"logits": result.logits}
        if self._is_tower and self.processor.patches is not None and self.processor.kind not in PATCH_KINDS:
            images = 1 if is_encoded_singly(self.processor) else len(grids)
            return _means(_packed(getattr(result, "pooler_output", result)), images)
        if self._is_encoder_decoder:  # DETR's last hidden state holds its object queries, and no patches.
            hidden = result.encoder_last_hidden_state
            return _means(hidden.flatten(0, 1), len(hidden))
        canvas = inputs["pixel_values"].shape[-2], inputs["pixel_values"].shape[-1]
        if self.layer is not None:
            return with_plain_embedding(self._from_hidden_state(result.hidden_states[self.layer], canvas))
        if self._is_tower:
            return self._from_tower(getattr(result, "pooler_output", result), grids, canvas)
        pooled = getattr(result, "image_embeds", getattr(result, "pooler_output", None)) if self._has_pooler else None
        outputs = self._from_hidden_state(result.last_hidden_state, canvas)
        return with_plain_embedding(outputs) if pooled is None else {"model": pooled.flatten(1), **outputs}

    def _from_tower(self, features: Any, grids: Grids, canvas: tuple[int, int]) -> Outputs:
        """Read `get_image_features`: the tokens that a language model would get, or a two-tower model's embedding."""
        patches = self.processor.patches
        if isinstance(features, Tensor) and features.ndim == 2 and (patches is None or self.processor.kind == "naflex"):
            return {"model": features}
        values = _packed(features)
        if patches is not None:
            shrink = patches.merge * patches.pool
            tokens = PatchTokens(values, [(rows // shrink, columns // shrink) for rows, columns in grids])
        elif grid := proportional_grid(len(values) // len(grids), canvas):
            tokens = PatchTokens(values, [grid] * len(grids))
        else:
            return _means(values, len(grids))
        if sum(tokens.counts) != len(values):
            raise PatchlineError(f"it gave {len(values)} tokens, where its processor implies {sum(tokens.counts)}")
        return dict.fromkeys(("model", "mean", "tokens"), tokens)

    def _from_hidden_state(self, hidden: Tensor, canvas: tuple[int, int]) -> Outputs:
        """Split a hidden state into a class token and a grid of patch tokens, as far as its shape shows."""
        if hidden.ndim == 4:
            return from_feature_maps(hidden)
        config = getattr(self.model.config, "vision_config", self.model.config)
        patch: Any = getattr(config, "patch_size", None)
        sides = [patch] * 2 if isinstance(patch, int) else patch
        count = hidden.shape[1]
        grid = (canvas[0] // sides[0], canvas[1] // sides[1]) if sides and len(sides) == 2 else None
        if grid is None or not 0 <= count - math.prod(grid) <= _MOST_LEADING_TOKENS:
            grid = proportional_grid(count, canvas)  # Swin, for one, merges patches between its stages.
        if grid is None:
            return {}
        outputs = from_sequences(hidden, grid)
        if hasattr(config, "mask_ratio"):  # An MAE shuffles its tokens even when it hides none.
            del outputs["tokens"]
        return outputs


def _packed(features: Any) -> Tensor:
    """Return a tower's tokens as `[tokens, width]`, whether it gave one tensor or one for each image."""
    return torch.cat([part.flatten(0, -2) for part in ([features] if isinstance(features, Tensor) else features)])


def _means(values: Tensor, images: int) -> Outputs:
    """Offer the mean of tokens that form no grid. Each image has the same number of them."""
    return dict.fromkeys(("model", "mean"), values.reshape(images, -1, values.shape[1]).float().mean(1))


def from_feature_maps(maps: Tensor) -> Outputs:
    """Read a convolutional network's `[images, channels, rows, columns]`."""
    tokens = PatchTokens(maps.permute(0, 2, 3, 1).flatten(0, 2), [(maps.shape[2], maps.shape[3])] * len(maps))
    return dict.fromkeys(("mean", "tokens"), tokens)


def from_sequences(hidden: Tensor, grid: tuple[int, int]) -> Outputs:
    """Read a transformer's `[images, tokens, width]`, whose last tokens are the patches of a grid."""
    leading = hidden.shape[1] - math.prod(grid)
    tokens = PatchTokens(hidden[:, leading:].flatten(0, 1), [grid] * len(hidden))
    first: Outputs = {"cls": hidden[:, 0]} if leading else {}
    return first | {"mean": tokens, "tokens": tokens}


def with_plain_embedding(outputs: Outputs) -> Outputs:
    """Offer the class token, or else the mean, as the embedding of a hidden state that no trained pooler reads."""
    return {"model": outputs["cls" if "cls" in outputs else "mean"], **outputs}


def feature_size(build: Callable[[EncoderSpec], Encoder], spec: EncoderSpec) -> FeatureSize:
    """Load the model, because only running it shows how wide its features are."""
    return FeatureSize(build(spec).dim)


def proportional_grid(count: int, canvas: tuple[int, int]) -> tuple[int, int] | None:
    """Return the grid of `count` tokens that has the image's aspect ratio, if there is one."""
    rows = math.isqrt(count * canvas[0] // canvas[1])
    return (rows, count // rows) if rows and rows * rows * canvas[1] == count * canvas[0] else None
