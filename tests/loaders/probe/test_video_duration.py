import pytest

from patchline.errors import BadImageError
from patchline.io.remote_files import HttpFile
from patchline.loaders.probe.video import probe
from patchline.loaders.probe.video_duration import read_duration
from tests.clips import audio_only, clip

SMALL = {"height": 16, "width": 16}
UNEVEN = [5 + n + 3 * (n // 7) for n in range(100)]
CLIPS = {
    "mp4": {},
    "one frame": {"frames": 1},
    "as many frames as are read first": {"frames": 32},
    "open GOP": {"open_gop": True},
    "edit list": {"times": range(-45, 55)},
    "fragments": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "uneven times": {"times": UNEVEN},
    "a pause among B-frames": {"times": [*range(90), *range(130, 140)]},
    "matroska with sound": {"container": "matroska", "times": UNEVEN, "audio": True},
    "live webm": {"container": "webm", "muxer_options": {"live": "1"}},
    "avi": {"container": "avi"},
    "mpegts": {"container": "mpegts"},
    "flv": {"container": "flv"},
}


@pytest.mark.parametrize("options", CLIPS.values(), ids=CLIPS)
def test_it_is_what_a_full_scan_finds(options):
    data = clip(**{"frames": 100} | SMALL | options)
    info = probe(data)
    duration = read_duration(data, 1)
    assert duration == pytest.approx(info.end, abs=0.001)
    assert info.frames_between(0, duration) == range(info.num_frames)


@pytest.mark.parametrize("lengths", [(60, 20), (20, 60)])
@pytest.mark.parametrize("options", [{"container": "matroska"}, CLIPS["live webm"]], ids=["matroska", "live webm"])
def test_joined_recordings_are_as_long_as_their_parts(options, lengths):
    assert read_duration(b"".join(clip(n, **SMALL | options) for n in lengths), 1) == pytest.approx(sum(lengths) / 25)


@pytest.mark.parametrize("options", [{}, CLIPS["fragments"]], ids=["plain", "fragments"])
def test_joined_mp4_files_are_a_reject(options):
    with pytest.raises(BadImageError, match=r"^unsupported: it is several MP4 files"):
        read_duration(clip(30, **SMALL | options) * 2, 1)


def test_a_pause_among_b_frames_does_not_outlast_the_video():
    data = clip(20, fps=10, times=[*range(10), *range(50, 60)], **SMALL)
    assert (read_duration(data, 1), probe(data).end) == pytest.approx((6, 6))


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_only_the_ends_of_an_indexed_file_are_read(container):
    packets = []
    assert read_duration(clip(200, container, **SMALL), 1, lambda: packets.append(1)) == pytest.approx(8)
    assert len(packets) <= 32 + 2 * 12


def test_a_remote_file_is_read_in_ranges(site):
    data = clip(50, **SMALL)
    site.files["a.mp4"] = data + (2**23).to_bytes(4) + b"free".ljust(2**23 - 4, b"\0")
    assert read_duration(HttpFile(f"{site.url}/a.mp4"), 5) == pytest.approx(2)
    assert site.sent < 2**22


@pytest.mark.parametrize(
    ("cause", "data"), [("truncated", clip(5, **SMALL)[:-50]), ("not a video", audio_only())], ids=["cut", "sound"]
)
def test_a_bad_file_has_its_cause(cause, data):
    with pytest.raises(BadImageError, match=f"^{cause}: "):
        read_duration(data, 1)
