"""Some rows of a chunk through Pillow, in threads and in worker processes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from patchline import Reject
from patchline.loaders.decode.cpu import decoder
from tests.helpers import encode, picture
from tests.loaders.chunks import chunk_of


@pytest.mark.parametrize("threads", [1, 3], ids=["threads", "processes"])
def test_rows_get_their_pixels_and_true_sizes_or_are_rejected(monkeypatch, threads):
    monkeypatch.setattr(decoder, "_FILES_BEFORE_PROCESSES", 0)
    monkeypatch.setattr(decoder, "_TASK_BYTES", 1000)
    images = [picture(n, (30 + n, 20)) for n in range(6)]
    chunk = chunk_of([encode(image, "PNG")[: 200 if n == 2 else None] for n, image in enumerate(images)])
    chunk.headers["size"] = [(20, 30), (20, 31), (20, 32), (5, 5), (99, 99), (35, 20)]  # The last three are wrong.
    with (
        contextlib.closing(decoder.PillowDecoder(torch.device("cpu"), threads, False)) as pillow,
        ThreadPoolExecutor(2) as side,
    ):
        with pillow.decoding(chunk, np.arange(1, 6), side) as wait:
            decoded = wait()
        with pillow.decoding(chunk, np.array([0, 1]), side) as wait:
            wait()  # This uses the same shared memory again.
    places = {row: part.pixels[start:] for part in decoded for row, start in zip(part.rows, part.starts, strict=True)}
    assert [sample.id for sample in chunk.samples if isinstance(sample, Reject)] == ["2"]
    for row in (1, 3, 4, 5):
        expected = np.asarray(images[row])
        assert chunk.headers["size"][row].tolist() == [20, 30 + row]
        np.testing.assert_array_equal(places[row][: expected.size], expected.ravel())
