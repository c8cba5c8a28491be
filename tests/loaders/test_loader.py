import sys
import threading

import pytest
import torch

import patchline
from patchline import PatchlineError
from tests.helpers import encode, jpeg, picture, processor_folder

FILES = [jpeg(seed) for seed in range(30)]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("patchline")]


def test_batches_are_packed_and_full_in_spite_of_rejects(tmp_path, route):
    files = [jpeg(0, (200, 100)), b"", encode(picture(1, (70, 140)), "PNG"), jpeg(2)]
    model = processor_folder(tmp_path, "Gemma4", max_soft_tokens=70)
    first, last = patchline.Loader(files, model, batch_size=2, **route)
    assert (first.ids, last.ids) == (["0", "2"], ["3"])
    assert (first.sizes, first.grids) == ([(200, 100), (70, 140)], [(15, 33), (33, 15)])
    assert (first.pixels.shape, first.pixels.dtype, first.pixels.device.type) == (
        (990, 768),
        torch.uint8,
        route["device"],
    )


def test_a_kept_batch_is_never_overwritten(vit, route):
    with patchline.Loader(FILES, vit, batch_size=2, **route) as loader:
        kept = [(batch.pixels, batch.pixels.clone()) for batch in loader]
        assert all(torch.equal(batch.pixels, copy) for batch, (_, copy) in zip(loader, kept, strict=True))
    assert len({pixels.data_ptr() for pixels, _ in kept}) == 15
    assert all(torch.equal(pixels, copy) for pixels, copy in kept)


@pytest.mark.gpu
def test_a_batch_outlives_its_last_reference_while_the_gpu_is_behind(vit):
    with patchline.Loader(FILES, vit, batch_size=2, device="cuda") as loader:
        expected, late = [batch.pixels.cpu() for batch in loader], []
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in loader:
                torch.cuda._sleep(40_000_000)
                late.append(batch.pixels.clone())
    torch.cuda.synchronize()
    assert torch.equal(torch.cat(late).cpu(), torch.cat(expected))


def test_batches_are_bounded_by_pixels(vit):
    pytest.importorskip("nvidia.dali")
    files = [jpeg(0, (400, 300))] * 3 + [jpeg(0, (900, 900))] + FILES[:4]
    assert [len(batch) for batch in patchline.Loader(files, vit, device="cpu", max_batch_pixels=250_000)] == [
        2,
        1,
        1,
        4,
    ]


def test_it_works_ahead_of_the_consumer(vit):
    reached_the_end = threading.Event()

    def source():
        yield from FILES
        reached_the_end.set()

    batches = iter(patchline.Loader(source(), vit, batch_size=8, device="cpu"))
    assert len(next(batches)) == 8
    assert reached_the_end.wait(30)
    batches.close()


def test_leaving_early_stops_the_threads(vit, route):
    loader = patchline.Loader(FILES * 50, vit, batch_size=2, **route)
    for _ in loader:
        assert our_threads()
        break
    assert not our_threads()
    batches = iter(loader)
    next(batches)
    loader.close()
    loader.close()
    assert not our_threads()
    with pytest.raises(PatchlineError, match="closed in the middle"):
        next(batches)


def test_an_error_in_the_source_reaches_the_caller(vit):
    def source():
        yield FILES[0]
        raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        list(patchline.Loader(source(), vit, device="cpu"))
    assert not our_threads()


def test_without_dali(vit, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert patchline.Loader(FILES, vit, device="cpu").backend == "pillow"
    with pytest.raises(PatchlineError, match="DALI cannot be imported"):
        patchline.Loader(FILES, vit, device="cpu", backend="dali")


@pytest.mark.parametrize("option", [{"batch_size": 0}, {"batch_size": None}, {"backend": "opencv"}, {"device": "tpu"}])
def test_bad_options(vit, option):
    with pytest.raises(PatchlineError, match=next(iter(option))):
        patchline.Loader(FILES, vit, **option)
