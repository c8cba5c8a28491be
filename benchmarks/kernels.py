"""The fused normalise and QK-norm against the device's copy bandwidth, and QK-norm against its peers.

Calls are replayed from a CUDA graph, so the host is not in the figures. FlashInfer is a peer if it is installed.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.common import DEVICE, arguments, for_gpu, milliseconds, record, spread
from patchline import ops

# tokens, q heads, kv heads, head dim
_QK_SHAPES = [
    *((32, 32, 8, 128), (4096, 32, 8, 128), (76032, 12, 12, 64), (34176, 4, 2, 256)),
    *((65536, 16, 16, 72), (65536, 16, 16, 96), (65536, 4, 1, 512)),
]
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


def main() -> None:
    options = for_gpu(arguments(__doc__))
    source = torch.empty(2**16 if options.smoke else 2**30, dtype=torch.uint8, device=DEVICE)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    # Not from a graph, where a copy goes to the slower copy engines.
    copy_speed = 2 * source.nbytes / (1000 * statistics.median(milliseconds(copy, 5 * _CALLS) for _ in range(7)))
    shapes = [(2, 4, 2, 72)] if options.smoke else _QK_SHAPES
    results = {
        "copy_gb_per_s": round(copy_speed / 1e3),
        "normalise": normalise(8 if options.smoke else 300_000, copy_speed),
        "qk_norm": {"x".join(map(str, shape)): qk_norm(*shape, copy_speed) for shape in shapes},
    }
    record(results, options)


if __name__ == "__main__":
    main()
