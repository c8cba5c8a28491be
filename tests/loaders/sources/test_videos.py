"""What counts as a video, and how its bytes reach the decoder."""

import errno
import io
import os
import tempfile
import threading
import weakref

import fsspec
import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.errors import BadImageError
from patchline.io.files import Blob
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.recent import RecentResults
from patchline.loaders.sources import videos
from patchline.loaders.sources.videos import fetch_video
from patchline.loaders.window import Window
from tests.clips import clip
from tests.helpers import jpeg, reasons, tar_of, write_files
from tests.loaders.decode.video.test_clips import load, model, shown, video  # noqa: F401
from tests.web import cut_after

# ruff: noqa: F811


@pytest.fixture
def _no_workers(monkeypatch):
    monkeypatch.setattr(VideoDecoder, "_start", lambda self, process: False)


@pytest.fixture
def _short_pieces(monkeypatch):
    monkeypatch.setattr(videos, "_PIECE_BYTES", 1024)


@pytest.mark.usefixtures("_no_workers")
@pytest.mark.parametrize("place", ["folder", "tar", "web"])
def test_cutting_and_decoding_agree_on_what_is_a_video(tmp_path, site, model, video, place):
    files = {"photo.mp4": jpeg(0), "video.jpg": video, "video.bin": video}
    site.files = files
    write_files(tmp_path, {"x.tar": tar_of(files)} if place == "tar" else files)
    source = [f"{site.url}/{name}" for name in files] if place == "web" else tmp_path
    found, loader = load(source, model, media="all", clip_seconds=2)
    frames = {id_.rpartition("/")[2]: any(batch.clips or ()) and shown(batch) for id_, batch in found.items()}
    assert not frames.pop("photo.mp4")
    assert frames == {"video.bin#t=0,2": [0, 10], "video.bin#t=2,4": [20, 30]}
    assert ["must not have an image's name" in reason for reason in reasons(loader).values()] == [True]


@pytest.mark.usefixtures("_short_pieces")
def test_workers_decode_a_download_and_send_the_programs_headers(site, model, video, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "7"}})
    site.files["a.mp4"] = video
    found, _ = load([f"{site.url}/a.mp4"], model, clip_seconds=2, threads=1)
    assert [shown(batch) for batch in found.values()] == [[0, 10], [20, 30]]
    assert {headers["X-Token"] for _, _, headers in site.requests} == {"7"}


@pytest.mark.usefixtures("_short_pieces")
def test_a_long_download_outlasts_a_failure_in_a_file_that_goes_with_it(site, video):
    site.files["a.mp4"] = video
    site.faults["a.mp4"] = [cut_after(1500)]
    stored = fetch_video(f"{site.url}/a.mp4", len(video))
    path = stored.location
    with open(path, "rb") as copy:
        assert (copy.read(), len(stored)) == (video, len(video))
        del stored
        assert not os.path.exists(path)


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize(("states_lengths", "length"), [(True, "9,000"), (False, "3,072")])
def test_a_download_stops_at_the_limit(site, states_lengths, length):
    site.files["a.mp4"] = bytes(9000)
    site.states_lengths = site.heeds_ranges = states_lengths
    with pytest.raises(BadImageError, match=f"too large: {length} bytes"):
        fetch_video(f"{site.url}/a.mp4", 3000)


@pytest.mark.usefixtures("_short_pieces", "_no_workers")
def test_a_full_disk_is_no_reject(site, model, video, monkeypatch):
    class FullDisk(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: FullDisk(os.devnull, "w"))
    site.files["a.mp4"] = video
    with pytest.raises(PatchlineError, match="set TMPDIR"):
        load([f"{site.url}/a.mp4"], model)


@pytest.mark.usefixtures("_no_workers")
def test_the_windows_of_a_video_share_its_failure(site, model, video):
    site.files = {"a.mp4": video, "b.mp4": video}
    source = patchline.open_source([f"{site.url}/{name}" for name in site.files], media="video", clip_seconds=1)
    del site.files["a.mp4"]
    site.requests.clear()
    found, loader = load(source, model)
    assert (len(found), len(loader.rejects), sorted(site.gets())) == (4, 4, ["/a.mp4", "/b.mp4"])


@pytest.mark.usefixtures("_no_workers")
def test_a_video_in_memory_is_indexed_once_for_its_windows(model, video, monkeypatch):
    calls, probe = [], VideoDecoder.probe
    monkeypatch.setattr(VideoDecoder, "probe", lambda *given: calls.append(1) or probe(*given))
    assert (len(load([video], model, clip_seconds=1)[0]), len(calls)) == (4, 1)


def test_a_remembered_index_does_not_keep_its_video():
    class Member(Blob):
        pass

    indexes, window = RecentResults(2), Window(Member(), 0, 1)
    member, key = weakref.ref(window.video), window.key
    assert indexes.get(window, lambda: "first") == "first"
    del window
    assert (member(), indexes.get(Window(b"", 1, 2, key), lambda: "second")) == (None, "first")


def test_a_stream_keeps_few_of_its_large_videos(video):
    large = video + bytes(2**24)
    source = patchline.open_source((large for _ in range(20)), media="video")
    assert (len(list(source)), len(source.parts[0].head)) == (20, 4)


@pytest.mark.usefixtures("_no_workers")
def test_a_window_past_the_end_of_a_changed_file_is_a_reject(tmp_path, model, video):
    source = patchline.open_source(write_files(tmp_path, {"a.mp4": video}), media="video", clip_seconds=2)
    write_files(tmp_path, {"a.mp4": clip(10, fps=10)})
    found, loader = load(source, model)
    assert list(found) == ["a.mp4#t=0,2"]
    assert reasons(loader)["a.mp4#t=2,4"].startswith("empty: the window starts at 2 s, but the video ends at 1 s")


@pytest.mark.usefixtures("_no_workers")
def test_a_path_with_a_null_character_is_a_reject(model, video):
    _, loader = load([Sample("good", video), Sample("bad", "a\0.mp4")], model)
    assert reasons(loader)["bad"].startswith("unreadable")


@pytest.mark.usefixtures("_no_workers")
def test_closing_does_not_wait_for_a_long_video(model, video, monkeypatch):
    is_busy, closed, saw_close = threading.Event(), threading.Event(), []
    decode = VideoDecoder.decode

    def slow_decode(decoder, location, info, indices):
        if info.num_frames == 40:
            is_busy.set()
            saw_close.append(closed.wait(20))
        return decode(decoder, location, info, indices)

    monkeypatch.setattr(VideoDecoder, "decode", slow_decode)
    with patchline.Loader([clip(5), video], model, media="video", batch_size=1, device="cpu", threads=2) as loader:
        next(batches := iter(loader))
        assert is_busy.wait(20)
        batches.close()
    assert not saw_close
    closed.set()
