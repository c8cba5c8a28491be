"""Read single tensors from a model's weight files."""

import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles

Read = Callable[..., Tensor]  # `read(name, *shape)` returns the tensor of that name, which must have that shape.
Renames = Sequence[tuple[str, str]]  # regular expressions for stored names, each with its replacement


class Checkpoint:
    """A model's weights. It reads only the tensors that are asked for, and fetches only the shards that hold them."""

    def __init__(self, files: ModelFiles, device: torch.device, dtype: torch.dtype) -> None:
        self._files = files
        self._device = device
        self.dtype = dtype
        self._open = functools.cache(functools.partial(_open, files))
        # Maps each tensor's name to its file, and to its name in that file.
        self.names = {name: (filename, name) for name, filename in self._index().items()}

    def _index(self) -> dict[str, str]:
        weights = self._files.require_weights()
        if weights.is_index:
            return dict((self._files.json(weights.name) or {}).get("weight_map", {}))
        return dict.fromkeys(self._open(weights.name), weights.name)

    def rename(self, renames: Renames) -> None:
        """Offer the tensors under other names, so that one reader serves each way of saving a model."""
        for pattern, replacement in renames:
            self.names = {re.sub(pattern, replacement, name): place for name, place in self.names.items()}

    def prefix_of(self, name: str) -> str:
        """Return what a task head or a wrapper, such as `torch.compile`, has put before a model's tensor `name`."""
        found = [stored.removesuffix(name) for stored in self.names if f".{stored}".endswith(f".{name}")]
        prefixes = sorted(found, key=lambda prefix: (prefix.count("."), prefix))
        if len(prefixes) > 1:
            warnings.warn(
                f"model {self._files.name} holds several copies of its weights ({'*, '.join(prefixes)}*), "
                f"and patchline uses {prefixes[0]}*: to use another, save that one alone",
                stacklevel=1,
            )
        return prefixes[0] if prefixes else ""

    def nearest(self, prefix: str, name: str) -> str | None:
        """Return the full name of a tensor or layer in the module at `prefix`, or else in the closest one around it."""
        parts = prefix.split(".")[:-1]
        candidates = (".".join([*parts[:depth], name]) for depth in range(len(parts), -1, -1))
        return next((each for each in candidates if each in self.names or f"{each}.weight" in self.names), None)

    def read(self, name: str, *shape: int) -> Tensor:
        """Copy a tensor to the device. A stored shape other than `shape` is an error, leading ones apart."""
        return self._convert(name, self._stored(name, shape)[:], self.dtype).view(shape)

    def read_float32(self, name: str, *shape: int) -> Tensor:
        """Like `read`, for a caller that may fold tensors into others, and then rounds the result to `dtype`."""
        return self._convert(name, self._stored(name, shape)[:], torch.float32).view(shape)

    def as_stored(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Read tensors on the host, in the dtype of their files."""
        return {name: self._find(name)[...] for name in names}

    def rows(self, name: str, rows: Sequence[int], *shape: int) -> Tensor:
        """Copy a few rows of a large table to the device in float32, without reading the rest."""
        table = self._stored(name, shape)
        return self._convert(name, torch.cat([table[row : row + 1] for row in rows]), torch.float32)

    def number(self, name: str) -> float:
        """Read a tensor of one element at its stored precision."""
        return float(self._find(name)[...])

    def under(self, prefix: str) -> Read:
        """Return a `read` for the names that start with `prefix` and a dot."""
        return lambda name, *shape: self.read(f"{prefix}.{name}", *shape)

    def _convert(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise PatchlineError(f"model {self._files.name}: {name} is {tensor.dtype}. Use unquantised weights")
        return tensor.to(self._device, dtype, copy=True)

    def _find(self, name: str) -> Any:
        filename, stored_name = self.names.get(name, (None, name))
        stored = self._open(filename).get(stored_name) if filename else None
        if stored is None:
            raise PatchlineError(f"model {self._files.name}: the weights lack {name}. Save the whole model again")
        return stored

    def _stored(self, name: str, shape: tuple[int, ...]) -> Any:
        stored = self._find(name)
        found = list(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        if _without_leading_ones(found) != _without_leading_ones(shape):
            raise wrong_shape(self._files, name, found, shape)
        return stored


def wrong_shape(files: ModelFiles, name: str, found: Sequence[int], implied: Sequence[int]) -> PatchlineError:
    return PatchlineError(
        f"model {files.name}: {name} is {list(found)}, but config.json implies {list(implied)}. "
        "Use the config that was saved with these weights"
    )


def _without_leading_ones(shape: Sequence[int]) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _flattened(saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """List a pickle's tensors. A training checkpoint has them under a key such as `state_dict`, their prefix here."""
    sections = {"": saved} | {f"{key}.": value for key, value in saved.items() if isinstance(value, Mapping)}
    named = ((f"{prefix}{name}", value) for prefix, section in sections.items() for name, value in section.items())
    return {name: value for name, value in named if isinstance(value, Tensor)}


def _open(files: ModelFiles, filename: str) -> dict[str, Any]:
    """Map a file's tensors into memory, without reading them."""
    path = files.find(filename)
    if path is None:
        raise files.missing(filename)
    try:
        if filename.endswith(".bin"):
            # weights_only runs no pickled code. A file in the format from before PyTorch 1.6 cannot be mapped.
            return _flattened(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
        handle = safe_open(path, "pt")
        names = handle.keys()
        return {name: handle.get_slice(name) for name in names}
    except Exception as error:
        raise PatchlineError(f"{path} is damaged ({first_line(error)}): fetch it again") from error
