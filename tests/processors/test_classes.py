"""Every image processor class of transformers is native and agrees with it, or is known to run through it."""

import pytest
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import patchline
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import pixel_error, reference_processor
from patchline.processors.families import FAMILIES, tiles
from tests.helpers import picture, processor_folder

CLASS_OF_MODEL_TYPE = {
    model_type: (names.get("torchvision") or names["pil"]).removesuffix("Pil").removesuffix("ImageProcessor")
    for model_type, names in IMAGE_PROCESSOR_MAPPING_NAMES.items()
}
THROUGH_TRANSFORMERS = {
    "DeepseekOcr2", "DeepseekVLHybrid", "EfficientLoFTR", "Emu3", "Fuyu", "Glm5Next", "Idefics", "ImageGPT", "Inkling",
    "Inkling2", "Kosmos2_5", "LayoutLMv2", "LayoutLMv3", "LightGlue", "MiniCPMOcr", "Molmo2", "MuseGlimmer",
    "NemotronH_Omni_Reasoning_V3", "NeoMME", "Nougat", "Pix2Struct", "PPDocLayoutV2", "PPDocLayoutV3", "PPDocLayoutV4",
    "PPFormulaNet", "PPOCRV5ServerDet", "PPOCRV5ServerRec", "PPOCRV6SmallRec", "SLANeXt", "Step3p7", "SuperGlue",
    "TimmWrapper", "Tvp", "UltraVBert", "UnlimitedOcr", "UVDoc", "VideoLlava", "VideoMAE", "VitMatte", "VitPose",
    "Vivit", "ZoeDepth",
}  # fmt: skip
EDGES = {"shortest_edge": 50, "longest_edge": 70}
BOX = {"height": 64, "width": 40}
VARIANTS = [
    ("ViT", {"do_resize": False}),
    ("ViT", {"do_resize": False, "do_pad": True}),
    ("ViT", {"size": BOX, "do_pad": True, "pad_size": 80}),
    ("CLIP", {"size": 40, "do_center_crop": False}),
    ("Detr", {"do_resize": False}),
    ("Detr", {"size": 50, "max_size": 70}),
    ("Detr", {"size": BOX}),
    ("Detr", {"size": EDGES, "pad_size": {"height": 70, "width": 90}}),
    ("Detr", {"size": EDGES, "do_pad": False}),
    ("RTDetr", {"size": {"max_height": 50, "max_width": 60}, "do_pad": True, "do_normalize": True}),
    ("Mask2Former", {"size": BOX, "size_divisor": 24}),
    ("Mask2Former", {"size": EDGES, "size_divisor": 0, "do_pad": False}),
    ("BridgeTower", {"size": 64, "do_center_crop": False}),
    ("DPT", {"size": 126, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"size": BOX, "do_pad": True, "size_divisor": 25}),
    ("Pixtral", {"size": BOX, "patch_size": 14}),
    ("PoolFormer", {"size": BOX, "crop_size": 50}),
    ("MobileViT", {"size": 40, "crop_size": 32, "do_flip_channel_order": False}),
    ("Llava", {"size": 40, "crop_size": 32, "do_pad": True, "image_mean": [0.1, 0.5, 0.9]}),
    ("Janus", {"size": 20, "do_pad": False}),
    ("Janus", {"do_resize": False}),
    ("Eomt", {"size": {"shortest_edge": 64, "longest_edge": 64}, "do_pad": True}),
    ("Perceiver", {"size": BOX, "crop_size": 48}),
    ("Donut", {"size": [40, 64], "do_align_long_axis": True}),
    ("Donut", {"size": {"height": 41, "width": 64}, "do_thumbnail": False}),
    ("Owlv2", {"size": 24}),
    ("Owlv2", {"size": 200}),
    ("Ernie4_5_VLMoe", {"max_pixels": 4000}),
    ("Glmga", {"patch_expand_factor": 2}),
    ("HunYuanVL", {"min_pixels": 4000, "resample": 2, "temporal_patch_size": 2}),
    ("Kimi_K25", {"max_patches": 40}),
]
IMAGES = [picture(seed, size) for seed, size in enumerate([(333, 217), (97, 141), (130, 130)])]


def assert_agrees(folder, device, images=IMAGES):
    """Compare one batch of mixed sizes, or one image at a time where transformers cannot stack them."""
    theirs = reference_processor(ModelFiles(folder), {})
    processor = patchline.load_processor(folder)
    with patchline.Loader(images, processor, batch_size=len(images), device=device) as loader:
        [batch] = loader
    try:
        expected = theirs([[image] for image in images], return_tensors="pt")
    except (ValueError, RuntimeError):
        assert len(images) > 1
        with pytest.raises(patchline.PatchlineError, match="do not stack"):
            batch.to_hf()
        for image in images:
            assert_agrees(folder, device, [image])
    else:
        assert pixel_error(batch, expected)[0] <= (0.5 if processor.resizes_in_float else 0.05)


def smaller(family):
    """Settings that shrink a class's large default sizes, to save time. test_load.py compares the defaults."""
    size = family.defaults.get("size", {})
    if max(size.values(), default=0) <= 400 or family.kind not in ("images", "padded", "framed"):
        return {}
    sides = {key: family.defaults[key] // 8 for key in ("crop_size", "pad_size") if family.defaults.get(key)}
    return {"size": {key: side // 8 for key, side in size.items()}, **sides}


def test_every_class_is_native_or_known_not_to_be():
    assert set(CLASS_OF_MODEL_TYPE.values()) - FAMILIES.keys() == THROUGH_TRANSFORMERS
    assert FAMILIES.keys() <= set(CLASS_OF_MODEL_TYPE.values())


def test_model_types_imply_the_classes_that_transformers_gives_them():
    ours = {model_type: name for name, family in FAMILIES.items() for model_type in family.model_types}
    assert ours == {model_type: CLASS_OF_MODEL_TYPE.get(model_type, name) for model_type, name in ours.items()}


# test_tiles.py compares the classes that cut tiles.
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family not in tiles.ROWS])
def test_a_native_class_agrees(tmp_path, device, name):
    assert_agrees(processor_folder(tmp_path, name, **smaller(FAMILIES[name])), device)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_other_settings_agree(tmp_path, device, name, settings):
    assert_agrees(processor_folder(tmp_path, name, **settings), device)


@pytest.mark.parametrize("name", ["SegGpt", "Blip"])
def test_a_transparent_colour_is_whitened_only_where_the_class_does_so(tmp_path, device, name):
    image = Image.new("RGB", (30, 20), (9, 9, 9))
    image.info["transparency"] = (9, 9, 9)
    assert_agrees(processor_folder(tmp_path, name, size=16), device, [image])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Eomt", {"do_split_image": True}),
        ("Flava", {"return_codebook_pixels": True}),
        ("SuperPoint", {"do_grayscale": True}),
        ("OwlViT", {"rescale": False}),
        ("Detr", {"pad_and_return_pixel_mask": False}),
        ("Mask2Former", {"max_size": 2560}),
        ("Owlv2", {"do_pad": False}),
        ("Owlv2", {"size": BOX}),
        ("RfDetr", {"resample": 3}),
        ("ViT", {"resample": 5}),
        ("Gemma4", {"resample": 0}),
        ("Qwen2VL", {"do_resize": False}),
        ("PaddleOCRVL", {"temporal_patch_size": 2}),
    ],
    ids=str,
)
def test_a_setting_that_no_plan_covers_is_left_to_transformers(tmp_path, name, settings):
    assert not patchline.load_processor(processor_folder(tmp_path, name, **settings)).is_native
