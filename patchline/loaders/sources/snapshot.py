"""Copy a sample's metadata as it is yielded. The loader reads ahead, and a generator may reuse its containers."""

import array
import copy
import dataclasses
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from patchline.loaders.sample import Sample

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS = (dict, list, tuple, set, deque, bytearray, array.array, np.ndarray, np.void, SimpleNamespace, Mapping)


def snapshot_sample(sample: Sample) -> Sample:
    """The sample with metadata that later changes to the original do not reach."""
    metadata = _snapshot(sample.metadata, {})
    if type(sample) is Sample:
        return Sample(sample.id, sample.image, metadata)
    duplicate = copy.copy(sample)
    object.__setattr__(duplicate, "metadata", metadata)
    return duplicate


def _snapshot(value: Any, copies: dict[int, Any]) -> Any:
    """Copy containers and buffers at any depth. Any other object, such as a tokenizer or a lock, is shared.

    `copies` has the containers copied so far, by the id of the original, so that a cycle ends.
    """
    if type(value) in _IMMUTABLE:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, memoryview):
        return copy.copy(np.asarray(value)).data
    if isinstance(value, tuple):
        items = [_snapshot(item, copies) for item in value]
        return tuple.__new__(type(value), items) if type(value) is tuple or hasattr(value, "_fields") else value
    is_record = type(value) is not dict and dataclasses.is_dataclass(value) and not isinstance(value, type)
    if not (is_record or isinstance(value, _CONTAINERS)):
        return value

    duplicate = _shallow_copy(value)
    copies[id(value)] = (value, duplicate)  # Holding the original keeps its id from being used again.
    if isinstance(duplicate, dict):
        for key, item in duplicate.items():
            if type(item) not in _IMMUTABLE:
                duplicate[key] = _snapshot(item, copies)
    elif isinstance(duplicate, list | deque):
        if not _IMMUTABLE.issuperset(map(type, value)):
            duplicate.clear()
            duplicate.extend(_snapshot(item, copies) for item in value)
    elif is_record or isinstance(duplicate, SimpleNamespace):
        for name in [field.name for field in dataclasses.fields(value)] if is_record else vars(value):
            object.__setattr__(duplicate, name, _snapshot(getattr(value, name), copies))
    return duplicate


def _shallow_copy(value: Any) -> Any:
    if type(value) is dict:
        return value.copy()
    # A mapping that is no dict may be a view of one, and a copy of it would be another view.
    return dict(value) if isinstance(value, Mapping) and not isinstance(value, dict) else copy.copy(value)
