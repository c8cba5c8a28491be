"""The encoders' kernels and their references, each against the same arithmetic in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from patchline import PatchlineError, ops
from patchline.ops.kernels import geglu as geglu_module
from patchline.ops.kernels.activation import FUNCTIONS, activate
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.geglu import geglu, interleave
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.ops.kernels.linear_activation import linear_activation
from patchline.ops.kernels.qkv_norm_rope import Rope, qkv_norm_rope_, rope_
from patchline.ops.kernels.qkv_projection import qkv_projection
from patchline.ops.kernels.residual_norm import residual_norm_
from tests.helpers import assert_rounded, randn, relative_error, rms_norm64


def tolerance(on):
    return 1e-5 if on["dtype"] == torch.float32 else torch.finfo(torch.bfloat16).eps


def normed_and_rotated(qkv, weights, positions, q_heads, kv_heads):
    q, k, v = qkv.split([q_heads, kv_heads, kv_heads], 1)
    tokens, axes = positions.shape
    pairs = qkv.shape[2] // axes // 2
    angles = positions[:, None, :, None] * 100.0 ** -(torch.arange(pairs, device=qkv.device).double() / pairs)

    def rotated(x):
        turned = torch.complex(*x.view(tokens, -1, axes, 2, pairs).unbind(3)) * torch.exp(1j * angles)
        return torch.stack([turned.real, turned.imag], 3).flatten(2)

    return torch.cat([rotated(rms_norm64(q, weights[0])), rotated(rms_norm64(k, weights[1])), rms_norm64(v, None)], 1)


@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "dim", "axes"), [(12, 12, 64, 2), (4, 2, 256, 1), (4, 1, 512, 1), (3, 3, 72, 2)]
)
def test_qkv_norm_rope(on, backend, q_heads, kv_heads, dim, axes):
    qkv, weights = randn(11, q_heads + 2 * kv_heads, dim, **on), randn(2, dim, seed=1, **on)
    positions = (torch.arange(11 * axes, device=qkv.device) * 7 % 13).view(11, axes)
    expected = normed_and_rotated(qkv, weights, positions, q_heads, kv_heads)
    qkv_norm_rope_(qkv, *weights, Rope(positions, dim, 100.0).table, q_heads, 1e-6)
    assert ops.last_backend("qkv_norm_rope") == backend
    assert_rounded(qkv, expected, slack=2e-5)


@pytest.mark.parametrize("has_norms", [True, False])
def test_rope_can_leave_the_values_alone(on, has_norms):
    qkv, weights = randn(11, 8, 72, **on), randn(2, 72, seed=1, **on)
    positions = torch.arange(11, device=qkv.device)[:, None]
    table, before = Rope(positions, 72, 100.0).table, qkv.clone()
    if has_norms:
        qkv_norm_rope_(qkv, *weights, table, 4, 1e-6, norms_v=False)
        expected = normed_and_rotated(before, weights, positions, 4, 2)
    else:
        rope_(qkv, table, 4)
        lengths = (before.double().square().mean(2, keepdim=True) + 1e-6).sqrt()
        expected = normed_and_rotated(before, [None, None], positions, 4, 2) * lengths
    assert_rounded(qkv[:, :6], expected[:, :6], slack=2e-5)
    assert torch.equal(qkv[:, 6:], before[:, 6:])


@pytest.mark.parametrize(("q_heads", "kv_heads", "is_fused"), [(12, 12, True), (8, 4, True), (3, 3, False)])
def test_qkv_projection(on, backend, gemm, q_heads, kv_heads, is_fused):
    x, weight = randn(150, 136, **on), randn((q_heads + 2 * kv_heads) * 64, 136, seed=1, **on)
    norms, farthest = randn(2, 64, seed=2, **on), 3360 if x.is_cuda else 60  # Float32 angles are less exact far out.
    positions = (torch.arange(300, dtype=torch.int32, device=x.device) * 37 % farthest).view(150, 2)
    projected = (x.double() @ weight.double().T).view(150, -1, 64)
    expected = normed_and_rotated(projected, norms, positions, q_heads, kv_heads)
    actual = qkv_projection(x, weight, *norms, Rope(positions, 64, 100.0), q_heads, 1e-6)
    assert max(map(relative_error, actual, expected)) < tolerance(on)
    if x.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert ops.last_backend("qkv_projection") == (backend if is_fused else "reference")


@pytest.mark.parametrize(("width", "pre", "scaled"), [(768, True, False), (512, True, True), (512, False, False)])
def test_residual_norm(on, backend, width, pre, scaled):
    (stream, update), weights = randn(2, 9, width, **on), randn(2, width, seed=1, **on)
    scale = torch.tensor([0.375], **on) if scaled else None
    total = (stream.double() + rms_norm64(update, weights[0])) * (0.375 if scaled else 1)
    out = residual_norm_(stream, update, weights[0], weights[1] if pre else None, 1e-6, scale)
    assert ops.last_backend("residual_norm") == backend
    assert_rounded(stream, total, slack=4e-6)
    assert_rounded(out, rms_norm64(total, weights[1]) if pre else total, slack=4e-6)


@pytest.mark.parametrize("width", [384, 1024])
def test_layer_norm(on, backend, width):
    x, (shift, weight, bias) = randn(9, width, **on) + 3, randn(3, width, seed=1, **on)
    expected = F.layer_norm(x.double() + shift.double(), (width,), weight.double(), bias.double(), 1e-6)
    assert_rounded(layer_norm(x, shift.float(), weight, bias, 1e-6), expected, slack=4e-6)
    assert ops.last_backend("layer_norm") == backend


@pytest.mark.parametrize(("tokens", "depth", "width"), [(1, 512, 256), (300, 72, 200), (700, 64, 520)])
def test_geglu(on, backend, gemm, tokens, depth, width):
    x, (gate, up) = randn(tokens, depth, **on), randn(2, width, depth, seed=1, **on) * depth**-0.5
    expected = F.gelu(x.double() @ gate.double().T, approximate="tanh") * (x.double() @ up.double().T)
    assert relative_error(geglu(x, interleave(gate, up)), expected) < tolerance(on)
    if x.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert ops.last_backend("geglu") == backend


def test_geglu_with_silu(on, gemm):
    x, (gate, up) = randn(150, 72, **on), randn(2, 200, 72, seed=1, **on) * 72**-0.5
    expected = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    assert relative_error(geglu(x, interleave(gate, up), silu=True), expected) < tolerance(on)


def test_the_unfused_geglu_works_in_runs_of_rows(on, monkeypatch):
    monkeypatch.setenv("PATCHLINE_GEMM", "cublas")
    monkeypatch.setattr(geglu_module, "_MAX_PRODUCT", 128 * 48)
    products = []
    monkeypatch.setattr(geglu_module, "linear", lambda x, weight: products.append(len(x)) or F.linear(x, weight))
    x, (gate, up) = randn(300, 72, **on), randn(2, 24, 72, seed=1, **on) * 72**-0.5
    expected = F.gelu(x.double() @ gate.double().T, approximate="tanh") * (x.double() @ up.double().T)
    assert relative_error(geglu(x, interleave(gate, up)), expected) < tolerance(on)
    assert products == [128, 128, 44]


def test_an_unknown_choice_of_gemm_is_refused(kernel_device, monkeypatch):
    monkeypatch.setenv("PATCHLINE_GEMM", "fused")
    with pytest.raises(PatchlineError, match=r"PATCHLINE_GEMM is 'fused'.*no-tma"):
        geglu(*randn(2, 16, 16, device=kernel_device))


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("width", "gated"), [(4304, False), (8, False), (200, True)])
def test_activate(on, backend, function, width, gated):
    x = 3 * randn(5, 2 * width if gated else width, **on)
    expected = FUNCTIONS[function](x[:, :width].double()) * (x[:, width:].double() if gated else 1)
    assert relative_error(activate(x, function, gated=gated), expected) < tolerance(on)
    assert ops.last_backend("activation") == backend


@pytest.mark.parametrize(("function", "depth", "width"), [("quick_gelu", 72, 264), ("gelu", 64, 24)])
def test_linear_activation(on, backend, gemm, function, depth, width):
    x, weight, bias = randn(150, depth, **on), randn(width, depth, seed=1, **on) / 8, randn(width, seed=2, **on)
    expected = FUNCTIONS[function](F.linear(x.double(), weight.double(), bias.double()))
    assert relative_error(linear_activation(x, weight, bias, function), expected) < tolerance(on)
    if x.is_cpu or torch.cuda.get_device_capability()[0] == 9:
        assert ops.last_backend("linear_activation") == backend


def test_quick_gelu_is_one_pass_after_cublas(on, backend, monkeypatch):
    monkeypatch.setenv("PATCHLINE_GEMM", "cublas")
    x, weight, bias = randn(9, 64, **on), randn(200, 64, seed=1, **on) / 8, randn(200, seed=2, **on)
    hidden = F.linear(x.double(), weight.double(), bias.double())
    actual = linear_activation(x, weight, bias, "quick_gelu")
    assert relative_error(actual, hidden * torch.sigmoid(1.702 * hidden)) < tolerance(on)
    assert (ops.last_backend("linear_activation"), ops.last_backend("activation")) == ("reference", backend)


@pytest.mark.parametrize(("dim", "limit"), [(128, math.inf), (16, 30), (80, math.inf)])
def test_causal_attention(on, dim, limit):
    lengths = [300, 1, 128]
    qkv = randn(sum(lengths), 4, dim, **on)
    out = attention(qkv, 2, Sequences.of(lengths, qkv.device), dim**-0.5, limit=limit, causal=True)
    for sequence, actual in zip(qkv.double().split(lengths), out.split(lengths), strict=True):
        q, k, v = sequence.transpose(0, 1).split([2, 1, 1])
        scores = q @ k.mT * dim**-0.5
        scores[:, torch.ones_like(scores[0]).tril() == 0] = -torch.inf
        assert relative_error(actual, (scores.softmax(-1) @ v).transpose(0, 1)) < tolerance(on)


@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "dim", "radius"),
    [
        (2, 2, 64, None),
        (4, 2, 256, 40),
        (4, 2, 256, None),
        (2, 1, 512, None),
        (2, 2, 72, None),
        (2, 1, 88, 40),
        (1, 1, 128, 0),
    ],
)
@pytest.mark.parametrize("limit", [math.inf, 30])
def test_attention(on, backend, q_heads, kv_heads, dim, radius, limit):
    lengths = [300, 1, 128, 37]
    qkv = randn(sum(lengths), q_heads + 2 * kv_heads, dim, **on)
    out = attention(qkv, q_heads, Sequences.of(lengths, qkv.device), 2 * dim**-0.5, radius, limit)
    assert ops.last_backend("attention") == backend
    for sequence, actual in zip(qkv.double().split(lengths), out.split(lengths), strict=True):
        q, k, v = sequence.transpose(0, 1).split([q_heads, kv_heads, kv_heads])
        k, v = (x.repeat_interleave(q_heads // kv_heads, 0) for x in (k, v))
        scores = q @ k.mT * 2 * dim**-0.5
        if radius is not None:
            scores[:, torch.ones_like(scores[0]).tril(radius).triu(-radius) == 0] = -torch.inf
        assert relative_error(actual, (scores.softmax(-1) @ v).transpose(0, 1)) < tolerance(on)


@pytest.mark.parametrize("radius", [None, 3])
def test_attention_keeps_sequences_of_one_length_apart(on, radius):
    qkv = randn(3 * 20, 6, 16, **on)
    alone = [attention(sequence, 2, Sequences.of([20], qkv.device), 0.25, radius) for sequence in qkv.split(20)]
    together = attention(qkv, 2, Sequences.of([20] * 3, qkv.device), 0.25, radius)
    assert relative_error(together, torch.cat(alone)) < tolerance(on)


@pytest.mark.parametrize("score", [50, -50, 200, -200])
def test_attention_with_every_score_at_its_limit(on, score):
    qkv = randn(200, 3, 64, **on)
    qkv[:, 0], qkv[:, 1] = 1, score / 64
    out = attention(qkv, 1, Sequences.of([200], qkv.device), 1.0, limit=abs(score))
    assert relative_error(out, qkv[:, 2:].double().mean(0).expand_as(out)) < tolerance(on)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dim", [64, 72])
def test_attention_keeps_a_nan_inside_its_sequence(on, dim):
    qkv = randn(300, 3, dim, **on)
    sequences = Sequences.of([150, 20, 130], qkv.device)
    clean = attention(qkv, 1, sequences, 0.1)
    qkv[150:170] = torch.nan
    same = (attention(qkv, 1, sequences, 0.1) == clean).flatten(1).all(1)
    assert (~same).nonzero().flatten().tolist() == list(range(150, 170))


@pytest.mark.parametrize("limit", [math.inf, 30])
def test_attention_gives_a_sequence_the_same_bits_beside_a_longer_one(on, limit):
    qkv = randn(700, 3, 16, **on)
    alone = attention(qkv[:100], 1, Sequences.of([100], qkv.device), 0.25, limit=limit)
    beside = attention(qkv, 1, Sequences.of([100, 600], qkv.device), 0.25, limit=limit)
    assert torch.equal(alone, beside[:100])
