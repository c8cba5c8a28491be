"""Models that read whole clips, through transformers or as a module of the user's."""

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

import patchline
from patchline import PatchlineError
from tests.clips import clip, decode_all
from tests.encoders.test_clips import features
from tests.helpers import jpeg
from tests.outputs import embed, stored
from tests.processors.test_video import video_folder
from tests.seeded_models import MROPE, SMALL, TEXT, VISION_CONFIGS, saved, seeded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:transformers")
FIXED = SMALL | {"image_size": 32, "patch_size": 16, "num_frames": 4}
VJEPA = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "crop_size": 32, "frames_per_clip": 4}
VJEPA |= {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2, "num_pooler_layers": 1}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
QWEN2 = {"text_config": TEXT | MROPE, "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2}}


@pytest.fixture(scope="module")
def videos():
    return [clip(20, fps=10, height=64, width=96), clip(12, fps=10, height=100, width=70)]


def save_video_model(folder, class_name):
    """The processor is stored as the publishers store it."""
    if class_name.startswith("VJEPA2"):
        model = seeded(class_name, **VJEPA)
        model.save_pretrained(video_folder(folder, "VJEPA2", crop_size=32))
        return model, transformers.VJEPA2VideoProcessor(crop_size=32)
    model = seeded(class_name, **FIXED)
    saved(folder, model, "VideoMAE", **CROP)
    return model, transformers.VideoMAEVideoProcessor(**CROP)


def their_inputs(processor, data, **sampling):
    frames = np.stack(decode_all(data))
    metadata = [VideoMetadata(len(frames), 10, duration=len(frames) / 10)]
    return processor([frames], video_metadata=metadata, do_sample_frames=True, return_tensors="pt", **sampling)


@pytest.mark.parametrize(
    ("class_name", "pooling", "pick"),
    [
        ("VJEPA2Model", "model", lambda result: result.last_hidden_state.mean(1)),
        ("VideoMAEModel", "model", lambda result: result.last_hidden_state.mean(1)),
        ("TimesformerModel", "model", lambda result: result.last_hidden_state[:, 0]),
        ("TimesformerModel", "mean", lambda result: result.last_hidden_state[:, 1:].mean(1)),
        ("VideoMAEForVideoClassification", "logits", lambda result: result.logits),
        ("VJEPA2ForVideoClassification", "logits", lambda result: result.logits),
    ],
)
@torch.no_grad()
def test_a_video_model_gets_the_frames_that_it_was_trained_with(tmp_path, videos, device, class_name, pooling, pick):
    model, processor = save_video_model(tmp_path, class_name)
    expected = torch.cat([pick(model(**their_inputs(processor, data, num_frames=4))) for data in videos])
    encoder = patchline.load_encoder(tmp_path, device=device, dtype="float32", pooling=pooling, normalize=False)
    torch.testing.assert_close(features(encoder, videos), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_clips_of_different_lengths_and_a_still_image(tmp_path, videos):
    model, processor = save_video_model(tmp_path, "VJEPA2Model")
    encoder = patchline.load_encoder(tmp_path, device="cpu", normalize=False, processor={"video": {"fps": 2}})
    still = processor([np.stack(decode_all(videos[0])[:1] * 2)], return_tensors="pt")
    inputs = [*(their_inputs(processor, data, fps=2) for data in videos), still]
    expected = torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])
    torch.testing.assert_close(features(encoder, [*videos, decode_all(videos[0])[0]]), expected, atol=1e-4, rtol=0)


def test_a_job_with_a_video_model(tmp_path, videos):
    save_video_model(tmp_path / "model", "VideoMAEModel")
    for settings, message in [
        ({}, "reads only video"),
        ({"source.media": "video", "processor.video.fps": 2}, "exactly 4 frames"),
        ({"source.media": "video", "processor.video.crop_size": 48}, "exactly 32 pixels"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            embed(videos, tmp_path / "out", tmp_path / "model", settings)
    embed(videos, tmp_path / "out", tmp_path / "model", {"source.media": "video"})
    expected = features(patchline.load_encoder(tmp_path / "model", device="cpu"), videos)
    np.testing.assert_allclose(np.stack(stored(tmp_path / "out")[0]["embedding"]), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Qwen2VL", "Gemma4"])
@torch.no_grad()
def test_a_tower_takes_its_own_way_for_video(tmp_path, videos, name):
    model = seeded(f"{name}Model", **VISION_CONFIGS.get(name, QWEN2))
    settings = {"size": {"shortest_edge": 3136, "longest_edge": 10**5}} if name == "Qwen2VL" else {}
    saved(video_folder(tmp_path, name, **settings), model, name, **settings or {"max_soft_tokens": 70})
    processor = transformers.AutoVideoProcessor.from_pretrained(tmp_path)
    expected = []
    for data in videos:
        inputs = dict(their_inputs(processor, data, num_frames=2))
        inputs.pop("num_soft_tokens_per_video", None)
        expected.append(model.get_video_features(**inputs).pooler_output[0].mean(0))
    encoder = patchline.load_encoder(tmp_path, device="cpu", normalize=False, processor={"video": {"num_frames": 2}})
    torch.testing.assert_close(features(encoder, videos), torch.stack(expected), atol=1e-4, rtol=0)


class Motion(torch.nn.Module):
    def forward(self, clips):
        return (clips[:, -1] - clips[:, 0]).mean((2, 3)) + clips.shape[1]


def test_a_module_of_ones_own_gets_whole_clips(tmp_path, videos):
    folder = video_folder(tmp_path / "model", "VJEPA2", crop_size=32)
    settings = {"source.media": "all", "processor.video.fps": 3, "features.normalize": False}
    embed([*videos, jpeg(0)], tmp_path / "out", Motion(), settings, processor=folder)
    processor = transformers.VJEPA2VideoProcessor(crop_size=32)
    expected = [Motion()(their_inputs(processor, data, fps=3)["pixel_values_videos"])[0] for data in videos]
    np.testing.assert_allclose(np.stack(stored(tmp_path / "out")[0]["embedding"]), [*expected, [3] * 3], atol=1e-5)
