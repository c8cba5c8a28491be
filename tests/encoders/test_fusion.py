import copy

import pytest
import torch
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import patchline
from patchline.ops._qk_norm_kernels import backward_op, forward_op
from tests.helpers import randn, relative_error
from tests.seeded_models import GEMMA4_TEXT, SMALL, TEXT, VISION_CONFIGS, seeded

MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "experts_implementation": "eager"}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
NEXT = MOE | LINEAR | {"shared_expert_intermediate_size": 16, "layer_types": ["linear_attention", "full_attention"]}
GLM = {key: MOE[key] for key in MOE if key != "num_experts"} | {"n_routed_experts": 2, "use_qk_norm": True}
# model class, its settings, and how many norms it has to fuse
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", TEXT, 4),
    "qwen3-moe": ("Qwen3MoeForCausalLM", TEXT | MOE, 4),
    "qwen3-next": ("Qwen3NextForCausalLM", TEXT | NEXT, 2),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", VISION_CONFIGS["Qwen3VL"], 4),
    "llama4": ("Llama4ForCausalLM", TEXT | {"intermediate_size_mlp": 48, "moe_layers": []}, 2),
    "hunyuan": ("HunYuanDenseV1ForCausalLM", TEXT, 4),
    "apertus": ("ApertusForCausalLM", TEXT, 4),
    "glm4-moe": ("Glm4MoeForCausalLM", TEXT | GLM, 4),
    "gemma3": ("Gemma3ForCausalLM", TEXT, 4),
    "gemma4": ("Gemma4ForCausalLM", GEMMA4_TEXT, 4),
    "glm-ocr": ("GlmOcrForConditionalGeneration", VISION_CONFIGS["GlmOcr"] | {"image_token_id": 63}, 4),
    "sapiens2": ("Sapiens2Model", VISION_CONFIGS["Sapiens2"], 4),
}


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class BailingAttention(nn.Module):
    """Bailing MoE's form: both norms read transposed views of one fused QKV."""

    head_dim = 16

    def __init__(self, norm=Qwen3RMSNorm):
        super().__init__()
        torch.manual_seed(0)
        self.query_key_value = nn.Linear(32, 8 * 16)
        self.query_layernorm, self.key_layernorm = norm(16), norm(16)
        for module in (self.query_layernorm, self.key_layernorm):
            nn.init.normal_(module.weight, 1, 0.2)

    def forward(self, x):
        q, k, v = self.query_key_value(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        q, k = self.query_layernorm(q), self.key_layernorm(k)
        return nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def build(name, device, dtype=torch.float32):
    model = BailingAttention() if name == "bailing" else seeded(FAMILIES[name][0], **FAMILIES[name][1])
    inputs = {"input_ids": (torch.arange(14, device=device).view(2, 7) * 5 % 50) + 3}
    if name == "glm-ocr":  # Its QK-norms are in the vision tower.
        ids = inputs["input_ids"][:1].index_fill(1, torch.arange(1, 5, device=device), 63)
        image = {
            "pixel_values": randn(16, 1176, device=device, dtype=dtype),
            "image_grid_thw": ids.new_tensor([[1, 4, 4]]),
        }
        inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 63).long(), **image}
    elif name in ("sapiens2", "bailing"):
        key, shape = ("x", (2, 7, 32)) if name == "bailing" else ("pixel_values", (2, 3, 64, 64))
        inputs = {key: randn(*shape, device=device, dtype=dtype)}
    return model.to(device, dtype), inputs


def outputs_and_gradients(model, inputs):
    model.zero_grad()
    out = model(**inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    (out.float() * randn(*out.shape, device=out.device, seed=5)).sum().backward()
    gradients = {name: p.grad.flatten() for name, p in model.named_parameters() if p.grad is not None}
    of_norms = [gradient for name, gradient in gradients.items() if "norm" in name]
    return out.detach(), torch.cat(list(gradients.values())), torch.cat(of_norms)


@pytest.mark.parametrize("name", [*FAMILIES, "bailing"])
def test_float32_outputs_gradients_and_greedy_tokens(kernel_device, name):
    model, inputs = build(name, kernel_device)

    def run():
        tokens = model.generate(**inputs, max_new_tokens=3, do_sample=False).tolist() if "input_ids" in inputs else None
        return tokens, outputs_and_gradients(model, inputs)

    keys, (their_tokens, theirs) = list(model.state_dict()), run()
    fusion = patchline.fuse_qk_norm(model)
    assert (len(fusion.fused), fusion.left) == (FAMILIES[name][2] if name in FAMILIES else 2, {})
    forward_op.last = backward_op.last = None
    our_tokens, ours = run()
    assert forward_op.last == backward_op.last == "triton"
    assert (our_tokens, list(model.state_dict())) == (their_tokens, keys)
    assert max(map(relative_error, ours, theirs)) < 1e-5


@pytest.mark.parametrize("name", [*FAMILIES, "bailing"])
def test_each_family_keeps_its_cast_order(device, name):
    """In bfloat16 on the GPU, and on the reference here, since the interpreter does not round as a GPU does."""
    model, inputs = build(name, device, torch.bfloat16)
    theirs, fusion = outputs_and_gradients(model, inputs), patchline.fuse_qk_norm(model)
    for norm in map(model.get_submodule, fusion.fused):
        x = randn(50, 4, len(getattr(norm, "weight", range(16))), device=device, dtype=torch.bfloat16)
        assert (norm(x) != type(norm).forward(norm, x)).float().mean() < 0.002  # Another order changes a quarter.
    assert max(map(relative_error, outputs_and_gradients(model, inputs), theirs)) < 4 * torch.finfo(torch.bfloat16).eps


def test_autocast_keeps_the_output_dtype(kernel_device):
    model, inputs = build("qwen3", kernel_device)
    with torch.autocast(kernel_device, torch.float16):
        theirs = outputs_and_gradients(model, inputs)
        norm = model.get_submodule(patchline.fuse_qk_norm(model).fused[0])
        assert norm(randn(3, 16, device=kernel_device, dtype=torch.float16)).dtype == torch.float32
        assert (
            max(map(relative_error, outputs_and_gradients(model, inputs), theirs)) < 4 * torch.finfo(torch.float16).eps
        )


def test_a_fused_model_compiles_to_one_graph(kernel_device):
    model, inputs = build("bailing", kernel_device)
    theirs = outputs_and_gradients(model, inputs)
    patchline.fuse_qk_norm(model)
    forward_op.last = backward_op.last = None
    ours = outputs_and_gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs)
    assert forward_op.last == backward_op.last == "triton"
    assert max(map(relative_error, ours, theirs)) < 1e-5


def test_undo_copies_and_fusing_twice():
    model, inputs = build("bailing", "cpu")
    first, second = patchline.fuse_qk_norm(model), patchline.fuse_qk_norm(model)
    assert first.fused == second.fused == ["query_layernorm", "key_layernorm"]
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.key_layernorm.weight)
    assert not twin.key_layernorm(randn(2, 16)).any()
    assert model.key_layernorm(randn(2, 16).double()).dtype == torch.float64
    second.undo()
    first.undo()
    forward_op.last = None
    model(**inputs)
    assert forward_op.last is None


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [("Olmo2ForCausalLM", TEXT | {"num_key_value_heads": 2}), ("InternVLVisionModel", SMALL | {"use_qk_norm": True})],
    ids=["olmo2", "internvit"],
)
def test_a_norm_over_the_whole_width_is_left(class_name, settings):
    fusion = patchline.fuse_qk_norm(seeded(class_name, **settings))
    assert (fusion.fused, len(fusion.left)) == ([], 4)
    assert all("whole hidden width" in reason for reason in fusion.left.values())


@pytest.mark.parametrize(
    "change",
    [
        lambda self, x, norm: norm(x - x.mean(-1, keepdim=True)),
        lambda self, x, norm: norm(x) * 1.001,
        lambda self, x, norm: norm(x.clamp(-100, 100)),
        lambda self, x, norm: nn.functional.dropout(norm(x), 0.1, self.training),
        lambda self, x, norm: x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon) * self.weight,
    ],
)
def test_other_arithmetic_is_left(change):
    class Lookalike(Qwen3RMSNorm):
        def forward(self, x):
            return change(self, x, super().forward)

    fusion = patchline.fuse_qk_norm(BailingAttention(Lookalike).eval())
    assert fusion.fused == []
    assert "not confirmed" in fusion.left["query_layernorm"]
