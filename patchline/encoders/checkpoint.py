"""Read single tensors from a model's weight files."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import WEIGHT_FILES, ModelFiles

Read = Callable[..., Tensor]  # `read(name, *shape)` returns the tensor of that name, which must have that shape.


class Checkpoint:
    """A model's weights. It reads only the tensors that are asked for, and fetches only the shards that hold them."""

    def __init__(self, files: ModelFiles, device: torch.device, dtype: torch.dtype) -> None:
        self._files = files
        self._device = device
        self._dtype = dtype
        self._open = functools.cache(functools.partial(_open, files))
        self.names = self._index()  # maps each tensor's name to its file

    def _index(self) -> dict[str, str]:
        for filename in WEIGHT_FILES:
            if self._files.find(filename):
                return dict.fromkeys(self._open(filename), filename)
            if index := self._files.json(f"{filename}.index.json"):
                return dict(index.get("weight_map", {}))
        raise self._files.missing(f"weights ({' or '.join(WEIGHT_FILES)})")

    def read(self, name: str, *shape: int) -> Tensor:
        """Copy a tensor to the device. A stored shape other than `shape` is an error."""
        return self._convert(name, self._stored(name, shape)[:])

    def rows(self, name: str, rows: Sequence[int], *shape: int) -> Tensor:
        """Copy a few rows of a large table to the device, without reading the rest."""
        table = self._stored(name, shape)
        return self._convert(name, torch.cat([table[row : row + 1] for row in rows]))

    def number(self, name: str, default: float) -> float:
        """Read a tensor of one element at its stored precision, or return `default` if there is none of that name."""
        return float(self._open(self.names[name])[name][...]) if name in self.names else default

    def under(self, prefix: str) -> Read:
        """Return a `read` for the names that start with `prefix` and a dot."""
        return lambda name, *shape: self.read(f"{prefix}.{name}", *shape)

    def _convert(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise PatchlineError(f"model {self._files.name}: {name} is {tensor.dtype}. Use unquantised weights")
        return tensor.to(self._device, self._dtype, copy=True)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Any:
        stored = self._open(self.names[name]).get(name) if name in self.names else None
        if stored is None:
            raise PatchlineError(f"model {self._files.name}: the weights lack {name}. Save the whole model again")
        found = list(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        if found != list(shape):
            raise PatchlineError(
                f"model {self._files.name}: {name} is {found}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights"
            )
        return stored


def _open(files: ModelFiles, filename: str) -> dict[str, Any]:
    """Map a file's tensors into memory, without reading them."""
    path = files.find(filename)
    if path is None:
        raise files.missing(filename)
    try:
        if filename.endswith(".bin"):
            return dict(torch.load(path, "cpu", weights_only=True, mmap=True))  # weights_only runs no pickled code
        handle = safe_open(path, "pt")
        names = handle.keys()
        return {name: handle.get_slice(name) for name in names}
    except Exception as error:
        raise PatchlineError(f"{path} is damaged ({first_line(error)}): fetch it again") from error
