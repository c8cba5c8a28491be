"""The probe stage: sizes, routes, and chunks that are small enough to decode."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import patchline
from patchline.configs.job import LoaderConfig
from patchline.loaders.chunk import Route
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.probe import prober
from patchline.loaders.probe.prober import Prober, runs_within
from tests.helpers import encode, jpeg, picture
from tests.loaders.chunks import chunk_of


@pytest.fixture(scope="module")
def probe(vit):
    geometries = [GeometryTable(patchline.load_processor(vit), None)]

    def chunks(files, use_dali=True, gpu_threads=0, **config):
        return list(Prober(LoaderConfig(**config), geometries, use_dali, gpu_threads)(chunk_of(files)))

    return chunks


def routes(chunks):
    return [route for chunk in chunks for route in chunk.headers["route"].tolist()]


@pytest.mark.parametrize("size", [(1, 1), (257, 3), (2, 16383), (16383, 2)])
def test_the_extension_finds_the_sizes_of_png_and_webp(probe, monkeypatch, size):
    image, frames = Image.new("RGB", size), {"save_all": True, "append_images": [Image.new("RGB", size, "red")]}
    files = [encode(image, "PNG"), encode(image, "PNG", **frames), encode(Image.new("RGBA", size), "WEBP")]
    files += [encode(image, "WEBP", **options) for options in ({}, {"lossless": True}, frames)]
    assert {data[12:16] for data in files} == {b"IHDR", b"VP8 ", b"VP8L", b"VP8X"}
    monkeypatch.delattr(prober, "open_image")
    (chunk,) = probe(files)
    assert chunk.headers["size"].tolist() == [[size[1], size[0]]] * len(files)
    assert routes([chunk]) == [Route.PILLOW] * len(files)


def test_routes(probe):
    files = [jpeg(subsampling=0), jpeg(), jpeg(progressive=True), jpeg(size=(63, 200)), encode(picture(), "GIF"), b"?"]
    assert routes(probe(files)) == [
        Route.FULL_CHROMA,
        Route.SUBSAMPLED,
        Route.HYBRID,
        *[Route.PILLOW] * 2,
        Route.REJECTED,
    ]
    assert routes(probe(files, use_dali=False)) == [Route.PILLOW] * 5 + [Route.REJECTED]


@pytest.mark.parametrize(("threads", "share"), [(0, 0), (2, 0), (4, 0.04), (16, 0.35), (64, 0.72)])
def test_the_hybrid_decoder_takes_its_share_of_large_photos_by_the_file_alone(probe, threads, share):
    small = jpeg()
    at = small.index(b"\xff\xc0") + 5
    large = [small[:at] + b"\x08\x00" * 2 + small[at + 4 :] + bytes(n) for n in range(200)]  # 2048 x 2048
    chosen = routes(probe(large, gpu_threads=threads))
    assert chosen.count(Route.HYBRID) / len(large) == pytest.approx(share, abs=0.02)
    assert routes(probe(large[::-3], gpu_threads=threads)) == chosen[::-3]
    assert set(routes(probe([small + bytes(n) for n in range(200)], gpu_threads=threads))) == {Route.SUBSAMPLED}


def test_chunks_are_cut_by_the_pixels_that_decoding_takes(probe):
    chunks = probe([jpeg(size=(200, 100))] * 6 + [b""], max_batch_pixels=50_000)
    assert [sample.id for chunk in chunks for sample in chunk.samples] == list("0123456")
    assert [(chunk.device_pixels, chunk.steps[-1].ends_step) for chunk in chunks] == [
        (40_000, False),
        (40_000, False),
        (40_000, True),
    ]
    assert probe([jpeg(size=(64, 64))])[0].device_pixels == 96 * 96


def test_a_step_without_samples_passes(probe):
    (chunk,) = probe([])
    assert [(part.rows, part.ends_step) for part in chunk.steps] == [(0, True)]


@given(st.lists(st.integers(0, 30), max_size=30), st.integers(1, 60))
def test_runs_cover_the_rows_within_the_limit(costs, limit):
    runs = list(runs_within(np.array(costs, np.int64), limit))
    assert [row for run in runs for row in range(*run)] == list(range(len(costs)))
    assert all(stop - start == 1 or sum(costs[start:stop]) <= limit for start, stop in runs)
    assert all(start < stop for start, stop in runs) or runs == [(0, 0)]
    assert len(runs) == 1 or sum(costs) > limit


def test_runs_are_about_equal():
    lengths = [stop - start for start, stop in runs_within(np.ones(101, np.int64), 100)]
    assert sorted(lengths) == [50, 51]
