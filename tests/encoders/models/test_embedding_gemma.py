import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import patchline
from benchmarks.seeded import save_embedding_gemma
from patchline import PatchlineError, ops
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import reference_features, reference_inputs, reference_model
from tests.helpers import PHOTOS, jpeg, relative_error

SHAPES = [jpeg(0, (200, 120)), jpeg(1, (90, 260)), jpeg(2, (2000, 20))]


def batch_of(source, encoder):
    with patchline.Loader(source, encoder.processor, device=encoder.device) as loader:
        (batch,) = loader
    return batch


def their_features(folder, batch, dtype=torch.float32, dim=None):
    model = reference_model(ModelFiles(folder), batch.pixels.device, dtype)
    return reference_features(model, reference_inputs(model, batch.to_hf(dtype)), dim)


@pytest.mark.parametrize(("tokens", "dim"), [(70, None), (140, 512), (280, 256), (560, 128), (1120, 768)])
def test_matches_transformers(tiny_model, tokens, dim):
    encoder = patchline.load_encoder(tiny_model, device="cpu", processor={"max_soft_tokens": tokens}, dim=dim)
    batch = batch_of(SHAPES if tokens <= 280 else SHAPES[:1], encoder)
    features = encoder(batch)
    assert (features.shape, features.dtype) == ((len(batch), dim or 768), torch.float32)
    assert relative_error(features, their_features(tiny_model, batch, dim=dim)) < 1e-5


def test_the_kernels_match_transformers(tiny_model, kernel_device):
    encoder = patchline.load_encoder(tiny_model, device=kernel_device, dtype="float32")
    batch = batch_of(SHAPES[:2], encoder)
    features = encoder(batch)
    assert {ops.last_backend(op) for op in ("input_norm", "qkv_norm_rope", "residual_norm")} == {"triton"}
    assert relative_error(features, their_features(tiny_model, batch)) < 1e-5


def test_large_norm_weights_that_are_loaded_later_do_not_overflow(tiny_model, monkeypatch):
    monkeypatch.delenv("PATCHLINE_FORCE_REFERENCE")
    encoder = patchline.load_encoder(tiny_model, device="cpu")
    encoder.load_state_dict({name: x * 100 if "k_norm" in name else x for name, x in encoder.state_dict().items()})
    assert encoder(batch_of(SHAPES[:1], encoder)).isfinite().all()


def test_folded_weights_of_a_float32_checkpoint_are_rounded_once(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    stored = load_file(tiny_model / "model.safetensors")
    save_file({name: tensor.float() * 1.01 for name, tensor in stored.items()}, folder / "model.safetensors")
    exact, rounded = (patchline.load_encoder(folder, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16"))
    torch.testing.assert_close(rounded.state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)


def test_tokens_and_their_mean(tiny_model):
    encoder = patchline.load_encoder(tiny_model, device="cpu", pooling="tokens")
    batch, model = batch_of(SHAPES, encoder), reference_model(ModelFiles(tiny_model), torch.device("cpu"))
    inputs, tokens = reference_inputs(model, batch.to_hf()), encoder(batch)
    expected = model(**inputs).last_hidden_state[inputs["input_ids"] == model.config.image_token_id].detach()
    assert tokens.grids == [(6, 10), (14, 4), (1, 70)]
    assert relative_error(tokens.values, expected) < 1e-5
    means = patchline.load_encoder(tiny_model, device="cpu", pooling="mean", normalize=False)(batch)
    assert relative_error(means[1], expected[60:116].mean(0)) < 1e-5


def test_sharded_weights_and_an_unreadable_audio_shard(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(tiny_model / "model.safetensors")
    shards = {name: f"{name.partition('.')[0]}.safetensors" for name in weights}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, tmp_path / "m" / shard)
    index = {"weight_map": shards | {"audio_tower.weight": "absent.safetensors"}}
    (tmp_path / "m/model.safetensors.index.json").write_text(json.dumps(index))
    whole, sharded = (patchline.load_encoder(folder, device="cpu") for folder in (tiny_model, tmp_path / "m"))
    batch = batch_of(SHAPES[:1], whole)
    assert torch.equal(whole(batch), sharded(batch))


def test_refusals(tiny_model, vit):
    with pytest.raises(PatchlineError, match=r"float16.*overflow"):
        patchline.load_encoder(tiny_model, device="cpu", dtype=torch.float16)
    with pytest.raises(PatchlineError, match="768, 512, 256, 128"):
        patchline.load_encoder(tiny_model, device="cpu", dim=300)
    with pytest.raises(PatchlineError, match="patch_size"):
        patchline.load_encoder(tiny_model, device="cpu", processor={"patch_size": 14})
    encoder = patchline.load_encoder(tiny_model, device="cpu")
    with pytest.raises(PatchlineError, match=r"processor=encoder\.processor"):
        encoder(next(iter(patchline.Loader(SHAPES, vit, device="cpu"))))
    with pytest.raises(PatchlineError, match="give it the original images"):
        encoder(torch.zeros(1, 3, 8, 8))
    with pytest.raises(PatchlineError, match="float16"):
        encoder.half()(batch_of(SHAPES, encoder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_clipped_linears": True}, r"vision_config\.use_clipped_linears"),
        ({"intermediate_size": 80}, r"gate_proj.* is \[64, 48\], but config\.json implies \[80, 48\]"),
        ({"num_hidden_layers": 3}, r"lack vision_tower\.encoder\.layers\.2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny_model, tmp_path, change, message):
    folder = shutil.copytree(tiny_model, tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PatchlineError, match=message):
        patchline.load_encoder(folder, device="cpu")


def test_damaged_weights_are_named(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(PatchlineError, match=r"model\.safetensors is damaged"):
        patchline.load_encoder(weights.parent, device="cpu")


@pytest.fixture(scope="module")
def full_model(tmp_path_factory):
    return save_embedding_gemma(tmp_path_factory.mktemp("full-model"))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [70, 280, 1120])
def test_bfloat16_is_as_close_to_float32_as_transformers_is(full_model, tokens):
    encoder = patchline.load_encoder(full_model, device="cuda", processor={"max_soft_tokens": tokens})
    batch = batch_of(PHOTOS, encoder)
    ours = encoder(batch)
    assert encoder.dtype == torch.bfloat16
    assert {ops.last_backend(op) for op in ("input_norm", "qkv_norm_rope", "attention", "residual_norm")} == {"triton"}
    exact, theirs = (their_features(full_model, batch, dtype) for dtype in (torch.float32, torch.bfloat16))
    our_error, their_error = ((features - exact).norm(dim=1) for features in (ours, theirs))
    print(f"{tokens} tokens: our error {our_error.mean():.5f}, transformers' {their_error.mean():.5f}")
    assert our_error.mean() <= 1.5 * their_error.mean()
    assert our_error.max() <= 1.5 * their_error.max()
    assert torch.pdist(exact).min() > 5 * our_error.max()  # The comparison can tell the photos apart.


@pytest.mark.gpu
def test_an_embedding_does_not_depend_on_its_batch_mates(full_model):
    encoder = patchline.load_encoder(full_model, device="cuda")
    alone = torch.cat([encoder(batch_of([photo], encoder)) for photo in PHOTOS])
    together = encoder(batch_of([*SHAPES * 9, *PHOTOS[::-1], *SHAPES], encoder))[27:31].flip(0)
    print(f"largest distance between alone and together: {(alone - together).norm(dim=1).max():.2e}")
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)
