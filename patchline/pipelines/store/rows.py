"""A batch's features as Arrow rows of output format 1."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig

OWN_COLUMNS = ("id", "embedding", "width", "height", "grid_rows", "grid_columns")  # No carried column has these names.


class ModelColumns(NamedTuple):
    """What decides the columns of one model."""

    key: str | None  # in `models`, or None for a job's only model
    features: FeaturesConfig
    dim: int

    def types(self) -> dict[str, Any]:
        """Map the model's columns to their types, by the names that they have without a key."""
        features = self.features
        vector = pa.list_(pa.from_numpy_dtype(np.dtype(features.dtype)), self.dim)
        if features.pooling == "tokens":
            return {"embedding": pa.list_(vector), "grid_rows": pa.int32(), "grid_columns": pa.int32()}
        types = {"embedding": vector}
        if features.pooling == "logits" or features.classes:
            types["top_label"] = pa.string()
        if features.classes:
            types["top_score"] = pa.float32()
        if features.match:
            types["match_score"] = pa.float32()
        return types


def column_name(key: str | None, name: str = "embedding") -> str:
    """Name a model's column. In `models`, the features are under the model's key, and the rest starts with it."""
    if key is None:
        return name
    return key if name == "embedding" else f"{key}_{name}"


def no_rows(models: Sequence[ModelColumns]) -> pa.Table:
    """Make an empty table with the output's own columns."""
    types = {model.key: model.types() for model in models}
    return pa.schema(_in_order(pa.string(), pa.int32(), pa.int32(), types)).empty_table()


def feature_columns(values: np.ndarray, grids: list[tuple[int, int]] | None) -> tuple[dict[str, Any], np.ndarray]:
    """Make the columns of features, and a mask of the finite rows. With `grids`, `values` holds packed tokens."""
    embedding = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    finite = np.isfinite(values).all(1)
    if grids is None:
        return {"embedding": embedding}, finite
    rows, columns = np.array(grids, np.int32).T
    offsets = np.concatenate([[0], (rows * columns).cumsum()])
    tokens = pa.ListArray.from_arrays(offsets.astype(np.int32), embedding)
    finite = np.logical_and.reduceat(finite, offsets[:-1])
    return {"embedding": tokens, "grid_rows": rows, "grid_columns": columns}, finite


def feature_rows(batch: Batch, models: Mapping[str | None, Mapping[str, Any]]) -> pa.Table:
    """Make a batch's rows from each model's columns. A sample of several images has the size of its first."""
    widths, heights = np.array(batch.sizes, np.int32)[np.cumsum([0, *batch.image_counts[:-1]])].T
    return pa.table(_in_order(pa.array(batch.ids, pa.string()), widths, heights, models))


def _in_order(id_: Any, width: Any, height: Any, models: Mapping[str | None, Mapping[str, Any]]) -> dict[str, Any]:
    """Name and order an output's own columns, or their types: the id, the features, the size, and then the rest."""
    features = {column_name(key): columns["embedding"] for key, columns in models.items()}
    named = {column_name(key, name): value for key, columns in models.items() for name, value in columns.items()}
    return {"id": id_, **features, "width": width, "height": height} | named
