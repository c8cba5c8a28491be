"""Real architectures with seeded weights, for tests and benchmarks on machines without the real ones."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import EmbeddingGemma2Config, EmbeddingGemma2Model

_FULL_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 256, "num_hidden_layers": 24}
_FULL_VISION = {"hidden_size": 768, "intermediate_size": 3072, "head_dim": 64, "num_hidden_layers": 16}
_TINY_TEXT = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 3}
_TINY_VISION = {"hidden_size": 48, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
TINY_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def _config(tiny: bool) -> Any:
    text, vision = (_TINY_TEXT, _TINY_VISION) if tiny else (_FULL_TEXT, _FULL_VISION)
    layers, period, heads = text["num_hidden_layers"], 3 if tiny else 6, vision["hidden_size"] // vision["head_dim"]
    full = range(period - 1, layers, period)
    text_config = text | {
        "vocab_size": 16,  # An image uses five tokens.
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "embedding_dim": 768,
        "hidden_size_per_layer_input": text["hidden_size"],
        "sliding_window": 20 if tiny else 512,
        "layer_types": ["full_attention" if index in full else "sliding_attention" for index in range(layers)],
        "per_layer_config": {index: {"head_dim": 2 * text["head_dim"], "num_key_value_heads": 1} for index in full},
    }
    vision_config = vision | {"num_attention_heads": heads, "num_key_value_heads": heads, "use_clipped_linears": False}
    tokens = {"boi_token_id": 5, "eoi_token_id": 6, "image_token_id": 7, "video_token_id": 8, "audio_token_id": 9}
    return EmbeddingGemma2Config(text_config=text_config, vision_config=vision_config, audio_config=None, **tokens)


@torch.no_grad()
def save_embedding_gemma(folder: Path, *, tiny: bool = False) -> Path:
    """Matrices keep their input's variance and norm weights are random, at the scales of the real checkpoint."""
    config, generator = _config(tiny), torch.Generator().manual_seed(0)
    with torch.device("meta"):
        model = EmbeddingGemma2Model(config)
    weights = {}
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            values = noise * tensor.shape[-1] ** -0.5
        else:
            scale = 0.5 if ".post_" in name or name.endswith("layer_scalar") else 1.0
            values = (1 + 0.1 * noise) * (2 / len(tensor) ** 0.5 if "k_norm" in name else scale)
        weights[name] = values.bfloat16()
    model.load_state_dict(weights, assign=True)
    model.save_pretrained(folder)
    processor = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70 if tiny else 280}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    return folder


@torch.no_grad()
def save_vit(folder: Path, class_name: str, family: str, **config: Any) -> Path:
    """A classic vision transformer, with a processor of `family` that resizes to its input size."""
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    size = dict.fromkeys(("height", "width"), model.config.image_size)
    return save_processor(folder, family, size=size)


def save_processor(folder: Path, family: str, **settings: Any) -> Path:
    folder.mkdir(exist_ok=True)
    processor = {"image_processor_type": f"{family}ImageProcessor", **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
