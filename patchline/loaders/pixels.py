"""Images that are already decoded: PIL images, arrays and tensors. They skip the decoders and go to the resize."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from patchline.io.files import Blob


@dataclass(eq=False, slots=True)
class Pixels(Blob):
    """A sample's image as pixels. The read stage leaves its content empty, and the later stages look here."""

    # An array or a GPU's tensor is uint8 `[height, width, channels]`, with 1 or 3 channels and any strides.
    values: Image.Image | np.ndarray | torch.Tensor
    orientation: int = 1  # EXIF's, from 1 to 8
    ready: Any = None  # the CUDA event after which a tensor is complete

    @property
    def size(self) -> tuple[int, int]:
        """The stored height and width."""
        values = self.values
        return values.size[::-1] if isinstance(values, Image.Image) else (values.shape[0], values.shape[1])

    def completed(self) -> Image.Image | np.ndarray | torch.Tensor:
        """The values, once any stream may read them."""
        if self.ready is not None:
            self.ready.synchronize()
        return self.values

    def read(self, limit: int) -> bytes:
        """Bytes that differ between images, for checksums. They are no file, so `limit` does not apply."""
        values = self._on_host()
        colours = (values.mode, values.getpalette()) if isinstance(values, Image.Image) else ()
        return values.tobytes() + ascii((self.size, self.orientation, colours)).encode()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the pixels as host memory, since the process that gets them may have another GPU."""
        return Pixels, (self._on_host(), self.orientation)

    def _on_host(self) -> Image.Image | np.ndarray:
        values = self.completed()
        return values.cpu().numpy() if isinstance(values, torch.Tensor) else values
