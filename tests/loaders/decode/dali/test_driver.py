import contextlib
import ctypes
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import patchline
from patchline.loaders.decode.dali import driver
from patchline.loaders.decode.dali.driver import NvjpegHandle
from tests import stub_driver
from tests.helpers import SAMPLES

CREATE, CREATE_STATE = "nvjpegCreateEx", "nvjpegJpegStateCreate"
DESTROY, DESTROY_STATE = "nvjpegDestroy", "nvjpegJpegStateDestroy"


@pytest.mark.parametrize(
    ("handle_status", "state_status", "expected"),
    [(0, 0, [CREATE, CREATE_STATE, DESTROY_STATE, DESTROY]), (0, 5, [CREATE, CREATE_STATE, DESTROY]), (7, 0, [CREATE])],
)
def test_only_what_was_made_is_destroyed_and_only_once(monkeypatch, handle_status, state_status, expected):
    nvjpeg = mock.Mock(**{f"{CREATE}.return_value": handle_status, f"{CREATE_STATE}.return_value": state_status})
    monkeypatch.setattr(driver, "load_nvjpeg", lambda: nvjpeg)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    handle = NvjpegHandle(torch.device("cuda", 0))
    handle.close()
    handle.close()
    assert [name for name, *_ in nvjpeg.method_calls] == expected


@pytest.mark.parametrize(("device", "wanted"), [("cpu", True), ("cuda:0", False)])
def test_nothing_is_loaded_unless_dali_decodes_on_a_gpu(monkeypatch, device, wanted):
    monkeypatch.setattr(driver, "load_nvjpeg", find := mock.Mock())
    with contextlib.closing(NvjpegHandle(torch.device(device), wanted=wanted)) as handle:
        handle.wait()
    find.assert_not_called()


def test_nvjpeg_may_be_missing(monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr(driver, "_LIBRARY", "libmissing.so")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert driver.load_nvjpeg() is None
    with contextlib.closing(NvjpegHandle(torch.device("cuda", 0))) as handle:
        handle.wait()


def test_the_users_library_path_comes_before_the_wheel(monkeypatch):
    pytest.importorskip("nvidia.dali")
    stub_driver.install(monkeypatch, 13000, "13.0")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/first::/second")
    monkeypatch.setattr(ctypes, "CDLL", load := mock.Mock(side_effect=OSError))
    driver.load_nvjpeg()
    assert [Path(call.args[0]).parent.name for call in load.call_args_list] == ["first", "second", "lib", "lib64", ""]


@pytest.mark.parametrize(("cuda", "file"), [(12040, "nvjpeg/lib/libnvjpeg.so.12"), (13000, "cu13/lib/libnvjpeg.so.13")])
def test_nvjpeg_is_that_of_the_drivers_cuda(monkeypatch, cuda, file):
    pytest.importorskip("nvidia.dali")
    stub_driver.install(monkeypatch, cuda, "12.6")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", str)
    assert driver.load_nvjpeg().endswith(f"/nvidia/{file}")


@pytest.mark.gpu
def test_dali_uses_the_copy_of_nvjpeg_that_it_would_have_found(tmp_path, tiny_model):
    def loaded_after(call):
        program = (
            f"import sys, patchline; photos, model, out = sys.argv[1:]; {call}; print(open('/proc/self/maps').read())"
        )
        command = [sys.executable, "-c", program, SAMPLES, tiny_model, tmp_path / "out"]
        maps = subprocess.run(command, cwd=SAMPLES.parent, capture_output=True, text=True, check=True).stdout
        return {word for word in maps.split() if "libnvjpeg.so" in word}

    by_dali = loaded_after("list(patchline.Loader(photos, model))")
    assert len(by_dali) == 1
    assert loaded_after("patchline.embed(photos, out, model=model)") == by_dali


@pytest.mark.gpu
def test_a_job_lets_go_of_the_driver_also_when_its_model_does_not_load(tmp_path, tiny_model):
    with mock.patch.object(NvjpegHandle, "close", autospec=True, side_effect=NvjpegHandle.close) as close:
        patchline.embed(SAMPLES, tmp_path / "good", model=tiny_model, device="cuda")
        with pytest.raises(patchline.PatchlineError, match="float16"):
            patchline.embed(SAMPLES, tmp_path / "bad", model=tiny_model, settings={"model.dtype": "float16"})
    assert close.call_count == 2
