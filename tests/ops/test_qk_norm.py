import pytest
import torch
import torch.nn.functional as F

from patchline import PatchlineError, ops
from tests.helpers import assert_rounded, randn, rms_norm64

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def fused(tokens, q_heads, kv_heads, dim, device, dtype=torch.float16):
    """A QKV tensor, its q and k views, and weights."""
    qkv = randn(tokens, (q_heads + 2 * kv_heads) * dim, device=device, dtype=dtype)
    q, k, _ = qkv.split([q_heads * dim, kv_heads * dim, kv_heads * dim], -1)
    return qkv, q, k, *(randn(dim, device=device, dtype=dtype, seed=seed) for seed in (1, 2))


def check(actual, x, weight, dim):
    assert (actual.shape, actual.dtype) == (x.shape, x.dtype)
    rows = x.reshape(-1, dim)
    assert_rounded(actual.reshape(-1, dim), rms_norm64(rows, weight))
    flattened = F.rms_norm(rows.float(), (dim,), None if weight is None else weight.float(), 1e-6)
    assert_rounded(actual.reshape(-1, dim), flattened.double())


def run_and_check(q, k, q_weight, k_weight, dim, **options):
    q_out, k_out = ops.qk_norm(q, k, q_weight, k_weight, **options)
    check(q_out, q, q_weight, dim)
    check(k_out, k, k_weight, dim)
    assert not q.numel() or ops.last_backend("qk_norm") == "triton"


@pytest.mark.parametrize("heads", [(32, 32), (32, 8), (32, 4), (40, 8), (4, 1), (1, 1), (128, 128)])
@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_head_counts(kernel_device, heads, tokens):
    run_and_check(*fused(tokens, *heads, 64, kernel_device)[1:], 64)


def test_thousands_of_tokens(kernel_device):
    for heads in [(4, 1)] if kernel_device == "cpu" else [(4, 1), (32, 8), (40, 8), (128, 128)]:
        run_and_check(*fused(3001, *heads, 64, kernel_device)[1:], 64)


@pytest.mark.parametrize("dim", [64, 72, 80, 96, 128, 256, 512])
@pytest.mark.parametrize("dtype", DTYPES)
def test_head_dims_and_dtypes(kernel_device, dim, dtype):
    run_and_check(*fused(7, 6, 2, dim, kernel_device, dtype)[1:], dim)


def test_weights_of_another_dtype_or_none(kernel_device):
    _, q, k, q_weight, k_weight = fused(5, 4, 2, 64, kernel_device)
    run_and_check(q, k, q_weight.float() / 3, k_weight.bfloat16(), 64)
    run_and_check(q, k, None, k_weight, 64)
    run_and_check(q, k, None, None, 64, head_dim=64)
    run_and_check(q.view(5, 4, 64), k.view(5, 2, 64), None, None, 64)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.view(2, 6, -1),
        lambda x: x.view(2, 6, -1, 64),
        lambda x: x.view(2, 6, -1, 64).transpose(1, 2),
        lambda x: x.view(2, 6, -1)[:, :4],
        lambda x: x[:, ::2],
        lambda x: x[0],
        lambda x: x.view(2, 2, 3, -1, 64)[:, :1, :2],
    ],
)
def test_shapes_and_in_place(kernel_device, arrange):
    qkv, q, k, q_weight, k_weight = fused(12, 4, 2, 64, kernel_device)
    q, k = arrange(q), arrange(k)
    run_and_check(q, k, q_weight, k_weight, 64)
    expected, v = ops.qk_norm(q, k, q_weight, k_weight), qkv[:, -128:].clone()
    q_out, k_out = ops.qk_norm(q, k, q_weight, k_weight, inplace=True)
    assert q_out is q
    assert k_out is k
    assert torch.equal(q, expected[0])
    assert torch.equal(k, expected[1])
    assert torch.equal(qkv[:, -128:], v)


def test_views_of_a_fused_tensor_reach_the_backend_uncopied(monkeypatch):
    from patchline.ops._qk_norm_kernels import forward_op

    seen = []
    monkeypatch.setattr(forward_op, "reference", lambda inputs, *rest: seen.extend(x.data_ptr() for x in inputs))
    _, q, k, *weights = fused(5, 4, 2, 64, "cpu")
    ops.qk_norm(q, k, *weights)
    assert seen == [q.data_ptr(), k.data_ptr()]


@pytest.mark.parametrize("magnitude", [65504.0, 6e-5, 6e-8, 0.0])
def test_extremes_of_float16(kernel_device, magnitude):
    _, q, k, *weights = fused(3, 4, 2, 128, kernel_device)
    run_and_check(q.clamp(-1, 1) * magnitude, k.sign() * magnitude, *weights, 128)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinity_spoils_only_its_own_head(kernel_device):
    _, q, k, *weights = fused(3, 4, 2, 72, kernel_device)
    clean = ops.qk_norm(q, k, *weights)
    q[1, 2 * 72] = torch.inf
    q_out, k_out = ops.qk_norm(q, k, *weights)
    assert (q_out != clean[0]).view(3, 4, 72).any(-1).nonzero().tolist() == [[1, 2]]
    assert torch.equal(k_out, clean[1])


def test_reference():
    _, q, k, q_weight, k_weight = fused(5, 4, 2, 72, "cpu", torch.float32)
    check(ops.qk_norm(q, k, q_weight, k_weight)[1], k, k_weight, 72)
    assert ops.last_backend("qk_norm") == "reference"


def test_cast_orders(kernel_device):
    _, q, k, weight, _ = fused(5, 4, 2, 64, kernel_device)
    assert_rounded(
        ops.qk_norm(q, k, weight, weight, weight_offset=1)[0].view(-1, 64),
        rms_norm64(q.reshape(-1, 64), weight.double() + 1),
    )
    plain, _ = ops.qk_norm(q, k, head_dim=64)
    for typed in (weight, weight.float()):
        rounded, _ = ops.qk_norm(q, k, typed, typed, round_before_weight=True)
        torch.testing.assert_close(rounded, plain * typed.repeat(4), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((3, 4096), (3, 4096), {}),
        ((3, 256), (3, 128), {}),
        ((3, 4, 64), (3, 4, 64), {}),
        ((3, 256), (3, 256), {"head_dim": 64}),
    ],
)
def test_a_weight_across_all_heads_is_refused(q, k, options):
    q, k = randn(*q), randn(*k)
    with pytest.raises(PatchlineError, match="as wide as all the heads together"):
        ops.qk_norm(q, k, randn(q[0].numel()), randn(k[0].numel()), **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((randn(3, 128), randn(3, 128)), "pass head_dim="),
        ((randn(3, 100), randn(3, 128), randn(64), randn(64)), "divide the last axis"),
        ((randn(3, 128), randn(3, 128), randn(2, 64), randn(2, 64)), r"must be \[head_dim\]"),
        ((randn(3, 2, 64).double(), randn(3, 2, 64)), "float64"),
        ((randn(3, 2, 64), randn(3, 2, 64, device="meta")), "k is on meta"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(PatchlineError, match=message):
        ops.qk_norm(*arguments)


@pytest.mark.gpu
def test_cuda_graph():
    qkv, q, k, q_weight, k_weight = fused(32, 32, 8, 128, "cuda")
    ops.qk_norm(q, k, q_weight, k_weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q_out, k_out = ops.qk_norm(q, k, q_weight, k_weight)
    qkv.copy_(randn(*qkv.shape, seed=9))
    graph.replay()
    check(q_out, q, q_weight, 128)
    check(k_out, k, k_weight, 128)
