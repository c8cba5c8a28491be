"""Compile the kernels for GPUs that need not be there, and print what each one needs as a line of JSON.

Run it without TRITON_INTERPRET, as `python -m tests.ops.ahead_of_time 86:geglu/no-tma '90:attention*'`. The ops run on
tensors without data, and choose their tiles as they would on that GPU. Each launch is compiled and then dropped.
"""

import fnmatch
import functools
import importlib
import json
import math
import os
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import patchline
from patchline import ops
from patchline.ops import _dispatch, _qk_norm_kernels, _resize_views_kernels, _triton
from patchline.ops._views import ViewLayout, whole_views
from patchline.ops.kernels.activation import activate
from patchline.ops.kernels.attention import Sequences, attention
from patchline.ops.kernels.float8 import empty_matrix
from patchline.ops.kernels.geglu import geglu
from patchline.ops.kernels.layer_norm import layer_norm
from patchline.ops.kernels.linear_activation import linear_activation
from patchline.ops.kernels.qkv_norm_rope import Rope, qkv_norm_rope_, rope_
from patchline.ops.kernels.qkv_projection import qkv_projection
from patchline.ops.kernels.residual_norm import residual_norm_

META = torch.device("meta")
TOKENS = 300
FP8_ROUNDING_CONSTANT = "49C00000"  # 1.5 * 2**20 as PTX writes it, which only `to_float8` uses


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def fp8(rows, width):
    return empty_matrix(empty(rows, width), width, float8=True)


def run_layer_norm(float8):
    layer_norm(empty(TOKENS, 1152), floats(1152), empty(1152), empty(1152), 1e-6, float8=float8)


def run_residual_norm(float8):
    residual_norm_(empty(TOKENS, 768), empty(TOKENS, 768), empty(768), empty(768), 1e-6, float8=float8)


def run_linear_activation(function):
    linear_activation(empty(TOKENS, 1024), empty(4096, 1024), empty(4096), function)


def with_gemm(choice, case):
    with mock.patch.dict(os.environ, PATCHLINE_GEMM=choice):
        case()


def run_attention(q_heads, kv_heads, dim, radius=None, limit=math.inf, causal=False, dtype=torch.bfloat16):
    qkv = empty(TOKENS, q_heads + 2 * kv_heads, dim, dtype=dtype)
    attention(qkv, q_heads, Sequences.of([TOKENS], META), dim**-0.5, radius, limit, causal=causal)


def run_qkv_projection(x, weight):
    rope = Rope(empty(TOKENS, 2, dtype=torch.int32), 64, 100.0)
    qkv_projection(x, weight, floats(64), floats(64), rope, 12, 1e-6)


def run_qk_norm_backward():
    x = empty(TOKENS, 8, 128)
    _qk_norm_kernels.launch_backward(x, x, empty(128), x, _qk_norm_kernels.Arithmetic(1e-6, 0.0, True))


def run_resize(resample, in_float, layout, fill=0):
    views = whole_views(np.array([[48, 64]]))
    views["resized"] = views["length"] = views["canvas"] = 32
    views["fill"] = fill
    _resize_views_kernels.launch([torch.zeros(3 * 48 * 64, dtype=torch.uint8)], views, resample, in_float, layout)


def run_input_norm(layout, pixels):
    ops.InputNorm([1, 2, 3], [0, 0, 0], layout)(pixels, torch.bfloat16)


# Each case calls an op at the sizes of a real model.
CASES = {
    "input_norm": lambda: run_input_norm("channels_last", empty(TOKENS, 768, dtype=torch.uint8)),
    "input_norm_strided": lambda: run_input_norm("images", empty(2, 224, 224, 3).permute(0, 3, 1, 2)),
    "qk_norm": lambda: ops.qk_norm(empty(TOKENS, 32, 128), empty(TOKENS, 8, 128), empty(128), empty(128)),
    "qk_norm_backward": run_qk_norm_backward,
    "resize": lambda: run_resize("bicubic", False, ViewLayout(False, 16)),
    "resize_in_float": lambda: run_resize("lanczos", True, ViewLayout(True)),
    "resize_nearest": lambda: run_resize("nearest", False, ViewLayout(True, 8, 2), fill=0x7F7F7F),
    "layer_norm": lambda: run_layer_norm(False),
    "residual_norm": lambda: run_residual_norm(False),
    "qkv_norm_rope": lambda: qkv_norm_rope_(
        empty(TOKENS, 8, 256), floats(256), floats(256), floats(TOKENS, 2, 1, 128), 4, 1e-6
    ),
    "rope": lambda: rope_(empty(TOKENS, 48, 64), floats(TOKENS, 2, 1, 32), 16),
    "attention_64": lambda: run_attention(12, 12, 64),
    "attention_64_float16": lambda: run_attention(12, 12, 64, dtype=torch.float16),
    "attention_64_bounded": lambda: run_attention(12, 12, 64, limit=32),
    "attention_72": lambda: run_attention(16, 16, 72),
    "attention_88": lambda: run_attention(16, 16, 88),
    "attention_128_causal": lambda: run_attention(16, 8, 128, causal=True),
    "attention_256": lambda: run_attention(4, 2, 256),
    "attention_256_window": lambda: run_attention(4, 2, 256, radius=512),
    "attention_512": lambda: run_attention(4, 1, 512),
    "activation_gated": lambda: activate(empty(TOKENS, 8192), "silu", gated=True),
    "activation_float32": lambda: activate(floats(TOKENS, 3072), "tanh_gelu"),
    "float8_activation": lambda: activate(empty(TOKENS, 4304), "tanh_gelu", float8=True),
    "float8_activation_gelu": lambda: activate(empty(TOKENS, 1536), "gelu", float8=True),
    "float8_layer_norm": lambda: run_layer_norm(True),
    "float8_residual_norm": lambda: run_residual_norm(True),
}
GEMMS = {
    "quick_gelu": lambda: run_linear_activation("quick_gelu"),
    "gelu": lambda: run_linear_activation("gelu"),
    "float8_quick_gelu": lambda: linear_activation(fp8(TOKENS, 1024), fp8(4096, 1024), empty(4096), "quick_gelu", 90),
    "float8_geglu": lambda: geglu(fp8(TOKENS, 768), fp8(6144, 768)),
    "float8_qkv_projection": lambda: run_qkv_projection(fp8(TOKENS, 768), fp8(2304, 768)),
    "geglu": lambda: geglu(empty(TOKENS, 768), empty(6144, 768)),
    "swiglu": lambda: geglu(empty(TOKENS, 2048), empty(12288, 2048), silu=True),
    "qkv_projection": lambda: run_qkv_projection(empty(TOKENS, 768), empty(2304, 768)),
}
for choice in ("auto", "no-tma"):
    CASES |= {f"{name}/{choice}": functools.partial(with_gemm, choice, case) for name, case in GEMMS.items()}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps a target and its kernels for each device.

    def get_current_stream(self, device):
        return 0


def compiled_by(case, capability):
    """Run `case`, and return each kernel that it launches beside its binary for a GPU of that compute capability."""
    compiled = []

    def compile_only(kernel, grid, *args, **kwargs):
        compiled.append((kernel, kernel.run(*args, grid=grid, warmup=True, **kwargs)))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    for op in _dispatch._OPS.values():
        op.backends["meta"] = op.backends["cuda"]
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", lambda *bound: functools.partial(compile_only, *bound)),
        mock.patch.object(_triton, "capability", return_value=capability),
    ):
        case()
    return compiled


def name_of(function):
    return f"{function.fn.__module__}.{function.fn.__name__}"


def launched_kernels():
    """Name the package's Triton functions that no other one calls."""
    functions = set()
    for module in pkgutil.walk_packages(patchline.__path__, "patchline."):
        path = module.module_finder.find_spec(module.name).origin
        if path.endswith(".py") and "jit" in Path(path).read_text():
            members = vars(importlib.import_module(module.name)).values()
            functions |= {member for member in members if isinstance(member, triton.JITFunction)}
    called = {name_of(callee) for function in functions for callee in callees(function)}
    return sorted(set(map(name_of, functions)) - called)


def callees(function):
    used = map(function.fn.__globals__.get, function.fn.__code__.co_names)
    return [value for value in used if isinstance(value, triton.JITFunction)]


def main(requests):
    print(json.dumps(launched_kernels()))
    for request in requests:
        capability, pattern = request.split(":")
        for name in fnmatch.filter(CASES, pattern):
            if name.startswith("float8") and int(capability) < 89:
                continue
            for kernel, binary in compiled_by(CASES[name], int(capability)):
                facts = {"case": name, "capability": int(capability), "kernel": name_of(kernel)}
                facts["shared_memory"] = binary.metadata.shared
                facts["tensor_memory"] = binary.metadata.tmem_size or 0
                facts["fp_fusion"] = binary.metadata.enable_fp_fusion
                facts["has_product"] = "tt.dot" in binary.asm["ttir"]
                facts["tensor_cores"] = "mma" in binary.asm["ptx"]
                facts["tma"] = "cp.async.bulk" in binary.asm["ptx"]
                facts["truncates_to_float16"] = "cvt.rz.f16.f32" in binary.asm["ptx"]
                facts["rounds_to_fp8_first"] = FP8_ROUNDING_CONSTANT in binary.asm["ptx"]
                print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
