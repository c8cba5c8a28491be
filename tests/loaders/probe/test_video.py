"""A video's frame count, times and orientation, and the files that are rejects."""

import errno
import io
import os
import pickle
import struct
import sys

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from patchline.errors import BadImageError, JobError
from patchline.loaders.probe import video, video_file
from patchline.loaders.probe.video import probe
from tests.clips import audio_only, clip, numbered_frame, remux


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska", "webm", "avi", "mpegts", "flv"])
def test_size_count_rate_and_duration(container):
    info = pickle.loads(pickle.dumps(probe(clip(30, container, b_frames=0))))
    assert (info.height, info.width, info.orientation, info.num_frames) == (48, 80, 1, 30)
    assert (info.fps, info.duration) == pytest.approx((25, 1.2))
    assert info.times == pytest.approx(np.arange(30) / 25)
    assert info.key_frames["index"].tolist() == [0, 12, 24]


def test_the_rate_is_the_count_over_the_time_from_the_first_frame_to_the_end_of_the_last():
    info = probe(clip(5, "matroska", fps=10, times=[30, 31, 32, 40, 49]))
    assert (info.duration, info.fps) == (2.0, 2.5)


def test_frames_that_an_edit_list_hides_do_not_count():
    info = probe(clip(30, times=range(-5, 25)))
    assert (info.num_frames, info.duration) == (25, 1.0)


@pytest.mark.parametrize("codec", ["mpeg2video", "libx264"])
def test_mpeg_ps_is_timed_by_its_frames_lengths(codec):
    """Small frames share a packet of the container, which has a time for only the first of them."""
    info = probe(clip(50, "mpeg", codec))
    assert (info.duration, info.fps) == (2, 25)
    assert info.times == pytest.approx([frame / 25 for frame in range(50)])


def test_joined_recordings_are_as_long_as_their_parts():
    info = probe(clip(25, "mpegts") * 2)
    assert (info.num_frames, info.fps, info.duration) == (50, 25, 2.0)


@pytest.mark.parametrize("stated", [0, 7, 500])
def test_the_headers_frame_count_is_not_believed(stated):
    data = bytearray(clip(30, "avi", b_frames=0))
    struct.pack_into("<I", data, data.index(b"strh") + 40, stated)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == stated
    assert probe(data).num_frames == 30


def test_times_map_to_frames_at_a_variable_rate():
    info = probe(clip(5, "matroska", fps=10, times=[30, 31, 33, 40, 49]))
    seconds = [-1, 0, 0.099, 0.1, 3 * 0.1, 0.99, 1, 1.9, float("inf")]
    assert [info.index_at(time) for time in seconds] == [0, 0, 0, 1, 2, 2, 3, 4, 4]
    windows = [(0, 3 * 0.1), (3 * 0.1, 1), (0.5, 0.9), (1, float("inf")), (5, 6)]
    assert [list(info.frames_between(*window)) for window in windows] == [[0, 1], [2], [2], [3, 4], [4]]


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska"])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_the_orientation_turns_a_frame_as_the_tag_asks(rotation, mirror, container):
    info = probe(clip(1, container, rotation=rotation, mirror=mirror))
    assert (info.height, info.width) == (48, 80)
    stored = numbered_frame(5)
    image = Image.fromarray(stored)
    image.getexif()[ExifTags.Base.Orientation] = info.orientation
    turned = np.rot90(stored, rotation // 90)
    assert np.array_equal(ImageOps.exif_transpose(image), turned[:, ::-1] if mirror else turned)


def test_a_phone_held_upright_gives_orientation_6():
    data = bytearray(clip(1))
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)
    assert probe(data).orientation == 6


CUT = {name: {"container": name} for name in ["mp4", "mov", "matroska", "webm", "avi", "mpegts", "flv", "asf"]}
CUT["ogg"] = {"container": "ogg", "codec": "libvpx"}
CUT["mxf"] = {"container": "mxf", "codec": "mpeg2video"}
CUT["fragmented mp4"] = {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}}
CUT["mp4 with its index first"] = {"muxer_options": {"moov_size": "2000"}}


@pytest.mark.parametrize("kind", CUT)
def test_a_truncated_file_is_a_reject(kind):
    data = clip(60, **CUT[kind])
    for share in (0.55, 0.7, 0.9):
        with pytest.raises(BadImageError, match=r"^truncated: "):
            probe(data[: int(len(data) * share)])


def test_bytes_after_the_last_box_do_no_harm():
    assert probe(clip(3) + b"a phone's own trailer").num_frames == 3


@pytest.mark.parametrize("container", ["mp4", "ipod", "matroska"])
def test_audio_alone_is_a_reject(container):
    with pytest.raises(BadImageError, match=r"^not a video: it holds only audio"):
        probe(audio_only(container))


def test_cover_art_does_not_make_audio_a_video():
    data = remux(audio_only(), cover_art=True)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video
    with pytest.raises(BadImageError, match=r"^not a video: it holds only audio"):
        probe(data)


def test_an_oversized_video_is_a_reject_before_its_packets_are_read(monkeypatch):
    data = clip(6)
    assert probe(data, 48 * 80).num_frames == 6
    with pytest.raises(BadImageError, match=r"^too large: 80 x 48 is over the limit of 3,839 pixels"):
        probe(data, 48 * 80 - 1, on_packet=lambda: pytest.fail("a packet was read"))
    monkeypatch.setattr(video, "MAX_FRAMES", 5)
    with pytest.raises(BadImageError, match=r"^too large: it has over 5 frames"):
        probe(data)


PLAYLISTS = [
    "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
    "ffconcat version 1.0\nfile real.ts\n",
    '<?xml version="1.0"?>\n<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>real.ts</BaseURL>',
]


@pytest.mark.parametrize("text", PLAYLISTS, ids=["hls", "concat", "dash"])
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.ts").write_bytes(clip(3, "mpegts"))
    (tmp_path / "list.mp4").write_text(text)
    with pytest.raises(BadImageError, match=r"^unsupported: a playlist"):
        probe("list.mp4")


def movie_that_refers_to(real, name):
    """The header of the MOV file `real`, with an alias to `name` in the same folder as the place of its frames."""
    path = b"folder:" + name
    alias = bytes(10) + bytes(28) + bytes(12) + bytes([len(name)]) + name.ljust(63, b"\0") + bytes(16)
    alias += struct.pack(">hh", 1, 1) + bytes(16) + struct.pack(">hh", 2, len(path)) + path + b"\xff\xff\0\0"
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    header = bytearray(real[real.rindex(b"moov") - 4 :])
    at = header.index(b"dref") + 12
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_at = header.index(box) - 4
        struct.pack_into(">I", header, size_at, struct.unpack_from(">I", header, size_at)[0] + len(entry) - 12)
    header[at : at + 12] = entry
    return bytes(header)


def test_a_movie_that_keeps_its_frames_in_another_file_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real = clip(3, "mov")
    (tmp_path / "real1.mov").write_bytes(real)
    (tmp_path / "alias.mov").write_bytes(movie_that_refers_to(real, b"real1.mov"))
    with av.open(str(tmp_path / "alias.mov"), options={"enable_drefs": "1"}) as container:
        assert len(list(container.decode())) == 3
    with pytest.raises(BadImageError, match="keeps them in another file"):
        probe("alias.mov")


def test_other_files_are_rejects_with_their_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "short.tar").write_bytes(bytes(100))
    causes = [
        (b"", "empty: "),
        (b"<html>", "not a video: it holds HTML"),
        (b"\xff\xd8\xff\xe0", "not a video: it is a JPEG image"),
        (clip(3).replace(b"moov", b"junk"), "damaged: "),
        (clip(3).replace(b"avc1", b"abcd").replace(b"avcC", b"abcd"), "unsupported: FFmpeg has no decoder"),
        (tmp_path / "missing.mp4", "not found: "),
        (tmp_path / "pipe.mp4", "unreadable: it is not a regular file"),
        ((tmp_path / "short.tar", 50, 51), "truncated: the file ends inside this member"),
    ]
    for location, cause in causes:
        with pytest.raises(BadImageError, match=f"^{cause}"):
            probe(location)


def test_a_file_is_read_in_small_pieces_and_a_fault_of_the_machine_is_no_reject(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (30, 128, 128, 3), np.uint8)
    (tmp_path / "clip.mp4").write_bytes(clip(list(noise)))
    pread = os.pread
    sizes = []

    def failing_late(descriptor, size, at):
        sizes.append(size)
        if 200_000 < at < 300_000:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return pread(descriptor, size, at)

    monkeypatch.setattr(video_file.os, "pread", failing_late)
    with pytest.raises(JobError, match="Cannot allocate memory"):
        probe(tmp_path / "clip.mp4")
    assert max(sizes) <= 2**16


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(JobError, match=r"pip install 'patchline\[video\]'"):
        probe(b"")


def test_a_tag_that_is_not_utf8_does_no_harm():
    data = clip(5, "matroska", muxer_options={"write_crc32": "0"})
    assert b"Lavf" in data
    assert probe(data.replace(b"Lavf", b"L\xe4vf")).num_frames == 5
