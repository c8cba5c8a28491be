import functools
import io
import json
import random
import tarfile
import warnings
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import patchline
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import pixel_error, reference_processor

SAMPLES = Path(__file__).parent.parent / "samples"
PHOTOS = sorted(SAMPLES.glob("*.jpg"))
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}


@functools.cache
def _photo(index):
    return Image.open(PHOTOS[index]).convert("RGB")


def picture(seed=0, size=(120, 90)):
    """A part of a sample photo: different for each seed, and symmetric in no way."""
    generator, photo = random.Random(seed), _photo(seed % len(PHOTOS))
    left, top = generator.randrange(photo.width // 3), generator.randrange(photo.height // 3)
    return photo.resize(size, box=(left, top, left + photo.width // 2, top + photo.height // 2))


def encode(image, file_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def jpeg(seed=0, size=(120, 90), **options):
    return encode(picture(seed, size), **options)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            data, info = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def parquet_of(images):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"image": list(images)}), buffer, row_group_size=2)
    return buffer.getvalue()


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    """`files` is a dict, or pairs in which a name may repeat."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive, warnings.catch_warnings(action="ignore"):
        for name, content in files.items() if isinstance(files, dict) else files:
            archive.writestr(name, content)
    return buffer.getvalue()


def assert_same_pixels(actual, expected):
    """Compare two dicts from `load_all` in their order, whatever their ids."""
    assert len(actual) == len(expected) > 0
    assert all(map(torch.equal, actual.values(), expected.values()))


def processor_folder(folder, family=None, **settings):
    named = {"image_processor_type": f"{family}ImageProcessor"} if family else {}
    return write_files(folder, {"preprocessor_config.json": json.dumps(named | settings)})


def load_all(source, processor, **options):
    """Each id's pixels on the host, each id's metadata, and the finished loader."""
    pixels, metadata = {}, {}
    with patchline.Loader(source, processor, **{"device": "cpu", **options}) as loader:
        for batch in loader:
            parts = batch.pixels.cpu().split([rows * columns for rows, columns in batch.grids])
            pixels.update(zip(batch.ids, parts, strict=True))
            metadata.update(zip(batch.ids, batch.metadata, strict=True))
    return pixels, metadata, loader


def reasons(loader):
    return {reject.id: reject.reason for reject in loader.rejects}


def errors_to_transformers(source, model, picture_of, overrides=None, batch_size=1, **route):
    """The mean pixel error of each batch, by its first id, and the rejects. `picture_of` gives an id's reference."""
    theirs = reference_processor(ModelFiles(model), overrides or {})
    processor = patchline.load_processor(model, **overrides or {})

    def expected(ids):
        # Some tiled classes take a flat list for the images of one sample.
        return theirs([[picture_of(id_)] if processor.patches else picture_of(id_) for id_ in ids], return_tensors="pt")

    with patchline.Loader(source, processor, batch_size=batch_size, **route) as loader:
        errors = {batch.ids[0]: pixel_error(batch, expected(batch.ids))[0] for batch in loader}
    return errors, reasons(loader)


def bad_files():
    """One file of each kind, by name, with the word that its reason starts with."""
    whole, png, noise = jpeg(1, (320, 240)), encode(picture(2), "PNG"), random.Random(0).randbytes(1500)
    progressive, tables = jpeg(1, (320, 240), progressive=True), whole.index(b"\xff\xc4") + 5
    frame = whole.index(b"\xff\xc0") + 5
    return {
        "empty.jpg": (b"", "empty"),
        "page.jpg": (b"<!DOCTYPE html><title>404</title>", "not an image"),
        "noise.png": (noise, "not an image"),
        "half.jpg": (whole[: len(whole) // 2], "truncated"),
        "half-then-zeros.jpg": (whole[: len(whole) // 2].ljust(len(whole), b"\0"), "truncated"),
        "half-progressive.jpg": (progressive[: len(progressive) // 2], "truncated"),
        "header-only.jpg": (whole[:100], "truncated"),
        "overwritten.jpg": (whole[:2000] + noise + whole[3500:], "damaged"),
        "bad-table.jpg": (whole[:tables] + b"\x09" * 3 + whole[tables + 3 :], "damaged"),
        "huge.jpg": (whole[:frame] + b"\xfd\xe8" * 2 + whole[frame + 4 :], "too large"),
        "half.png": (png[: len(png) // 2], "truncated"),
        "flipped.png": (png[:-40] + bytes([png[-40] ^ 1]) + png[-39:], "damaged"),
        "half.webp": (encode(picture(3), "WEBP")[:300], "damaged"),
    }


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_rounded(actual, expected, slack=0.0):
    """`actual` is the float64 `expected` within its dtype's rounding, after float32 arithmetic."""
    info = torch.finfo(actual.dtype)
    # The interpreter truncates to bfloat16, where a GPU rounds to nearest.
    ulps = 1.0 if actual.dtype == torch.bfloat16 and not actual.is_cuda else 0.5
    subnormal = info.smallest_normal * info.eps
    torch.testing.assert_close(actual.double(), expected, rtol=ulps * info.eps + 1e-6, atol=subnormal + slack)


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def rms_norm64(x, weight, eps=1e-6):
    x = x.double()
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return x if weight is None else x * weight.double()
