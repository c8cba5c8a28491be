"""Features of clips against transformers' models, on seeded weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.video_utils import VideoMetadata

import patchline
from benchmarks.seeded import save_qwen3_vl_embedding
from patchline import PatchlineError
from tests.clips import clip, decode_all
from tests.encoders.models.test_qwen3_vl import CONVERSATION
from tests.helpers import jpeg


@pytest.fixture(scope="module")
def videos():
    return [clip(30, fps=10, height=64, width=96), clip(12, fps=10, height=100, width=70)]


def features(encoder, source, media="all"):
    with patchline.Loader(source, encoder.processor, media=media, device=encoder.device) as loader:
        [batch] = loader
    return encoder(batch).cpu()


def reference_arguments(data):
    frames = np.stack(decode_all(data))
    metadata = VideoMetadata(len(frames), 10, duration=len(frames) / 10)
    return {"videos": [frames], "video_metadata": [metadata], "return_tensors": "pt"}


@torch.no_grad()
def test_embedding_gemma_reads_a_clip_as_one_sequence(tiny_model, videos, device):
    model = transformers.AutoModel.from_pretrained(tiny_model, dtype=torch.float32)
    config, expected = model.config, []
    for data in videos:
        inputs = dict(transformers.EmbeddingGemma2VideoProcessor()(**reference_arguments(data)))
        soft = [config.video_token_id] * int(inputs.pop("num_soft_tokens_per_video"))
        frames = [config.boi_token_id, *soft, config.eoi_token_id] * int(inputs["num_frames_per_video"])
        ids = torch.tensor([[config.text_config.bos_token_id, *frames, config.text_config.eos_token_id]])
        expected.append(F.normalize(model(input_ids=ids, **inputs).last_hidden_state.mean(1), dim=1))
    encoder = patchline.load_encoder(tiny_model, device=device, dtype="float32")
    expected.insert(1, features(encoder, [jpeg(0)], "images"))
    torch.testing.assert_close(
        features(encoder, [videos[0], jpeg(0), videos[1]]), torch.cat(expected), atol=1e-5, rtol=0
    )


@torch.no_grad()
def test_qwen_reads_temporal_patches_after_their_times(tmp_path, videos, device):
    folder = save_qwen3_vl_embedding(tmp_path, tiny=True)
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "num_frames": 5, "min_pixels": 4096, "max_pixels": 786432}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    video_processor = transformers.Qwen3VLVideoProcessor(
        fps=None, num_frames=5, size={"shortest_edge": 4096, "longest_edge": 786432}
    )
    full = transformers.Qwen3VLProcessor(transformers.Qwen2VLImageProcessor(), tokenizer, video_processor)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    text = CONVERSATION.format("<|vision_start|><|video_pad|><|vision_end|>")
    expected = [model(**full(text=text, **reference_arguments(data))).last_hidden_state[:, -1] for data in videos]
    encoder = patchline.load_encoder(folder, device=device, dtype="float32", processor={"video": video})
    torch.testing.assert_close(features(encoder, videos), F.normalize(torch.cat(expected), dim=1), atol=1e-5, rtol=0)


def test_an_image_model_gives_the_mean_over_the_frames(tiny_vit, videos):
    encoder = patchline.load_encoder(tiny_vit, device="cpu", normalize=False)
    expected = torch.stack([encoder(jpeg(0))[0], encoder(list(decode_all(videos[0])[::10])).mean(0)])
    torch.testing.assert_close(features(encoder, [jpeg(0), videos[0]]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "tokens"}, "a clip gets only one vector"),
        ({"processor": {"video": {"add_timestamps": True}}}, "without timestamps"),
        ({"processor": {"video": {"image_mean": 0.5}}}, "normalises differently"),
    ],
)
def test_refusals(tiny_model, videos, options, message):
    with pytest.raises(PatchlineError, match=message):
        features(patchline.load_encoder(tiny_model, device="cpu", **options), videos[1:])
