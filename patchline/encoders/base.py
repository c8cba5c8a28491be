"""What every encoder has in common: the choice of features, and the way from a model's outputs to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig, Pooling
from patchline.devices import upload
from patchline.errors import PatchlineError
from patchline.processors.plan import Processor

TextTower = Callable[[list[str], torch.device, torch.dtype], Tensor]


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


@dataclass(frozen=True, eq=False)
class PatchTokens:
    """Every image's tokens, packed: image after image, and row by row within each."""

    values: Tensor  # [tokens, dim]
    grids: list[tuple[int, int]]  # rows and columns of tokens in each image

    @property
    def counts(self) -> list[int]:
        return [rows * columns for rows, columns in self.grids]

    def unpack(self) -> list[Tensor]:
        """A `[rows, columns, dim]` view for each image."""
        return [part.unflatten(0, grid) for part, grid in zip(self.values.split(self.counts), self.grids, strict=True)]


def segment_mean(values: Tensor, counts: Sequence[int]) -> Tensor:
    lengths = upload(torch.tensor(counts), values.device)
    return torch.segment_reduce(values.float(), "mean", lengths=lengths, unsafe=True)


def check_features(features: FeaturesConfig, widths: dict[Pooling, int], shorter: Sequence[int] = ()) -> int:
    """The feature width, for a model that offers the poolings in `widths` and is trained for the `shorter` cuts."""
    if features.pooling not in widths:
        raise PatchlineError(f"pooling is {features.pooling!r}, but this model offers only {', '.join(widths)}")
    full = widths[features.pooling]
    dims = [full, *(dim for dim in shorter if dim < full)]
    if features.dim is not None and features.dim not in dims:
        raise PatchlineError(f"dim is {features.dim}, but this model is trained for {', '.join(map(str, dims))}")
    return features.dim or full


class Encoder(nn.Module):
    """`encoder(batch)` is float32 `[len(batch), encoder.dim]`, or `PatchTokens`. It records no gradients."""

    def __init__(self, processor: Processor, features: FeaturesConfig, dim: int, text: TextTower | None = None) -> None:
        super().__init__()
        self.processor, self.dim, self.pooling = processor, dim, features.pooling
        self.normalize = features.normalizes
        self._text = text

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, batch: Batch) -> Tensor | PatchTokens:
        if not isinstance(batch, Batch):
            raise PatchlineError(f"an encoder takes a Batch from a patchline.Loader, not a {type(batch).__name__}")
        if batch.processor != self.processor:
            raise PatchlineError("the batch comes from another processor: use Loader(..., processor=encoder.processor)")
        device = self.device
        if batch.pixels.is_cuda:
            batch.pixels.record_stream(torch.cuda.current_stream(batch.pixels.device))
        # Autocast would change the dtypes between our kernels.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            result = self._encode(batch.to(device))
            if not isinstance(result, PatchTokens):
                return self._finish(result)
            if self.pooling == "tokens":
                return PatchTokens(self._finish(result.values), result.grids)
            return self._finish(segment_mean(result.values, result.counts))

    def encode_text(self, texts: str | Sequence[str]) -> Tensor:
        """Search queries in the images' space, as float32 `[texts, dim]`. The text side loads on first use."""
        queries = [texts] if isinstance(texts, str) else list(texts)
        if self._text is None:
            raise PatchlineError(
                "this model has no text side that patchline knows: use EmbeddingGemma 2, SigLIP or CLIP"
            )
        if self.pooling != "model":
            raise PatchlineError(f"text shares a space only with the model's own embedding, not with {self.pooling!r}")
        if not queries or not all(isinstance(query, str) for query in queries):
            raise PatchlineError(f"encode_text takes a string or a list of at least one, not {texts!r:.80}")
        with torch.no_grad():
            return self._finish(self._text(queries, self.device, self.dtype))

    def _finish(self, values: Tensor) -> Tensor:
        values = values[:, : self.dim].float()
        return F.normalize(values, dim=1) if self.normalize else values.contiguous()

    def _encode(self, batch: Batch) -> Tensor | PatchTokens:
        """One vector for each image, or the tokens: to be kept, or else averaged."""
        raise NotImplementedError
