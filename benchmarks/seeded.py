"""Real architectures with seeded weights, for tests and benchmarks on machines without the real ones."""

import json
from pathlib import Path
from typing import Any

import tokenizers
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
    video = {"video_processor_type": "EmbeddingGemma2VideoProcessor", "max_soft_tokens": 70 if tiny else 140}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor, "video_processor": video}))
    return folder


def _qwen_tokenizer() -> tokenizers.Tokenizer:
    """One token for each byte, and Qwen's special tokens. It appends an end token, as an embedder's tokenizer may."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    names = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    end = [("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <|endoftext|>", special_tokens=end)
    return tokenizer


def _qwen_sizes(tiny: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the language model and of the vision tower."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2] if tiny else [24, 20, 20]}
    if tiny:
        text = {"hidden_size": 96, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 3}
        text |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "num_position_embeddings": 25}
    else:
        text = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "num_hidden_layers": 28}
        text |= {"num_attention_heads": 16, "num_key_value_heads": 8}
        vision = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
    joining = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0, 1] if tiny else [5, 11, 17]}
    return text | {"rope_parameters": rope}, vision | joining


@torch.no_grad()
def save_qwen3_vl_embedding(folder: Path, *, tiny: bool = False) -> Path:
    """Qwen3-VL-Embedding 2B with a small vocabulary. An empty file stands for the publisher's embedder."""
    text, vision = _qwen_sizes(tiny)
    tokenizer = _qwen_tokenizer()
    special = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"vocab_size": tokenizer.get_vocab_size()},
        vision_config=vision,
        **{f"{key}_token_id": tokenizer.token_to_id(f"<|{name}|>") for key, name in special.items()},
    )
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.copy_(noise * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else parameter + 0.1 * noise)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "scripts").mkdir()
    (folder / "scripts/qwen3_vl_embedding.py").touch()
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 4096, "max_pixels": 1310720}
    return save_processor(folder, "Qwen2VL", patch_size=16, **pixels)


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
