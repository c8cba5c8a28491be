import os
import subprocess
import sys

import pytest
import torch

from patchline import PatchlineError, ops
from patchline.ops import _dispatch
from tests.helpers import randn


def test_one_variable_forces_the_reference(kernel_device, monkeypatch):
    x = randn(2, 3, 8, 64, device=kernel_device)
    for value, backend in (("1", "reference"), ("0", "triton")):
        monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", value)
        ops.qk_norm(x, x)
        ops.InputNorm([1, 2, 3], [0, 0, 0])(x)
        assert ops.last_backend("qk_norm") == ops.last_backend("input_norm") == backend


def test_triton_serves_cuda_and_xpu(kernel_device):
    assert {op.backends[kind][0] for op in _dispatch._OPS.values() for kind in ("cuda", "xpu")} == {"triton"}


def test_another_package_can_register_a_backend(monkeypatch):
    monkeypatch.delenv("PATCHLINE_FORCE_REFERENCE")
    monkeypatch.setattr(_dispatch._OPS["input_norm"], "backends", {})
    ops.register_backend("input_norm", "cpu", lambda x, weight, bias, run, out: out.fill_(run), name="theirs")
    assert ops.InputNorm([2], [0])(torch.zeros(1, 2, 3)).unique().tolist() == [6]
    assert ops.last_backend("input_norm") == "theirs"
    with pytest.raises(PatchlineError, match="the ops are activation, attention, geglu"):
        ops.last_backend("qknorm")


def test_patchline_works_without_triton_dali_and_transformers(tiny_model, tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["triton", "nvidia.dali", "transformers"]))
import patchline
report = patchline.embed("samples", sys.argv[2], model=sys.argv[1], device="cpu")
print(report.embedded, report.backend, patchline.ops.last_backend("attention"))
"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("TRITON", "PATCHLINE"))}
    command = [sys.executable, "-c", program, tiny_model, tmp_path / "out"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["4", "pillow", "reference"], result.stderr
