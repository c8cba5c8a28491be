"""What every encoder has in common."""

from typing import Any

import torch
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.plan import Processor
from patchline.errors import PatchlineError


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Encoder(nn.Module):
    """`encoder(batch)` is float32 `[len(batch), encoder.dim]`. For inference: it records no gradients."""

    processor: Processor
    dim: int

    def __init__(self, processor: Processor, dim: int) -> None:
        super().__init__()
        self.processor = processor
        self.dim = dim

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, batch: Any) -> Tensor:
        if not isinstance(batch, Batch):
            raise PatchlineError(f"an encoder takes a Batch from a patchline.Loader, not a {type(batch).__name__}")
        if batch.processor != self.processor:
            raise PatchlineError("the batch comes from another processor: use Loader(..., processor=encoder.processor)")
        pixels = batch.pixels.to(self.device)
        if pixels.is_cuda:
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        # Autocast would change the dtypes between our kernels.
        with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False):
            return self._encode(pixels, batch.grids)

    def _encode(self, pixels: Tensor, grids: list[tuple[int, int]]) -> Tensor:
        raise NotImplementedError
