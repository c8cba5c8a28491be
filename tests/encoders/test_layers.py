import torch
import torch.nn.functional as F

from patchline.encoders.layers import segment_mean
from patchline.ops.kernels.linear_activation import linear_gelu
from tests.helpers import randn


def operands(device):
    return randn(9, 16, device=device), randn(24, 16, device=device, seed=1) / 2, randn(24, device=device, seed=2)


def test_torch_still_has_the_private_gemm_with_a_gelu_epilogue():
    """Without it the features stay right, but SigLIP gets slower."""
    x, weight, bias = operands("cpu")
    fused = torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    torch.testing.assert_close(fused, F.gelu(F.linear(x, weight, bias)))


def test_linear_gelu_is_the_tanh_approximation(device):
    x, weight, bias = operands(device)
    expected = F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh")
    # The exact GELU is up to 5e-4 away.
    torch.testing.assert_close(linear_gelu(x, weight, bias).double(), expected, rtol=0, atol=1e-4)


def test_segment_mean_averages_each_image_in_float32(device):
    values = torch.tensor([[256.0], [1.0], [5.0]], dtype=torch.bfloat16, device=device)
    assert segment_mean(values, [2, 1]).tolist() == [[128.5], [5.0]]
