"""The FP8 kernels and their references, against float64 arithmetic and the table of FP8's values."""

import pytest
import torch
import torch.nn.functional as F

from patchline import PatchlineError, ops
from patchline.ops._triton import has_float8
from patchline.ops.kernels.activation import activate, in_float8
from patchline.ops.kernels.float8 import FLOAT8, empty_matrix, linear, quantize, scaled_linear
from patchline.ops.kernels.geglu import geglu, interleave
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.ops.kernels.linear_activation import linear_activation
from patchline.ops.kernels.qkv_norm_rope import Rope
from patchline.ops.kernels.qkv_projection import qkv_projection
from patchline.ops.kernels.residual_norm import residual_norm_
from tests.helpers import randn, relative_error, rms_norm64

LEVELS = torch.arange(127, dtype=torch.uint8).view(FLOAT8).double()  # from 0 to 448


@pytest.fixture(autouse=True)
def _needs_float8(device):
    if device == "cuda" and not has_float8(torch.device("cuda", 0)):
        pytest.skip("this GPU has no FP8")


def slack(on):
    """The relative error of the arithmetic before the rounding."""
    return 1e-5 if on["dtype"] == torch.float32 else 2 * torch.finfo(torch.bfloat16).eps


def assert_nearest(actual, exact, slack=1e-5, limit=None):
    """Each row's largest value, or else `limit`, became 448, and each value the nearest one that FP8 has."""
    values, scales, exact = actual.values.cpu().double(), actual.scales.cpu().double(), exact.cpu()
    peaks = exact.abs().amax(1, keepdim=True) if limit is None else torch.full_like(scales, limit)
    torch.testing.assert_close(scales, peaks / 448, rtol=slack, atol=0)
    scaled = exact / scales
    least = (scaled.abs()[..., None] - LEVELS).abs().amin(2)
    assert ((values - scaled).abs() <= least + 448 * slack).all()


def operands(on, tokens, depth, width):
    """Rows of very different sizes show whether each gets its own scale."""
    x = randn(tokens, depth, **on) * randn(tokens, 1, seed=1, **on).exp()
    weight = randn(width, depth, seed=2, **on) * randn(width, 1, seed=3, **on).exp() * depth**-0.5
    return quantize(x, on["dtype"]), quantize(weight, on["dtype"])


def test_every_value_and_tie_rounds_as_in_pytorch(on, backend):
    middles = (LEVELS[1:] + LEVELS[:-1]) / 2
    row = torch.cat([LEVELS, middles, middles * 1.01, middles * 0.99])
    x = torch.stack([row, -row]).to(**on)
    rounded = in_float8(x)
    assert ops.last_backend("activation") == backend
    assert torch.equal(rounded.values.float(), x.to(FLOAT8).float())
    assert rounded.scales.tolist() == [[1], [1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zeros_stay_zeros_and_a_nan_stays_in_its_row(on):
    x = randn(4, 48, **on)
    x[0], x[1, 40], x[2, 3] = 0, torch.nan, torch.inf
    restored = in_float8(x).dequantize()
    assert restored.isfinite().all(1).tolist() == [True, False, False, True]
    assert not restored[0].any()
    assert torch.equal(restored[3:], in_float8(x[3:]).dequantize())


@pytest.mark.parametrize("peak_at", [0, 4303])
def test_activate(on, peak_at):
    x = randn(3, 4304, **on)
    x[:, peak_at] = 20
    assert_nearest(activate(x, "tanh_gelu", float8=True), F.gelu(x.double(), approximate="tanh"), slack(on))


def test_layer_norm(on, backend):
    x, (shift, weight, bias) = randn(9, 384, **on) + 3, randn(3, 384, seed=1, **on)
    expected = F.layer_norm(x.double() + shift.double(), (384,), weight.double(), bias.double(), 1e-6)
    assert_nearest(layer_norm(x, shift.float(), weight, bias, 1e-6, float8=True), expected)
    assert ops.last_backend("layer_norm") == backend


def test_residual_norm(on, backend):
    (stream, update), weights = randn(2, 9, 768, **on), randn(2, 768, seed=1, **on)
    total = stream.double() + rms_norm64(update, weights[0])
    assert_nearest(residual_norm_(stream, update, *weights, 1e-6, float8=True), rms_norm64(total, weights[1]))
    assert ops.last_backend("residual_norm") == backend
    assert relative_error(stream, total) < slack(on)


def test_pytorch_accepts_the_shapes_and_strides_of_the_gpus_product():
    x, weight = (
        empty_matrix(torch.empty(rows, 1, dtype=torch.bfloat16, device="meta"), 144, True) for rows in (37, 48)
    )
    product = scaled_linear(x, weight, torch.empty(48, dtype=torch.bfloat16, device="meta"))
    assert (product.shape, product.dtype) == ((37, 48), torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 37])
def test_linear(device, tokens):
    on = {"device": device, "dtype": torch.bfloat16}
    (x, weight), bias = operands(on, tokens, 144, 48), randn(48, seed=4, **on)
    expected = F.linear(x.dequantize().double(), weight.dequantize().double(), bias.double())
    actual = linear(x, weight, bias)
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_geglu(on, backend, gemm):
    x, weight = operands(on, 150, 144, 2 * 208)
    gate, up = weight.dequantize().double().view(-1, 2, 8, 144).transpose(0, 1).flatten(1, 2)
    assert torch.equal(interleave(gate, up), weight.dequantize().double())
    exact = x.dequantize().double()
    assert_nearest(geglu(x, weight), F.gelu(exact @ gate.T, approximate="tanh") * (exact @ up.T), 2 * slack(on))
    if x.values.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert ops.last_backend("geglu") == backend


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_linear_activation_takes_its_scale_from_the_limit(on, backend, gemm):
    x, weight = operands(on, 150, 144, 272)
    bias = randn(272, seed=4, **on)
    exact = F.gelu(F.linear(x.dequantize().double(), weight.dequantize().double(), bias.double()))
    limit = 3 * float(exact.max())
    actual = linear_activation(x, weight, bias, "gelu", limit)
    is_fused = ops.last_backend("linear_activation") == "triton"
    assert_nearest(actual, exact, 2 * slack(on), limit if is_fused else None)
    if x.values.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert is_fused == (backend == "triton")


def test_qkv_projection(on, backend, gemm, monkeypatch):
    x, weight = operands(on, 150, 144, 12 * 64)
    rope = Rope((torch.arange(300, dtype=torch.int32, device=x.device) * 37 % 60).view(150, 2), 64, 100.0)
    norms = randn(2, 64, seed=4, device=x.device)
    actual = qkv_projection(x, weight, *norms, rope, 4, 1e-6)
    if x.values.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert ops.last_backend("qkv_projection") == backend
    monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", "1")
    expected = qkv_projection(x.dequantize(), weight.dequantize(), *norms, rope, 4, 1e-6)
    assert max(map(relative_error, actual, expected)) < slack(on)


def test_one_operand_alone_cannot_be_fp8(device):
    x = randn(16, 16, device=device)
    with pytest.raises(PatchlineError, match="both FP8 or neither"):
        geglu(quantize(x, x.dtype), x)
