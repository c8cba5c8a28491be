"""Models whose processors give tiles, padding or sizes that vary, or are not native."""

import pytest
import torch
import transformers

import patchline
from patchline import PatchlineError
from tests.helpers import picture
from tests.seeded_models import SMALL

IMAGES = [picture(0, (120, 90)), picture(1, (40, 150)), picture(2, (30, 30))]
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TEXT = SMALL | {"model_type": "llama", "vocab_size": 16, "num_key_value_heads": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
VARYING = {"size": {"shortest_edge": 48, "longest_edge": 96}}


def llava_next():
    pinpoints = [[32, 64], [64, 32], [64, 64]]
    vision = VISION | {"model_type": "clip_vision_model"}
    config = transformers.LlavaNextConfig(vision_config=vision, text_config=TEXT, image_grid_pinpoints=pinpoints)
    processor = transformers.LlavaNextImageProcessor(size=32, crop_size=32, image_grid_pinpoints=pinpoints)
    return config, processor, lambda model, inputs: model.get_image_features(**inputs).pooler_output[0].mean(0)


def smolvlm():
    config = transformers.SmolVLMConfig(vision_config=VISION, text_config=TEXT | {"pad_token_id": 0}, pad_token_id=0)
    processor = transformers.SmolVLMImageProcessor(
        resample=3, size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    return (
        config,
        processor,
        lambda model, inputs: model.get_image_features(**inputs).pooler_output[0].flatten(0, -2).mean(0),
    )


def detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, **sizes)
    processor = transformers.DetrImageProcessor(**VARYING)
    return config, processor, lambda model, inputs: model(**inputs).encoder_last_hidden_state[0].mean(0)


def padded_resnet():
    processor = transformers.DetrImageProcessor(**VARYING)
    return (
        transformers.ResNetConfig(**RESNET),
        processor,
        lambda model, x: model(x.pixel_values).pooler_output.flatten(),
    )


def saved_with(folder, config, processor):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@pytest.mark.parametrize("make", [llava_next, smolvlm, detr, padded_resnet])
def test_an_images_features_are_those_it_has_alone(tmp_path, make):
    config, processor, features = make()
    model = saved_with(tmp_path, config, processor)
    with torch.no_grad():
        expected = torch.stack([features(model, processor(image, return_tensors="pt")) for image in IMAGES])
    ours = patchline.load_encoder(tmp_path, device="cpu", normalize=False)(IMAGES)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-3


def test_tokens_of_varying_sizes_and_of_tiles(tmp_path):
    saved_with(tmp_path / "resnet", *padded_resnet()[:2])
    tokens = patchline.load_encoder(tmp_path / "resnet", device="cpu", pooling="tokens")(IMAGES)
    assert tokens.grids == [(6, 8), (12, 4), (6, 6)]
    saved_with(tmp_path / "tiles", *smolvlm()[:2])
    with pytest.raises(PatchlineError, match="offers only model, mean"):
        patchline.load_encoder(tmp_path / "tiles", device="cpu", pooling="tokens")


def test_a_model_that_takes_tiles_for_images_is_refused(tmp_path):
    tiles = transformers.GotOcr2ImageProcessor(size=32, crop_to_patches=True)
    saved_with(tmp_path, transformers.ResNetConfig(**RESNET), tiles)
    with pytest.raises(PatchlineError, match="call it yourself"):
        patchline.load_encoder(tmp_path, device="cpu")(IMAGES)
