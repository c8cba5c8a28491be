"""Data sets of Hugging Face's `datasets`. Their images are read as they are stored, and not through its decoding."""

import copy
import json
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError, first_line
from patchline.io.files import File, LocalFile, raise_if_machine_fault
from patchline.io.locations import sibling
from patchline.loaders.probe.formats import is_named_as_image
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Chained, Listed, Source, pick_column
from patchline.loaders.sources.frames import (
    MappedFile,
    is_instance,
    open_table,
    pick_image_and_id,
    rooted_mask,
    row_as_item,
)
from patchline.loaders.sources.listing import Listing
from patchline.loaders.sources.media import KINDS
from patchline.loaders.sources.members import StampedPath
from patchline.loaders.sources.several import pick_list_column
from patchline.loaders.sources.streams import UserStream

_CLASSES = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
_STATE, _SPLITS = "state.json", "dataset_dict.json"
_KEPT_MODES = (None, "RGB")


def is_dataset(value: Any) -> bool:
    return any(is_instance(value, "datasets", name) for name in _CLASSES)


def open_dataset(dataset: Any, options: SourceConfig) -> Source:
    name = f"the {type(dataset).__name__}"
    if isinstance(dataset, dict):
        raise PatchlineError(f"{name} has the splits {list(dataset)}: give one of them, as in dataset['train']")
    if is_instance(dataset, "datasets", "IterableDataset"):
        return Chained(name, [UserStream(_StreamedRows(name, dataset, options))])
    if dataset.format["type"] == "custom":
        raise PatchlineError(
            f"{name} has a transform, which reading its stored images would leave out: "
            "give dataset.with_format(None), or a generator of what the transform makes"
        )
    # Nothing public tells which rows `select`, `shuffle` and `filter` have chosen, short of copying or slicing each.
    indices = dataset._indices
    rows = None if indices is None else indices.column(0).to_numpy().astype("int64")
    return _checked(open_table(name, dataset.data.table, options, rows=rows), dataset.data.schema)


def _checked(source: Listed, schema: Any) -> Listed:
    """Refuse an image column that `datasets` would convert as it decodes, such as to grey."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)  # That of a list's elements.
        if column not in source.column_types and isinstance(feature, dict) and feature.get("mode") not in _KEPT_MODES:
            raise PatchlineError(
                f"{source.name} converts {column!r} to the mode {feature['mode']}, which reading its stored images "
                "would leave out: cast the column to datasets.Image(), or give a generator of the converted images"
            )
    return source


class _StreamedRows:
    """The samples of an `IterableDataset`. Images come encoded, unless a `map` or a `filter` has had them decoded."""

    def __init__(self, name: str, dataset: Any, options: SourceConfig) -> None:
        self._name = name
        self._dataset = dataset
        self._options = options

    def __iter__(self) -> Iterator[Sample | Reject]:
        undecoded = self._dataset.with_format(None)
        for column, feature in self._undecoded_features().items():
            undecoded = undecoded.cast_column(column, feature)
        undecoded.set_epoch(self._dataset.epoch)
        for position, row in enumerate(undecoded):
            if not position:
                first_row = {column: [value] for column, value in row.items()}
                image, id_column = pick_image_and_id(self._name, first_row, self._options)
            id_ = position if id_column is None else row.get(id_column)
            metadata = {column: value for column, value in row.items() if column not in (image, id_column)}
            if (mask := self._options.mask_column) in metadata:
                metadata[mask] = rooted_mask(metadata[mask], self._options.root)
            if id_ is None or id_ == "":
                yield Reject(f"row {position}", f"empty: the row has no {id_column}")
            else:
                yield row_as_item(str(id_), row.get(image), metadata, self._options.root)

    def _undecoded_features(self) -> dict[str, Any]:
        """The features that may hold the inputs, with their decoding off. Only the chosen column of lists is one."""
        features = self._dataset.features or {}
        chosen = {column: feature for column, feature in features.items() if _is_plain_image(feature)}
        lists = {column: x for column, x in features.items() if _is_plain_image(getattr(x, "feature", None))}
        kinds = KINDS[self._options.media]
        usual = (*kinds.columns, *kinds.path_columns)
        named = pick_column(self._name, features, None, usual, "image_column")
        column = (
            self._options.image_column or named or (None if chosen else pick_list_column(features, [*lists], kinds))
        )
        wanted = {column: lists[column]} if column in lists else {}
        if self._options.media != "images":
            chosen |= {column: x for column, x in features.items() if is_instance(x, "datasets", "Video")}
        chosen = copy.deepcopy(chosen | wanted)
        for feature in chosen.values():
            getattr(feature, "feature", feature).decode = False
        return chosen


def _is_plain_image(feature: Any) -> bool:
    return is_instance(feature, "datasets", "Image") and feature.mode in _KEPT_MODES


def is_saved_dataset(listing: Listing) -> bool:
    """Whether `save_to_disk` has written this folder. One with loose images is a folder of those."""
    names = listing.files
    is_marked = _SPLITS in names or (_STATE in names and any(name.endswith(".arrow") for name in names))
    return is_marked and not any(map(is_named_as_image, names))


def open_saved_dataset(path: str, listing: Listing, options: SourceConfig, id_prefix: str) -> Listed:
    """Map the folder's Arrow files into memory, as `load_from_disk` does. This needs no `datasets`."""
    if _STATE not in listing.files:
        splits = [name.removesuffix(f"/{_STATE}") for name in listing.names() if name.endswith(f"/{_STATE}")]
        raise PatchlineError(f"{path} has the splits {splits}: give the folder of one of them")
    if listing.files[_STATE].remote:
        raise PatchlineError(f"{path} is from save_to_disk, and so must be local: copy it, or use to_parquet")
    name = _STATE
    files, tables = [], []
    try:
        with listing.files[_STATE].open() as stream:
            names = [entry["filename"] for entry in json.load(stream)["_data_files"]]
        for name in names:
            files.append(_mapped(sibling(listing.files[_STATE], name)))
            tables.append(pa.ipc.open_stream(files[-1].buffer).read_all())
            tables[-1].validate()
        table = pa.concat_tables(tables)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, pa.ArrowException) as error:
        raise_if_machine_fault(error)
        # Leaving the file out would give the later rows other numbers, and so other ids.
        raise PatchlineError(f"{path}: {name} is unreadable ({first_line(error)}). Copy or save it again") from error
    return _checked(open_table(path, table, options, id_prefix=id_prefix, files=files), table.schema)


def _mapped(file: File) -> MappedFile:
    path = os.path.abspath(file.location)
    with pa.memory_map(os.fsencode(path)) as mapping:  # The buffer outlives the file handle.
        return MappedFile(StampedPath(path, LocalFile(path).stamp()), mapping.read_buffer())
