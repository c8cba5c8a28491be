import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import patchline
from patchline import PatchlineError, drivers
from patchline.loaders.decode import backend
from tests import stub_driver
from tests.helpers import SAMPLES

GPU = torch.device("cuda", 0)
INSTALL_PAGE = Path(__file__).parent.parent / "docs/install.md"


def command_in(message):
    return re.search("`(.*)`", str(message))[1]


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "gpus", "expected"),
    [
        (12040, "13.0", 1, r"built for CUDA 13\.0, .* CUDA 12\.4: run `.*torch-backend=auto .* nvidia-dali-cuda120`"),
        (13010, None, 1, r"built for the CPU, .* CUDA 13\.1: run `.* nvidia-dali-cuda130`"),
        (11080, "12.6", 1, "install an NVIDIA driver for CUDA 12 or newer"),
        (12040, "13.0", 0, None),
        (12020, "12.8", 1, None),
        (13000, "12.6", 1, None),
        (0, "13.0", 0, None),
    ],
)
def test_which_builds_of_torch_suit_a_driver(monkeypatch, driver, torch_cuda, gpus, expected):
    pytest.importorskip("nvidia.dali")
    stub_driver.install(monkeypatch, driver, torch_cuda, gpus)
    problem = drivers.torch_problem()
    assert re.search(expected, problem) if expected else problem is None


def test_the_command_and_the_manual_keep_torch_within_the_requirement(monkeypatch):
    project = tomllib.loads((INSTALL_PAGE.parent.parent / "pyproject.toml").read_text())["project"]
    (requirement,) = (f"'{entry}'" for entry in project["dependencies"] if entry.startswith("torch"))
    stub_driver.install(monkeypatch, 12040, "13.0")
    assert requirement in command_in(drivers.torch_problem())
    assert requirement in INSTALL_PAGE.read_text()


def test_a_driver_that_suits_torch_is_not_started(monkeypatch):
    driver = stub_driver.install(monkeypatch, 13000, "13.0")
    assert (drivers.torch_problem(), driver.is_started) == (None, False)


def test_a_torch_that_is_too_new_runs_on_the_cpu_with_one_warning(monkeypatch, tmp_path, tiny_vit):
    pytest.importorskip("nvidia.dali")
    stub_driver.install(monkeypatch, 12040, "13.0")
    with pytest.warns(UserWarning, match="everything runs on the CPU") as caught:
        reports = [patchline.embed(SAMPLES, tmp_path / name, model=tiny_vit) for name in "ab"]
    assert [(report.embedded, report.device) for report in reports] == [(4, "cpu")] * 2
    (warning,) = (each for each in caught if each.category is UserWarning)
    command = command_in(warning.message)
    assert command.replace(" torchvision", "") in INSTALL_PAGE.read_text()
    reports[0].stage_seconds["encoder"] = 1e9
    assert command in reports[0].advice
    with pytest.raises(PatchlineError, match=re.escape(command)):
        patchline.Loader(SAMPLES, tiny_vit, device="cuda")


def test_a_dali_that_is_too_new_gives_way_to_pillow_with_one_warning(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("nvidia.dali"), "__cuda_version__", 13492)
    stub_driver.install(monkeypatch, 12040, "12.6")
    with pytest.warns(UserWarning, match=r"decoded on the CPU.*CUDA 13, .* CUDA 12\.4") as caught:
        assert [backend._choose("auto", GPU) for _ in range(2)] == ["pillow", "pillow"]
    assert [command_in(each.message) for each in caught] == ["pip install --force-reinstall nvidia-dali-cuda120"]
    assert command_in(caught[0].message) in INSTALL_PAGE.read_text()
    with pytest.raises(PatchlineError, match="nvidia-dali-cuda120"):
        backend._choose("dali", GPU)
    assert backend._choose("auto", torch.device("cpu")) == "dali"


@pytest.mark.parametrize(("driver", "dali_cuda"), [(12020, 12986), (13000, 12986), (13000, 13492), (14000, 13492)])
def test_a_dali_that_suits_the_driver_is_chosen(monkeypatch, driver, dali_cuda):
    monkeypatch.setattr(pytest.importorskip("nvidia.dali"), "__cuda_version__", dali_cuda)
    stub_driver.install(monkeypatch, driver, "12.6")
    assert backend._choose("auto", GPU) == "dali"


def test_no_command_is_named_where_dali_cannot_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    assert drivers.dali_problem(GPU).endswith("it needs Linux, and Python 3.14 or older")
