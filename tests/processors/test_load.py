import json

import pytest
import transformers

import patchline
from patchline import PatchlineError
from patchline.processors.families import FAMILIES
from patchline.processors.kinds.images import Exactly, ShortestEdge
from patchline.processors.kinds.qwen_sizes import PixelRange
from tests.helpers import picture, processor_folder, write_files


@pytest.mark.parametrize("family", FAMILIES)
def test_class_defaults_are_transformers(tmp_path, family):
    getattr(transformers, f"{family}ImageProcessor")().save_pretrained(tmp_path / "spelled-out")
    bare = processor_folder(tmp_path / "bare", family)
    assert patchline.load_processor(bare) == patchline.load_processor(tmp_path / "spelled-out")


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"feature_extractor_type": "CLIPFeatureExtractor", "size": 300, "crop_size": 200}, ShortestEdge(300)),
        ({"image_processor_type": "ViTImageProcessorFast", "size": 300}, Exactly(300, 300)),
        ({"image_processor_type": "ViTFeatureExtractor", "size": [30, 40], "do_pad": None}, Exactly(30, 40)),
        ({"image_processor_type": "ConvNextImageProcessor", "size": 224}, ShortestEdge(256)),
        ({"size": 300}, Exactly(300, 300)),
        ({"image_processor_type": "Qwen2VLImageProcessor", "size": None, "min_pixels": 7}, PixelRange(28, 7, 1003520)),
        (
            {"image_processor_type": "Qwen2VLImageProcessor", "size": {"min_pixels": 7, "max_pixels": 9}},
            PixelRange(28, 7, 9),
        ),
    ],
)
def test_spellings(tmp_path, settings, rule):
    write_files(processor_folder(tmp_path, **settings), {"config.json": json.dumps({"model_type": "vit"})})
    assert patchline.load_processor(tmp_path).size_rule == rule


@pytest.mark.parametrize("family", ["Qwen2VL", "Glm4v"])
@pytest.mark.parametrize("override", [{"max_pixels": 50000}, {"size": {"longest_edge": 50000}}])
def test_an_override_beats_every_stored_spelling(tmp_path, family, override):
    processor_folder(tmp_path, family, size={"shortest_edge": 4000, "longest_edge": 10**6}, max_pixels=10**7)
    rule = patchline.load_processor(tmp_path, **override).size_rule
    assert (rule.min_pixels, rule.max_pixels) == (4000, 50000)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Nonesuch", {}, "transformers cannot build NonesuchImageProcessor"),
        ("CLIP", {"auto_map": {"AutoImageProcessor": "x.Y"}}, "remote code"),
        (None, {"size": 224}, "override image_processor_type"),
        ("CLIP", {"do_pad": True, "pad_size": 100}, "pad_size is 100, but images of 224 x 224 cannot be padded"),
        ("ViT", {"size": {"longest_edge": 5}}, "size is"),
        ("ViT", {"size": -3}, "size is -3"),
        ("ViT", {"image_mean": [1, 2], "image_std": [1, 2]}, "loaded as RGB"),
        ("Gemma4", {"max_soft_tokens": 100}, "70, 140, 280, 560, 1120"),
        ("ViT", {"resample": 9}, "resample is 9"),
    ],
)
def test_refusals(tmp_path, family, settings, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.load_processor(processor_folder(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("CLIP", {"crop_to_patches": True}), ("Beit", {"do_pad": True}), ("Qwen2VL", {"do_resize": False})],
)
def test_transformers_takes_over_for_a_setting_without_a_native_plan(tmp_path, family, settings):
    processor = patchline.load_processor(processor_folder(tmp_path, family, **settings))
    assert not processor.is_native
    assert processor.to_dict() == {"processor": f"{family}ImageProcessor", "native": False, "settings": settings}
    image, theirs = picture(0, (56, 84)), transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert processor(image, return_tensors="pt").pixel_values.equal(theirs(image, return_tensors="pt").pixel_values)


def test_overrides_are_never_ignored(tmp_path):
    processor_folder(tmp_path, "Gemma3", do_pan_and_scan=True)
    assert patchline.load_processor(tmp_path, do_pan_and_scan=False).family == "Gemma3"
    with pytest.raises(PatchlineError, match="max_pixels is not a setting"):
        patchline.load_processor(tmp_path, max_pixels=1000)
    with pytest.raises(PatchlineError, match="did you mean resample"):
        patchline.load_processor(tmp_path, resampel=3)


def test_other_sources_give_the_same_plan(tmp_path):
    theirs = transformers.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    theirs.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "preprocessor_config.json").read_text())
    for source in (theirs, stored, {"image_processor": stored}, patchline.load_processor(tmp_path)):
        assert patchline.load_processor(source) == patchline.load_processor(tmp_path)
        assert patchline.load_processor(source, resample=2) == patchline.load_processor(tmp_path, resample=2)
    assert len({patchline.load_processor(source) for source in (theirs, stored, tmp_path)}) == 1
    with pytest.raises(PatchlineError, match="is a list, but must be a Hub id"):
        patchline.load_processor([])
    with pytest.raises(PatchlineError, match="has no revision"):
        patchline.load_processor(stored, revision="main")


def test_a_subclass_of_the_users_is_not_taken_for_its_base():
    class CLIPImageProcessor(transformers.CLIPImageProcessor):
        def _preprocess(self, images, **options):
            return super()._preprocess([255 - image for image in images], **options)

    processor = patchline.load_processor(CLIPImageProcessor(crop_size=32))
    assert not processor.is_native
    assert processor(picture()).pixel_values[0].equal(CLIPImageProcessor(crop_size=32)(picture()).pixel_values[0])


def test_timms_data_config():
    timm = pytest.importorskip("timm")
    config = timm.data.resolve_data_config({"input_size": (3, 48, 48), "crop_pct": 0.9, "mean": (0.1, 0.2, 0.3)})
    ours = patchline.load_processor(config)(picture(), return_tensors="pt").pixel_values[0]
    assert (ours - timm.data.create_transform(**config)(picture())).abs().mean() < 0.001
