import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import patchline
from patchline import PatchlineError
from patchline.loaders.call import staged
from patchline.loaders.chunk import FinishedChunk
from tests.helpers import SAMPLES, encode, jpeg, picture, processor_folder

FILES = [jpeg(seed) for seed in range(30)]


@pytest.fixture(autouse=True, scope="module")
def _without_the_threads_of_plain_calls():
    """Other tests call processors, which keep their decoders and threads for the next call."""
    staged._open_stages.cache_clear()
    gc.collect()
    for thread in our_threads():
        thread.join(10)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("patchline")]


def test_batches_are_packed(tmp_path, route):
    files = [jpeg(0, (200, 100)), b"", encode(picture(1, (70, 140)), "PNG"), jpeg(2)]
    model = processor_folder(tmp_path, "Gemma4", max_soft_tokens=70)
    first, last = patchline.Loader(files, model, batch_size=3, **route)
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


def test_decoding_is_bounded_by_pixels(vit, monkeypatch):
    pipeline = pytest.importorskip("patchline.loaders.decode.dali.pipeline").JpegPipeline
    files, runs, schedule = [jpeg(0, (400, 300))] * 3 + [jpeg(0, (900, 900))] + FILES[:4], [], pipeline.schedule
    (expected,) = patchline.Loader(files, vit, device="cpu")
    monkeypatch.setattr(pipeline, "schedule", lambda self, batch: runs.append(len(batch)) or schedule(self, batch))
    (batch,) = patchline.Loader(files, vit, device="cpu", max_batch_pixels=250_000)
    assert sorted(runs) == sorted([2, 1, 1, 4])  # They run side by side.
    assert torch.equal(batch.pixels, expected.pixels)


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


def fail():
    raise KeyError


def interrupt():
    signal.raise_signal(signal.SIGINT)


def native_thread_names():
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread can end after it is listed.
            yield Path(f"/proc/self/task/{task}/comm").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("leave", [fail, interrupt])
@pytest.mark.usefixtures("ctrl_c")
def test_an_exception_frees_the_decoders_and_their_memory(vit, route, leave):
    def in_use():
        gc.collect()
        chunks = sum(type(held) is FinishedChunk for held in gc.get_objects())
        gpu_bytes = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
        return sum("DALI" in name for name in native_thread_names()), chunks, gpu_bytes

    def train():
        for _ in loader:
            assert route["backend"] == "pillow" or in_use()[0] > before[0]
            leave()

    before, loader = in_use(), patchline.Loader(FILES * 50, vit, batch_size=2, shuffle=True, **route)
    try:
        train()
    except (KeyError, KeyboardInterrupt):
        assert not our_threads()
    assert in_use() == before


def test_a_program_ends_with_a_pass_still_open(vit):
    program = (
        "import patchline, sys; files = [open(sys.argv[1], 'rb').read()] * 900\n"
        "batches = iter(patchline.Loader(files, sys.argv[2], batch_size=2)); next(batches)"
    )
    # An exit handler that was registered after patchline's import, as DALI's is, must find the threads stopped.
    program = (
        "import atexit, threading; from patchline import Loader\n"
        "atexit.register(lambda: print([x for x in threading.enumerate() if x.name.startswith('patchline')]))\n"
    ) + program
    result = subprocess.run([sys.executable, "-c", program, SAMPLES / "cat.jpg", vit], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"[]\n", b"")


def test_stats_say_where_the_time_went(vit):
    def slow_source():
        for file in FILES[:4]:
            time.sleep(0.05)
            yield file

    loader = patchline.Loader([*FILES[:4], b""], vit, batch_size=2, device="cpu", backend="pillow")
    for _ in loader:
        time.sleep(0.05)
    stats = loader.stats()
    assert (stats["batches"], stats["images"], stats["rejects"], stats["repeats"]) == (2, 4, 1, 0)
    assert stats["seconds"]["consumer"] >= 0.1
    assert stats["seconds"][stats["limited_by"]] == max(stats["seconds"].values())
    list(loader := patchline.Loader(slow_source(), vit, device="cpu", backend="pillow"))
    assert loader.stats()["seconds"]["reading"] > 0


def test_a_spent_generator_is_an_error_and_not_an_empty_epoch(vit):
    loader = patchline.Loader(iter(FILES), vit, device="cpu", backend="pillow", drop_last=True, batch_size=4)
    assert len(list(loader)) == 7
    with pytest.raises(PatchlineError, match="only once"):
        list(loader)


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


@pytest.mark.parametrize(
    "option",
    [{"batch_size": 0}, {"backend": "opencv"}, {"device": "tpu"}, {"rank": 1}, {"seed": -1}, {"max_patches": 9}],
)
def test_bad_options(vit, option):
    with pytest.raises(PatchlineError, match=next(iter(option))):
        patchline.Loader(FILES, vit, **option)
