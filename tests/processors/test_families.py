"""`batch.to_hf()` against the Hugging Face processor: keys, shapes, dtypes and grids equal, and pixels close."""

import functools
import io
import statistics

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.image_utils import load_image

import patchline
from patchline import PatchlineError
from patchline.pipelines.tools.reference import reference_image
from tests.helpers import PHOTOS, encode, errors_to_transformers, jpeg, load_all, picture, processor_folder

# test_classes.py compares every class. These take each route of the decoders too.
ROUTED = [
    "CLIP", "Siglip", "ViT", "DeiT", "Bit", "DINOv3ViT", "ConvNext", "MobileNetV1", "MobileNetV2", "EfficientNet",
    "Gemma3", "Sapiens2", "Qwen2VL", "Glm4v", "Glm46V", "Siglip2", "Gemma4",
]  # fmt: skip
VARIANTS = [
    ("Detr", {"size": {"shortest_edge": 200, "longest_edge": 280}}),
    ("Llava", {"do_pad": True}),
    ("ConvNext", {"size": 224}),
    ("EfficientNet", {"resample": 0, "size": 456, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNet", {"do_center_crop": True, "include_top": False}),
    ("MobileNetV2", {"size": {"height": 161, "width": 300}}),
    ("Sapiens2", {"do_pad": True, "size": {"height": 256, "width": 192}}),
    ("CLIP", {"do_resize": False, "crop_size": 400}),
    ("ViT", {"size": 256}),
    ("Qwen2VL", {"max_pixels": 60000}),
    ("Glm4v", {"max_pixels": 60000}),
    ("Siglip2", {"max_num_patches": 576}),
]
STORED = [
    "clip-224", "clip-224-legacy", "clip-scalar-mean-zero123plus", "convnext-resnet", "convnext-resnet-legacy",
    "dinov2", "efficientnet-b5", "gemma-3", "gemma-4-e2b-it", "glm-4.1v", "internvl3", "mobilenet-v2-finetune",
    "qwen2-vl", "qwen2.5-vl", "qwen3-vl-4b", "qwen3-vl-embedding-8b", "rmbg-2.0", "siglip-224-finetune",
    "siglip-384-llava", "untyped-int-size", "vit-224-featureextractor", "vit-untyped",
]  # fmt: skip
# test_tiles.py compares the classes that cut tiles, and these files of theirs.
TILED = ["idefics3-smolvlm-512", "lfm2-vl", "llama-3.2-vision", "llava-next", "minicpm-v-4.6"]
REFUSED = {
    "janus-pro": "VLMImageProcessor",
    "xgen-mm-blip3": "remote code",
}
upright = functools.cache(load_image)


def assert_close_on(paths, model, overrides, route):
    """Returns the mean error."""
    errors, rejects = errors_to_transformers(paths, model, upright, overrides, batch_size=4, **route)
    assert not rejects
    mean = statistics.fmean(errors.values())
    assert mean <= (0.5 if patchline.load_processor(model).resizes_in_float else 0.05)
    return mean


@pytest.mark.parametrize(("family", "overrides"), [*((family, {}) for family in ROUTED), *VARIANTS], ids=str)
def test_every_family(tmp_path, route, family, overrides):
    assert_close_on(PHOTOS, processor_folder(tmp_path, family), overrides, route)


@pytest.mark.skipif(
    not transformers.utils.is_torchvision_greater_or_equal("0.27"), reason="needs torchvision's Lanczos"
)
def test_lanczos(vit, route):
    assert_close_on(PHOTOS, vit, {"resample": 1, "size": 300}, route)


@pytest.mark.parametrize("name", [*STORED, "DeiT", "DINOv3ViT", "MobileNetV1", "Sapiens2", "Siglip2"])
def test_real_processor_files_on_real_photos(outside_data, tmp_path, route, name):
    model = outside_data / "processors" / name if name in STORED else processor_folder(tmp_path, name)
    print(f"{name}: mean error {assert_close_on(sorted((outside_data / 'photos').iterdir()), model, {}, route):.4f}")


def test_sams_real_file(outside_data, route):
    """Four photos are enough, since each becomes a megapixel."""
    assert_close_on(PHOTOS, outside_data / "processors" / "sam-vit-huge", {}, route)


def test_every_other_real_processor_file_is_refused_by_name(outside_data):
    folders = {folder.name for folder in (outside_data / "processors").iterdir()}
    assert folders == {*STORED, *TILED, *REFUSED, "sam-vit-huge"}
    for name, cause in REFUSED.items():
        with pytest.raises(PatchlineError, match=cause):
            patchline.load_processor(outside_data / "processors" / name)


@pytest.mark.parametrize("family", ["CLIP", "Gemma4", "Qwen2VL", "Glm4v", "Siglip2"])
def test_extreme_shapes_match_or_are_refused_by_both(tmp_path, route, family):
    files = [jpeg(0, size) for size in [(1, 1), (3, 3), (64, 9000), (5000, 20), (2, 300), (64, 64)]]
    model = processor_folder(tmp_path, family)
    errors, rejects = errors_to_transformers(files, model, lambda id_: reference_image(files[int(id_)]), **route)
    assert max(errors.values()) <= 0.5
    assert list(rejects) == (["3"] if family in ("Qwen2VL", "Glm4v") else [])
    assert all("more than 200 times" in reason for reason in rejects.values())


@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(700, 450), (70, 80)])
def test_the_edges_are_resized_as_pillow_does(vit, route, resample, size):
    framed = ImageOps.expand(picture(0, size).convert("L").point(lambda level: level // 2), 1, 255)
    pixels, *_ = load_all([encode(framed, quality=100)], patchline.load_processor(vit, resample=resample), **route)
    expected = np.array(
        Image.open(io.BytesIO(encode(framed, quality=100))).resize((96, 96), Image.Resampling[resample.upper()])
    )
    assert np.abs(pixels["0"][0, 0].numpy().astype(int) - expected).max() <= 2


def test_the_pillow_path_is_exact(vit):
    files = [encode(picture(0, (333, 217)), "PNG")]
    errors, _ = errors_to_transformers(files, vit, lambda _: reference_image(files[0]), backend="pillow", device="cpu")
    assert errors["0"] < 1e-4


def test_the_tensors_drop_into_a_model(vit, device):
    config = transformers.ViTConfig(image_size=96, hidden_size=16, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.ViTModel(config).to(device, torch.bfloat16)
    (batch,) = patchline.Loader(PHOTOS, vit, device=device)
    assert model(**batch.to_hf(torch.bfloat16)).last_hidden_state.shape == (4, 37, 16)
    assert torch.equal(patchline.load_input_norm(vit)(batch.pixels), batch.to_hf()["pixel_values"])
