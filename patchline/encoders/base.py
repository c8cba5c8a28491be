"""What every encoder has in common: the choice of features, and the way from a model's outputs to them."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.batch_ops import by_image, frames_as_images, of_medium, replaced
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.devices import upload
from patchline.encoders.layers import segment_mean
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video
from patchline.processors.video.plan import VideoPlan

OWN_EMBEDDINGS = ("model", "last")  # the poolings whose features can share a space with text
TextTower = Callable[[list[str], torch.device, torch.dtype, bool], Tensor]  # The flag is `truncate`.


@dataclass(frozen=True, eq=False)
class PatchTokens:
    """Every image's patch tokens, packed: image after image, and row by row within each.

    Attributes:
        values: The tokens, as `[tokens, dim]`.
        grids: The rows and columns of tokens in each image.

    Example:
        >>> encoder = patchline.load_encoder("facebook/dinov2-small", pooling="tokens")
        >>> feature_maps = encoder(batch).unpack()
    """

    values: Tensor
    grids: list[tuple[int, int]]

    @property
    def counts(self) -> list[int]:
        """The number of tokens in each image."""
        return [rows * columns for rows, columns in self.grids]

    def unpack(self) -> list[Tensor]:
        """Split the tokens by image, without copying them.

        Returns:
            A `[rows, columns, dim]` view of each image's tokens.

        Example:
            >>> first_image = encoder(batch).unpack()[0]
        """
        return [part.unflatten(0, grid) for part, grid in zip(self.values.split(self.counts), self.grids, strict=True)]


def check_features(
    features: FeaturesConfig, widths: dict[Pooling, int], shorter: Sequence[int] = (), layers: range = range(0)
) -> int:
    """Return the feature width, or refuse a pooling, a `layer` or a `dim` that the model does not offer.

    `widths` has the full width of each pooling on offer, and `shorter` the cuts that the model is trained for.
    """
    check_layer(features, layers)
    if features.pooling not in widths:
        cause = "has no trained classifier, and " if features.pooling == "logits" else ""
        raise PatchlineError(f"pooling is {features.pooling!r}, but this model {cause}offers only {', '.join(widths)}")
    is_first_input = 0 in layers and features.layer in (0, layers[0])
    if is_first_input and "cls" in widths and features.pooling in ("model", "cls"):
        raise PatchlineError(
            f"layer is {features.layer}, which is before any block, so the class token is the same for every image: "
            "choose a later layer, or the pooling mean or tokens"
        )
    full = widths[features.pooling]
    dims = [full, *(dim for dim in shorter if dim < full)]
    if features.dim is not None and features.dim not in dims:
        raise PatchlineError(f"dim is {features.dim}, but this model is trained for {', '.join(map(str, dims))}")
    return features.dim or full


def check_layer(features: FeaturesConfig, layers: range) -> None:
    """Refuse a `layer` that is not among those on offer."""
    if features.layer is not None and features.layer not in layers:
        offer = f"has layers {layers[0]} to {layers[-1]}" if layers else "offers only its output: drop it"
        raise PatchlineError(f"layer is {features.layer}, but this model {offer}")


def _averaged(result: Tensor | PatchTokens) -> Tensor:
    return segment_mean(result.values, result.counts) if isinstance(result, PatchTokens) else result


class Encoder(nn.Module):
    """A model that maps images to features, and records no gradients. Get one from `load_encoder`.

    Attributes:
        processor: The model's processor, which the `Loader` must use.
        dim: The width of the features.
        pooling: What is extracted: `model`, `cls`, `mean`, `tokens`, `logits` or `last`.
        layer: The hidden state that is pooled, or None for the model's output.
        normalize: Whether the features are L2-normalised.
        labels: The name of each class, with `pooling="logits"`. Otherwise None.
        logit_scale: What the model multiplies the cosine of an image and a text by. None without a text side.
        logit_bias: What it adds to that product. None without a text side.

    Example:
        >>> encoder = patchline.load_encoder("facebook/dinov2-small")
        >>> features = encoder("samples/cat.jpg")
    """

    def __init__(self, processor: Processor, features: FeaturesConfig, dim: int, text: TextTower | None = None) -> None:
        super().__init__()
        self.processor = processor
        self.dim = dim
        self.pooling = features.pooling
        self.normalize = features.normalizes
        self.layer = features.layer
        self.labels: list[str] | None = None
        # A model that was trained without a temperature scores by the plain cosine.
        self.logit_scale: float | None = None if text is None else 1.0
        self.logit_bias: float | None = None if text is None else 0.0
        self._text = text
        self._origin: ModelFiles | None = None  # what it was loaded from, which `search` compares with an output's

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in. With float8, it is that of the layers that are not in FP8."""
        return next(self.parameters()).dtype

    def forward(self, batch: Batch | Any) -> Tensor | PatchTokens:
        """Encode images, on the encoder's device.

        Args:
            batch: A batch from a `Loader` with this encoder's processor, or whatever calling that processor takes: an
                image, a list of images, or a list for each sample.

        Returns:
            float32 `[samples, dim]`, or `PatchTokens` with `pooling="tokens"`. A sample of several images gets the
            mean of their features.

        Raises:
            PatchlineError: For an image that cannot be used, which it names.

        Example:
            >>> features = encoder(["samples/cat.jpg", "samples/rocket.jpg"])
            >>> features = encoder(next(iter(patchline.Loader("samples/", encoder.processor))))
        """
        if not isinstance(batch, Batch):
            batch = self.processor._batch_of(batch, self.device)
        if not self._takes_batch(batch):
            raise PatchlineError("the batch comes from another processor: use Loader(..., processor=encoder.processor)")
        if 0 in batch.image_counts:
            raise PatchlineError(f"{batch.ids[batch.image_counts.index(0)]} has no image to encode: leave it out")
        device = self.device
        if batch.pixels.is_cuda:
            batch.pixels.record_stream(torch.cuda.current_stream(batch.pixels.device))
        # Autocast would change the dtypes between our kernels.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            images = by_image(batch).to(device)
            result = self._encode_media(images) if any(batch.clips) else self._encode(images)
            if isinstance(result, PatchTokens) and self.pooling == "tokens":
                return PatchTokens(self._finish(result.values), result.grids)
            result = _averaged(result)
            return self._finish(result if len(result) == len(batch) else segment_mean(result, batch.image_counts))

    def encode_text(self, texts: str | Sequence[str], *, truncate: bool = False) -> Tensor:
        """Encode search queries into the space of the image features. The text side loads on first use.

        Args:
            texts: One query, or several.
            truncate: Whether to cut a text that is longer than the model reads. Otherwise that is an error.

        Returns:
            float32 `[texts, dim]`.

        Raises:
            PatchlineError: If the model has no text side, if its `pooling` or `layer` gives features that text does not
                share a space with, or if a text is too long.

        Example:
            >>> scores = encoder(batch) @ encoder.encode_text(["a cat", "a rocket"]).T
        """
        queries = [texts] if isinstance(texts, str) else list(texts)
        if self._text is None:
            raise PatchlineError(
                "this model has no text side that patchline knows: use one such as EmbeddingGemma 2, SigLIP or CLIP"
            )
        if self.pooling not in OWN_EMBEDDINGS:
            raise PatchlineError(f"text shares a space only with the model's own embedding, not with {self.pooling!r}")
        if self.layer is not None:
            raise PatchlineError(f"text shares a space only with the model's output, not with layer {self.layer}")
        if not queries or not all(isinstance(query, str) for query in queries):
            raise PatchlineError(f"encode_text takes a string or a list of at least one, not {texts!r:.80}")
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self._finish(self._text(queries, self.device, self.dtype, truncate))

    def _takes_batch(self, batch: Batch) -> bool:
        if self._takes(dataclasses.replace(batch.processor, video=self.processor.video)):
            return True
        # Where frames have another layout than images, a batch of clips has the frames' plan in the images' place.
        return any(batch.clips) and batch.processor == with_video(self.processor, "video")

    def _takes(self, processor: Processor) -> bool:
        """Return whether batches from `processor` are input for this model."""
        return processor == self.processor

    def _check_video(self, plan: VideoPlan) -> None:
        """Raise unless the model can encode clips of this plan."""
        if self.pooling == "tokens":
            raise PatchlineError("pooling is 'tokens', but a clip gets only one vector: choose another pooling")
        if plan.frames.affine != self.processor.affine:
            raise PatchlineError(
                "the video processor rescales or normalises differently from the image processor, and an encoder has "
                "one way for both: give them the same rescale_factor, image_mean and image_std"
            )

    def _encode_media(self, batch: Batch) -> Tensor:
        """Return a vector for each image or clip of a batch that has clips."""
        plan = batch.processor.video
        assert plan is not None
        self._check_video(plan)
        clips = _averaged(self._encode_clips(by_image(of_medium(batch, clips=True)), plan))
        if len(clips) == len(batch):
            return clips
        stills = _averaged(self._encode(by_image(of_medium(batch, clips=False))))
        places = torch.tensor([clip is None for clip in batch.clips]).argsort(stable=True).argsort()
        return torch.cat([clips.float(), stills.float()])[upload(places, clips.device)]

    def _encode_clips(self, batch: Batch, plan: VideoPlan) -> Tensor | PatchTokens:
        """Return a vector for each clip. Unless a model reads video, that is the mean over the frames."""
        frames = by_image(frames_as_images(replaced(batch, processor=plan.frames)))
        return segment_mean(_averaged(self._encode(frames)), batch.grid_counts)

    def _finish(self, values: Tensor) -> Tensor:
        """Cut features to `dim`, cast them to float32 and normalise them if that was asked for."""
        values = values[:, : self.dim].float()
        return F.normalize(values, dim=1) if self.normalize else values.contiguous()

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        """Return a vector for each image, or the patch tokens. `forward` has made each image a sample of its own."""
        raise NotImplementedError
