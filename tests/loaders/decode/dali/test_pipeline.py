"""A pipeline whose GPU decoder is missing or has not started properly still gives the right pixels."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from patchline.drivers import dali_cuda_for_driver
from patchline.loaders.chunk import Route
from patchline.loaders.decode.dali.driver import load_nvjpeg
from patchline.loaders.side_stream import SideStream
from tests.helpers import SAMPLES, assert_same_pixels, jpeg, load_all, write_files

pipeline = pytest.importorskip("patchline.loaders.decode.dali.pipeline")
FILES = {f"{n:03d}.jpg": jpeg(n, subsampling=n % 3, progressive=n % 4 == 0) for n in range(120)}
WARNING = "the GPU's decoder did not start properly"
# Prints the largest mean difference between an image from DALI on the GPU and the same one from Pillow.
LARGEST_ERROR = """
import sys
from tests.helpers import load_all
ours, *_ = load_all(*sys.argv[1:], backend="dali", device="cuda", threads=4, strict=True)
exact, *_ = load_all(*sys.argv[1:], backend="pillow", threads=1)
print(max(float((ours[name].float() - exact[name]).abs().mean()) for name in exact))
"""


@pytest.fixture
def on_cpu():
    return pipeline.JpegPipeline(SideStream(torch.device("cpu")), 1, 2, {"device": "cpu"})


def test_a_sound_pipeline_passes_its_test(on_cpu):
    assert all(on_cpu.decodes_a_test_batch() for _ in range(50))


def test_a_pipeline_that_leaves_an_earlier_tests_image_in_its_output_fails(on_cpu, monkeypatch):
    outputs, to_torch = [], pipeline.to_torch

    def with_a_stale_last_image(images, *rest):
        outputs.append(to_torch(images, *rest).view(len(images), -1))
        outputs[-1][-1] = outputs[0][-1]
        return outputs[-1].flatten()

    monkeypatch.setattr(pipeline, "to_torch", with_a_stale_last_image)
    monkeypatch.setattr(pipeline, "os", SimpleNamespace(urandom=lambda count: [40 * len(outputs)] * count))
    assert [on_cpu.decodes_a_test_batch() for _ in range(2)] == [True, False]
    assert len(outputs[0]) > 3  # Even at a batch size of 1, there are more images than threads to decode them.


def test_a_pipeline_that_refuses_the_test_batch_fails(on_cpu, monkeypatch):
    monkeypatch.setattr(on_cpu, "collect", lambda: None)
    assert not on_cpu.decodes_a_test_batch()


def test_only_a_pipeline_that_passes_decodes_on_the_gpu(monkeypatch):
    verdicts = iter([True, False])

    def stub(stream, max_samples, threads, options):
        return SimpleNamespace(device=options["device"], decodes_a_test_batch=verdicts.__next__)

    monkeypatch.setattr(pipeline, "JpegPipeline", stub)
    arguments = Route.SUBSAMPLED, SimpleNamespace(cuda="a stream"), 8, 2
    assert pipeline.start_pipeline(*arguments).device == "mixed"
    with pytest.warns(UserWarning, match=WARNING):
        assert pipeline.start_pipeline(*arguments).device == "cpu"


@pytest.mark.gpu
def test_the_cpu_decodes_for_a_pipeline_that_fails(vit, monkeypatch):
    monkeypatch.setattr(pipeline.JpegPipeline, "decodes_a_test_batch", lambda self: False)
    files = list(FILES.values())
    with pytest.warns(UserWarning, match=WARNING):
        pixels, *_ = load_all(files, vit, backend="dali", device="cuda")
    assert_same_pixels(pixels, load_all(files, vit, backend="pillow", device="cuda")[0])


def build_faulty_nvjpeg(folder, has_hardware):
    """Build a library that has nvJPEG's name, and finds the functions that it lacks in the real one."""
    load_nvjpeg()
    [real] = {word for word in Path("/proc/self/maps").read_text().split() if "/libnvjpeg.so" in word}
    name = f"libnvjpeg.so.{dali_cuda_for_driver()}"
    # The two have the same name, so ours must depend on the real one by its path. The linker takes that from this file.
    subprocess.run(["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{real}", "-o", folder / "path.so"], check=True)
    source = [
        Path(__file__).with_name("faulty_nvjpeg.c"),
        f'-DREAL_LIBRARY="{real}"',
        f"-DHAS_HARDWARE={has_hardware:d}",
    ]
    linking = [f"-Wl,-soname,{name}", "-Wl,--no-as-needed", folder / "path.so", "-ldl", "-o", folder / name]
    subprocess.run(["cc", "-shared", "-fPIC", *source, *linking], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("has_hardware", [False, True], ids=["no hardware decoder", "no room for it"])
def test_pixels_are_right_when_the_hardware_decoder_does_not_open(tmp_path, vit, has_hardware):
    build_faulty_nvjpeg(tmp_path, has_hardware)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-c", LARGEST_ERROR, write_files(tmp_path / "photos", FILES), vit]
    environment = os.environ | {"LD_LIBRARY_PATH": search_path}
    result = subprocess.run(command, cwd=SAMPLES.parent, env=environment, capture_output=True, text=True, timeout=120)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert float(result.stdout) <= 0.5
    assert ("Could not create nvjpeg decoder" in result.stderr) == has_hardware
    assert (WARNING in result.stderr) == has_hardware
