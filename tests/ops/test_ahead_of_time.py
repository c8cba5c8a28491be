"""Every kernel compiles for each GPU generation, and fits into its shared memory. None of this needs a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The kB that one block may use, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
# Each kernel where shared memory is scarcest, Hopper's largest tiles, and a T4.
QUICK = [
    *(f"89:{name}" for name in ("input_norm", "qk_norm*", "resize", "*layer_norm", "residual_norm", "qkv_norm_rope")),
    *(f"89:{name}" for name in ("attention_72", "attention_512", "geglu/*", "quick_gelu/*", "qkv_projection/no-tma")),
    *(
        f"90:{name}"
        for name in ("attention_64", "attention_512", "*quick_gelu/auto", "*geglu/auto", "*projection/auto")
    ),
    "75:attention_64_float16",
]


def compile_cases(requests):
    """Return the names of the package's kernels, and the facts of each launch that the requested cases make."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PATCHLINE")}
    environment |= {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    command = [sys.executable, "-m", "tests.ops.ahead_of_time", *requests]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels, *launches = map(json.loads, result.stdout.splitlines())
    return kernels, launches


def check(launches):
    for launch in launches:
        assert launch["capability"] >= 80, launch  # Older GPUs get the reference of attention.
        assert launch["shared_memory"] <= 1024 * SHARED_MEMORY[launch["capability"]], launch
        assert launch["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, launch
        assert launch["fp_fusion"], launch
        assert launch["tensor_cores"] == launch["has_product"], launch
        assert launch["rounds_to_fp8_first"] or not launch["truncates_to_float16"], launch
        if launch["case"].endswith("/no-tma") or launch["capability"] not in (90, 100):
            assert not launch["tma"], launch
        # Without TMA, a fused GEMM takes the place of cuBLAS only on request.
        if launch["case"].endswith("/auto") and launch["has_product"]:
            assert launch["capability"] in (90, 100), launch


def test_every_kernel_compiles_and_fits():
    kernels, launches = compile_cases(QUICK)
    assert {launch["kernel"] for launch in launches} == set(kernels), "each kernel needs a case in ahead_of_time.py"
    check(launches)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_case_compiles_and_fits(capability):
    _, launches = compile_cases([f"{capability}:*"])
    assert launches
    check(launches)
