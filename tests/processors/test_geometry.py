"""The size rules against transformers' own functions, from 1 x 1 to 20000 on a side."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import image_transforms, image_utils
from transformers.models.bridgetower import image_processing_bridgetower as bridgetower
from transformers.models.dpt import image_processing_dpt as dpt
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.glm4v.image_processing_glm4v import smart_resize as glm_size
from transformers.models.glm_image.image_processing_glm_image import smart_resize as glm_image_size
from transformers.models.ovis2_5.image_processing_ovis2_5 import smart_resize as ovis_size
from transformers.models.paddleocr_vl.image_processing_paddleocr_vl import smart_resize as paddle_size
from transformers.models.pixtral import image_processing_pixtral as pixtral
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as qwen_size
from transformers.models.sam.image_processing_sam import SamImageProcessor
from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches
from transformers.models.vit.image_processing_vit import ViTImageProcessor
from transformers.models.yolos.image_processing_yolos import get_size_with_aspect_ratio_yolos as yolos_size

from patchline.processors.geometry import Span
from patchline.processors.kinds.gemma4 import TokenBudget
from patchline.processors.kinds.images import FitInside, ShortestEdge
from patchline.processors.kinds.naflex import PatchBudget
from patchline.processors.kinds.padded import (
    LongestEdge,
    Multiples,
    NearestScale,
    RoundedEdges,
    ShrinkToFit,
    YolosEdges,
)
from patchline.processors.kinds.qwen_sizes import GlmImageRange, OvisRange, PaddleRange, PixelRange

SIDE = st.integers(1, 64) | st.integers(1, 2000) | st.integers(1, 20000)


def shortest_edge(h, w):
    image = torch.empty(3, h, w, device="meta")
    return image_transforms.get_resize_output_image_size(image, 224, False, input_data_format="channels_first")


def blank(h, w):
    return torch.empty(3, h, w, device="meta")


def dpt_size(h, w):
    size = dpt.get_resize_output_image_size(blank(h, w), (518, 384), True, 14)
    return size.height, size.width


RULES = [
    (YolosEdges(800, 1333), lambda h, w: yolos_size((h, w), 800, 1333, None)),
    (RoundedEdges(384, 639), lambda h, w: bridgetower.get_resize_output_image_size(blank(h, w), 384, 639, 1)),
    (LongestEdge(1024), lambda h, w: SamImageProcessor._get_preprocess_shape(None, (h, w), 1024)),
    (NearestScale(518, 384, 14, True), dpt_size),
    (
        Multiples(ShrinkToFit(1024, 1024), 16, True),
        lambda h, w: pixtral.get_resize_output_image_size(blank(h, w), 1024, 16, "channels_first"),
    ),
    (PaddleRange(28, 384**2, 1536**2), paddle_size),
    (OvisRange(32, 448**2, 1344 * 1792), ovis_size),
    (GlmImageRange(16, 512**2, 2048**2), glm_image_size),
    (ShortestEdge(224), shortest_edge),
    (ShortestEdge(800, 1333), lambda h, w: image_transforms.get_size_with_aspect_ratio((h, w), 800, 1333)),
    (FitInside(1024, 768), lambda h, w: image_utils.get_image_size_for_max_height_width((h, w), 1024, 768)),
    (PixelRange(28, 3136, 1003520), qwen_size),
    (PixelRange(32, 65536, 2**24), lambda h, w: qwen_size(h, w, 32, 65536, 2**24)),
    (PixelRange(28, 12544, 9633792, 2, True), lambda h, w: glm_size(2, h, w)),
    *((PatchBudget(16, n), lambda h, w, n=n: get_image_size_for_max_num_patches(h, w, 16, n)) for n in (256, 1024)),
    *(
        (TokenBudget(48, n), lambda h, w, n=n: get_aspect_ratio_preserving_size(h, w, 16, 9 * n, 3))
        for n in (70, 140, 280, 560, 1120)
    ),
]


def outcome(rule, height, width):
    try:
        return tuple(rule(height, width))
    except ValueError:
        return "refused"


@pytest.mark.parametrize(("ours", "theirs"), RULES, ids=[str(rule) for rule, _ in RULES])
@settings(max_examples=300)
@given(SIDE, SIDE)
@example(1, 1)
@example(20000, 20)
@example(20, 20000)
@example(20, 4000)
@example(20, 4001)
def test_sizes_agree(ours, theirs, height, width):
    assert outcome(ours, height, width) == outcome(theirs, height, width)


@given(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=2))
def test_centre_crops_agree(size, crops):
    span, row = Span.whole(size), torch.arange(1, size + 1).view(1, 1, size)
    for crop in crops:
        span, row = span.centred(crop), ViTImageProcessor().center_crop(row, image_utils.SizeDict(height=1, width=crop))
    kept = list(range(span.start + 1, span.start + span.length + 1))
    assert [0] * span.offset + kept + [0] * (span.canvas - span.offset - span.length) == row.flatten().tolist()
