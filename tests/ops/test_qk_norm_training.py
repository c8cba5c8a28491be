import pytest
import torch

from patchline import PatchlineError, ops
from patchline.ops import _qk_norm_kernels
from tests.helpers import randn, relative_error, rms_norm64


def leaves(dim, device, dtype, weight_dtype=None, tokens=21):
    qkv = randn(tokens, 8, dim, device=device, dtype=dtype)
    weights = [randn(dim, device=device, dtype=weight_dtype or dtype, seed=seed) for seed in (1, 2)]
    return [tensor.requires_grad_() for tensor in (qkv, *weights)]


def ours(qkv, q_weight, k_weight, **options):
    return torch.cat(ops.qk_norm(qkv[:, :4], qkv[:, 4:6], q_weight, k_weight, **options), 1)


def exact(qkv, q_weight, k_weight, weight_offset=0, **_):
    weights = [None if weight is None else weight.double() + weight_offset for weight in (q_weight, k_weight)]
    return torch.cat([rms_norm64(qkv[:, :4], weights[0]), rms_norm64(qkv[:, 4:6], weights[1])], 1)


def assert_same_gradients(function, inputs, **options):
    given = [tensor for tensor in inputs if tensor is not None]
    out = function(*inputs, **options)
    grad = randn(*out.shape, device=out.device, dtype=out.dtype, seed=3)
    expected = torch.autograd.grad(exact(*inputs, **options), given, grad.double())
    for actual, wanted, leaf in zip(torch.autograd.grad(out, given, grad), expected, given, strict=True):
        assert actual.dtype == leaf.dtype
        assert relative_error(actual, wanted) < max(torch.finfo(inputs[0].dtype).eps, 1e-6)


@pytest.mark.parametrize("options", [{}, {"weight_offset": 1.0}, {"round_before_weight": True}], ids=str)
@pytest.mark.parametrize(("dim", "dtype"), [(72, torch.float32), (128, torch.bfloat16), (512, torch.float16)])
def test_backward(kernel_device, monkeypatch, dim, dtype, options):
    monkeypatch.setattr(_qk_norm_kernels, "_BACKWARD_PROGRAMS", 2)  # Each program then takes several blocks.
    assert_same_gradients(ours, leaves(dim, kernel_device, dtype), **options)
    assert ops.last_backend("qk_norm_backward") == "triton"


def test_backward_without_weights_or_tokens(kernel_device):
    assert_same_gradients(ours, [leaves(64, kernel_device, torch.float32)[0], None, None])
    inputs = leaves(64, kernel_device, torch.float32, tokens=0)
    ours(*inputs).sum().backward()
    assert inputs[1].grad.tolist() == [0] * 64


def test_the_reference_backward():
    assert_same_gradients(ours, leaves(72, "cpu", torch.float16), weight_offset=1.0)
    assert ops.last_backend("qk_norm_backward") == "reference"


def test_autocast(kernel_device):
    with torch.autocast(kernel_device, torch.bfloat16):
        assert_same_gradients(ours, leaves(64, kernel_device, torch.bfloat16, torch.float32))


def test_compile_with_a_full_graph(kernel_device):
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if kernel_device == "cuda" else "aot_eager")
    for tokens in (21, 5):
        _qk_norm_kernels.forward_op.last = _qk_norm_kernels.backward_op.last = None
        assert_same_gradients(compiled, leaves(64, kernel_device, torch.float32, tokens=tokens))
        assert ops.last_backend("qk_norm") == ops.last_backend("qk_norm_backward") == "triton"


def test_in_place_is_refused_where_it_would_spoil_gradients(kernel_device):
    inputs = leaves(64, kernel_device, torch.float32)
    with pytest.raises(PatchlineError, match="cannot record gradients"):
        ours(*inputs, inplace=True)
    loss = inputs[0].square().sum()
    with torch.no_grad():
        ours(*inputs, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    graphed = torch.cuda.make_graphed_callables(ours, tuple(leaves(128, "cuda", torch.float32)))
    assert_same_gradients(
        graphed, [(leaf.detach() * 2 + 1).requires_grad_() for leaf in leaves(128, "cuda", torch.float32)]
    )
