import contextlib
import json
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from patchline.loaders.decode.dali import driver
from patchline.loaders.probe import compiled
from patchline.pipelines.tools import machine
from tests import stub_driver

dali = pytest.importorskip("nvidia.dali")


def problems():
    return "\n".join(machine.describe_machine()["problems"])


@pytest.fixture
def stub_gpu(monkeypatch):
    """An A100 on which all is well. Returns the stand-in for nvJPEG."""

    def report_engines(handle, engines, cores):
        engines._obj.value = 5

    stub_driver.install(monkeypatch, 13000, "12.6")
    gpu = SimpleNamespace(name="A100", major=8, minor=0, total_memory=40 * 2**30)
    answers = {"is_available": True, "device_count": 1, "get_device_properties": gpu, "set_device": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(machine, "is_before_ampere", lambda device: False)
    monkeypatch.setattr(dali, "__cuda_version__", 13492)
    monkeypatch.delenv("PATCHLINE_FORCE_REFERENCE")
    nvjpeg = mock.Mock(nvjpegGetHardwareDecoderInfo=report_engines)
    nvjpeg.nvjpegCreateEx.return_value = 0
    monkeypatch.setattr(driver, "load_nvjpeg", lambda: nvjpeg)
    monkeypatch.setattr(machine.nvdec, "count_engines", lambda gpu: 5)
    return nvjpeg


def test_the_command_without_a_driver(run, monkeypatch):
    stub_driver.install(monkeypatch, 0, "13.0", gpus=0)
    code, out, _ = run("info")
    assert code == 0
    for line in (
        "driver +none",
        f"torch +{re.escape(torch.__version__)}",
        "c extension +yes",
        "- .*no NVIDIA driver.*",
    ):
        assert re.search(f"^{line}$", out, re.MULTILINE)
    facts = json.loads(run("info", "--json")[1])
    assert (facts["gpus"], facts["hardware_jpeg_decoders"], len(facts["problems"])) == ([], 0, 1)
    assert run("info", "--check")[0] == 2


def test_a_sound_machine(run, stub_gpu):
    facts = machine.describe_machine()
    expected = {
        "driver": "for CUDA 13.0",
        "gpus": ["A100 (sm_80, 40 GiB)"],
        "hardware_jpeg_decoders": 5,
        "hardware_video_decoders": 5,
        "problems": [],
    }
    assert {key: facts[key] for key in expected} == expected
    assert run("info")[1].endswith("Nothing is slow or missing\n")


def test_each_fault_comes_with_its_command(stub_gpu, monkeypatch):
    stub_gpu.nvjpegCreateEx.return_value = 7
    assert "no hardware JPEG decoder" in problems()
    monkeypatch.setattr(machine.nvdec, "count_engines", lambda gpu: 0)
    assert "NVIDIA_DRIVER_CAPABILITIES" in problems()
    monkeypatch.setenv("PATCHLINE_NO_HARDWARE_DECODER", "1")
    monkeypatch.setattr(compiled, "extension", None)
    monkeypatch.setattr(machine, "why_triton_cannot_run", lambda: "Triton needs a C compiler")
    monkeypatch.setattr(machine, "_version", lambda package: "not installed")
    monkeypatch.setattr("patchline.drivers._driver", lambda: stub_driver.StubDriver(12040, 1))
    mends = ["unset PATCHLINE_NO_HARDWARE", "Triton needs", "nvidia-dali-cuda120", "apt-get install", "pip install av"]
    assert [mend in line for mend, line in zip(mends, problems().splitlines(), strict=True)] == [True] * 5
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert re.match("Everything runs on the CPU.*--torch-backend.*\n.*Triton needs", problems())


@pytest.mark.gpu
def test_a_real_gpu():
    facts = machine.describe_machine()
    assert facts["gpus"][0].startswith(torch.cuda.get_device_name(0))
    if re.search(r"\b(A100|H100|H200)\b", facts["gpus"][0]):
        assert facts["hardware_jpeg_decoders"] > 0
        assert facts["hardware_video_decoders"] > 0
        assert facts["problems"] == []
