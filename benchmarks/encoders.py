"""Each packed encoder alone in bf16, against transformers' model with each layer compiled, on seeded weights.

Both get the same batch, which is already on the device. Ours starts from uint8 pixels, and the peer from normalised
ones. The two take turns, so that a change in the GPU's clock reaches both.

Ours is also timed with each other value of `PATCHLINE_GEMM`, and in float8 on a GPU that has it.
"""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from PIL import Image
from transformers.modeling_layers import GradientCheckpointingLayer

import patchline
from benchmarks.common import DEVICE, DTYPE, arguments, for_gpu, milliseconds, record, runs_float8, spread
from benchmarks.seeded import TINY_VIT, save_qwen3_vl_embedding, save_vit
from patchline.ops.kernels.gemm import CHOICES, GEMM
from patchline.pipelines.tools.reference import last_token_features, last_token_inputs


class Model(NamedTuple):
    label: str
    class_name: str
    processor: str
    config: dict[str, Any]
    batch_size: int


_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_QWEN = "Qwen3VLModel"
MODELS = {
    "siglip_base": Model("SigLIP base", "SiglipVisionModel", "Siglip", {}, 512),
    "siglip_so400m": Model(
        "SigLIP so400m, 384", "SiglipVisionModel", "Siglip", _SO400M | {"image_size": 384, "patch_size": 14}, 128
    ),
    "clip_large": Model(
        "CLIP L/14", "CLIPVisionModelWithProjection", "CLIP", _LARGE | {"patch_size": 14, "projection_dim": 768}, 256
    ),
    "dinov2_large": Model("DINOv2 L", "Dinov2Model", "Bit", _LARGE | {"patch_size": 14}, 256),
    "dinov3_large": Model("DINOv3 L", "DINOv3ViTModel", "DINOv3ViT", _LARGE | {"num_register_tokens": 4}, 256),
    "qwen3_vl": Model("Qwen3-VL-Embedding 2B", _QWEN, "Qwen2VL", {}, 64),
}
_IMAGE_SIZE = (640, 480)
_ROUNDS = 3
_CALLS_IN_A_ROUND = 3
_MIN_COSINE = 0.99  # Both sides round to bf16, so this shows only that they compute the same model.
_MIN_FLOAT8_COSINE = 0.9


def save_seeded(model: Model, folder: Path, *, tiny: bool) -> Path:
    with torch.device(DEVICE):  # The CPU would take a minute to draw two billion weights.
        if model.class_name == _QWEN:
            return save_qwen3_vl_embedding(folder, tiny=tiny)
        return save_vit(folder, model.class_name, model.processor, **model.config | (TINY_VIT if tiny else {}))


def load_peer(model: Model, folder: Path, *, compile: bool) -> Any:
    peer = getattr(transformers, model.class_name).from_pretrained(folder, dtype=DTYPE).to(DEVICE).eval()
    layers = [module for module in peer.modules() if isinstance(module, GradientCheckpointingLayer)]
    count = peer.config.get_text_config().num_hidden_layers
    count += peer.config.vision_config.depth if model.class_name == _QWEN else 0
    if len(layers) != count:
        raise SystemExit(f"{model.label}: found {len(layers)} of its {count} layers to compile")
    if compile:
        torch.compiler.reset()  # Past the limit of recompilations, a layer would silently stay as it is.
        for layer in layers:
            layer.compile(dynamic=False)
    return peer


def gradient_batch(encoder: Any, size: int) -> patchline.Batch:
    """Make a batch of different images. What they show has no bearing on the speed."""
    images = [Image.linear_gradient("L").rotate(index).resize(_IMAGE_SIZE).convert("RGB") for index in range(size)]
    (batch,) = patchline.Loader(images, encoder.processor, batch_size=size, device=DEVICE, backend="pillow")
    return batch


def peer_call(model: Model, peer: Any, encoder: Any, batch: patchline.Batch) -> Callable[[], torch.Tensor]:
    """Return a function that gives the peer's embeddings of the batch, from inputs that are ready on the device."""
    inputs = batch.to_hf(DTYPE)
    if model.class_name == _QWEN:
        return functools.partial(last_token_features, peer, last_token_inputs(peer, encoder.prompt, inputs))
    key = "image_embeds" if model.class_name.endswith("WithProjection") else "pooler_output"
    return lambda: peer(**inputs)[key]


@torch.no_grad()
def measure(model: Model, folder: Path, smoke: bool) -> dict[str, Any]:
    save_seeded(model, folder, tiny=smoke)
    encoder = patchline.load_encoder(folder, device=DEVICE, dtype=DTYPE)
    batch = gradient_batch(encoder, 2 if smoke else model.batch_size)
    theirs = peer_call(model, load_peer(model, folder, compile=not smoke), encoder, batch)
    ours = functools.partial(encoder, batch)
    sides = {"patchline": ours}
    sides |= {choice: mock.patch.dict(os.environ, {GEMM: choice})(ours) for choice in CHOICES if choice != "auto"}
    if runs_float8():
        sides["float8"] = functools.partial(patchline.load_encoder(folder, device=DEVICE, dtype="float8"), batch)
    expected = theirs().float()
    cosines = {name: round(float(torch.cosine_similarity(work(), expected).mean()), 6) for name, work in sides.items()}
    for name, cosine in cosines.items():
        if not cosine >= (_MIN_FLOAT8_COSINE if name == "float8" else _MIN_COSINE):
            raise SystemExit(f"{model.label}: the mean cosine between {name} and the peer is {cosine:.4f}")
    sides["compiled"] = theirs
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(2 if smoke else 1 + _ROUNDS):
        for name, work in sides.items():
            rates[name].append(len(batch) * 1000 / milliseconds(work, 1 if smoke else _CALLS_IN_A_ROUND))
    images_per_s = {name: spread(values[1:]) for name, values in rates.items()}  # The first round warms up.
    return {"batch_size": len(batch), "mean_cosines_to_the_peer": cosines, "images_per_s": images_per_s}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = for_gpu(parser)
    results = {}
    ratios = {}
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(MODELS[name], Path(folder), options.smoke)
        rates = results[name]["images_per_s"]
        ratios[f"{MODELS[name].label} alone / compiled"] = rates["patchline"]["median"] / rates["compiled"]["median"]
        if "float8" in rates:
            speedup = rates["float8"]["median"] / rates["patchline"]["median"]
            ratios[f"{MODELS[name].label} alone, float8 / our bf16"] = speedup
    record({"weights": "seeded", "models": results}, options, ratios)


if __name__ == "__main__":
    main()
