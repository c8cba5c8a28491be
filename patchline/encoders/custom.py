"""A model of the user's own: a loaded encoder, or any `nn.Module` with a processor."""

import hashlib
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig
from patchline.encoders.base import Encoder, check_features
from patchline.encoders.blank import blank_batch
from patchline.encoders.heads import label_list
from patchline.errors import PatchlineError, first_line
from patchline.processors.plan import Processor

ProcessorSpec = Processor | str | os.PathLike[str]  # a processor, or the Hub id or folder of a model that has it
OwnModel = nn.Module | tuple[nn.Module, ProcessorSpec]
_OUTPUT_KEYS = {"model": ("image_embeds", "pooler_output"), "logits": ("logits",)}  # as transformers names them


class ModuleEncoder(Encoder):
    """Runs a module that maps normalised pixels to `[images, dim]`. The module must be on `device`, in eval mode."""

    def __init__(
        self, module: nn.Module, processor: Processor, features: FeaturesConfig, device: torch.device, *, compile: bool
    ) -> None:
        super().__init__(processor, features, dim=0)
        self.module = module
        self._name = type(module).__name__
        self._device = device
        self._arguments = argument_names(module)
        self._call: Callable[..., Any] = module.__call__
        if features.pooling not in _OUTPUT_KEYS or features.layer is not None:
            raise PatchlineError(
                f"patchline cannot look inside {self._name}: have its forward return the features that you want, "
                "with features.pooling as model or logits and no features.layer"
            )
        self.dim = self._width_on_blank_images(2)
        self._width_on_blank_images(1)  # A `squeeze()` drops the batch's axis only here.
        check_features(features, {features.pooling: self.dim})
        if self.dim == 1 and self.normalize:
            raise PatchlineError(
                f"{self._name} gives one number for each image, which normalising would turn into 1 or -1: "
                "set features.normalize=false"
            )
        if features.pooling == "logits":
            self.labels = _class_names(module, self.dim)
        if compile:
            compiled: Any = torch.compile(module)
            self._call = compiled.__call__

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.module)

    def _width_on_blank_images(self, count: int) -> int:
        try:
            with torch.no_grad():
                return self._encode(blank_batch(self.processor, self._device, count)).shape[1]
        except PatchlineError:
            raise
        except Exception as error:
            raise PatchlineError(
                f"{self._name} does not run on its processor's output ({type(error).__name__}: {first_line(error)}): "
                "check that the processor is the model's, and that forward takes the normalised pixels"
            ) from error

    def _encode(self, batch: Batch) -> Tensor:
        inputs = batch.to_hf(self.dtype)
        named = {key: value for key, value in inputs.items() if key in self._arguments}
        unnamed = [
            inputs[key] for key in ("pixel_values", "pixel_values_videos") if key in inputs.keys() - named.keys()
        ]
        result = self._call(*unnamed, **named)
        if isinstance(result, Mapping):
            result = next((result[key] for key in _OUTPUT_KEYS[self.pooling] if result.get(key) is not None), result)
        if isinstance(result, Tensor) and result.shape[2:] == (1, 1):  # a convolutional network's pooled map
            result = result.flatten(1)
        if isinstance(result, Mapping) and result.get("logits") is not None:
            raise PatchlineError(
                f"{self._name} returned logits and no embedding: set features.pooling=logits, or pass its backbone"
            )
        is_matrix = isinstance(result, Tensor) and result.ndim == 2 and result.numel() > 0
        if not is_matrix or result.shape != (len(batch), self.dim or result.shape[1]):
            raise PatchlineError(
                f"{self._name} returned {_in_words(result)} for a batch of {len(batch)}, but must return a tensor "
                f"[{len(batch)}, {self.dim or 'dim'}]: wrap it in a module that gives one vector for each image"
            )
        return result


def argument_names(module: nn.Module) -> list[str]:
    """Name the arguments of `forward`. In a TorchScript module that was traced or loaded, it has no signature."""
    forward: Any = module.forward
    if isinstance(forward, torch.ScriptMethod):
        return [argument.name for argument in forward.schema.arguments]
    return list(inspect.signature(forward).parameters)


def dtype_of(module: nn.Module) -> torch.dtype:
    """Return the dtype of a module's first floating-point weight, or float32 if it has none."""
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)


def weights_hash(module: nn.Module) -> str:
    """Hash a module's weights. Outputs store the result, so this recipe is part of their format."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, tuple | list):  # A quantised layer stores its weight and bias as a pair.
            for item in value:
                add(item)
        elif isinstance(value, Tensor):
            values = (value.dequantize() if value.is_quantized else value.to_dense()).cpu().contiguous()
            digest.update(f"{str(values.dtype).removeprefix('torch.')} {list(values.shape)}".encode())
            digest.update(values.flatten().view(torch.uint8).numpy().data)

    try:
        for part in (module, *_unregistered(module)):
            # A `state_dict` leaves out the buffers that are not persistent.
            add(list((part.state_dict() | dict(part.named_buffers())).values()))
    except (RuntimeError, ValueError) as error:
        raise PatchlineError(
            f"the weights of {type(module).__name__} cannot be read ({first_line(error)}): load them first"
        ) from error
    return f"sha256:{digest.hexdigest()[:32]}"


def _unregistered(module: nn.Module) -> list[nn.Module]:
    """List the layers that a module keeps in a plain list, tuple or dict, which its `state_dict` leaves out."""
    registered = list(module.modules())
    containers = (
        value for part in registered for value in vars(part).values() if isinstance(value, list | tuple | dict)
    )
    members = (member for each in containers for member in (each.values() if isinstance(each, dict) else each))
    known = set(map(id, registered))
    return [member for member in members if isinstance(member, nn.Module) and id(member) not in known]


def call_factory(name: str) -> Any:
    """Import `package.module:factory`, which is installed or in the working directory, and call it."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        factory = pkgutil.resolve_name(name)
    except Exception as error:
        raise PatchlineError(
            f"model {name} cannot be imported ({type(error).__name__}: {first_line(error)}): "
            "check the name, and that the module is installed or in the working directory"
        ) from error
    if isinstance(factory, nn.Module):
        return factory
    try:
        return factory()
    except Exception as error:
        raise PatchlineError(
            f"model {name} failed ({type(error).__name__}: {first_line(error)}): "
            "it must be a function that takes no arguments and returns the model"
        ) from error


def labels_hash(module: nn.Module) -> str:
    """Hash the names of a module's classes. Outputs store the result, so this recipe is part of their format."""
    return f"sha256:{hashlib.sha256(json.dumps(_labels(module)).encode()).hexdigest()[:32]}"


def _labels(module: nn.Module) -> list[str] | None:
    """Read the module's `labels` or transformers' `id2label`."""
    names = getattr(module, "labels", getattr(getattr(module, "config", None), "id2label", None))
    if names is None:
        return None
    return label_list(type(module).__name__, names if isinstance(names, Mapping) else list(names))


def _class_names(module: nn.Module, count: int) -> list[str]:
    """Name the class of each logit. A module that has no labels gets the indices."""
    names = _labels(module)
    if names is not None and len(names) != count:
        raise PatchlineError(f"{type(module).__name__} has {len(names)} labels for {count} logits: give one for each")
    return names or [str(index) for index in range(count)]


def _in_words(result: Any) -> str:
    if isinstance(result, Tensor):
        return str(list(result.shape))
    return f"the keys {list(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
