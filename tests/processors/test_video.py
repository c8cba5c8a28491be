"""Video plans against transformers' video processors, which are given every frame of FFmpeg's decode."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata

import patchline
from patchline import PatchlineError, Sample
from patchline.processors.video.families import VIDEO_FAMILIES
from patchline.processors.video.load import with_video
from tests.clips import clip, decode_all
from tests.helpers import picture, processor_folder, write_files
from tests.processors.test_prompts import assert_same, full_processor

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:transformers")
SMALL = {"size": {"shortest_edge": 4096, "longest_edge": 60_000}}
SAMPLED = {"do_sample_frames": True}
CASES = [
    *((name, {"num_frames": 3, **SAMPLED}) for name, row in VIDEO_FAMILIES.items() if row.frames.kind == "images"),
    ("VJEPA2", {"crop_size": 40, "num_frames": 5, **SAMPLED}),
    ("EmbeddingGemma2", {}),
    ("EmbeddingGemma2", {"fps": 9, "max_frames": 4, "overflow_strategy": "truncate", "max_soft_tokens": 140}),
    ("Gemma4", {"num_frames": 3}),
    ("Qwen2VL", SMALL),
    ("Qwen2VL", {"fps": 5, **SAMPLED}),
    ("Qwen2VL", {"min_pixels": 3136, "max_pixels": 10**5, "cap_pixels_per_frame": True, "max_video_tokens": 90}),
    ("Qwen3VL", {}),
    ("Qwen3VL", {"fps": 6, **SMALL}),
    ("Qwen3VL", {"cap_pixels_per_frame": True, "max_video_tokens": 5, **SMALL}),
]


@pytest.fixture(scope="module")
def videos():
    """Each has its bytes, its frames and its rate."""
    files = {clip(33, fps=25, height=96, width=160): 25, clip(21, fps=10, height=130, width=70): 10}
    return [(data, np.stack(decode_all(data)), fps) for data, fps in files.items()]


def metadata_of(videos):
    return [VideoMetadata(len(frames), fps, duration=len(frames) / fps) for _, frames, fps in videos]


def video_folder(folder, family, **settings):
    named = {"video_processor_type": f"{family}VideoProcessor"}
    return write_files(folder, {"video_preprocessor_config.json": json.dumps(named | settings)})


def only_batch(source, processor, device="cpu", media="video"):
    with patchline.Loader(source, processor, media=media, device=device) as loader:
        [batch] = loader
    return batch


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_the_tensors_are_transformers(tmp_path, videos, device, family, settings):
    folder = video_folder(tmp_path, family, **settings)
    theirs = transformers.AutoVideoProcessor.from_pretrained(folder)
    expected = theirs([frames for _, frames, _ in videos], video_metadata=metadata_of(videos), return_tensors="pt")
    ours = only_batch([data for data, _, _ in videos], folder, device).to_hf()
    torch.testing.assert_close({key: value.cpu() for key, value in ours.items()}, dict(expected), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def samplers(tmp_path_factory):
    settings = [
        ("EmbeddingGemma2", {}),
        ("EmbeddingGemma2", {"fps": 0.7, "overflow_strategy": None}),
        ("EmbeddingGemma2", {"fps": None, "overflow_strategy": "truncate"}),
        ("Gemma4", {}),
        ("Gemma4", {"fps": 3, "num_frames": None}),
        ("Qwen2VL", {"fps": 2, "max_frames": 51, **SAMPLED}),
        ("Qwen2VL", {"num_frames": 7, **SAMPLED}),
        ("Qwen3VL", {"max_frames": 64}),
        ("Qwen3VL", {"fps": None, "num_frames": 9}),
    ]
    folders = [video_folder(tmp_path_factory.mktemp("video"), family, **each) for family, each in settings]
    return [
        (patchline.load_processor(folder).video.sampling, transformers.AutoVideoProcessor.from_pretrained(folder))
        for folder in folders
    ]


@given(st.integers(1, 60) | st.integers(1, 20_000), st.sampled_from([5, 24, 25, 30000 / 1001, 59.94]))
def test_the_indices_are_transformers_and_a_short_video_repeats_frames(samplers, total, fps):
    for ours, theirs in samplers:
        found = ours(total, fps, total / fps).tolist()
        assert found == sorted(found)
        assert 0 <= found[0] <= found[-1] < total
        options = {key: getattr(theirs, key, None) for key in ("fps", "num_frames", "max_frames", "overflow_strategy")}
        try:
            expected = theirs.sample_frames(VideoMetadata(total, fps, duration=total / fps), **options).tolist()
        except (ValueError, ZeroDivisionError):
            assert set(found) == set(range(total))
        else:
            assert found == [min(index, total - 1) for index in expected]


@pytest.mark.parametrize("name", ["Gemma4", "Qwen2VL", "Qwen3VL", "Qwen2_5_VL"])
def test_text_gets_video_tokens_and_timestamps_beside_an_image(videos, device, name):
    parts = full_processor("Gemma4" if name == "Gemma4" else "Qwen2VL")
    if name == "Gemma4":
        full = parts
        full.video_processor.num_frames = 3
    else:
        family = "Qwen3VL" if name == "Qwen3VL" else "Qwen2VL"
        video = getattr(transformers, f"{family}VideoProcessor")(patch_size=14, fps=3, **SAMPLED, **SMALL)
        parts.tokenizer.add_tokens([*"<>.:0123456789", "seconds"])
        full = getattr(transformers, f"{name}Processor")(parts.image_processor, parts.tokenizer, video)
    prompts = [f"a {full.video_token} cat", f"{full.image_token} and", f"{full.video_token}"]
    batch = only_batch([videos[0][0], picture(0), videos[1][0]], full, device, "all")
    expected = full(
        text=prompts,
        images=[[], [picture(0)], []],
        videos=[frames for _, frames, _ in videos],
        video_metadata=metadata_of(videos),
        padding=True,
        return_tensors="pt",
    )
    assert_same(batch.to_hf(text=prompts), expected, device)
    with pytest.raises(PatchlineError, match=r"sample 2 has 1 video\(s\), but its prompt has 0"):
        batch.to_hf(text=[*prompts[:2], "a cat"])


def test_a_models_type_implies_its_video_processor(tmp_path):
    folder = write_files(
        processor_folder(tmp_path, "Qwen2VL", max_pixels=50_000), {"config.json": '{"model_type": "qwen2_5_vl"}'}
    )
    plan = with_video(patchline.load_processor(folder, video={"fps": 4}), "all").to_dict()["video"]
    assert (plan["processor"], plan["size"]["max_pixels"], plan["sampling"]["fps"]) == (
        "Qwen2VLVideoProcessor",
        50_000,
        4,
    )


def test_an_image_model_gets_its_frames_as_images(vit, videos):
    data, frames, _ = videos[1]
    batch = only_batch([Sample("clip", data), picture(0)], vit, media="all")
    assert ([clip and clip.times for clip in batch.clips], batch.grid_counts) == ([(0.0, 1.0), None], [2, 1])
    expected = patchline.load_processor(vit)([frames[0], frames[10], picture(0)], return_tensors="pt")
    assert torch.equal(batch.to_hf()["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize(
    ("family", "video", "message"),
    [
        ("Qwen3VL", {"fsp": 1}, r"video.fsp is no video setting .*did you mean fps"),
        ("Qwen3VL", {"fps": 1, "num_frames": 4}, "give only one of them"),
        ("Gemma4", {"fps": 0}, "fps is 0, but must be above zero"),
        ("Gemma4", {"max_soft_tokens": 3}, "max_soft_tokens is 3"),
        ("Glm4v", {"fps": 1}, "Glm4vVideoProcessor is not implemented"),
        ("Gemma4", 3, "video is 3, but must hold settings"),
    ],
)
def test_refusals(tmp_path, family, video, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.load_processor(processor_folder(video_folder(tmp_path, family), "Qwen2VL"), video=video)


def test_frames_of_another_layout_load_only_apart_from_images(tmp_path, videos):
    folder = processor_folder(
        video_folder(tmp_path, "LlavaOnevision", size={"height": 8, "width": 8}), "LlavaOnevision"
    )
    batch = only_batch([data for data, _, _ in videos], folder)
    with pytest.raises(PatchlineError, match="21 to 33 frames, so they do not stack"):
        batch.to_hf()
    with pytest.raises(PatchlineError, match="load them apart"):
        only_batch([videos[0][0]], folder, media="all")
