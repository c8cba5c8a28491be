"""Processors without a native plan, in the loader and in jobs."""

import json

import pyarrow.parquet as pq
import pytest
import torch
import transformers

import patchline
from patchline import PatchlineError, Sample
from patchline.loaders.decode import transformers_runner
from patchline.pipelines.tools.reference import pixel_error
from tests.helpers import SAMPLES, encode, jpeg, picture, processor_folder, reasons, write_files

REMOTE_CODE = """
import numpy as np
from transformers import BaseImageProcessor, BatchFeature

class PickyImageProcessor(BaseImageProcessor):
    def __init__(self, side=32, **options):
        super().__init__(**options)
        self.side = side

    def preprocess(self, images, return_tensors=None):
        images = images if isinstance(images, list) else [images]
        if any(image.width == 13 for image in images):
            raise ValueError("13 is unlucky")
        if any(image.width == 17 for image in images):
            raise MemoryError
        size = self.side and (self.side, self.side)
        arrays = [np.array(image.resize(size or image.size), np.float32).transpose(2, 0, 1) / 255 for image in images]
        return BatchFeature({"pixel_values": np.stack(arrays)}, return_tensors)
"""
REMOTE_FILES = {
    "picky.py": REMOTE_CODE,
    "preprocessor_config.json": json.dumps(
        {"auto_map": {"AutoImageProcessor": "picky.PickyImageProcessor"}, "side": 32}
    ),
}
OPTIONS = {"device": "cpu", "backend": "pillow"}


@pytest.fixture(scope="module")
def picky(tmp_path_factory):
    """A tiny ViT whose processor is remote code, which refuses images that are 13 pixels wide."""
    from tests.seeded_models import SMALL, seeded

    folder = tmp_path_factory.mktemp("picky")
    seeded("ViTModel", **SMALL, image_size=32).save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield write_files(folder, REMOTE_FILES)


def samples(*widths):
    return [Sample(f"{at}", encode(picture(at, (width, 40)), "PNG"), {"label": at}) for at, width in enumerate(widths)]


@pytest.mark.parametrize("in_processes", [False, True])
def test_batches_are_those_of_transformers(tmp_path, monkeypatch, device, in_processes):
    theirs = transformers.FuyuImageProcessor(size={"height": 90, "width": 120})
    theirs.save_pretrained(tmp_path)
    images = [picture(seed, (50 + 30 * seed, 70)) for seed in range(5)]
    if in_processes:
        monkeypatch.setattr(transformers_runner, "_SECONDS_BEFORE_PROCESSES", 0)
        monkeypatch.setattr(transformers_runner, "_FEWEST_PROCESSES", 1)
        monkeypatch.setattr(transformers_runner.fallback, "samples_of", None)
    monkeypatch.setattr(transformers_runner.fallback, "process_now", None)  # The consumer has nothing left to do.
    with patchline.Loader(images, tmp_path, batch_size=2, threads=1, device=device) as loader:
        assert not loader.processor.is_native
        for first, batch in zip((0, 2, 4), loader, strict=True):
            expected = theirs([[image] for image in images[first : first + 2]], return_tensors="pt")
            torch.testing.assert_close(batch.to_hf(), dict(expected), atol=0, rtol=0, check_device=False)
            assert pixel_error(batch, expected) == (0, 0)


def test_a_class_that_returns_bare_pixels():
    theirs = transformers.IdeficsImageProcessor(image_size=16)
    with patchline.Loader([picture()], theirs, **OPTIONS) as loader:
        [batch] = loader
    assert torch.equal(batch.to_hf()["pixel_values"], theirs(picture(), return_tensors="pt"))


def test_remote_code_needs_trust(picky):
    with pytest.raises(PatchlineError, match=r"is remote code.*trust_remote_code=True"):
        patchline.load_processor(picky)
    with pytest.raises(PatchlineError, match="did you mean side"):
        patchline.load_processor(picky, trust_remote_code=True, sides=8)
    processor = patchline.load_processor(picky, trust_remote_code=True, side=8)
    assert processor(jpeg(), return_tensors="pt", dtype=torch.float16).pixel_values.shape == (1, 3, 8, 8)
    with pytest.raises(PatchlineError, match=r"images\[1\]: refused by the processor: 13 is unlucky"):
        processor([jpeg(), picture(0, (13, 20))])


def test_a_refused_image_is_a_reject_like_any_other(picky):
    processor = patchline.load_processor(picky, trust_remote_code=True)
    source = samples(40, 13, 41, 13, 13, 13, 42)
    broken = [Sample(x.id, b"", x.metadata) if x.id in "1345" else x for x in source]
    for options in ({}, {"shuffle": True, "drop_last": True, "augment": {"crop": True, "flip": True}}):
        with (
            patchline.Loader(source, processor, batch_size=3, labels="label", **OPTIONS, **options) as loader,
            patchline.Loader(broken, processor, batch_size=3, labels="label", **OPTIONS, **options) as other,
        ):
            for batch, expected in zip(loader, other, strict=True):
                assert (batch.ids, batch.repeats) == (expected.ids, expected.repeats)
                assert batch.labels.tolist() == list(map(int, batch.ids))
                assert torch.equal(batch.to_hf()["pixel_values"], expected.to_hf()["pixel_values"])
                assert loader.state_dict()["consumed"] == other.state_dict()["consumed"]
        assert reasons(loader) == dict.fromkeys(reasons(other), "refused by the processor: 13 is unlucky") != {}


def test_what_is_no_fault_of_an_image_is_no_reject(picky):
    def first(source, **overrides):
        processor = patchline.load_processor(picky, trust_remote_code=True, **overrides)
        with patchline.Loader(source, processor, **OPTIONS) as loader:
            return next(iter(loader)).to_hf()

    with pytest.raises(MemoryError):
        first(samples(40, 17))
    with pytest.raises(PatchlineError, match=r"fails on any sample of 1 image.*check its settings"):
        first(samples(40, 41), side="large")
    with pytest.raises(PatchlineError, match=r"cannot put these images in one batch.*batch_size=1"):
        first(samples(40, 41), side=0)


@pytest.mark.parametrize(
    "options", [{"max_patches": 100}, {"boxes": "label"}, {"augment": {"views": [{"count": 2, "size": 16}]}}]
)
def test_options_that_need_a_native_plan(tmp_path, options):
    with pytest.raises(PatchlineError, match="transformers"):
        patchline.Loader(samples(40), processor_folder(tmp_path, "Fuyu"), **OPTIONS, **options)


def test_embed_info_and_verify(picky, run, tmp_path):
    trusted = "--model", picky, "--set", "model.trust_remote_code=true", "--device", "cpu"
    write_files(tmp_path / "images", {f"{x.id}.png": x.image for x in samples(40, 13, 41)})
    assert run("embed", "images", "-o", "out", *trusted, "--batch-size", "3")[0] == 0
    manifest = json.loads((tmp_path / "out/_manifest.json").read_text())
    assert manifest["plan"]["processor"] == "PickyImageProcessor"
    assert (manifest["plan"]["native"], manifest["plan"]["settings"]["side"]) == (False, 32)
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == ["0.png", "2.png"]
    assert "13 is unlucky" in str(pq.read_table(tmp_path / "out/_rejects")["reason"])
    code, _, errors = run("embed", "images", "-o", "out", *trusted, "--set", "processor.side=64")
    assert code != 0
    assert "processor settings" in errors
    assert "transformers does the rest" in run("info", picky, *trusted[2:4])[1]
    assert run("info", "out")[0] == 0
    assert run("verify", SAMPLES, *trusted)[0] == 0
