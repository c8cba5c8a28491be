"""The fused normalise and QK-norm against the device's copy bandwidth, and QK-norm against its peers.
Also each way of running the encoders' fused GEMMs, and attention against PyTorch's.

Calls are replayed from a CUDA graph, so the host is not in the figures. FlashInfer is a peer if it is installed.
"""

import functools
import importlib.util
import os
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.common import DEVICE, arguments, for_gpu, milliseconds, record, runs_float8, spread
from patchline import ops
from patchline.ops.kernels.activation import FUNCTIONS
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.float8 import quantize
from patchline.ops.kernels.geglu import geglu
from patchline.ops.kernels.gemm import CHOICES, GEMM
from patchline.ops.kernels.linear_activation import linear_activation
from patchline.ops.kernels.qkv_norm_rope import Rope
from patchline.ops.kernels.qkv_projection import qkv_projection

# tokens, q heads, kv heads, head dim
_QK_SHAPES = [
    *((32, 32, 8, 128), (4096, 32, 8, 128), (76032, 12, 12, 64), (34176, 4, 2, 256)),
    *((65536, 16, 16, 72), (65536, 16, 16, 96), (65536, 4, 1, 512)),
]
# tokens, depth and the weight's rows, as in EmbeddingGemma 2's vision tower and in CLIP L/14
_GEMM_SHAPES = {"geglu": (76032, 768, 6144), "qkv_projection": (76032, 768, 2304), "quick_gelu": (65792, 1024, 4096)}
# images, tokens, heads, head dim
_ATTENTION_SHAPES = [(32, 2376, 12, 64), (128, 729, 16, 72), (512, 196, 12, 64), (256, 257, 16, 80)]
_CALLS = 10


def microseconds(call: Callable[[], object]) -> dict[str, float]:
    def calls() -> None:
        for _ in range(_CALLS):
            call()

    calls()
    replay = calls
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        replay = graph.replay

    return spread([1000 * milliseconds(replay, _CALLS) / _CALLS for _ in range(7)], 2)


def normalise(patches: int, copy_speed: float) -> dict[str, Any]:
    shapes = {
        f"{layout}, {side}": (patches, 3 * side**2)
        for layout in ("channels_first", "channels_last")
        for side in (14, 16)
    }
    results = {}
    for name, shape in (shapes | {"images, 224": (patches // 196 + 1, 3, 224, 224)}).items():
        norm = ops.InputNorm((0.017, 0.018, 0.016), (-2.1, -2.0, -1.8), name.partition(",")[0])
        pixels = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
        time = microseconds(functools.partial(norm, pixels, out=torch.empty_like(pixels, dtype=torch.bfloat16)))
        results[name] = {"us": time, "share_of_copy": round(3 * pixels.numel() / time["median"] / copy_speed, 3)}
    return results


def qk_norm(tokens: int, q_heads: int, kv_heads: int, dim: int, copy_speed: float) -> dict[str, Any]:
    qkv = torch.randn(tokens, q_heads + 2 * kv_heads, dim, device=DEVICE, dtype=torch.bfloat16)
    (q, k, _), weight = qkv.split([q_heads, kv_heads, kv_heads], 1), qkv[0, 0].clone()

    def plain(x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, (dim,), weight, 1e-6)

    def both(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return plain(q), plain(k)

    calls: dict[str, Callable[[], object]] = {
        "patchline": lambda: ops.qk_norm(q, k, weight, weight),
        "torch_2d": lambda: both(q.reshape(-1, dim), k.reshape(-1, dim)),
    }
    if DEVICE == "cuda":
        torch.compiler.reset()
        calls["compiled"] = functools.partial(torch.compile(both, dynamic=False), q, k)
        if importlib.util.find_spec("flashinfer"):
            from flashinfer.norm import rmsnorm

            calls["flashinfer_2d"] = lambda: [rmsnorm(x.reshape(-1, dim), weight) for x in (q, k)]
            calls["flashinfer_3d"] = lambda: [rmsnorm(x, weight) for x in (q, k)]
    times, moved = {name: microseconds(call) for name, call in calls.items()}, 2 * (q.nbytes + k.nbytes)
    ours = times["patchline"]["median"]
    speedups = {name: round(time["median"] / ours, 2) for name, time in times.items() if name != "patchline"}
    return {
        "mb": round(moved / 1e6, 1),
        "us": times,
        "share_of_copy": round(moved / ours / copy_speed, 3),
        "speedups": speedups,
    }


def gemm(name: str, tokens: int, depth: int, width: int) -> dict[str, Any]:
    """Time a GEMM and its epilogue with each value of `PATCHLINE_GEMM`, and as compiled PyTorch."""
    x, weight = (torch.randn(rows, depth, device=DEVICE, dtype=torch.bfloat16) for rows in (tokens, width))
    weight *= depth**-0.5
    bias = weight[:, 0].clone()
    norm = torch.ones(64, device=DEVICE)
    rope = Rope(torch.randint(60, (tokens, 2), dtype=torch.int32, device=DEVICE), 64, 100.0)
    table = rope.table

    def plain_geglu() -> torch.Tensor:
        gate, up = F.linear(x, weight).chunk(2, 1)
        return F.gelu(gate, approximate="tanh") * up

    def plain_qkv() -> tuple[torch.Tensor, torch.Tensor]:
        heads = F.rms_norm(F.linear(x, weight).view(tokens, 3, -1, 64), (64,))
        low, high = (heads[:, :2] * norm).view(tokens, -1, 2, 2, 16).unbind(3)
        cos, sin = table[:, None].unbind(2)
        return torch.stack([low * cos - high * sin, high * cos + low * sin], 3).bfloat16(), heads[:, 2].contiguous()

    def plain_quick_gelu() -> torch.Tensor:
        return FUNCTIONS["quick_gelu"](F.linear(x, weight, bias))

    ours, plain = {
        "geglu": (geglu, plain_geglu),
        "qkv_projection": (lambda *both: qkv_projection(*both, norm, norm, rope, width // 192, 1e-6), plain_qkv),
        "quick_gelu": (lambda *both: linear_activation(*both, bias, "quick_gelu", 64), plain_quick_gelu),
    }[name]
    operands = {"bf16": (x, weight)}
    if runs_float8():
        operands["float8"] = (quantize(x, x.dtype), quantize(weight, x.dtype))
    torch.compiler.reset()
    times = {"compiled": microseconds(torch.compile(plain, dynamic=False) if DEVICE == "cuda" else plain)}
    for dtype, both in operands.items():
        for choice in CHOICES:
            with mock.patch.dict(os.environ, {GEMM: choice}):
                times[f"{dtype}, {choice}"] = microseconds(functools.partial(ours, *both))
    speedups = {way: round(times["compiled"]["median"] / time["median"], 2) for way, time in times.items()}
    return {"us": times, "speedups_over_compiled": speedups}


def packed_attention(images: int, tokens: int, heads: int, dim: int) -> dict[str, Any]:
    qkv = torch.randn(images * tokens, 3 * heads, dim, device=DEVICE, dtype=torch.bfloat16)
    sequences = Sequences.of([tokens] * images, qkv.device)
    q, k, v = qkv.view(images, tokens, 3, heads, dim).permute(2, 0, 3, 1, 4)
    times = {
        "patchline": microseconds(lambda: attention(qkv, heads, sequences, dim**-0.5)),
        "torch": microseconds(lambda: F.scaled_dot_product_attention(q, k, v)),
    }
    return {"us": times, "speedup": round(times["torch"]["median"] / times["patchline"]["median"], 2)}


def main() -> None:
    options = for_gpu(arguments(__doc__))
    source = torch.empty(2**16 if options.smoke else 2**30, dtype=torch.uint8, device=DEVICE)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    # Not from a graph, where a copy goes to the slower copy engines.
    copy_speed = 2 * source.nbytes / (1000 * statistics.median(milliseconds(copy, 5 * _CALLS) for _ in range(7)))
    shapes = [(2, 4, 2, 72)] if options.smoke else _QK_SHAPES
    gemm_shapes = dict.fromkeys(_GEMM_SHAPES, (2, 16, 192)) if options.smoke else _GEMM_SHAPES
    attention_shapes = [(1, 4, 1, 72)] if options.smoke else _ATTENTION_SHAPES
    results = {
        "copy_gb_per_s": round(copy_speed / 1e3),
        "normalise": normalise(8 if options.smoke else 300_000, copy_speed),
        "qk_norm": {"x".join(map(str, shape)): qk_norm(*shape, copy_speed) for shape in shapes},
        "gemms": {name: gemm(name, *shape) for name, shape in gemm_shapes.items()},
        "attention": {"x".join(map(str, shape)): packed_attention(*shape) for shape in attention_shapes},
    }
    record(results, options)


if __name__ == "__main__":
    main()
