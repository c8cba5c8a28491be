import pytest
import torch

from patchline import PatchlineError, ops
from tests.helpers import assert_rounded, randn


def make(layout, channels=3, **options):
    weight = [(1 + c / 7) / 60 for c in range(channels)]
    return ops.InputNorm(weight, [-1.5 - c / 9 for c in range(channels)], layout, **options)


def pixels(*shape, device="cpu"):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)


def expected(norm, x):
    weight, bias = (torch.tensor(values, dtype=torch.float64, device=x.device) for values in (norm.weight, norm.bias))
    if norm.layout == "images":
        return x.double() * weight[:, None, None] + bias[:, None, None]
    count = x.shape[-1] // len(weight)
    spread = torch.Tensor.repeat_interleave if norm.layout == "channels_first" else torch.Tensor.repeat
    return x.double() * spread(weight, count) + spread(bias, count)


def check(norm, x, actual):
    assert ops.last_backend("input_norm") == "triton"
    assert actual.shape == x.shape
    assert_rounded(actual, expected(norm, x), slack=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 4, 7])
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("images", lambda c: (2, c, 37, 29)),
        ("images", lambda c: (c, 32, 48)),
        ("channels_first", lambda c: (9, c * 392)),
        ("channels_last", lambda c: (2, 5, c * 256)),
        ("channels_last", lambda c: (31, 17, c)),
    ],
)
def test_layouts_and_channel_counts(kernel_device, layout, shape, channels):
    norm, x = make(layout, channels), pixels(*shape(channels), device=kernel_device)
    check(norm, x, norm(x))


@pytest.mark.parametrize("source", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtypes(kernel_device, source, target):
    norm, x = make("channels_first"), pixels(5, 588, device=kernel_device).to(source)
    out = norm(x, target)
    assert out.dtype == target
    check(norm, x, out)


@pytest.mark.parametrize("layout", ["images", "channels_first", "channels_last"])
def test_strided_input_and_output(kernel_device, layout):
    norm, x = make(layout), pixels(4, 20, 30, 3, device=kernel_device).permute(0, 3, 1, 2)[::2, :, 1:, :27]
    backing = torch.full((2, 3, 19, 54), torch.nan, device=kernel_device)
    out = backing[..., ::2]
    assert norm(x, out=out) is out
    check(norm, x, out)
    assert backing[..., 1::2].isnan().all()


@pytest.mark.parametrize("layout", ["images", "channels_first", "channels_last"])
def test_reference(layout):
    norm, x = make(layout), pixels(2, 3, 8, 24)[..., ::2]
    assert_rounded(norm(x, torch.bfloat16), expected(norm, x), slack=1e-6)
    assert ops.last_backend("input_norm") == "reference"


def test_empty(kernel_device):
    out = make("channels_last")(pixels(0, 768, device=kernel_device), torch.bfloat16)
    assert (out.shape, out.dtype) == ((0, 768), torch.bfloat16)


def test_casting_the_module_does_not_round_its_constants():
    x = pixels(3, 4, 4)
    assert torch.equal(make("images").to(torch.bfloat16)(x), make("images")(x))


def test_identity_is_a_cast():
    norm, x = ops.InputNorm([(1 / 255) * 255] * 3, [0.0] * 3), randn(3, 4, 4)
    assert norm.is_identity
    assert norm(x) is x
    assert torch.equal(norm(pixels(3, 4, 4), torch.float16), pixels(3, 4, 4).half())


def test_nothing_is_normalised_twice():
    once = make("images")(pixels(3, 4, 4))
    assert torch.equal(make("images", enabled=False)(once, torch.bfloat16), once.bfloat16())
    with pytest.raises(PatchlineError, match="came out of an InputNorm"):
        make("images")(once)
    with pytest.raises(PatchlineError, match="switched off"):
        make("images", enabled=False)(pixels(3, 4, 4))


def test_gradients_reach_float_input(kernel_device):
    norm, x = make("channels_last"), randn(2, 3, device=kernel_device).requires_grad_()
    norm(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([norm.weight] * 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make("images")(pixels(8, 8, 3)), r"\[8, 8, 3\].*\[\.\.\., 3, height, width\]"),
        (lambda: make("channels_last")(pixels(8, 8)), "multiple of 3"),
        (lambda: make("images")(pixels(3, 2, 2).int()), "int32"),
        (lambda: make("images")(pixels(3, 2, 2), torch.int8), "float dtype"),
        (lambda: make("images")(pixels(3, 2, 2), out=torch.empty(3, 2, 3)), "out is"),
        (lambda: make("images")(pixels(3, 2, 2), out=torch.empty(1).expand(3, 2, 2)), "share memory"),
        (lambda: make("chw"), "layout 'chw'"),
        (lambda: ops.InputNorm([1, 2], [0]), "2 values"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(PatchlineError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "step"), [("channels_first", 1), ("channels_last", 1), ("channels_first", 2)])
def test_more_than_2_to_the_31_elements(layout, step):
    norm = make(layout)
    x = torch.randint(256, (2**31 // 1176 + 5000, 1176 * step), dtype=torch.uint8, device="cuda")[:, ::step]
    out = norm(x, torch.bfloat16)
    for rows in (slice(0, 100), slice(-6000, None)):
        check(norm, x[rows], out[rows])
