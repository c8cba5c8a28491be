"""Machines on which Triton imports, but cannot launch a kernel."""

import sysconfig

import pytest
import torch

from patchline import ops
from patchline.ops import _triton

build = pytest.importorskip("triton.runtime.build")


@pytest.fixture(autouse=True)
def _new_machine(monkeypatch, tmp_path):
    """Nothing is cached or interpreted yet."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_triton, "INTERPRETED", False)
    functions = (_triton.why_triton_cannot_run, _triton.can_launch, *vars(build).values())
    forgetters = [function.cache_clear for function in functions if hasattr(function, "cache_clear")]
    for forget in forgetters:
        forget()
    yield
    for forget in forgetters:
        forget()


def without_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return "apt-get install gcc"


def with_a_wrong_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent-cc"))
    return "another compiler in CC"


def without_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    return "python3-dev"


def without_a_cache(monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    return "TRITON_CACHE_DIR"


def test_a_machine_with_a_compiler_has_no_reason():
    assert _triton.why_triton_cannot_run() is None


@pytest.mark.parametrize("damage", [without_compiler, with_a_wrong_compiler, without_headers, without_a_cache])
def test_the_references_run_with_one_warning(kernel_device, monkeypatch, tmp_path, damage):
    way_out = damage(monkeypatch, tmp_path)
    x = torch.full((1, 2, 4), 3.0, device=kernel_device)

    def run_two_ops():
        return ops.InputNorm([2], [1])(x), ops.qk_norm(x, x, eps=0)[0]

    with pytest.warns(UserWarning, match=way_out) as caught:
        scaled, normed = run_two_ops()
    assert len(caught) == 1
    assert ops.last_backend("input_norm") == ops.last_backend("qk_norm") == "reference"
    torch.testing.assert_close(scaled, torch.full_like(x, 7))
    torch.testing.assert_close(normed, torch.ones_like(x))
    assert way_out in _triton.why_triton_cannot_run()
