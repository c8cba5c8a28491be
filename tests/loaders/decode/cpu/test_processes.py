"""Worker processes only ever save time."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import loky
import pytest
import torch
from PIL import Image

import patchline
from patchline import Sample
from patchline.loaders.decode.cpu import decoder, processes
from tests.helpers import SAMPLES, bad_files, encode, jpeg, load_all, picture, processor_folder, reasons, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are worker processes only on Linux")
PNG = encode(picture(), "PNG")
IN_WORKERS = {"backend": "pillow", "device": "cpu", "threads": 3}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until_ended(pids):
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def workers(monkeypatch):
    """Every worker process that starts during the test."""
    made, start = [], loky.backend.process.LokyProcess.start
    monkeypatch.setattr(loky.backend.process.LokyProcess, "start", lambda self: made.append(self) or start(self))
    return made


@pytest.fixture
def at_once(monkeypatch):
    """Workers get even the first file."""
    monkeypatch.setattr(decoder, "_FILES_BEFORE_PROCESSES", 0)


@pytest.mark.parametrize(
    ("settings", "augment"),
    [
        *(({"resample": resample}, None) for resample in (0, 1, 3)),
        ({}, {"crop": True, "flip": True}),
        ({"image_processor_type": "DINOv3ViTImageProcessor"}, None),
    ],
)
def test_pixels_and_rejects_are_the_same_with_workers(tmp_path, monkeypatch, at_once, settings, augment):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {name: encode(picture(), name) for name in ("PNG", "WEBP", "GIF", "TIFF", "BMP")}
    files |= {"cmyk": encode(picture().convert("CMYK")), "turned": jpeg(exif=turned), "huge": jpeg(size=(300, 300))}
    samples = [Sample(*file) for file in (files | {name: data for name, (data, _) in bad_files().items()}).items()]
    model = processor_folder(tmp_path, **{"image_processor_type": "ViTImageProcessor"} | settings)
    options = {"augment": augment, "max_image_pixels": 50_000}
    expected, _, alone = load_all(samples, model, backend="pillow", threads=1, **options)

    monkeypatch.delattr(decoder, "decode_file")  # Only the threads use it under this name.
    pixels, _, helped = load_all(samples, model, **IN_WORKERS, **options)
    assert len(pixels) == len(files) - 1
    assert all(torch.equal(pixels[name], expected[name]) for name in expected)
    assert reasons(helped) == reasons(alone)


def test_they_start_only_for_many_files_and_threads_and_end_with_the_loader(vit, workers):
    load_all([PNG] * 20, vit, backend="pillow", threads=4)
    load_all([PNG] * 100, vit, backend="pillow", threads=2)
    assert not workers
    with patchline.Loader([PNG] * 100, vit, device="cpu", backend="pillow", threads=4) as loader:
        assert sum(map(len, loader)) == 100
        assert 1 <= sum(is_running(worker.pid) for worker in workers) <= 4
    assert not any(is_running(worker.pid) for worker in workers)


def test_a_worker_is_light_and_its_death_loses_nothing(vit, workers, at_once):
    with patchline.Loader([encode(picture(n), "PNG") for n in range(3)], vit, **IN_WORKERS) as loader:
        (before,) = loader
        assert workers
        assert not any("libtorch" in Path(f"/proc/{worker.pid}/maps").read_text() for worker in workers)
        workers[0].terminate()
        wait_until_ended([worker.pid for worker in workers])
        for _ in range(2):
            (after,) = loader
            assert torch.equal(after.pixels, before.pixels)
        assert any(is_running(worker.pid) for worker in workers)
    assert not any(is_running(worker.pid) for worker in workers)


CRASHING_PLUGIN = """
import os, signal
from PIL import Image, QoiImagePlugin

class Crashing(QoiImagePlugin.QoiImageFile):
    def load(self):
        os.kill(os.getpid(), signal.{name})

Image.register_open("QOI", Crashing)
"""


@pytest.fixture
def crash_on_qoi(tmp_path, monkeypatch):
    """Call it with a signal's name. Workers then get that signal from a Pillow plugin when they decode a QOI file."""

    def register(name):
        Image.init()
        monkeypatch.setitem(Image.OPEN, "QOI", Image.OPEN["QOI"])
        monkeypatch.syspath_prepend(write_files(tmp_path, {f"plugin_{name}.py": CRASHING_PLUGIN.format(name=name)}))
        __import__(f"plugin_{name}")

    return register


def test_a_file_that_crashes_its_worker_costs_only_itself(vit, at_once, crash_on_qoi):
    files = [encode(picture(n), "QOI" if n == 2 else "PNG") for n in range(5)]
    expected, *_ = load_all(files, vit, backend="pillow", threads=1)
    crash_on_qoi("SIGTERM")
    pixels, _, loader = load_all(files, vit, **IN_WORKERS)
    assert reasons(loader) == {"2": "damaged: it crashes the decoder"}
    assert list(pixels) == ["0", "1", "3", "4"]
    assert all(torch.equal(pixels[name], expected[name]) for name in pixels)


def test_a_worker_that_the_system_keeps_killing_is_no_fault_of_the_file(vit, at_once, crash_on_qoi):
    crash_on_qoi("SIGKILL")
    with pytest.raises(MemoryError, match="the system killed a worker"):
        load_all([encode(picture(), "QOI")], vit, **IN_WORKERS)


def test_a_block_is_used_again_unless_an_error_passed_through_it():
    pool = processes.WorkerProcesses(1)
    with pool.block(3000) as first:
        first.write([b"ab"] * 1499, 2)
        assert bytes(first.memory[:3000]) == b"\0\0" + b"ab" * 1499
    with pytest.raises(KeyError), pool.block(10) as second:
        raise KeyError
    with pool.block(10) as third:
        assert first is second is not third


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_the_threads_decode_where_none_can_start(vit, monkeypatch, at_once, python):
    monkeypatch.setattr(sys, "executable", python)
    assert len(load_all([PNG] * 50, vit, **IN_WORKERS)[0]) == 50


def test_they_end_with_a_killed_program(tmp_path):
    program = (
        "import os; from patchline.loaders.decode.cpu.processes import _started_pool; pool = _started_pool(2)\n"
        "print(*pool._processes, flush=True); os.kill(os.getpid(), 9)"
    )
    with (tmp_path / "pids").open("w") as output:
        subprocess.run([sys.executable, "-c", program], cwd=SAMPLES.parent, stdout=output, stderr=subprocess.DEVNULL)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 2
    wait_until_ended(pids)


def test_workers_start_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(processes.WorkerProcesses(1)) as workers:
        assert workers.start()
        assert workers.run(os.getpid) != os.getpid()
