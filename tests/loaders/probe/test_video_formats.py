import io

import pytest
from PIL import Image

from patchline.loaders.probe.video_formats import VIDEO_HEAD_BYTES, is_video
from tests.clips import audio_only, clip


@pytest.mark.parametrize("container", ["mp4", "mov", "matroska", "webm", "avi", "mpegts", "mpeg", "flv", "asf"])
def test_containers_are_known_by_their_first_bytes(container):
    assert is_video(clip(2, container)[:VIDEO_HEAD_BYTES])


def test_ogg_is_a_video_only_with_a_video_stream():
    assert is_video(clip(2, "ogg", "libvpx"))
    assert not is_video(b"OggS\0\x02" + bytes(22) + b"OpusHead")


@pytest.mark.parametrize("name", ["AVIF", "WEBP", "GIF", "JPEG", "PNG"])
def test_an_image_is_no_video(name):
    file = io.BytesIO()
    Image.new("RGB", (16, 16)).save(file, name)
    assert not is_video(file.getvalue())


def test_nor_are_heic_sound_or_text():
    heads = [b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", audio_only("ipod").replace(b"M4V ", b"M4A ")]
    heads += [b"", b"G" * 600, b"The free encyclopedia", b"#EXTM3U\n"]
    assert not any(map(is_video, heads))
