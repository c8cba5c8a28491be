"""Single tensors from a model's safetensors files."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from patchline.configs.model_files import ModelFiles
from patchline.errors import PatchlineError, first_line

Read = Callable[..., Tensor]


class Checkpoint:
    """Reads only the tensors that are asked for, and fetches only the shards that hold them."""

    def __init__(self, files: ModelFiles, device: torch.device, dtype: torch.dtype) -> None:
        self._files, self._device, self._dtype = files, device, dtype
        self._handles: dict[str, Any] = {}
        self._shards: dict[str, str]
        if files.find("model.safetensors"):
            self._shards = dict.fromkeys(self._open("model.safetensors").keys(), "model.safetensors")
        elif index := files.json("model.safetensors.index.json"):
            self._shards = index.get("weight_map", {})
        else:
            raise files.missing("safetensors weights")

    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor that must have this shape, as a copy on the device."""
        return self._convert(self._slice(name, shape)[:])

    def rows(self, name: str, rows: Sequence[int], *shape: int) -> Tensor:
        table = self._slice(name, shape)
        return self._convert(torch.cat([table[row : row + 1] for row in rows]))

    def under(self, prefix: str) -> Read:
        return lambda name, *shape: self.read(f"{prefix}.{name}", *shape)

    def _convert(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype, copy=True)

    def _slice(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._shards:
            raise PatchlineError(f"model {self._files.name}: the weights lack {name}. Save the whole model again")
        stored = self._open(self._shards[name]).get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise PatchlineError(
                f"model {self._files.name}: {name} is {stored.get_shape()}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights"
            )
        if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise PatchlineError(f"model {self._files.name}: {name} is {stored.get_dtype()}. Use unquantised weights")
        return stored

    def _open(self, filename: str) -> Any:
        if filename not in self._handles:
            path = self._files.find(filename)
            if path is None:
                raise self._files.missing(filename)
            try:
                self._handles[filename] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise PatchlineError(f"{path} is damaged ({first_line(error)}): fetch it again") from error
        return self._handles[filename]
