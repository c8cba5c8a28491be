"""The classes that cut images into tiles, against transformers: mixed sizes, and samples of several images or none."""

import functools
import json
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import patchline
from patchline import PatchlineError
from patchline.errors import NoNativePlanError
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import pixel_error, reference_image, reference_processor
from patchline.processors.families import tiles
from patchline.processors.kinds import KINDS
from patchline.processors.load import resolve_native
from patchline.processors.read import read_origin
from tests.helpers import PHOTOS, jpeg, load_all, processor_folder, reasons

SIZES = [[(150, 100)], [(61, 203), (64, 64)], [], [(20, 30)], [(333, 47), (130, 97), (97, 260)], [(128, 64)]]
TILE = {"size": {"height": 32, "width": 32}}
SMOL = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
PINPOINTS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
LEFTOVERS = {"image_grid_pinpoints": [[48, 96], [96, 48], [80, 80]]}
NEXT = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
PATCHES = TILE | {"crop_to_patches": True}
LFM2 = {"encoder_patch_size": 4, "tile_size": 32, "min_image_tokens": 6, "max_image_tokens": 30}
PAN = TILE | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}
MINICPM = {"scale_resolution": 48, "patch_size": 3}
CASES = [
    ("SmolVLM", SMOL),
    ("Idefics3", SMOL | {"size": {"longest_edge": 100}, "resample": 3, "return_row_col_info": True}),
    ("Idefics3", SMOL | {"do_resize": False, "resample": 2, "return_row_col_info": True}),
    ("Idefics3", SMOL | {"do_image_splitting": False, "size": {"height": 50, "width": 70}, "resample": 2}),
    ("LlavaNext", NEXT | PINPOINTS),
    ("LlavaNext", NEXT | LEFTOVERS),
    ("LlavaOnevision", TILE | PINPOINTS),
    ("LlavaOnevision", TILE | LEFTOVERS),
    ("GotOcr2", TILE),
    ("GotOcr2", PATCHES),
    ("GotOcr2", PATCHES | {"min_patches": 3, "max_patches": 6}),
    ("Cohere2Vision", TILE),
    ("Ovis2", PATCHES),
    ("Ovis2", PATCHES | {"use_covering_area_grid": False}),
    ("GraniteDocling", TILE),
    ("Mllama", TILE),
    ("Mllama", TILE | {"max_image_tiles": 9}),
    ("Llama4", TILE),
    ("Llama4", TILE | {"resize_to_max_canvas": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.27]}),
    ("Lfm2Vl", LFM2),
    ("Lfm2Vl", LFM2 | {"use_thumbnail": False, "min_tiles": 1, "return_row_col_info": True}),
    ("Lfm2Vl", LFM2 | {"do_image_splitting": False}),
    ("Gemma3", PAN),
    ("MiniCPMV4_6", MINICPM),
    ("MiniCPMV4_6", MINICPM | {"slice_mode": False, "downsample_mode": "4x"}),
    ("Idefics2", {"size": {"shortest_edge": 38, "longest_edge": 98}}),
    ("Idefics2", {"size": {"shortest_edge": 38, "longest_edge": 98}, "do_image_splitting": True}),
    ("Idefics2", {"do_resize": False}),
    ("PerceptionLM", {"tile_size": 32, "max_num_tiles": 1}),
    ("PerceptionLM", {"tile_size": 32, "vision_input_type": "vanilla"}),
    ("Phi4Multimodal", TILE | {"patch_size": 4, "dynamic_hd": 12}),
    ("Phi4Multimodal", {"size": {"height": 35, "width": 35}, "patch_size": 7, "resample": 2}),
    ("Aria", {"max_image_size": 490}),
    ("Aria", {"max_image_size": 490, "split_image": True, "split_resolutions": [[490, 600], [700, 490]]}),
]
SWEPT = [*(case for case in CASES if case[0] != "Aria"), ("PerceptionLM", {"tile_size": 32})]
STORED = ["idefics3-smolvlm-512", "lfm2-vl", "llama-3.2-vision", "llava-next", "minicpm-v-4.6"]


@functools.cache
def file_of(seed, size):
    return jpeg(seed, size)


def files_of(sizes):
    return [[file_of(seed + place, size) for place, size in enumerate(sample)] for seed, sample in enumerate(sizes)]


def batch_of(files, processor, **route):
    samples = [patchline.Sample(str(index), images) for index, images in enumerate(files)]
    with patchline.Loader(samples, processor, batch_size=len(files), **{"device": "cpu", **route}) as loader:
        [batch] = loader
    assert not loader.rejects
    return batch


def call(model, files, **options):
    theirs = reference_processor(ModelFiles(model), {})
    return theirs([[reference_image(file) for file in sample] for sample in files], return_tensors="pt", **options)


def mean_error(model, files, **route):
    processor = patchline.load_processor(model)
    if processor.resample == "lanczos" and not transformers.utils.is_torchvision_greater_or_equal("0.27"):
        theirs = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")  # Only that has Lanczos then.
        expected = theirs([list(map(reference_image, sample)) for sample in files], return_tensors="pt")
    else:
        expected = call(model, files)
    return pixel_error(batch_of(files, processor, **route), expected)[0]


def test_every_class_has_a_case():
    assert {family for family, _ in CASES} == {family.name for family in tiles.ROWS}


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_samples_of_several_images_or_none(tmp_path, device, family, settings):
    assert mean_error(processor_folder(tmp_path, family, **settings), files_of(SIZES), device=device) <= 0.05


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_a_plan_is_stored_as_json(tmp_path, family, settings):
    plan = patchline.load_processor(processor_folder(tmp_path, family, **settings)).to_dict()
    assert json.loads(json.dumps(plan)) == plan


@pytest.mark.parametrize(("family", "settings"), SWEPT)
def test_sizes_get_transformers_views_or_are_refused_by_both(tmp_path, family, settings):
    """Sizes on the borders between grids, very thin ones, and random ones."""
    generator = random.Random(0)
    sizes = [(1, 1), (1, 90), (700, 3), (32, 32), (33, 32), (64, 32), (40, 32), (96, 64), (63, 95), (160, 128)]
    sizes += [(generator.randint(1, 260), generator.randint(1, 260)) for _ in range(8)]
    noise = np.random.default_rng(0).integers(256, size=(700, 700, 3), dtype=np.uint8)
    images = [Image.fromarray(noise[:height, :width]) for width, height in sizes]
    theirs = reference_processor(ModelFiles(processor_folder(tmp_path, family, **settings)), {})
    with patchline.Loader(images, patchline.load_processor(tmp_path), batch_size=1, device="cpu") as loader:
        for batch in loader:
            assert pixel_error(batch, theirs(images[int(batch.ids[0])], return_tensors="pt"))[0] <= 0.05, batch.sizes
    for reject in loader.rejects:
        if "so thin" not in reject.reason:  # LFM2-VL's limit has a test of its own.
            with pytest.raises((ValueError, RuntimeError, ZeroDivisionError)):
                theirs(images[int(reject.id)], return_tensors="pt")


def test_the_kernel_cuts_a_padded_canvas_into_tiles(tmp_path, kernel_device):
    model = processor_folder(tmp_path, "LlavaOnevision", size=[6, 6], image_grid_pinpoints=[[12, 18]])
    assert mean_error(model, files_of([[(14, 5)]]), device=kernel_device) <= 0.05


@pytest.mark.parametrize(("family", "settings"), dict(CASES).items())
def test_augmentation_changes_only_the_pixels(tmp_path, family, settings):
    processor = patchline.load_processor(processor_folder(tmp_path, family, **settings))
    files = files_of(SIZES[:2])
    plain = batch_of(files, processor).to_hf(torch.bfloat16)
    augmented = batch_of(files, processor, augment={"crop": True, "flip": True}).to_hf(torch.bfloat16)
    [key] = [key for key in plain if key.endswith("pixel_values")]
    assert (augmented[key].shape, augmented[key].dtype) == (plain[key].shape, torch.bfloat16)
    assert not torch.equal(augmented.pop(key), plain.pop(key))
    torch.testing.assert_close(augmented, plain)


def test_perception_lm_cannot_stack_different_numbers_of_tiles(tmp_path):
    processor = patchline.load_processor(processor_folder(tmp_path, "PerceptionLM", tile_size=32))
    with pytest.raises(PatchlineError, match="do not stack: use batches of one image"):
        batch_of(files_of(SIZES), processor).to_hf()


@pytest.mark.parametrize("family", [family.name for family in tiles.ROWS])
def test_class_defaults(tmp_path, family):
    assert mean_error(processor_folder(tmp_path, family), files_of([[(900, 130)]])) <= 0.05


@pytest.mark.parametrize("name", STORED)
def test_real_processor_files(outside_data, device, name):
    files = [[file_of(0, (1100, 640))], [photo.read_bytes() for photo in PHOTOS[:2]]]
    assert mean_error(outside_data / "processors" / name, files, device=device) <= 0.05


@pytest.mark.hub
def test_smolvlm_from_the_hub():
    assert mean_error("HuggingFaceTB/SmolVLM-256M-Instruct", [[PHOTOS[0].read_bytes()]]) <= 0.05


@pytest.mark.parametrize(("family", "settings"), [("SmolVLM", SMOL), ("Lfm2Vl", LFM2)])
def test_rows_and_columns_on_request(tmp_path, family, settings):
    processor = patchline.load_processor(processor_folder(tmp_path, family, **settings))
    batch = batch_of(files_of(SIZES), processor)
    theirs = call(tmp_path, files_of(SIZES), return_row_col_info=True)
    info = KINDS[processor.kind].row_col_info(processor, batch)
    assert info.keys() == theirs.keys() - batch.to_hf().keys() != set()
    assert repr(info) == repr({key: theirs[key] for key in info})


def test_llama_4_has_the_values_of_bfloat16_in_a_wider_dtype(tmp_path):
    batch = batch_of(files_of(SIZES), patchline.load_processor(processor_folder(tmp_path, "Llama4", **TILE)))
    values = batch.to_hf(torch.float64)["pixel_values"]
    assert values.dtype == torch.float64
    assert torch.equal(values, batch.to_hf()["pixel_values"].double())


def test_gemma_3_without_pan_and_scan_is_a_plan_of_whole_images(tmp_path):
    processor = patchline.load_processor(processor_folder(tmp_path, "Gemma3", do_pan_and_scan=None))
    assert processor.kind == "images"
    assert processor.to_dict() == {
        "processor": "Gemma3ImageProcessor",
        "size": {"rule": "exactly", "height": 224, "width": 224},
        "crops": [],
        "resample": "bilinear",
        "patches": None,
        "weight": [0.00784314] * 3,
        "bias": [-1.0] * 3,
    }


def test_pan_and_scan_has_the_limits_of_the_full_processor(tmp_path):
    processor_folder(tmp_path, "Gemma3", **dict.fromkeys(tiles.PAN_AND_SCAN))
    rule = patchline.load_processor(tmp_path, do_pan_and_scan=True).size_rule
    assert (rule.min_crop, rule.max_crops, rule.min_ratio) == (256, 4, 1.2)


def test_an_image_with_more_patches_than_lfm2_pads_to_is_a_reject(tmp_path):
    processor = patchline.load_processor(processor_folder(tmp_path, "Lfm2Vl", **LFM2))
    pixels, _, loader = load_all([jpeg(0, (2000, 4)), jpeg(0, (40, 40))], processor)
    assert list(pixels) == ["1"]
    assert "2000 x 4 is so thin" in reasons(loader)["0"]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("SmolVLM", "do_pad", False),
        ("LlavaNext", "crop_size", 200),
        ("LlavaOnevision", "image_mean", [127, 127, 127]),
        ("GotOcr2", "size", {"height": 300, "width": 400}),
        ("GraniteDocling", "dense_max_patches", 48),
        ("Llama4", "do_normalize", False),
        ("MiniCPMV4_6", "do_resize", False),
    ],
)
def test_valid_settings_without_a_native_plan(tmp_path, family, key, value):
    with pytest.raises(NoNativePlanError, match=f"{key} is"):
        resolve_native(read_origin(ModelFiles(processor_folder(tmp_path, family, **{key: value})), {}))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("SmolVLM", {"max_image_size": 512}, "max_image_size is 512, but must have longest_edge"),
        ("LlavaNext", {"image_grid_pinpoints": [336, 672]}, "must be a list of heights and widths"),
        ("LlavaNext", {"do_center_crop": False}, "must be multiples of 224"),
        ("Lfm2Vl", {"min_tiles": 11}, "min_tiles is 11, but must not be more than max_tiles"),
        ("Lfm2Vl", {"tile_size": 500}, "multiple of encoder_patch_size"),
        ("Mllama", {"do_pad": False}, "does not allow"),
        ("Aria", {"max_image_size": 500}, "490 or 980"),
    ],
)
def test_bad_settings_are_named(tmp_path, family, settings, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.load_processor(processor_folder(tmp_path, family, **settings))
