"""`dtype="float8"` from the loader to the output. The CPU simulates its rounding. `-s` shows the figures."""

import json

import pytest
import torch
import transformers

import patchline
from benchmarks.seeded import save_embedding_gemma, save_qwen3_vl_embedding
from patchline import PatchlineError, ops
from patchline.configs.build import build_job
from patchline.encoders.layers import operand
from patchline.encoders.load import build_encoder
from patchline.io.model_files import ModelFiles
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.ops import _triton
from patchline.pipelines.tools.reference import reference_features, reference_inputs, reference_model
from patchline.pipelines.tools.reference_video import gemma_clip_inputs
from tests.clips import clip, decode_all
from tests.helpers import PHOTOS, SAMPLES, jpeg, relative_error, write_files
from tests.outputs import stored
from tests.seeded_models import SMALL, saved, seeded

pytestmark = pytest.mark.filterwarnings("ignore:the CPU only simulates")
SIGLIP = "google/siglip2-base-patch16-224"
ROUNDED_LAYERS = ("q_proj", "k_proj", "v_proj", "fc1", "fc2", "gate_proj", "up_proj", "down_proj")


def batch_of(source, encoder, media="images"):
    with patchline.Loader(source, encoder.processor, batch_size=64, device=encoder.device, media=media) as loader:
        (batch,) = loader
    return batch


def through_float8(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return (x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales


def round_layers(tower):
    """Round the weights and the inputs of the large layers in one of transformers' models."""
    for name, layer in tower.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.removesuffix(".linear").endswith(ROUNDED_LAYERS):
            layer.weight.data = through_float8(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: through_float8(inputs[0]))


def assert_same_rounding(monkeypatch, encoder, batch, rounded, exact):
    """A last bit of float32 can change how a rare value rounds, so the two sides need not agree exactly."""
    monkeypatch.setenv("PATCHLINE_GEMM", "cublas")  # A plain MLP's fused GEMM has one scale for all rows.
    for backend in ("reference", "triton"):
        monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", str(int(backend == "reference")))
        assert relative_error(encoder(batch), rounded) < relative_error(rounded, exact) / 10
        assert ops.last_backend("activation") == backend


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [("CLIPVisionModel", {}), ("DINOv3ViTModel", {"use_gated_mlp": True, "hidden_act": "silu"})],
)
@torch.no_grad()
def test_a_vit_matches_transformers_with_the_same_rounding(tmp_path, monkeypatch, class_name, settings):
    model = seeded(class_name, **SMALL, image_size=32, patch_size=16, **settings)
    folder = saved(tmp_path, model, "ViT", size=32)
    encoder = patchline.load_encoder(folder, device="cpu", dtype="float8", normalize=False)
    batch = batch_of(PHOTOS, encoder)
    exact = model(**batch.to_hf()).pooler_output
    round_layers(model)
    assert_same_rounding(monkeypatch, encoder, batch, model(**batch.to_hf()).pooler_output, exact)


def test_no_input_passes_the_limit_of_an_mlp_and_the_worst_comes_near_it(tiny_vit):
    block = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8").blocks[0]
    block.load_state_dict(block.state_dict() | {"mlp_norm.weight": 5 * block.mlp_norm.weight})
    worst = operand(block.mlp.up.weight).dequantize() * block.mlp_norm.weight  # Each row is aimed at one hidden unit.
    hidden = block.mlp.up(block.mlp_norm(worst, torch.zeros(worst.shape[1]), float8=True))
    assert block.mlp.limit / 2 < hidden.abs().max() <= block.mlp.limit


def test_one_scale_for_an_mlp_costs_about_what_a_scale_for_each_row_does(tiny_vit, monkeypatch):
    exact, rounded = (patchline.load_encoder(tiny_vit, device="cpu", dtype=x) for x in ("float32", "float8"))
    batch = batch_of(PHOTOS, exact)
    by_row = relative_error(rounded(batch), exact(batch))
    monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", "0")
    features = rounded(batch)
    assert ops.last_backend("linear_activation") == "triton"
    assert relative_error(features, exact(batch)) < 1.5 * by_row


def test_embedding_gemma_matches_transformers_with_its_vision_tower_rounded(tiny_model, monkeypatch):
    encoder = patchline.load_encoder(tiny_model, device="cpu", dtype="float8")
    batch = batch_of([jpeg(0, (200, 120))], encoder)
    model = reference_model(ModelFiles(tiny_model), torch.device("cpu"))
    inputs = reference_inputs(model, batch.to_hf())
    exact = reference_features(model, inputs)
    round_layers(model.vision_tower)
    assert_same_rounding(monkeypatch, encoder, batch, reference_features(model, inputs), exact)


def test_qwen_rounds_its_images_and_not_its_queries(tmp_path):
    folder = save_qwen3_vl_embedding(tmp_path, tiny=True)
    exact, rounded = (patchline.load_encoder(folder, device="cpu", dtype=dtype) for dtype in ("float32", "float8"))
    batch = batch_of([jpeg(0)], exact)
    assert 1e-3 < relative_error(rounded(batch), exact(batch)) < 0.1
    assert torch.equal(rounded.encode_text("a cat"), exact.encode_text("a cat"))


@pytest.fixture
def video(monkeypatch):
    """Two seconds of video, which this process decodes: starting the workers would take most of a test's time."""
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)
    return clip(20, fps=10, height=64, width=96)


def test_embedding_gemma_rounds_a_clip_as_transformers_would(tiny_model, video):
    encoder = patchline.load_encoder(tiny_model, device="cpu", dtype="float8")
    batch = batch_of([video], encoder, "video")
    model = reference_model(ModelFiles(tiny_model), torch.device("cpu"))
    inputs = gemma_clip_inputs(model, batch.to_hf())
    exact = reference_features(model, inputs)
    round_layers(model.vision_tower)
    rounded = reference_features(model, inputs)
    assert relative_error(encoder(batch), rounded) < relative_error(rounded, exact) / 10


def test_qwen_rounds_a_clip_alike_in_any_batch(tmp_path, video):
    folder = save_qwen3_vl_embedding(tmp_path, tiny=True)
    processor = {"video": {"video_processor_type": "Qwen3VLVideoProcessor", "num_frames": 4}}
    exact, rounded = (
        patchline.load_encoder(folder, device="cpu", dtype=dtype, processor=processor)
        for dtype in ("float32", "float8")
    )
    alone = batch_of([video], exact, "video")
    assert 1e-3 < relative_error(rounded(alone), exact(alone)) < 0.1
    torch.testing.assert_close(rounded(batch_of([jpeg(0), video], exact, "all"))[1:], rounded(alone), rtol=0, atol=1e-6)


def test_a_video_job_stores_the_mean_of_the_rounded_frames(tmp_path, tiny_vit, video):
    source = write_files(tmp_path / "videos", {"a.mp4": video})
    settings = {"source.media": "video", "model.dtype": "float8"}
    patchline.embed(source, tmp_path / "out", model=tiny_vit, device="cpu", settings=settings)
    encoder = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8", normalize=False)
    mean = encoder(list(decode_all(video)[::10])).mean(0)
    features = torch.tensor(stored(tmp_path / "out")[0].loc["a.mp4", "embedding"])
    torch.testing.assert_close(features, mean / mean.norm(), rtol=0, atol=1e-6)


def test_features_do_not_depend_on_the_batch(tiny_vit):
    encoder = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8")
    alone = torch.cat([encoder(batch_of([photo], encoder)) for photo in PHOTOS])
    torch.testing.assert_close(encoder(batch_of(PHOTOS, encoder)), alone, rtol=0, atol=1e-6)


def test_a_cast_leaves_the_fp8_weights_alone(tiny_vit):
    encoder = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8")
    before = {name: bits.clone() for name, bits in encoder.state_dict().items() if name.endswith("_bits")}
    after = encoder.bfloat16().state_dict()
    assert len(before) == 2 * 3 * SMALL["num_hidden_layers"]
    assert all(torch.equal(bits, after[name]) for name, bits in before.items())


def stored_dtype(output):
    return json.loads((output / "_manifest.json").read_text())["config"]["model"]["dtype"]


@pytest.mark.parametrize(("first", "second"), [("float8", "auto"), ("float32", "float8")])
def test_an_output_resumes_only_at_its_precision(run, tmp_path, tiny_vit, first, second):
    command = ("embed", SAMPLES, "-o", "out", "--model", tiny_vit, "--device", "cpu")
    assert run(*command, "--dtype", first, "--limit", 2)[0] == 0
    assert stored_dtype(tmp_path / "out") == first
    status, _, errors = run(*command, "--dtype", second)
    assert status != 0
    assert "model.dtype is" in errors
    assert run(*command, "--set", f"model.dtype={first}")[0] == 0
    assert run("search", "out", "--image", PHOTOS[1], "--top", 1, "--device", "cpu")[1].split()[1] == PHOTOS[1].name


def test_a_loaded_encoder_is_recorded_and_resumes(tmp_path, tiny_vit):
    with pytest.warns(UserWarning, match="only simulates"):
        encoder = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8")
    written = [patchline.embed(SAMPLES, tmp_path, model=encoder, device="cpu").written for _ in range(2)]
    assert (written, stored_dtype(tmp_path)) == ([len(PHOTOS), 0], "float8")


def test_verify_allows_for_the_rounding(run, tiny_vit):
    status, output, _ = run("verify", SAMPLES, "--model", tiny_vit, "--device", "cpu", "--dtype", "float8")
    assert status == 0
    assert "cosine >= 0.995" in output


@pytest.fixture
def stub_gpu(monkeypatch):
    """Return a function that makes `cuda:0` claim a compute capability."""

    def with_capability(*capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        _triton.capability.cache_clear()
        return torch.device("cuda", 0)

    yield with_capability
    _triton.capability.cache_clear()


def test_a_gpu_without_fp8_is_refused_before_the_weights_load(tiny_vit, stub_gpu):
    with pytest.raises(PatchlineError, match=r"8\.9 or later.*cuda:0 has 8\.6"):
        build_encoder(ModelFiles(tiny_vit), stub_gpu(8, 6), build_job({"model.dtype": "float8"}))


@pytest.mark.parametrize(("capability", "message"), [((8, 0), "has 8.0"), ((9, 0), "they are in torch.float32")])
def test_an_encoder_that_is_moved_to_a_gpu_is_checked(tiny_vit, stub_gpu, monkeypatch, capability, message):
    encoder = patchline.load_encoder(tiny_vit, device="cpu", dtype="float8")
    monkeypatch.setattr(type(encoder), "device", stub_gpu(*capability))
    with pytest.raises(PatchlineError, match=message):
        encoder(PHOTOS[0])


def test_models_without_fp8_are_refused_before_any_output(run, tmp_path, tiny_vit):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    resnet = saved(tmp_path / "resnet", transformers.ResNetModel(config), "ViT", size=32)
    narrow = saved(tmp_path / "narrow", seeded("ViTModel", **SMALL | {"intermediate_size": 40}), "ViT")
    own = (torch.nn.Flatten(), patchline.load_processor(tiny_vit))
    cases = [
        (resnet, {}, "runs through the transformers adapter"),
        (narrow, {}, r"multiples of 16.*\[40, 32\]"),
        (own, {}, "a module of your own"),
        (tiny_vit, {"features.layer": 0, "features.pooling": "mean"}, "runs no block with this features.layer"),
    ]
    for model, settings, message in cases:
        with pytest.raises(PatchlineError, match=message):
            patchline.embed(
                SAMPLES, tmp_path / "out", model=model, device="cpu", settings=settings | {"model.dtype": "float8"}
            )
        assert not list(tmp_path.glob("out/*"))
    status, _, errors = run("embed", SAMPLES, "-o", "out", "--model", resnet, "--dtype", "float8", "--dry-run")
    assert (status, "runs through the transformers adapter" in errors) == (2, True)


def cosines_to_float32(name, paths, device, **options):
    exact, rounded = (patchline.load_encoder(name, device=device, dtype=x, **options) for x in ("float32", "float8"))
    batch = batch_of(paths, exact)
    cosines = torch.cosine_similarity(rounded(batch), exact(batch))
    print(f"\n{name}, {len(paths)} photos on {device}: mean {cosines.mean():.5f}, worst {cosines.min():.5f}")
    return cosines


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "step", "processor", "passes_verify"),
    [
        (SIGLIP, 4, {}, True),
        ("facebook/dinov2-small", 4, {}, False),
        ("google/embeddinggemma-2", 12, {}, True),
        ("google/embeddinggemma-2", 24, {"max_soft_tokens": 70}, True),
    ],
)
def test_real_weights_on_the_cpu_are_as_the_docs_say(outside_data, name, step, processor, passes_verify):
    paths = sorted((outside_data / "photos").iterdir())[::step]
    assert (cosines_to_float32(name, paths, "cpu", processor=processor).min() >= 0.995) == passes_verify


@pytest.fixture
def gpu_with_float8():
    if not _triton.has_float8(torch.device("cuda", 0)):
        pytest.skip("this GPU has no FP8")


@pytest.mark.gpu
@pytest.mark.hub
def test_real_embedding_gemma_on_the_gpu(gpu_with_float8, outside_data):
    cosines = cosines_to_float32("google/embeddinggemma-2", sorted((outside_data / "photos").iterdir()), "cuda")
    assert cosines.mean() >= 0.999
    assert cosines.min() >= 0.995


@pytest.mark.gpu
def test_features_do_not_depend_on_the_batch_on_the_gpu(gpu_with_float8, tmp_path):
    encoder = patchline.load_encoder(save_embedding_gemma(tmp_path), device="cuda", dtype="float8")
    alone = torch.cat([encoder(batch_of([photo], encoder)) for photo in PHOTOS])
    together = encoder(batch_of([*map(jpeg, range(27)), *PHOTOS], encoder))[27:]
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)
