"""Samples of several images, or of none, stay whole through every stage."""

import pytest
import torch

import patchline
from patchline import PatchlineError, Sample
from patchline.batch_ops import split_batch
from tests.helpers import jpeg, picture, processor_folder, reasons, write_files

COUNTS = [2, 0, 1, 5, 0, 0, 3, 1, 4]


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    folder = processor_folder(tmp_path_factory.mktemp("qwen"), "Qwen2VL", patch_size=8, merge_size=1, min_pixels=64)
    return patchline.load_processor(folder)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    files = {f"{n}-{k}.jpg": jpeg(7 * n + k, (64 + 8 * k, 72)) for n, count in enumerate(COUNTS) for k in range(count)}
    folder = write_files(tmp_path_factory.mktemp("images"), files)
    return [Sample(f"s{n}", sorted(folder.glob(f"{n}-*")), {"n": n}) for n in range(len(COUNTS))]


def contents(source, processor, **options):
    """Each sample's pixels and sizes, and the loader."""
    with patchline.Loader(source, processor, **{"device": "cpu", **options}) as loader:
        singles = [single for batch in loader for single in split_batch(batch, 1)]
    return {x.ids[0]: (x.pixels.cpu().numpy().tobytes(), x.sizes, x.metadata) for x in singles}, loader


@pytest.mark.parametrize(
    "options", [{"batch_size": 1}, {"batch_size": 4}, {"max_batch_pixels": 1}, {"max_patches": 450}]
)
def test_a_sample_has_the_pixels_of_its_images(samples, processor, route, options):
    alone, _ = contents([path for sample in samples for path in sample.image], processor, **route)
    found, _ = contents(samples, processor, **route, **options)
    assert list(found) == [sample.id for sample in samples]
    for sample in samples:
        images = [alone[str(path)] for path in sample.image]
        assert found[sample.id] == (b"".join(x[0] for x in images), [x[1][0] for x in images], [sample.metadata])


def test_a_batch_counts_samples(samples, processor):
    first, _, last = patchline.Loader(samples, processor, batch_size=4, labels="n", device="cpu")
    assert (first.ids, first.labels.tolist()) == (["s0", "s1", "s2", "s3"], [0, 1, 2, 3])
    assert (first.image_counts, len(first.sizes), last.image_counts) == (COUNTS[:4], 8, [4])


def test_a_block_that_fills_up_cuts_no_sample(samples, processor, monkeypatch):
    expected, _ = contents(samples, processor)
    monkeypatch.setattr("patchline.loaders.read._LARGEST_BLOCK", 5000)
    assert contents(samples, processor)[0] == expected


def test_more_images_than_a_chunk_holds(vit, route):
    jitter = {"augment": {"brightness": 0.5}} if route["backend"] == "dali" else {}
    [batch] = patchline.Loader([Sample("many", [jpeg(0)] * 20)], vit, batch_size=1, **route, **jitter)
    assert len(batch.pixels.unique(dim=0)) == (20 if jitter else 1)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("/no/such.jpg", "not found"),
        (b"text", "not an image"),
        (jpeg(1, (900, 2)), "refused"),
        (torch.ones(9, 9), "unsup"),
    ],
)
def test_one_bad_image_rejects_its_sample_once(processor, route, bad, cause):
    source = [Sample("a", [jpeg(0), bad, jpeg(2)]), Sample("b", [jpeg(3), picture(4)])]
    found, loader = contents(source, processor, **route)
    [reject] = loader.rejects
    assert (list(found), reject.id) == (["b"], "a")
    assert reject.reason.startswith(cause)
    assert reject.reason.endswith("(image 2 of 3)")


def test_the_budget_counts_all_images_of_a_sample(samples, processor):
    with patchline.Loader(samples, processor, max_patches=300, device="cpu") as loader:
        assert max(len(batch.pixels) for batch in loader) <= 300
    assert list(reasons(loader)) == ["s3", "s8"]
    assert "450 patches" in reasons(loader)["s3"]


def test_a_stand_in_is_a_whole_sample(processor):
    source = [Sample("good", [jpeg(0), jpeg(1)]), Sample("bad", [b"", jpeg(2)]), Sample("worse", b"")]
    [batch] = patchline.Loader(source, processor, batch_size=3, drop_last=True, device="cpu")
    assert (batch.ids, batch.image_counts, batch.repeats) == (["good"] * 3, [2] * 3, 2)


def test_the_first_image_is_augmented_as_it_would_be_alone(vit):
    options = {"augment": {"crop": True}, "device": "cpu"}
    [alone] = patchline.Loader([Sample("x", jpeg(0))], vit, **options)
    [pair] = patchline.Loader([Sample("x", [jpeg(0)] * 2)], vit, **options)
    assert [torch.equal(image, alone.pixels[0]) for image in pair.pixels] == [True, False]


def test_a_batch_without_images_has_no_tensors(vit):
    [batch] = patchline.Loader([Sample("words", [])], vit, device="cpu")
    assert (batch.pixels.shape, batch.to_hf()) == ((0, 3, 96, 96), {})


def test_an_encoder_averages_a_samples_images(tiny_vit):
    encoder = patchline.load_encoder(tiny_vit, device="cpu", normalize=False)

    def features(source):
        return encoder(next(iter(patchline.Loader(source, encoder.processor, device="cpu"))))

    alone = features([jpeg(0), jpeg(1), jpeg(2)])
    together = features([Sample("a", [jpeg(0), jpeg(1)]), Sample("b", jpeg(2))])
    torch.testing.assert_close(together, torch.stack([alone[:2].mean(0), alone[2]]))
    with pytest.raises(PatchlineError, match="words has no image"):
        features([Sample("a", jpeg(0)), Sample("words", [])])
