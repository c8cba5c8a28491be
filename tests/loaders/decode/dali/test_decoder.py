"""Which of DALI's decoders an image gets, and that this never shows in its pixels."""

import pytest
import torch

import patchline
from patchline import Sample
from patchline.loaders.chunk import Route
from patchline.pipelines.tools.reference import reference_image
from tests.helpers import PHOTOS, encode, errors_to_transformers, jpeg, load_all, picture

pytest.importorskip("nvidia.dali")
FILES = [Sample(str(n), jpeg(n, subsampling=n % 3, progressive=n % 7 == 0)) for n in range(48)]
FILES += [Sample("grey", encode(picture().convert("L"))), Sample("png", encode(picture(), "PNG"))]


@pytest.mark.parametrize("augment", [None, {"crop": True, "flip": True}])
def test_pixels_do_not_depend_on_batch_mates(vit, device, augment, capfd):
    options = {"device": device, "augment": augment}
    together, *_ = load_all(FILES, vit, **options)
    apart, *_ = load_all(FILES[::-1], vit, batch_size=3, **options)
    by_pillow, *_ = load_all(FILES, vit, backend="pillow", augment=augment)
    assert [name for name in together if not torch.equal(together[name], apart[name])] == []
    assert max((together[name].float() - by_pillow[name]).abs().mean() for name in by_pillow) <= 0.5
    assert "WARNING" not in capfd.readouterr().err


def test_a_short_first_batch_changes_no_later_pixels(vit, device):
    good = [Sample(str(n), jpeg(n)) for n in range(32)]
    expected, *_ = load_all(good, vit, batch_size=32, device=device)
    bad = [Sample(f"empty {n}", b"") for n in range(31)]
    stream = iter([Sample("alone", jpeg()), *bad, *good])  # A stream's steps are not joined.
    pixels, *_ = load_all(stream, vit, batch_size=32, device=device)
    assert [name for name in expected if not torch.equal(pixels[name], expected[name])] == []


def test_a_pipeline_starts_only_for_a_route_that_has_files_and_outlives_the_pass(vit, device, monkeypatch):
    from patchline.loaders.decode.dali import decoder

    started, start = [], decoder.start_pipeline
    monkeypatch.setattr(decoder, "start_pipeline", lambda *given: started.append(given[0]) or start(*given))
    load_all([FILES[-1]], vit, device=device)
    assert started == []
    with patchline.Loader([jpeg(n) for n in range(16)], vit, batch_size=16, device=device) as loader:
        assert [sum(map(len, loader)) for _ in range(2)] == [16, 16]
    assert len(started) == 1


@pytest.mark.parametrize("route", [Route.FULL_CHROMA, Route.SUBSAMPLED, Route.HYBRID])
def test_the_hardware_decoder_can_be_turned_off(route, monkeypatch):
    from patchline.loaders.decode.dali.pipeline import _gpu_options

    monkeypatch.setenv("PATCHLINE_NO_HARDWARE_DECODER", "0")
    assert _gpu_options(route)["hw_decoder_load"] == (route != Route.HYBRID)
    monkeypatch.setenv("PATCHLINE_NO_HARDWARE_DECODER", "1")
    assert _gpu_options(route)["hw_decoder_load"] == 0


def test_pixels_without_the_hardware_decoder_are_within_the_bounds(vit, device, monkeypatch, capfd):
    monkeypatch.setenv("PATCHLINE_NO_HARDWARE_DECODER", "1")
    files = {sample.id: sample.image for sample in FILES[:12]} | {photo.name: photo.read_bytes() for photo in PHOTOS}
    source = [Sample(*file) for file in files.items()]
    errors, rejects = errors_to_transformers(
        source, vit, lambda id_: reference_image(files[id_]), backend="dali", device=device
    )
    assert (errors.keys(), rejects) == (files.keys(), {})
    assert max(errors.values()) <= 0.5
    assert sum(errors[photo.name] for photo in PHOTOS) / len(PHOTOS) <= 0.05
    assert "WARNING" not in capfd.readouterr().err


def test_a_decoder_that_refuses_everything_is_reported_and_loses_nothing(vit, monkeypatch):
    monkeypatch.setattr("patchline.loaders.decode.dali.pool.PipelinePool.run", lambda self, files: None)
    with pytest.warns(UserWarning, match="DALI refuses many JPEGs"):
        assert sum(map(len, patchline.Loader(FILES, vit, backend="dali", device="cpu"))) == len(FILES)
