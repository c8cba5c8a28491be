"""The same eight images as each kind of source that has random access. Each maker takes a folder and the files."""

import functools
import io
import shutil

import numpy as np
import pyarrow as pa
from PIL import Image

from benchmarks.data_sets import write_dataset
from tests.helpers import encode, picture, tar_of, write_files, zip_of


@functools.cache
def pngs():
    return [encode(picture(seed, (40, 32)), "PNG") for seed in range(8)]


def _zip(folder, files):
    members = {f"data/{'ab'[n // 4]}/{n}.png": content for n, content in enumerate(files)}
    return write_files(folder, {"x.zip": zip_of(members)}) / "x.zip"


def _tar_of_tars(folder, files):
    inner = {f"{'ab'[k]}.tar": tar_of({f"{n}.png": files[4 * k + n] for n in range(4)}) for k in range(2)}
    return write_files(folder, {"x.tar": tar_of(inner)}) / "x.tar"


def _saved_dataset(folder, files):
    folder.mkdir(exist_ok=True)
    shutil.rmtree(folder / "saved", ignore_errors=True)
    return write_dataset(folder / "saved", [("png", content) for content in files], len(files))


ON_DISK = {
    "zip": _zip,
    "zip pattern": lambda folder, files: f"zip://data/*/*.png::{_zip(folder, files)}",
    "tar of tars": _tar_of_tars,
    "saved dataset": _saved_dataset,
}
IN_MEMORY = {
    "table": lambda folder, files: pa.table({"image": files}),
    "PIL images": lambda folder, files: [Image.open(io.BytesIO(content)).copy() for content in files],
    "array": lambda folder, files: np.stack([Image.open(io.BytesIO(content)) for content in files]),
}
