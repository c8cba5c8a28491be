"""A batch's features as Arrow rows of output format 1."""

import numpy as np
import pyarrow as pa

from patchline.batch import Batch
from patchline.configs.job import FeaturesConfig

OWN_COLUMNS = ("id", "embedding", "width", "height", "grid_rows", "grid_columns")


def no_rows(features: FeaturesConfig, dim: int) -> pa.Table:
    """Make an empty table with the output's own columns."""
    vector = pa.list_(pa.from_numpy_dtype(np.dtype(features.dtype)), dim)
    are_tokens = features.pooling == "tokens"
    types = [pa.string(), pa.list_(vector) if are_tokens else vector, *[pa.int32()] * (4 if are_tokens else 2)]
    return pa.schema(zip(OWN_COLUMNS, types, strict=False)).empty_table()


def feature_rows(batch: Batch, values: np.ndarray, grids: list[tuple[int, int]] | None) -> tuple[pa.Table, np.ndarray]:
    """Make a batch's rows, and a mask of those that are finite. With `grids`, `values` holds packed tokens."""
    embedding = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    finite = np.isfinite(values).all(1)
    grid_columns = {}
    if grids is not None:
        rows, columns = np.array(grids, np.int32).T
        offsets = np.concatenate([[0], (rows * columns).cumsum()])
        embedding = pa.ListArray.from_arrays(offsets.astype(np.int32), embedding)
        finite = np.logical_and.reduceat(finite, offsets[:-1])
        grid_columns = {"grid_rows": rows, "grid_columns": columns}
    widths, heights = np.array(batch.sizes, np.int32).T
    own = {"id": pa.array(batch.ids, pa.string()), "embedding": embedding, "width": widths, "height": heights}
    return pa.table(own | grid_columns), finite
