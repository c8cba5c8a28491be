import dataclasses
import json
import pickle
import subprocess
import sys

import pytest

import patchline
from patchline.processors.families import FAMILIES
from tests.helpers import processor_folder

WITHOUT_TORCH = """
import pickle, sys
print([processor.geometry(480, 640).canvas for processor in pickle.load(sys.stdin.buffer)], "torch" in sys.modules)
"""


def test_the_stored_form_has_explicit_keys_and_values(tmp_path):
    settings = {"size": 30, "crop_size": [20, 24], "image_mean": [0, 0.5, 1], "image_std": 0.3}
    assert patchline.load_processor(processor_folder(tmp_path, "CLIP", **settings)).to_dict() == {
        "processor": "CLIPImageProcessor",
        "size": {"rule": "shortest_edge", "shortest": 30, "longest": None},
        "crops": [{"height": 20, "width": 24}],
        "resample": "bicubic",
        "patches": None,
        "weight": [0.0130719] * 3,
        "bias": [0, -1.66667, -3.33333],
    }
    plan = patchline.load_processor(processor_folder(tmp_path, "Qwen2VL")).to_dict()
    assert plan["patches"] == {"size": 14, "layout": "channels_first", "merge": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stored_form_survives_json_and_a_renamed_class(tmp_path, family):
    processor = patchline.load_processor(processor_folder(tmp_path, family))
    rule = type("Renamed", (type(processor.size_rule),), {})(**vars(processor.size_rule))
    renamed = dataclasses.replace(processor, size_rule=rule)
    assert str(rule).startswith("Renamed(")
    assert renamed.to_dict() == json.loads(json.dumps(processor.to_dict()))
    assert renamed.describe() == processor.describe()


def test_a_plan_can_be_used_without_importing_torch(tmp_path):
    processors = [patchline.load_processor(processor_folder(tmp_path, family)) for family in FAMILIES]
    command = [sys.executable, "-c", WITHOUT_TORCH]
    printed = subprocess.check_output(command, input=pickle.dumps(processors)).decode()
    assert printed == f"{[processor.geometry(480, 640).canvas for processor in processors]} False\n"
