import json

import pytest
import torch
from huggingface_hub import constants

import patchline
from patchline import PatchlineError
from tests.helpers import processor_folder, write_files

STATS = {"image_mean": [0.1, 0.2, 0.4], "image_std": [0.5, 0.25, 2.0]}
FOLDED = ([2 / 255, 4 / 255, 0.5 / 255], [-0.2, -0.8, -0.2])
AUDIO = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "do_normalize": True, "sampling_rate": 16000}


def assert_affine(norm, weight, bias):
    assert norm.weight == pytest.approx(weight)
    assert norm.bias == pytest.approx(bias)


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor_config.json": STATS},
        {"processor_config.json": STATS},
        {"processor_config.json": STATS, "preprocessor_config.json": AUDIO},
        {"processor_config.json": {"image_seq_length": 256}, "preprocessor_config.json": STATS},
        {"processor_config.json": {"image_processor": STATS}, "preprocessor_config.json": {"image_mean": 9}},
    ],
)
def test_settings_are_found_wherever_they_are_kept(tmp_path, files):
    write_files(tmp_path, {name: json.dumps(content) for name, content in files.items()})
    assert_affine(patchline.load_input_norm(tmp_path), *FOLDED)


@pytest.mark.parametrize(
    ("family", "settings", "weight", "bias"),
    [
        ("ViT", STATS | {"do_rescale": False}, [2, 4, 0.5], FOLDED[1]),
        ("ViT", STATS | {"do_normalize": False}, [1 / 255], [0]),
        ("ViT", STATS | {"do_normalize": None}, [1 / 255], [0]),
        ("ViT", {}, [2 / 255] * 3, [-1] * 3),
        ("ViT", {"image_mean": 0.5, "image_std": 0.8, "rescale_factor": 0.5}, [0.625], [-0.625]),
        (
            "ViT",
            {"image_mean": 1, "image_std": [1, 2, 4, 5], "do_rescale": False},
            [1, 0.5, 0.25, 0.2],
            [-1, -0.5, -0.25, -0.2],
        ),
        ("Gemma4", STATS, [1 / 255], [0]),
        (None, {"size": 224}, [1], [0]),
        (None, {"image_mean": 0.5}, [1], [0]),
        (None, {"do_rescale": True}, [1 / 255], [0]),
        ("Other", STATS | {"do_rescale": True, "do_normalize": True}, *FOLDED),
    ],
)
def test_flags_and_defaults(tmp_path, family, settings, weight, bias):
    assert_affine(patchline.load_input_norm(processor_folder(tmp_path, family, **settings)), weight, bias)


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("ViT", {"image_std": [0.5, 0, 0.5]}, "image_std"),
        ("ViT", {"rescale_factor": 0}, "rescale_factor"),
        ("ViT", {"image_mean": [0.5, 0.5]}, "image_mean.*image_std"),
        ("ViT", {"image_mean": "0.5"}, "image_mean"),
        ("ViT", {"image_std": float("nan")}, "image_std"),
        ("ViT", {"do_rescale": "false"}, "do_rescale"),
        ("Other", STATS, "do_rescale is missing"),
    ],
)
def test_bad_values_name_the_file_and_key(tmp_path, family, settings, key):
    with pytest.raises(PatchlineError, match=rf"preprocessor_config\.json: {key}"):
        patchline.load_input_norm(processor_folder(tmp_path, family, **settings))


def test_a_rescale_that_the_std_undoes_is_a_cast(tmp_path):
    assert patchline.load_input_norm(processor_folder(tmp_path, "ViT", image_mean=0, image_std=1 / 255)).is_identity


def test_switched_off(vit):
    values = torch.rand(3, 2, 2)
    assert torch.equal(patchline.load_input_norm(vit, enabled=False)(values, torch.float16), values.half())


@pytest.mark.parametrize(
    ("family", "layout"), [("CLIP", "images"), ("Qwen2VL", "channels_first"), ("Siglip2", "channels_last")]
)
def test_the_layout_is_the_processors(tmp_path, family, layout):
    assert patchline.load_input_norm(processor_folder(tmp_path, family)).layout == layout


def test_revisions_offline_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--someone--model"
    for ref, commit, factor in (("main", "a" * 40, 2), ("v1", "b" * 40, 3)):
        write_files(repo, {f"refs/{ref}": commit})
        processor_folder(repo / "snapshots" / commit, "Gemma4", rescale_factor=factor)
    assert patchline.load_input_norm("someone/model").weight == (2,)
    assert patchline.load_input_norm("someone/model", revision="v1").weight == (3,)
    with pytest.raises(PatchlineError, match=r"someone/other.*local cache"):
        patchline.load_input_norm("someone/other")


@pytest.mark.hub
def test_from_the_hub():
    norm = patchline.load_input_norm("google/embeddinggemma-2", revision="main")
    assert_affine(norm, [1 / 255], [0])
    assert norm.layout == "channels_last"


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not readable JSON"), ("[]", "JSON object"), (json.dumps(AUDIO), "no image settings")],
)
def test_unusable_files(tmp_path, content, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.load_input_norm(write_files(tmp_path, {"preprocessor_config.json": content}))
