"""Helper processes only ever save time."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from patchline.loaders.helpers import Helpers
from PIL import Image

import patchline
from patchline import Sample
from patchline.loaders import helpers
from tests.helpers import bad_files, encode, jpeg, load_all, picture, processor_folder, reasons

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are helpers only on Linux")
PNG = encode(picture(), "PNG")


def started(pool):
    deadline = time.monotonic() + 60
    while pool.decode(PNG, 10**6) is None:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return pool


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture
def processes(monkeypatch):
    made, popen = [], subprocess.Popen

    def record(command, **options):
        process = popen(command, **options)
        made.extend([process] if "helper_main" in str(command) else [])
        return process

    monkeypatch.setattr(subprocess, "Popen", record)
    return made


@pytest.mark.parametrize(
    ("settings", "augment"),
    [
        *(({"resample": resample}, None) for resample in (0, 1, 3)),
        ({}, {"crop": True, "flip": True}),
        ({"image_processor_type": "DINOv3ViTImageProcessor"}, None),
    ],
)
def test_pixels_and_rejects_are_the_same_with_helpers(tmp_path, monkeypatch, settings, augment):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {name: encode(picture(), name) for name in ("PNG", "WEBP", "GIF", "TIFF", "BMP")}
    files |= {"cmyk": encode(picture().convert("CMYK")), "turned": jpeg(exif=turned), "huge": jpeg(size=(300, 300))}
    samples = [Sample(*file) for file in (files | {name: data for name, (data, _) in bad_files().items()}).items()]
    model = processor_folder(tmp_path, **{"image_processor_type": "ViTImageProcessor"} | settings)
    options = {"backend": "pillow", "augment": augment, "max_image_pixels": 50_000, "threads": 1}
    expected, _, alone = load_all(samples, model, **options)

    pool, answers = started(Helpers(4)), []
    monkeypatch.setattr("patchline.loaders.engine.Helpers", lambda threads: pool)
    monkeypatch.setattr(pool, "decode", lambda *given: answers.append(Helpers.decode(pool, *given)) or answers[-1])
    pixels, _, helped = load_all(samples, model, **options)
    assert sum(answer is not None for answer in answers) == len(pixels) == len(files) - 1
    assert all(torch.equal(pixels[name], expected[name]) for name in expected)
    assert reasons(helped) == reasons(alone)


def test_they_start_only_for_many_files_and_threads_and_end_with_the_loader(vit, processes):
    load_all([PNG] * 20, vit, backend="pillow", threads=4)
    load_all([PNG] * 100, vit, backend="pillow", threads=2)
    assert not processes
    with patchline.Loader([PNG] * 100, vit, device="cpu", backend="pillow", threads=4) as loader:
        assert sum(map(len, loader)) == 100
        assert 1 <= sum(is_running(process.pid) for process in processes) <= 4
    assert not any(is_running(process.pid) for process in processes)


def test_a_helper_is_light_and_its_death_loses_nothing(processes):
    pool = started(Helpers(4))
    np.testing.assert_array_equal(pool.decode(PNG, 10**6), picture())
    assert "libtorch" not in Path(f"/proc/{processes[0].pid}/maps").read_text()
    processes[0].kill()
    processes[0].wait()
    assert pool.decode(PNG, 10**6) is None
    np.testing.assert_array_equal(started(pool).decode(PNG, 10**6), picture())


def test_a_long_file_is_not_sent(monkeypatch):
    pool = started(Helpers(4))
    monkeypatch.setattr(helpers, "_LARGEST_FILE", len(PNG))
    assert pool.decode(PNG, 10**6) is not None
    assert pool.decode(PNG + b"\0", 10**6) is None


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_the_threads_decode_where_none_can_start(vit, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(helpers, "_FILES_BEFORE_HELP", 0)
    assert len(load_all([PNG] * 50, vit, backend="pillow", threads=4)[0]) == 50


def test_they_end_with_a_killed_program():
    program = (
        "import os; from tests.loaders.test_helpers import Helpers, started; pool = started(Helpers(4))\n"
        "print(pool._all[0].stop.peek()[2][0].pid, flush=True); os.kill(os.getpid(), 9)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True)
    deadline = time.monotonic() + 60
    while is_running(int(result.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
