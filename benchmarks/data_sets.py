"""Data sets as people keep them, made from a folder of JPEG photos."""

import functools
import io
import itertools
import json
import math
import os
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image

from benchmarks.common import photo_paths

EncodedImage = tuple[str, bytes]  # a file's extension and its content
Encode = Callable[[Path], EncodedImage]

SHARD_SAMPLES = 1000
_DISTINCT_BYTES = 400e6  # More than a processor's caches hold. Past this, files are hard links to earlier ones.
_QUALITY = 90
_PHONE_SIZE, _PHONE_NOISE, _PHONE_PHOTOS = (4032, 3024), 4.0, 48


def _saved(image: Image.Image, extension: str, **options: Any) -> EncodedImage:
    content = io.BytesIO()
    image.convert("RGB").save(content, Image.registered_extensions()[f".{extension}"], **options)
    return extension, content.getvalue()


def as_it_is(photo: Path) -> EncodedImage:
    return "jpg", photo.read_bytes()


def progressive(photo: Path) -> EncodedImage:
    return _saved(Image.open(photo), "jpg", quality=_QUALITY, progressive=True)


def png(photo: Path) -> EncodedImage:
    return _saved(Image.open(photo), "png", icc_profile=None)


def webp(photo: Path) -> EncodedImage:
    return _saved(Image.open(photo), "webp", quality=_QUALITY)


def small(photo: Path) -> EncodedImage:
    return _saved(Image.open(photo).resize((256, 256)), "jpg", quality=_QUALITY)


def phone(photo: Path) -> EncodedImage:
    """12 MP with an EXIF turn. A sensor's noise is added, without which the file would be far too small."""
    enlarged = np.asarray(Image.open(photo).convert("RGB").resize(_PHONE_SIZE))
    noise = _PHONE_NOISE * np.random.default_rng(0).standard_normal((*enlarged.shape[:2], 1), np.float32)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return _saved(Image.fromarray((enlarged + noise).clip(0, 255).astype(np.uint8)), "jpg", quality=92, exif=exif)


@functools.cache
def encoded(photos: Path, encode: Encode) -> list[EncodedImage]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(encode, photo_paths(photos)[: _PHONE_PHOTOS if encode is phone else SHARD_SAMPLES]))


def web_mix(photos: Path) -> list[EncodedImage]:
    """70% of the photos as they are, 15% progressive, 8% PNG and 7% WebP, in a random order."""
    kinds = [as_it_is] * 700 + [progressive] * 150 + [png] * 80 + [webp] * 70
    generator = np.random.default_rng(0)
    choices = (encoded(photos, kinds[index]) for index in generator.permutation(len(kinds)))
    return [images[generator.integers(len(images))] for images in choices]


def write_folder(folder: Path, images: Sequence[EncodedImage], count: int) -> Path:
    folder.mkdir()
    distinct = len(images) * math.ceil(_DISTINCT_BYTES / sum(len(content) for _, content in images))
    for index, (extension, content) in zip(range(count), itertools.cycle(images)):
        path = f"{folder}/{index:07d}.{extension}"
        if index < distinct:
            Path(path).write_bytes(content)
        else:
            os.link(f"{folder}/{index % distinct:07d}.{extension}", path)
    return folder


def write_tar_shards(folder: Path, images: Sequence[EncodedImage], count: int) -> Path:
    """WebDataset's layout from Python's `tarfile`, with a caption and a JSON file beside each image."""

    def write(path: Path, samples: list[EncodedImage]) -> None:
        with tarfile.open(path, "w") as archive:
            for index, (extension, content) in enumerate(samples):
                facts = json.dumps({"key": f"{index:09d}", "url": f"https://example.org/{index}", "status": "success"})
                members = {extension: content, "txt": b"a photo of something, as found", "json": facts.encode()}
                for ending, data in members.items():
                    member = tarfile.TarInfo(f"{index:09d}.{ending}")
                    member.size = len(data)
                    member.mtime = 1.5e9 + 0.25  # The fraction gives each member a PAX header, as `time.time()` does.
                    archive.addfile(member, io.BytesIO(data))

    return _write_shards(folder, "tar", write, images, count)


def write_parquet_shards(folder: Path, images: Sequence[EncodedImage], count: int) -> Path:
    """Hugging Face's `{bytes, path}` struct, in row groups of 100."""

    def write(path: Path, samples: list[EncodedImage]) -> None:
        # Real images all differ. Bytes after a JPEG's end keep Parquet's dictionary from storing the copies once.
        rows = [{"bytes": content + b"%d" % n, "path": f"{n}.{kind}"} for n, (kind, content) in enumerate(samples)]
        pq.write_table(pa.table({"image": rows, "label": range(len(rows))}), path, row_group_size=100)

    return _write_shards(folder, "parquet", write, images, count)


def write_zip(folder: Path, images: Sequence[EncodedImage], count: int, method: int = zipfile.ZIP_DEFLATED) -> Path:
    """Zip files of images alone. `zip -r` and the file managers deflate JPEGs too, although that saves little."""

    def write(path: Path, samples: list[EncodedImage]) -> None:
        with zipfile.ZipFile(path, "w", method) as archive:
            for index, (extension, content) in enumerate(samples):
                archive.writestr(f"photos/{index:07d}.{extension}", content)

    return _write_shards(folder, "zip", write, images, count)


write_stored_zip = functools.partial(write_zip, method=zipfile.ZIP_STORED)


def write_dataset(folder: Path, images: Sequence[EncodedImage], count: int) -> Path:
    """What `save_to_disk` of `datasets` writes for an image column and a label, in record batches of 100."""
    features = {"image": {"_type": "Image"}, "label": {"dtype": "int64", "_type": "Value"}}

    def write(path: Path, samples: list[EncodedImage]) -> None:
        rows = [{"bytes": content, "path": f"{n}.{kind}"} for n, (kind, content) in enumerate(samples)]
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pa.table({"image": rows, "label": range(len(rows))}, metadata=about)
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, max_chunksize=100)

    files = [{"filename": path.name} for path in sorted(_write_shards(folder, "arrow", write, images, count).iterdir())]
    formats = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None, "_output_all_columns": False}
    state = {"_data_files": files, "_fingerprint": "benchmark", "_split": None} | formats
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text(json.dumps({"features": features}))
    return folder


def _write_shards(
    folder: Path,
    extension: str,
    write: Callable[[Path, list[EncodedImage]], None],
    images: Sequence[EncodedImage],
    count: int,
) -> Path:
    folder.mkdir()
    samples = list(itertools.islice(itertools.cycle(images), min(count, SHARD_SAMPLES)))
    paths = [folder / f"{index:05d}.{extension}" for index in range(math.ceil(count / SHARD_SAMPLES))]
    write(paths[0], samples)
    distinct = math.ceil(_DISTINCT_BYTES / paths[0].stat().st_size)
    for index, path in enumerate(paths[1:], 1):
        if index < distinct:
            path.write_bytes(paths[0].read_bytes())
        else:
            os.link(paths[index % distinct], path)
    return folder
