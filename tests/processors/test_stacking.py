"""Whole images of varying size: packed in a batch, padded in `to_hf`, and alone in an encoder."""

import numpy as np
import pytest
import torch
import transformers

import patchline
from patchline.processors.stacking import padded_corners, padded_size
from tests.helpers import picture, processor_folder, reasons

IMAGES = [picture(0, (50, 30)), picture(1, (20, 44))]


def load(tmp_path, family, images=IMAGES, **settings):
    processor = patchline.load_processor(processor_folder(tmp_path, family, **settings))
    with patchline.Loader(images, processor, device="cpu") as loader:
        [batch] = loader
    return batch, loader


def test_a_batch_holds_no_padding(tmp_path):
    batch, _ = load(tmp_path, "Detr", do_resize=False)
    assert batch.grids == [(30, 50), (44, 20)]
    assert np.asarray(batch.pixels).tobytes() == b"".join(image.tobytes() for image in IMAGES)
    assert padded_size(batch.processor, batch.grids) == batch.to_hf()["pixel_values"].shape[2:] == (44, 50)
    assert batch.to_hf(torch.bfloat16)["pixel_values"].dtype == torch.bfloat16


def test_centred_padding_says_where_each_image_is(tmp_path):
    batch, _ = load(tmp_path, "CHMv2", size_divisor=64)
    assert padded_corners(batch.processor, batch.grids) == [(17, 7), (10, 22)]
    assert batch.to_hf()["pixel_values"][1, 0].nonzero()[0].tolist() == [10, 22]


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("Detr", {"do_resize": False, "pad_size": 48}, "50 x 30 cannot be padded to 48 x 48"),
        ("Swin2SR", {"size_divisor": 60}, "20 x 44 cannot be padded to 60 x 60"),
    ],
)
def test_an_image_that_cannot_be_padded_is_a_reject(tmp_path, family, settings, reason):
    batch, loader = load(tmp_path, family, **settings)
    assert len(batch) == 1
    assert list(reasons(loader).values()) == [f"refused by the processor: {reason}"]


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("Detr", "ShortestEdge(shortest=800, longest=1333), then pad to the largest of the batch"),
        ("Sam", "LongestEdge(longest=1024), then pad to 1024 x 1024"),
        ("GLPN", "Multiples(of=Unchanged(), step=32, rounds_up=False)"),
    ],
)
def test_the_plan_in_words(tmp_path, family, words):
    described = patchline.load_processor(processor_folder(tmp_path, family)).describe()
    assert (described["size"], described["layout"]) == (words, "whole images of varying size, packed as [pixels, 3]")


@pytest.mark.parametrize("pooling", ["model", "tokens"])
def test_features_do_not_depend_on_the_padding_of_a_batch(tmp_path, pooling):
    torch.manual_seed(0)
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).eval()
    model.save_pretrained(tmp_path)
    batch, _ = load(tmp_path, "Detr", do_resize=False)
    features = patchline.load_encoder(tmp_path, device="cpu", pooling=pooling, normalize=False)(batch)
    theirs = transformers.DetrImageProcessor(do_resize=False)
    alone = [model(theirs(image, return_tensors="pt").pixel_values) for image in IMAGES]
    if pooling == "model":
        torch.testing.assert_close(features, torch.cat([out.pooler_output.flatten(1) for out in alone]))
    else:
        tokens = [out.last_hidden_state[0].flatten(1).T for out in alone]
        torch.testing.assert_close(features.values, torch.cat(tokens))
