"""Every kind of source through fsspec, against an S3 mock on the loopback address."""

import io
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from patchline import PatchlineError
from patchline.io import retries
from tests.helpers import jpeg, load_all, reasons, tar_of

IMAGES = {f"{index}.jpg": jpeg(index) for index in range(8)}


@pytest.fixture(scope="module")
def s3(s3_mock):
    table = io.BytesIO()
    pq.write_table(pa.table({"image": list(IMAGES.values())}), table)
    objects = {f"photos/{name}": data for name, data in IMAGES.items()} | {
        "photos/notes.txt": b"not an image",
        "photos/.cache/0.jpg": jpeg(),
        "list.csv": "".join(["path\n", *(f"photos/{name}\n" for name in IMAGES)]).encode(),
        "shard-0.tar": tar_of(dict(list(IMAGES.items())[:3])),
        "shard-1.tar": tar_of(dict(list(IMAGES.items())[3:])),
        "table.parquet": table.getvalue(),
        "empty.jpg": b"",
    }
    s3_mock.mkdir("bucket")
    s3_mock.pipe({f"bucket/{name}": data for name, data in objects.items()})
    return s3_mock


@pytest.mark.parametrize("flaky", [False, True])
@pytest.mark.parametrize(
    ("source", "first_id"),
    [
        ("photos", "0.jpg"),
        ("pho*/*.jpg", "photos/0.jpg"),
        ("list.csv", "photos/0.jpg"),
        ("shard-{0..1}.tar", "shard-0.tar/0.jpg"),
        ("table.parquet", "table.parquet/0"),
    ],
)
def test_sources(s3, vit, monkeypatch, source, first_id, flaky):
    attempts, read = Counter(), s3.cat_file

    def fail_twice(path, **options):
        attempts[path] += 1
        if flaky and attempts[path] <= 2:
            raise ConnectionResetError("dropped")
        return read(path, **options)

    monkeypatch.setattr(s3, "cat_file", fail_twice)
    monkeypatch.setattr(retries, "_RETRY_PAUSES", (0, 0))
    pixels, _, loader = load_all(f"s3://bucket/{source}", vit)
    assert min(attempts.values()) > 2 * flaky
    assert (next(iter(pixels)), loader.rejects) == (first_id, [])
    assert torch.equal(torch.cat(list(pixels.values())), torch.cat(list(load_all(IMAGES.values(), vit)[0].values())))


def test_reads_are_concurrent(s3, vit, monkeypatch):
    all_waiting, read = threading.Barrier(len(IMAGES), timeout=20), s3.cat_file

    def meet_then_read(path):
        all_waiting.wait()
        return read(path)

    monkeypatch.setattr(s3, "cat_file", meet_then_read)
    assert len(load_all("s3://bucket/photos/*.jpg", vit)[0]) == len(IMAGES)


def test_what_stays_unreadable_is_a_reject(s3, vit):
    urls = [f"s3://bucket/{name}" for name in ("photos/0.jpg", "absent.jpg", "empty.jpg")]
    assert [reason.partition(":")[0] for reason in reasons(load_all(urls, vit)[2]).values()] == ["not found", "empty"]
    with pytest.raises(PatchlineError, match="s3://bucket/nothing does not exist"):
        load_all("s3://bucket/nothing", vit)
