import io

import pytest
import torch
from PIL import Image

import patchline
from benchmarks.seeded import save_embedding_gemma
from patchline import PatchlineError
from patchline.configs.job import LoaderConfig
from patchline.encoders.models.vit import Vit
from patchline.loaders.decode.decoders import Decoders
from patchline.pipelines.extract import budgets
from tests.helpers import SAMPLES, jpeg, processor_folder
from tests.outputs import embed

GIB = 2**30
GPU = torch.device("cuda", 0)
LIBRARY_ERRORS = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "Triton Error [CUDA]: out of memory",
    "Critical error in pipeline:\nCan't allocate 1073741824 bytes on device 0.",
]


@pytest.mark.parametrize(
    ("free_gib", "batch_size", "pixels"),
    [(138, 65, 250_000_000), (37, 65, 250_000_000), (21, 32, 125_000_000), (13, 16, 62_500_000), (0, 1, 2**22)],
)
def test_the_defaults_follow_the_free_memory_and_a_users_values_do_not(
    tmp_path, monkeypatch, free_gib, batch_size, pixels
):
    monkeypatch.setattr(budgets, "free_bytes", lambda device: free_gib * GIB)
    processors = [patchline.load_processor(processor_folder(tmp_path, "Gemma4"))]
    chosen = budgets.with_budgets(LoaderConfig(), processors, GPU)
    assert (chosen.batch_size, chosen.max_batch_pixels) == (batch_size, pixels)
    given = budgets.with_budgets(LoaderConfig(batch_size=99, max_batch_pixels=250_000_000), processors, GPU)
    assert (given.batch_size, given.max_batch_pixels) == (99, 250_000_000)


@pytest.mark.parametrize(("family", "batch_size"), [("ViT", 768), ("Qwen2VL", 16), ("Idefics3", 16)])
def test_the_default_batch_counts_every_view(tmp_path, monkeypatch, family, batch_size):
    monkeypatch.setattr(budgets, "free_bytes", lambda device: 80 * GIB)
    processor = patchline.load_processor(processor_folder(tmp_path, family))
    chosen = budgets.with_budgets(LoaderConfig(), [processor], GPU).batch_size
    assert 0 < chosen * processor.area(512, 512) <= 164_000 * 16**2
    assert chosen == batch_size


def test_halving_ends():
    sizes, loader = [], LoaderConfig(batch_size=3, max_batch_pixels=2**25)
    while loader := budgets.halved(loader):
        sizes.append((loader.batch_size, loader.max_batch_pixels))
    assert sizes == [(1, 2**24), (1, 2**23), (1, 2**22)]
    assert budgets.halved(LoaderConfig(batch_size=2, max_batch_pixels=9)).max_batch_pixels == 9


def failing(monkeypatch, owner, name, message, when):
    """Have a method raise a RuntimeError whenever `when` holds for its first argument."""
    original = getattr(owner, name)

    def method(self, first, *rest, **options):
        if when(first):
            raise RuntimeError(message)
        return original(self, first, *rest, **options)

    monkeypatch.setattr(owner, name, method)


@pytest.mark.parametrize("message", LIBRARY_ERRORS)
def test_a_librarys_failed_allocation_in_the_encoder_splits_the_batch(tmp_path, tiny_vit, monkeypatch, message):
    failing(monkeypatch, Vit, "_encode", message, lambda batch: len(batch) > 1)
    report = embed([jpeg()] * 5, tmp_path, tiny_vit)
    assert (report.embedded, report.shrunk_batches) == (5, True)


def test_a_librarys_failed_allocation_is_tried_again_and_never_makes_a_reject(tmp_path, tiny_vit, monkeypatch):
    fails = iter([True, False, True, True, False])
    failing(monkeypatch, Vit, "_encode", LIBRARY_ERRORS[0], lambda batch: next(fails))
    with pytest.raises(PatchlineError, match=r"even for one image.*CUBLAS"):
        embed([jpeg()] * 2, tmp_path, tiny_vit, {"loader.batch_size": 1})
    report = embed([jpeg()] * 2, tmp_path, tiny_vit)
    assert (report.written, report.embedded, report.rejects) == (1, 2, [])


def test_a_full_decoder_gets_fewer_pixels_at_a_time(tmp_path, tiny_vit, monkeypatch):
    """At a batch size of 1 the eight files share a chunk, so only the budget of pixels can be halved."""
    failing(monkeypatch, Decoders, "_decode", LIBRARY_ERRORS[-1], lambda chunk: chunk.device_pixels > 2**22)
    settings = {"loader.batch_size": 1, "loader.max_batch_pixels": 2**23, "output.rows_per_part": 8}
    report = embed([jpeg(size=(480, 480))] * 8, tmp_path, tiny_vit, settings)
    assert (report.embedded, report.shrunk_batches) == (8, True)


@pytest.mark.parametrize(("owner", "name"), [(Vit, "_encode"), (Decoders, "_decode")])
def test_other_errors_are_not_taken_for_a_full_device(tmp_path, tiny_vit, monkeypatch, owner, name):
    failing(monkeypatch, owner, name, "CUDA error: an illegal memory access was encountered", lambda _: True)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        embed([jpeg()] * 2, tmp_path, tiny_vit)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_default_model_runs_on_phone_photos_with_12_gb_free(tmp_path, dtype):
    model = save_embedding_gemma(tmp_path / "model")
    Image.open(SAMPLES / "cat.jpg").resize((4032, 3024)).save(photo := io.BytesIO(), "JPEG", quality=90)
    torch.cuda.empty_cache()
    taken = torch.empty(max(torch.cuda.mem_get_info()[0] - 12 * 10**9, 0), dtype=torch.uint8, device="cuda")
    try:
        source = [photo.getvalue()] * 300
        report = patchline.embed(source, tmp_path / "out", model=model, device="cuda", settings={"model.dtype": dtype})
    finally:
        del taken
        torch.cuda.empty_cache()
    assert (report.embedded, report.shrunk_batches, report.backend) == (300, False, "dali")
