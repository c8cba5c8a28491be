import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import patchline
from patchline import PatchlineError, ops
from tests.helpers import jpeg, relative_error
from tests.seeded_models import SMALL, TOKENS, saved, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*has a trained classifier")

FILES = [jpeg(0, (200, 120)), jpeg(1, (90, 260)), jpeg(2, (100, 100))]
VISION = SMALL | {"image_size": 64, "patch_size": 16}
TWO_TOWERS = {"vision_config": VISION, "text_config": SMALL | TOKENS}
SQUARE = {"size": {"height": 64, "width": 64}, "do_center_crop": False}
WIDE = SQUARE | {"size": {"height": 40, "width": 96}}
DINO = {key: value for key, value in VISION.items() if key != "intermediate_size"}
# model class, its settings, processor, its settings, the tokens before the patches
MODELS = {
    "siglip": ("SiglipModel", TWO_TOWERS, "Siglip", SQUARE, 0),
    "siglip, patch 14": ("SiglipVisionModel", VISION | {"patch_size": 14}, "Siglip", SQUARE, 0),
    "naflex": (
        "Siglip2Model",
        TWO_TOWERS | {"vision_config": SMALL | {"num_patches": 25}},
        "Siglip2",
        {"max_num_patches": 40},
        0,
    ),
    "clip": ("CLIPModel", TWO_TOWERS | {"projection_dim": 24}, "CLIP", SQUARE, 1),
    "clip, vision only": ("CLIPVisionModel", VISION, "CLIP", SQUARE, 1),
    "clip, vision and projection": (
        "CLIPVisionModelWithProjection",
        VISION | {"projection_dim": 24},
        "CLIP",
        SQUARE,
        1,
    ),
    "vit": ("ViTModel", VISION | {"qkv_bias": False}, "ViT", SQUARE, 1),
    "vit classifier": ("ViTForImageClassification", VISION, "ViT", SQUARE, 1),
    "dinov2": ("Dinov2Model", DINO, "Bit", WIDE, 1),
    "dinov2, swiglu": ("Dinov2Model", DINO | {"use_swiglu_ffn": True}, "Bit", SQUARE, 1),
    "dinov2, registers": ("Dinov2WithRegistersModel", DINO, "Bit", WIDE, 5),
    "dinov3": ("DINOv3ViTModel", VISION | {"num_register_tokens": 4}, "DINOv3ViT", WIDE, 5),
    "dinov3, gated": (
        "DINOv3ViTModel",
        VISION | {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "rope_theta": 30.0},
        "DINOv3ViT",
        SQUARE,
        1,
    ),
    "vit, relu and lists": ("ViTModel", VISION | {"hidden_act": "relu", "image_size": [64, 64]}, "ViT", SQUARE, 1),
}


def build(name, folder):
    class_name, settings, family, processor, _ = MODELS[name]
    model = seeded(class_name, **settings)
    return model, saved(folder, model, family, **processor)


def batch_for(encoder):
    (batch,) = patchline.Loader(FILES, encoder.processor, device=encoder.device, backend="pillow")
    return batch


@torch.no_grad()
def their_outputs(model, inputs):
    """The embedding, and the last hidden state."""
    outputs = (
        model.get_image_features(**inputs) if hasattr(model, "text_model") else getattr(model, "vit", model)(**inputs)
    )
    embedding = getattr(outputs, "image_embeds", getattr(outputs, "pooler_output", None))
    return outputs.last_hidden_state[:, 0] if embedding is None else embedding, outputs.last_hidden_state


@pytest.mark.parametrize("name", MODELS)
def test_every_pooling_matches_transformers(tmp_path, name):
    (model, folder), leading = build(name, tmp_path), MODELS[name][-1]

    def ours(pooling, normalize=False):
        return patchline.load_encoder(folder, device="cpu", pooling=pooling, normalize=normalize)(batch)

    encoder = patchline.load_encoder(folder, device="cpu")
    batch = batch_for(encoder)
    embedding, hidden = their_outputs(model, batch.to_hf())
    assert (type(encoder).__name__, encoder.dim) == ("Vit", embedding.shape[1])
    assert relative_error(encoder(batch), F.normalize(embedding)) < 1e-5
    assert relative_error(ours("model"), embedding) < 1e-5
    tokens = ours("tokens", None)
    patches = [image[leading:][:count] for image, count in zip(hidden, tokens.counts, strict=True)]
    assert relative_error(tokens.values, torch.cat(patches)) < 1e-5
    assert tokens.grids == (batch.grids if name == "naflex" else [(2, 6) if MODELS[name][3] is WIDE else (4, 4)] * 3)
    assert relative_error(ours("mean"), torch.stack([image.mean(0) for image in patches])) < 1e-5
    if leading:
        assert relative_error(ours("cls"), hidden[:, 0]) < 1e-5
    else:
        with pytest.raises(PatchlineError, match="offers only model, mean, tokens"):
            ours("cls")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_folded_weights_are_rounded_once(tmp_path, name, dtype):
    _, folder = build(name, tmp_path)
    exact, rounded = (patchline.load_encoder(folder, device="cpu", dtype=each) for each in ("float32", dtype))
    torch.testing.assert_close(rounded.state_dict(), exact.to(getattr(torch, dtype)).state_dict(), atol=0, rtol=0)


def test_a_callers_autocast_rounds_no_folded_weight(tmp_path, device):
    _, folder = build("siglip", tmp_path)
    plain = patchline.load_encoder(folder, device=device, dtype="float32")
    with torch.autocast(device):
        under_autocast = patchline.load_encoder(folder, device=device, dtype="float32")
    torch.testing.assert_close(under_autocast.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["siglip", "naflex", "clip", "dinov2, registers", "dinov3"])
def test_on_the_kernels(tmp_path, kernel_device, name):
    model, folder = build(name, tmp_path)
    encoder = patchline.load_encoder(folder, device=kernel_device, normalize=False)
    batch = batch_for(encoder)
    features = encoder(batch)
    assert ops.last_backend("input_norm") == ops.last_backend("attention") == "triton"
    exact, _ = their_outputs(model.to(kernel_device).double(), batch.to_hf(torch.float64))
    theirs, _ = their_outputs(model.to(encoder.dtype), batch.to_hf(encoder.dtype))
    assert relative_error(features, exact) < max(1.5 * relative_error(theirs, exact), 1e-5)


@pytest.mark.parametrize("name", ["siglip", "naflex", "clip", "vit", "dinov2, registers", "dinov3"])
@pytest.mark.parametrize("layer", [0, -2, 2])
def test_a_layer_is_transformers_hidden_state(tmp_path, device, name, layer):
    (model, folder), leading = build(name, tmp_path), MODELS[name][-1]
    options = {"device": device, "dtype": "float32", "layer": layer, "normalize": False}
    encoder = patchline.load_encoder(folder, pooling="tokens", **options)
    batch = batch_for(encoder)
    tokens = encoder(batch)
    function = getattr(model.to(device), "get_image_features", model)
    hidden = function(**batch.to_hf(), output_hidden_states=True).hidden_states[layer].detach()
    patches = [image[leading:][:count] for image, count in zip(hidden, tokens.counts, strict=True)]
    assert relative_error(tokens.values, torch.cat(patches)) < 1e-5
    if leading and layer == 0:
        with pytest.raises(patchline.PatchlineError, match="the class token is the same for every image"):
            patchline.load_encoder(folder, **options)
        return
    embedding = hidden[:, 0] if leading else torch.stack([image.mean(0) for image in patches])
    assert relative_error(patchline.load_encoder(folder, **options)(batch), embedding) < 1e-5


@pytest.mark.parametrize(
    "name", ["siglip", "clip", "vit", "vit classifier", "dinov2, swiglu", "dinov2, registers", "dinov3, gated"]
)
def test_weights_under_the_names_of_a_state_dict(tmp_path, name):
    model, folder = build(name, tmp_path)
    encoder = patchline.load_encoder(folder, device="cpu")
    save_file(model.state_dict(), folder / "model.safetensors")
    assert torch.equal(patchline.load_encoder(folder, device="cpu")(batch_for(encoder)), encoder(batch_for(encoder)))


@pytest.mark.parametrize(
    ("name", "change", "size"),
    [
        ("vit", {"image_size": [32, 64]}, [32, 64]),
        ("vit classifier", {"patch_size": [16, 8]}, [64, 64]),
        ("dinov3", {"mlp_bias": False}, [64, 64]),
        ("dinov3, gated", {"hidden_act": "gelu"}, [64, 64]),
        ("clip", {"vision_config": VISION | {"hidden_act": "mish"}}, [64, 64]),
    ],
)
def test_what_the_packed_encoder_does_not_know_goes_to_the_adapter(tmp_path, name, change, size):
    class_name, settings, family, *_ = MODELS[name]
    model = seeded(class_name, **settings | change)
    encoder = patchline.load_encoder(saved(tmp_path, model, family, size=size, do_center_crop=False), device="cpu")
    batch = batch_for(encoder)
    assert type(encoder).__name__ == "Adapter"
    assert relative_error(encoder(batch), F.normalize(their_outputs(model, batch.to_hf())[0])) < 1e-5
    assert encoder.logit_scale == (pytest.approx(model.logit_scale.exp().item()) if name == "clip" else None)


@pytest.mark.parametrize("name", ["siglip", "clip"])
def test_the_logit_scale_and_bias_give_the_models_logits(tmp_path, name):
    model, folder = build(name, tmp_path)
    encoder = patchline.load_encoder(folder, device="cpu")
    batch = batch_for(encoder)
    with torch.no_grad():
        outputs = model(input_ids=torch.tensor([[1, 5, 2]]), **batch.to_hf())
    logits = encoder(batch) @ outputs.text_embeds.T * encoder.logit_scale + encoder.logit_bias
    torch.testing.assert_close(logits, outputs.logits_per_image)


def test_refusals(tmp_path):
    _, siglip = build("siglip", tmp_path / "siglip")
    with pytest.raises(PatchlineError, match=r"96 x 96 images.*trained for 64 x 64"):
        patchline.load_encoder(siglip, device="cpu", processor={"size": [96, 96]})
    with pytest.raises(PatchlineError, match="dim is 16, but this model is trained for 32"):
        patchline.load_encoder(siglip, device="cpu", dim=16)
    with pytest.raises(PatchlineError, match="layer is 3, but this model has layers -3 to 2"):
        patchline.load_encoder(siglip, device="cpu", layer=3)
    with pytest.raises(PatchlineError, match="only with the model's output, not with layer -1"):
        patchline.load_encoder(siglip, device="cpu", layer=-1).encode_text("a cat")
    with pytest.raises(PatchlineError, match="has no tokenizer"):
        patchline.load_encoder(siglip, device="cpu").encode_text("a cat")
    with pytest.raises(PatchlineError, match="only with the model's own embedding"):
        patchline.load_encoder(siglip, device="cpu", pooling="mean").encode_text("a cat")
    with pytest.raises(PatchlineError, match="no text side"):
        patchline.load_encoder(build("vit", tmp_path / "vit")[1], device="cpu").encode_text("a cat")


def test_clip_text(tmp_path):
    import transformers

    model, folder = build("clip", tmp_path)
    words = ["!", "<|startoftext|>", "<|endoftext|>", *"abc", *(f"{letter}</w>" for letter in "abc")]
    tokenizer = transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    tokenizer.save_pretrained(folder)
    encoder, texts = patchline.load_encoder(folder, device="cpu"), ["a b", "cab ba c"]
    expected = model.get_text_features(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output
    assert relative_error(encoder.encode_text(texts), F.normalize(expected.detach())) < 1e-5
    assert encoder._text._model.vision_model is None
    with pytest.raises(PatchlineError, match="this model reads 77"):
        encoder.encode_text("a " * 80)
    assert torch.equal(encoder.encode_text("a " * 80, truncate=True), encoder.encode_text("a " * 75))
