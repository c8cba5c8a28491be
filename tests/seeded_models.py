"""Small transformers models with seeded weights, norm weights included."""

import torch
import transformers

from tests.helpers import processor_folder

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SMALL | TOKENS | {"num_key_value_heads": 1, "head_dim": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
GEMMA4_TEXT = TEXT | {"global_head_dim": 32, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
GEMMA4_VISION = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}

VISION_CONFIGS = {
    "Qwen3VL": {
        "text_config": TEXT | MROPE,
        "vision_config": TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    },
    "GlmOcr": {"text_config": TEXT | MROPE, "vision_config": TOWER},
    "Gemma4": {"text_config": GEMMA4_TEXT, "vision_config": GEMMA4_VISION, "audio_config": None},
    "Sapiens2": SMALL | {"image_size": 64, "patch_size": 16, "use_qk_norm": True},
}


def seeded(class_name, **settings):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return with_random_weights(model_class(model_class.config_class(**settings)))


@torch.no_grad()
def with_random_weights(model):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, max(parameter[0].numel(), 1) ** -0.5)
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def saved(folder, model, family, **settings):
    model.save_pretrained(folder)
    return processor_folder(folder, family, **settings)
