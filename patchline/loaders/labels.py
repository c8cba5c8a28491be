"""Each image's label: the index of its class folder, or its value in a column or under a key within one."""

import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from patchline.errors import PatchlineError
from patchline.io.files import LocalFile
from patchline.loaders.sample import Reject, Sample, as_id, no_usable_image
from patchline.loaders.sources.base import Listed, Source
from patchline.loaders.sources.mixture import SOURCE_INDEX, Mixture
from patchline.loaders.sources.subsets import ListedSubset

_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|nan", re.IGNORECASE)
_INTEGERS = (int, np.integer)
_FLOATS = (float, np.floating)
_SCALARS = (*_INTEGERS, *_FLOATS, str, type(None))


class Labels:
    """The labels under `name`, which is `folders`, a column of `source`, or a column and keys joined by dots."""

    def __init__(self, name: str, source: Source) -> None:
        self._name = name
        self._is_mixture = isinstance(source, Mixture)
        # A subset has the classes and the type of its whole source, so that a model fits all subsets.
        sources = list(map(_whole, source.members if isinstance(source, Mixture) else [source]))
        self._id_prefixes = [source.id_prefix for source in sources]
        self.classes = sorted(set().union(*map(_class_folders, sources))) if name == "folders" else None
        self._indices = {folder: index for index, folder in enumerate(self.classes or ())}
        self._are_floats = False
        self._reads_decimals = False
        if self.classes is None and not (self._is_mixture and name == SOURCE_INDEX):
            self._inspect_column(sources)
        self._kind: torch.dtype | type | None = None  # that of the latest batch

    @property
    def folder_ids(self) -> list[str]:
        """The class folders of a single source, as they are spelled at the start of its ids."""
        return [self._id_prefixes[0] + name for name in self.classes or ()]

    def of(self, id_: str, metadata: Mapping[str, Any]) -> Any:
        """An image's label, or None if it has none."""
        if self.classes is not None:
            prefix = self._id_prefixes[metadata[SOURCE_INDEX] if self._is_mixture else 0]
            folder, slash, _ = id_.removeprefix(prefix).partition("/")
            return self._indices.get(folder) if slash else None
        value = metadata.get(self._name)
        if value is None:
            value = nested_value(metadata, self._name)
        if self._are_floats and (isinstance(value, _INTEGERS) or (self._reads_decimals and _is_decimal(value))):
            value = float(value)
        is_blank = value == "" if isinstance(value, str) else isinstance(value, _FLOATS) and math.isnan(value)
        return None if is_blank else value

    def look_up(self, samples: list[Sample | Reject]) -> tuple[list[Sample | Reject], list[Any]]:
        """The samples, with a reject in place of each that has no label, and their labels."""
        labels = [self.of(x.id, x.metadata) if isinstance(x, Sample) else None for x in samples]
        checked = [
            Reject(x.id, f"no label: {self._why_none(x)}") if label is None and isinstance(x, Sample) else x
            for x, label in zip(samples, labels, strict=True)
        ]
        return checked, labels

    def like_earlier(self, labels: torch.Tensor | list[Any]) -> torch.Tensor | list[Any]:
        """A batch's labels as float32 if the batch before had that. Call it for each batch, in order.

        The values of a stream or a tar shard are not known in advance, and a batch of scores may be all whole numbers.
        """
        if isinstance(labels, torch.Tensor) and self._kind == torch.float32:
            labels = labels.float()
        kind = labels.dtype if isinstance(labels, torch.Tensor) else list
        if self._kind not in (None, kind):
            before, now = (str(x).removeprefix("torch.") if x is not list else "a list" for x in (self._kind, kind))
            warnings.warn(
                f"the labels under {self._name!r} were {before} in an earlier batch, and are {now} in this one: "
                "give them one type in the source, such as 1.0 beside 0.5",
                stacklevel=1,
            )
        self._kind = kind
        return labels

    def _why_none(self, sample: Sample) -> str:
        if self.classes is not None:
            return "it is in no class folder"
        column, dot, _ = self._name.partition(".")
        if dot and isinstance(text := sample.metadata.get(column), str) and _as_mapping(text) is None:
            return f"its {column} is not a JSON object"
        return f"it has no value under {self._name!r}"

    def _inspect_column(self, sources: Sequence[Source]) -> None:
        """Give the labels one type for all batches, where the values or their types are known beforehand."""
        values = [value for source in sources for value in self._known_values(source)]
        texts = {value for value in values if isinstance(value, str) and value}
        # Codes such as 1.1 and 1.10 would become one number.
        are_numbers = all(map(_is_decimal, texts)) and len(set(map(float, texts))) == len(texts)
        has_fractions = any(isinstance(value, _FLOATS) for value in values) or not all(map(str.isdecimal, texts))
        are_scalars = all(isinstance(value, _SCALARS) for value in values)
        self._are_floats = are_numbers and has_fractions and are_scalars
        self._reads_decimals = self._are_floats and bool(texts)

    def _known_values(self, source: Source) -> list[Any]:
        """The labels of a source's lists, and a float for each shard whose column has floats. The column must exist."""
        types = [part.column_types.get(self._name) for part in source.parts]
        values: list[Any] = [0.0 for kind in types if kind is not None and pa.types.is_floating(kind)]
        lists = [part for part in source.parts if isinstance(part, Listed)]
        rows = [item.metadata for part in lists for item in part.items if isinstance(item, Sample)]
        columns = list(dict.fromkeys([*source.column_types, *(column for row in rows for column in row)]))
        are_all_known = all(isinstance(part, Listed) or part.column_types for part in source.parts)
        if are_all_known and not any(f"{self._name}.".startswith(f"{column}.") for column in columns):
            _raise_if_all_rejected(source)
            raise PatchlineError(
                f"labels is {self._name!r}, but {source.name} has no such column: "
                f"use one of {columns}, or 'folders' for class folders"
            )
        return values + [nested_value(row, self._name) for row in rows]


def _is_decimal(value: Any) -> bool:
    return isinstance(value, str) and _NUMBER.fullmatch(value) is not None


def nested_value(row: Any, name: str) -> Any:
    """The value under `name`, in which a dot may lead into a mapping or into JSON text. None if there is none."""
    if (mapping := _as_mapping(row)) is None:
        return None
    if name in mapping:
        return mapping[name]
    for at, character in enumerate(name):
        if character == "." and name[:at] in mapping:
            return nested_value(mapping[name[:at]], name[at + 1 :])
    return None


def _as_mapping(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict | Mapping) else None


def _raise_if_all_rejected(source: Source) -> None:
    """Report the real cause where a source has no labels because it has no images, as a damaged zip file has none."""
    items = source.items if isinstance(source, Listed) else []
    rejects = [item for item in items if isinstance(item, Reject)]
    if rejects and len(rejects) == len(items):
        raise PatchlineError(no_usable_image(f"{source.name} has", rejects))


def _whole(source: Source) -> Source:
    return _whole(source.whole) if isinstance(source, ListedSubset) else source


def _class_folders(source: Source) -> set[str]:
    """The class folders. An empty one counts, as in torchvision, so that splits with the same folders agree."""
    if source.folder is None or not isinstance(source, Listed):
        _raise_if_all_rejected(source)
        raise PatchlineError(
            f"labels is 'folders', but {source.name} is not one folder of images: "
            "pass the folder that holds the class folders, or name a column"
        )
    paths = (item.id.removeprefix(source.id_prefix) for item in source.items if item.id.startswith(source.id_prefix))
    names = {path.partition("/")[0] for path in paths if "/" in path} - {"."} | source.subfolders
    if isinstance(source.folder, LocalFile) and source.folder.is_folder():
        with os.scandir(source.folder.location) as entries:
            names |= {as_id(entry.name) for entry in entries if os.path.isdir(entry) and entry.name[0] != "."}
    if not names:
        raise PatchlineError(f"labels is 'folders', but {source.name} has no subfolders: give each class its own")
    return names
