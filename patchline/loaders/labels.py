"""Each image's label: the index of its class folder, or its value in a column."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.files import LocalFile
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources.base import Listed, Source

_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|nan", re.IGNORECASE)


class Labels:
    """The labels under `name`, which is `folders` or a column of `source`."""

    def __init__(self, name: str, source: Source) -> None:
        self._name = name
        self._are_floats = False
        self.classes = _class_folders(source) if name == "folders" else None
        self._indices = {folder: index for index, folder in enumerate(self.classes or ())}
        if self.classes is None:
            self._inspect_column(source)

    def of(self, id_: str, metadata: Mapping[str, Any]) -> Any:
        """An image's label, or None if it has none."""
        if self.classes is not None:
            folder, slash, _ = id_.partition("/")
            return self._indices.get(folder) if slash else None
        value = metadata.get(self._name)
        value = float(value) if self._are_floats and value not in (None, "") else value
        is_blank = value == "" if isinstance(value, str) else isinstance(value, float) and math.isnan(value)
        return None if is_blank else value

    def look_up(self, samples: list[Sample | Reject]) -> tuple[list[Sample | Reject], list[Any]]:
        """The samples, with a reject in place of each that has no label, and their labels."""
        labels = [self.of(x.id, x.metadata) if isinstance(x, Sample) else None for x in samples]
        cause = f"it has no value under {self._name!r}" if self.classes is None else "it is in no class folder"
        checked = [
            Reject(sample.id, f"no label: {cause}") if label is None and isinstance(sample, Sample) else sample
            for sample, label in zip(samples, labels, strict=True)
        ]
        return checked, labels

    def _inspect_column(self, source: Source) -> None:
        """A list's column gets one type for all batches, and its decimals are read as numbers."""
        columns = list(source.column_types)
        if isinstance(source, Listed):
            rows = [item.metadata for item in source.items if isinstance(item, Sample)]
            columns = list(dict.fromkeys(column for row in rows for column in row))
            values = [row.get(self._name) for row in rows]
            texts = {value for value in values if isinstance(value, str) and value}
            # Codes such as 1.1 and 1.10 would become one number.
            are_numbers = all(map(_NUMBER.fullmatch, texts)) and len(set(map(float, texts))) == len(texts)
            has_fractions = any(isinstance(v, float) for v in values) or not all(map(str.isdecimal, texts))
            self._are_floats = (
                are_numbers and has_fractions and all(isinstance(v, int | float | str | None) for v in values)
            )
        if self._name not in columns and (columns or isinstance(source, Listed)):
            raise PatchlineError(
                f"labels is {self._name!r}, but {source.name} has no such column: "
                f"use one of {columns}, or 'folders' for class folders"
            )


def _class_folders(source: Source) -> list[str]:
    """The class folders in torchvision's order. An empty one counts, so that splits with the same folders agree."""
    if source.folder is None or not isinstance(source, Listed):
        raise PatchlineError(
            f"labels is 'folders', but {source.name} is not one folder of images: "
            "pass the folder that holds the class folders, or name a column"
        )
    names = {item.id.partition("/")[0] for item in source.items if "/" in item.id} - {"."}
    if isinstance(source.folder, LocalFile):
        with os.scandir(source.folder.location) as entries:
            names |= {as_id(entry.name) for entry in entries if os.path.isdir(entry) and entry.name[0] != "."}
    if not names:
        raise PatchlineError(f"labels is 'folders', but {source.name} has no subfolders: give each class its own")
    return sorted(names)
