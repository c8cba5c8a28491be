"""Small jobs, and reading what they stored as a user would."""

from pathlib import Path

import numpy as np
import pandas as pd

import patchline
from tests.helpers import jpeg

QUICK = {"output.rows_per_part": 4, "loader.batch_size": 3, "loader.backend": "pillow", "loader.threads": 1}


def photos(count, bad_every=0, start=0):
    numbers = range(start, start + count)
    return {f"{n:03d}.jpg": b"" if bad_every and n % bad_every == 1 else jpeg(n, (40, 32)) for n in numbers}


def embed(source, output, model, settings=(), **options):
    return patchline.embed(source, output, model=model, settings=QUICK | dict(settings), **{"device": "cpu"} | options)


def stored(output):
    """The rows and the rejects, each by id. No id may be there twice."""
    rows, rejects = pd.read_parquet(output), pd.read_parquet(f"{output}/_rejects")
    assert pd.concat([rows["id"], rejects["id"]]).is_unique
    return rows.set_index("id").sort_index(), rejects.set_index("id").sort_index()


def assert_same(output, expected):
    (rows, rejects), (expected_rows, expected_rejects) = stored(output), stored(expected)
    pd.testing.assert_frame_equal(rejects, expected_rejects)
    pd.testing.assert_frame_equal(rows.drop(columns="embedding"), expected_rows.drop(columns="embedding"))
    np.testing.assert_allclose(np.stack(rows["embedding"]), np.stack(expected_rows["embedding"]), atol=1e-5)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
