"""`fuse_qk_norm` on a Qwen3-0.6B-shaped model with seeded bf16 weights, and the two choices behind the op:
how it is registered, and whether q and k take one launch or two streams.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import patchline
from benchmarks.common import arguments, for_gpu, milliseconds, record
from patchline.ops import _qk_norm_autograd as routes
from patchline.ops._qk_norm_kernels import Arithmetic

ARITHMETIC = Arithmetic(1e-6, 0.0, True)
SHAPES = [(1, 16, 8, 128), (32, 32, 8, 128), (4096, 32, 8, 128), (76032, 12, 12, 64)]  # tokens, heads of q and k, dim


def qwen3() -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, tie_word_embeddings=True)).bfloat16()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.2)
    return model


def whole_model() -> dict[str, Any]:
    model, ids = qwen3(), torch.randint(151936, (8, 2048), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    @torch.no_grad()
    def decode() -> None:
        cache = None
        for step in range(8):
            cache = model(ids[:, step : step + 1], past_key_values=cache, use_cache=True).past_key_values

    def train() -> None:
        model(ids[:4], labels=ids[:4], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    prefill = torch.no_grad()(lambda: model(ids, logits_to_keep=1))
    results = {}
    for name, work in {"prefill_8x2048": prefill, "decode_8x8": decode, "train_4x2048": train}.items():
        times: dict[str, list[float]] = {"unfused": [], "fused": []}
        peaks = {}
        for _ in range(8):  # In turns, so that drift hits both alike. The first round warms up.
            for side in times:
                fusion = patchline.fuse_qk_norm(model) if side == "fused" else None
                torch.cuda.reset_peak_memory_stats()
                times[side].append(round(milliseconds(work), 2))
                peaks[side] = round(torch.cuda.max_memory_allocated() / 1e6, 1)
                if fusion is not None:
                    fusion.undo()
        medians = {side: statistics.median(values[1:]) for side, values in times.items()}
        results[name] = {
            side: {"ms": medians[side], "min": min(values[1:]), "max": max(values[1:]), "peak_mb": peaks[side]}
            for side, values in times.items()
        } | {"speedup": round(medians["unfused"] / medians["fused"], 3)}
    return results


@torch.no_grad()
def host_microseconds() -> dict[str, float]:
    """One norm on one token, where the host is all that costs."""
    norm, x = Qwen3RMSNorm(128).to("cuda", torch.bfloat16), torch.randn(1, 16, 128, device="cuda").bfloat16()
    inputs = (x, None, norm.weight, None)
    calls: dict[str, Callable[[], object]] = {
        "transformers": lambda: norm.forward(x),
        "bare_launch": lambda: routes.normalise(*inputs, ARITHMETIC),
        "autograd_function": lambda: routes.EagerNorm.apply(*inputs, *ARITHMETIC),
        "custom_op": lambda: routes.compiled_norm(*inputs, *ARITHMETIC),
    }
    return {
        name: round(1000 * statistics.median(milliseconds(call, 300) for _ in range(7)), 1)
        for name, call in calls.items()
    }


def graph_microseconds(tokens: int, q_heads: int, kv_heads: int, dim: int) -> dict[str, float]:
    """Twenty dependent calls in one graph, as in a stack of layers."""
    qkv = torch.randn(tokens, q_heads + 2 * kv_heads, dim, device="cuda", dtype=torch.bfloat16)
    (q, k, _), weight, side = qkv.split([q_heads, kv_heads, kv_heads], 1), qkv[0, 0].clone(), torch.cuda.Stream()

    def two_streams() -> None:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            routes.normalise(k, None, weight, None, ARITHMETIC)
        routes.normalise(q, None, weight, None, ARITHMETIC)
        main.wait_stream(side)

    results = {}
    ways = {"one_launch": lambda: routes.normalise(q, k, weight, weight, ARITHMETIC), "two_streams": two_streams}
    for name, call in ways.items():
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(20):
                call()
        results[name] = round(1000 * statistics.median(milliseconds(graph.replay, 10) for _ in range(7)) / 20, 2)
    return results


def main() -> None:
    options = for_gpu(arguments(__doc__))
    results = {
        "host_us_per_call": host_microseconds(),
        "graph_us_per_call": {"x".join(map(str, shape)): graph_microseconds(*shape) for shape in SHAPES},
    }
    model = whole_model()
    ratios = {f"Qwen3-0.6B {work.partition('_')[0]} / unfused": result["speedup"] for work, result in model.items()}
    record(results | model, options, ratios)


if __name__ == "__main__":
    main()
