import pytest
import torch


@pytest.fixture(params=["triton", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", str(int(request.param == "reference")))
    return request.param


@pytest.fixture
def on(kernel_device, backend):
    """The interpreter has no bfloat16 matrix product."""
    return {"device": kernel_device, "dtype": torch.bfloat16 if kernel_device == "cuda" else torch.float32}


@pytest.fixture(params=["auto", "no-tma"])
def gemm(request, monkeypatch):
    """Each way in which the fused GEMMs load their tiles."""
    monkeypatch.setenv("PATCHLINE_GEMM", request.param)
