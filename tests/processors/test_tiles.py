"""The classes that cut images into tiles, against transformers: mixed sizes, and samples of several images or none."""

import json

import pytest
import transformers

import patchline
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import pixel_error, reference_image, reference_processor
from patchline.processors.kinds import KINDS
from tests.helpers import PHOTOS, jpeg, processor_folder

SIZES = [[(150, 100)], [(61, 203), (64, 64)], [], [(20, 30)], [(333, 47), (130, 97), (97, 260)], [(128, 64)]]
SMOL = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
CASES = [
    ("SmolVLM", SMOL),
    ("Idefics3", SMOL | {"size": {"longest_edge": 100}, "resample": 3, "return_row_col_info": True}),
    ("Idefics3", SMOL | {"do_resize": False, "resample": 2, "return_row_col_info": True}),
    ("Idefics3", SMOL | {"do_image_splitting": False, "size": {"height": 50, "width": 70}, "resample": 2}),
]
STORED = ["idefics3-smolvlm-512"]


def files_of(sizes):
    return [[jpeg(seed + place, size) for place, size in enumerate(sample)] for seed, sample in enumerate(sizes)]


def batch_of(files, processor, **route):
    samples = [patchline.Sample(str(index), images) for index, images in enumerate(files)]
    with patchline.Loader(samples, processor, batch_size=len(files), **{"device": "cpu", **route}) as loader:
        [batch] = loader
    assert not loader.rejects
    return batch


def call(theirs, files, **options):
    return theirs([[reference_image(file) for file in sample] for sample in files], return_tensors="pt", **options)


def mean_error(model, files, **route):
    batch = batch_of(files, patchline.load_processor(model), **route)
    return pixel_error(batch, call(reference_processor(ModelFiles(model), {}), files))[0]


def skip_without_lanczos(model):
    has_lanczos = transformers.utils.is_torchvision_greater_or_equal("0.27")
    if patchline.load_processor(model).resample == "lanczos" and not has_lanczos:
        pytest.skip("needs torchvision's Lanczos")


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_samples_of_several_images_or_none(tmp_path, route, family, settings):
    model = processor_folder(tmp_path, family, **settings)
    skip_without_lanczos(model)
    assert mean_error(model, files_of(SIZES), **route) <= 0.05


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_a_plan_is_stored_as_json(tmp_path, family, settings):
    plan = patchline.load_processor(processor_folder(tmp_path, family, **settings)).to_dict()
    assert json.loads(json.dumps(plan)) == plan


@pytest.mark.parametrize("name", STORED)
def test_real_processor_files(outside_data, route, name):
    model = outside_data / "processors" / name
    skip_without_lanczos(model)
    first, second, third = (photo.read_bytes() for photo in PHOTOS[:3])
    assert mean_error(model, [[first], [second, third]], **route) <= 0.05


@pytest.mark.hub
def test_smolvlm_from_the_hub():
    skip_without_lanczos("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert mean_error("HuggingFaceTB/SmolVLM-256M-Instruct", [[PHOTOS[0].read_bytes()]]) <= 0.05


@pytest.mark.parametrize(("family", "settings"), [("SmolVLM", SMOL)])
def test_rows_and_columns_on_request(tmp_path, family, settings):
    model = processor_folder(tmp_path, family, **settings)
    processor = patchline.load_processor(model)
    files = files_of(SIZES)
    batch = batch_of(files, processor)
    theirs = call(reference_processor(ModelFiles(model), {}), files, return_row_col_info=True)
    info = KINDS[processor.kind].row_col_info(processor, batch)
    assert info.keys() == theirs.keys() - batch.to_hf().keys() != set()
    assert repr(info) == repr({key: theirs[key] for key in info})
