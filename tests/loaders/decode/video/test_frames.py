"""The frame asked for is the frame given, with the pixels of FFmpeg's plain decode."""

import functools
import random

import numpy as np
import pytest

from patchline.errors import BadImageError
from patchline.loaders.decode.video import frames as module
from patchline.loaders.decode.video.frames import read_frames
from patchline.loaders.probe.video import probe
from patchline.loaders.probe.video_file import VideoFile
from tests.clips import COLOUR, clip, colour_of, decode_all, numbers_of, remux, with_broken_packet

COUNT = 62
UNEVEN = [number + 7 * (number // 5) for number in range(COUNT)]
LAYERS = "temporal-layers=3:rc-lookahead=10"
make = functools.partial(clip, COUNT)


def stamped_in_file_order(number, packet):
    packet.pts = packet.dts = number * packet.duration
    return packet


KINDS = {
    "mp4 with its index at the end": make,
    "mp4 with its index first, fragmented": lambda: make(muxer_options={"movflags": "frag_keyframe+empty_moov"}),
    "mp4 with sound": lambda: make(audio=True),
    "no B-frames": lambda: make(b_frames=0),
    "a pyramid of B-frames": lambda: make(b_frames=5),
    "open GOPs": lambda: make(open_gop=True, b_frames=3, gop=10),
    "intra refresh": lambda: make(b_frames=0, codec_parameters="intra-refresh=1"),
    "interlaced": lambda: make(codec_parameters="interlaced=1"),
    "one key frame": lambda: make(gop=250),
    "variable rate": lambda: make(times=UNEVEN),
    "variable rate in mkv": lambda: make("matroska", times=UNEVEN),
    "a late first timestamp": lambda: make(times=range(100, 100 + COUNT)),
    "an edit list": lambda: clip([900] * 17 + [*range(COUNT)], times=range(-17, COUNT)),
    "timestamps in file order": lambda: remux(make(), change=stamped_in_file_order),
    "cover art": lambda: remux(make(), cover_art=True),
    "hevc": lambda: make(codec="libx265", open_gop=True, b_frames=3, gop=10),
    "hevc in temporal layers": lambda: make(codec="libx265", b_frames=3, gop=24, codec_parameters=LAYERS),
    "10-bit": lambda: make(pixel_format="yuv420p10le"),
    "av1": lambda: make(codec="libsvtav1", height=64),
    "mov": lambda: make("mov"),
    "mkv": lambda: make("matroska", open_gop=True),
    "live mkv": lambda: make("matroska", muxer_options={"live": "1"}),
    "webm of an odd size": lambda: make("webm", height=47, width=81),
    "vp8": lambda: make("webm", "libvpx"),
    "avi": lambda: make("avi", b_frames=0),
    "avi with B-frames": lambda: make("avi"),
    "avi with h264": lambda: make("avi", "libx264"),
    "avi with open GOPs of h264": lambda: make("avi", "libx264", open_gop=True, b_frames=3, gop=10),
    "avi with mjpeg": lambda: make("avi", "mjpeg", full_range=True),
    "ts": lambda: make("mpegts", open_gop=True),
    "m2ts": lambda: make("mpegts", muxer_options={"mpegts_m2ts_mode": "1"}),
    "two ts joined": lambda: clip(30, "mpegts") + clip(range(30, COUNT), "mpegts"),
    "ps": lambda: make("mpeg"),
    "flv": lambda: make("flv"),
    "ogg": lambda: make("ogg", "libvpx"),
    "wmv": lambda: make("asf"),
    "mxf": lambda: make("mxf", "mpeg2video"),
}


def read(data, indices, **options):
    return list(read_frames(data, probe(data), indices, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_any_choice_of_frames_equals_decoding_them_all(kind):
    data = KINDS[kind]()
    info = probe(data)
    reference = decode_all(data)
    assert numbers_of(reference) == [*range(COUNT)]
    assert info.num_frames == COUNT
    draw = random.Random(0)
    choices = [[index] for index in range(COUNT)] + [range(COUNT), [0, 0, COUNT - 1, COUNT - 1]]
    choices += [sorted(draw.choices(range(COUNT), k=count)) for count in (2, 3, 3, 5, 8, 20)]
    for indices in choices:
        frames = list(read_frames(data, info, indices))
        assert numbers_of(frames) == list(indices)
        assert np.array_equal(frames, [reference[index] for index in indices])


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [None, "bt601", "bt709", "bt2020"])
def test_colours_follow_the_streams_matrix_and_range(matrix, full_range, pixel_format):
    (frame,) = read(clip(1, matrix=matrix, full_range=full_range, pixel_format=pixel_format), [0])
    assert abs(colour_of(frame) - COLOUR).max() <= 3  # Another of these matrices or ranges is off by 6 or more.


def test_untagged_hd_is_bt601_as_in_ffmpeg():
    (frame,) = read(clip(1, height=720, width=1280), [0])
    assert abs(colour_of(frame) - COLOUR).max() <= 3


@pytest.mark.parametrize("container", ["mp4", "matroska", "webm", "avi", "mpegts", "flv"])
def test_a_clip_of_one_frame(container):
    assert numbers_of(read(clip([7], container), [0, 0, 0])) == [7, 7, 7]


@pytest.mark.parametrize("kind", ["mp4 with sound", "mkv", "ts", "flv", "avi", "avi with h264"])
def test_a_late_frame_is_reached_without_reading_all_before_it(kind):
    data = KINDS[kind]()
    packets = []
    assert numbers_of(read(data, [50], on_packet=lambda: packets.append(1))) == [50]
    assert len(packets) < 45


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_frames_that_nothing_needs_are_not_decoded(monkeypatch, codec):
    decoded = []
    monkeypatch.setattr(module, "check_size", lambda *size: decoded.append(size))
    assert numbers_of(read(make(codec=codec, gop=250), [60])) == [60]
    assert len(decoded) < 45


def test_a_file_in_which_seeks_fail_is_not_read_again_for_each_frame(monkeypatch):
    seek = VideoFile.seek
    monkeypatch.setattr(VideoFile, "seek", lambda file, stamp: seek(file, 10**9))
    indices = [*range(30, 300, 30)]
    packets = []
    assert numbers_of(read(clip(300), indices, on_packet=lambda: packets.append(1))) == indices
    assert len(packets) < 300


@pytest.mark.parametrize("miss", [-(10**9), 5000, 10**9])
def test_a_seek_that_lands_elsewhere_still_gives_the_right_frame(monkeypatch, miss):
    seek = VideoFile.seek
    monkeypatch.setattr(VideoFile, "seek", lambda file, stamp: seek(file, stamp + 2 * miss))
    assert numbers_of(read(make(), [14, 40, 61])) == [14, 40, 61]


def test_frames_take_the_first_ones_size_when_it_changes():
    data = clip(20, "mpegts", b_frames=0) + clip(
        range(20, 50), "mpegts", b_frames=0, height=96, width=120, times=range(20, 50)
    )
    frames = read(data, [3, 19, 20, 45])
    assert numbers_of(frames) == [3, 19, 20, 45]
    assert {frame.shape for frame in frames} == {(48, 80, 3)}
    with pytest.raises(BadImageError, match=r"^too large: 120 x 96"):
        read(data, [45], max_pixels=48 * 80)


def test_the_frame_before_stands_in_for_a_last_frame_that_does_not_decode():
    data = with_broken_packet(clip(30, b_frames=0), -1)
    assert numbers_of(read(data, [0, 28, 29])) == [0, 28, 28]
    assert numbers_of(read(data, [29])) == [28]


def test_a_broken_last_packet_costs_one_frame_among_b_frames_too():
    numbers = numbers_of(read(with_broken_packet(clip(31), -1), range(31)))
    assert [index - number for index, number in enumerate(numbers) if index != number] == [1]


def test_a_recording_that_starts_between_key_frames_starts_with_its_first_whole_picture():
    data = remux(clip(30, "matroska", b_frames=0), "matroska", lambda number, packet: packet if number >= 5 else None)
    assert numbers_of(read(data, [0, 6, 7, 8, 24])) == [12, 12, 12, 13, 29]


def test_damage_is_a_reject_if_a_wanted_frame_rests_on_it():
    data = with_broken_packet(clip(48, b_frames=0), 15)
    assert numbers_of(read(data, [3, 40])) == [3, 40]
    with pytest.raises(BadImageError, match=r"^damaged: "):
        read(data, [3, 18])


def test_a_file_that_has_changed_since_it_was_probed_is_a_reject():
    with pytest.raises(BadImageError, match=r"^unreadable: the video has changed"):
        list(read_frames(clip(5), probe(make()), [40]))
