"""Videos through the loader, as clips whose frames show their own number."""

import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError, Sample
from patchline.batch_ops import split_batch
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.window import Window
from tests.clips import audio_only, clip, number_of, numbers_of
from tests.helpers import jpeg, picture, processor_folder, reasons, tar_of, write_files, zip_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return processor_folder(tmp_path_factory.mktemp("model"), "ViT", size={"height": 24, "width": 40})


@pytest.fixture(scope="module")
def video():
    """Four seconds, at ten frames a second."""
    return clip(40, fps=10)


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    """Starting worker processes would take most of each test's time, and the decoder's own tests cover them."""
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)


def load(source, model, video=None, **options):
    """Each sample as a batch of its own, by its id, and the loader."""
    processor = patchline.load_processor(model, video=video)
    with patchline.Loader(source, processor, **{"media": "video", "device": "cpu", **options}) as loader:
        return {single.ids[0]: single for batch in loader for single in split_batch(batch, 1)}, loader


def shown(batch):
    return numbers_of(batch.pixels.permute(0, 2, 3, 1).cpu())


def parquet_of(data):
    pq.write_table(pa.table({"video": [data]}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.mp4", bytes),
        ("a.tar", lambda data: tar_of({"a.mp4": data})),
        ("a.zip", lambda data: zip_of({"a.mp4": data})),
        ("a.zip", lambda data: zip_of({"a.mp4": data}, zipfile.ZIP_STORED)),
        ("a.parquet", parquet_of),
    ],
)
@pytest.mark.parametrize("media", ["video", "all"])
def test_a_video_gives_its_sampled_frames(tmp_path, model, video, device, name, pack, media):
    found, _ = load(write_files(tmp_path, {name: pack(video)}) / name, model, media=media, device=device)
    [batch] = found.values()
    assert shown(batch) == list(batch.clips[0].frames) == [0, 10, 20, 30]
    assert (batch.clips[0].times, batch.sizes) == ((0, 1, 2, 3), [(80, 48)])


def test_a_local_video_is_not_read_whole(tmp_path, model, video):
    write_files(tmp_path, {"a.mp4": video, "b.tar": tar_of({"b.mp4": video})})
    found, _ = load([tmp_path / "a.mp4", tmp_path / "b.tar"], model, max_file_bytes=100)
    assert len(found) == 2


def test_the_windows_of_a_url_share_one_download(site, model, video):
    site.files["a.mp4"] = video
    url = f"{site.url}/a.mp4"
    found, _ = load([Sample(str(at), Window(url, at, at + 2, key=url)) for at in (0, 2)], model)
    assert [shown(batch) for batch in found.values()] == [[0, 10], [20, 30]]
    assert len(site.gets()) == 1


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_turned_video_is_upright(model, rotation):
    turns = rotation // 90
    [batch] = load([clip([700], rotation=rotation)], model)[0].values()
    assert batch.sizes == [(48, 80) if turns % 2 else (80, 48)]
    assert number_of(batch.pixels[0].rot90(-turns, (1, 2)).permute(1, 2, 0)) == 700


def test_frames_are_decoded_a_few_at_a_time(model, video, monkeypatch):
    runs, decode = [], VideoDecoder.decode
    monkeypatch.setattr(VideoDecoder, "decode", lambda *given: runs.append(len(given[-1])) or decode(*given))
    [batch] = load([video], model, {"num_frames": 80}, max_batch_pixels=16 * 48 * 80)[0].values()
    assert (shown(batch), runs) == ([index // 2 for index in range(80)], [16, 16, 8])


def test_bad_videos_are_rejects_among_good_ones(model, video, route):
    bad = {
        "truncated": video[: len(video) // 2],
        "not a video": audio_only(),
        "empty": b"",
        "not found": "/no/such.mp4",
        "unsupported: a video must be alone": [video, video],
        "not a video: it is a decoded image": picture(0),
        "not a video: it is a JPEG": jpeg(0),
        "too large: its 32 resized frames": clip(400, fps=10),
    }
    source = [Sample("first", video), *(Sample(*pair) for pair in bad.items()), Sample("last", video)]
    found, loader = load(source, model, max_image_pixels=20_000, batch_size=4, **route)
    assert list(found) == ["first", "last"]
    assert {id_: reason[: len(id_)] for id_, reason in reasons(loader).items()} == {cause: cause for cause in bad}


def test_images_and_videos_keep_their_order_and_labels(model, video, route):
    source = [Sample(str(at), x, {"n": at}) for at, x in enumerate([jpeg(0), video, video, b"", jpeg(1), [], video])]
    with patchline.Loader(source, model, media="all", labels="n", **route) as loader:
        [batch] = loader
    assert (batch.labels.tolist(), batch.grid_counts) == ([0, 1, 2, 4, 5, 6], [1, 4, 4, 1, 4])
    assert [clip is not None for clip in batch.clips] == [False, True, True, False, True]


def test_one_crop_flip_and_jitter_serve_a_whole_clip(model, route):
    still = clip([5] * 30, "matroska", "ffv1", fps=10)
    augment = {"crop": True, "flip": True} | ({"brightness": 0.5} if route["backend"] == "dali" else {})
    found, _ = load([still] * 6, model, augment=augment, **route)
    assert [len(batch.pixels.unique(dim=0)) for batch in found.values()] == [1] * 6
    assert len(torch.cat([batch.pixels for batch in found.values()]).unique(dim=0)) == 6


def test_a_random_window_follows_the_epoch_and_resumes(model, video):
    def new_loader():
        options = {"augment": {"window_seconds": 1.5}, "batch_size": 4, "shuffle": True, "device": "cpu"}
        return patchline.Loader(
            [video] * 40, patchline.load_processor(model, video={"fps": 2}), media="video", **options
        )

    def windows(batches):
        return [(id_, clip.frames) for batch in batches for id_, clip in zip(batch.ids, batch.clips, strict=True)]

    with new_loader() as loader, new_loader() as resumed:
        batches = iter(loader)
        first = next(batches)
        resumed.load_state_dict(loader.state_dict())
        rest = windows(batches)
        assert windows(resumed) == rest
        assert dict(windows(loader)) != dict(windows([first]) + rest)
    assert shown(first) == [frame for clip in first.clips for frame in clip.frames]
    starts = {frames[0] for _, frames in rest}
    assert {frames for _, frames in rest} == {(start, start + 5, start + 10) for start in starts}
    assert len(starts) > 12
    assert max(starts) <= 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"media": "images", "augment": {"window_seconds": 1}}, "no effect unless media"),
        ({"augment": {"views": [{"count": 2}]}}, "for still images"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(PatchlineError, match=message):
        load([jpeg(0)], model, **options)
