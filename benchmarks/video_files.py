"""Clips that pan over photos, encoded as cameras and sites do: with B-frames, and a key frame every two seconds."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

Format = tuple[str, int, int]  # an encoder of FFmpeg's, a height and a width
_KEY_FRAME_SECONDS = 2
_OPTIONS = {"libx264": {"preset": "veryfast"}, "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"}}


def panning_clip(photo: Path, height: int, width: int, seconds: float, fps: int = 30, codec: str = "libx264") -> bytes:
    """An MP4 file whose picture moves over a fifth of the photo."""
    scene = np.asarray(ImageOps.fit(Image.open(photo).convert("RGB"), (width * 5 // 4, height * 5 // 4)))
    count = round(seconds * fps)
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream(codec, fps, _OPTIONS[codec] | {"g": str(_KEY_FRAME_SECONDS * fps)})
        stream.codec_context.height, stream.codec_context.width = height, width
        stream.codec_context.pix_fmt = "yuv420p"
        for index in range(count):
            top, left = height // 4 * index // count, width // 4 * index // count
            picture = np.ascontiguousarray(scene[top : top + height, left : left + width])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def write_clips(
    folder: Path, photos: Sequence[Path], formats: Sequence[Format], seconds: float, count: int, distinct: int
) -> list[Path]:
    """Write `count` clips that take the formats in turn. Past the first `distinct`, they are hard links."""
    folder.mkdir()
    paths = [folder / f"{index:06d}.mp4" for index in range(count)]

    def write(index: int) -> None:
        codec, height, width = formats[index % len(formats)]
        paths[index].write_bytes(panning_clip(photos[index % len(photos)], height, width, seconds, codec=codec))

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(min(distinct, count))))
    for index in range(distinct, count):
        os.link(paths[index % distinct], paths[index])
    return paths


def write_looped(clip: Path, path: Path, times: int) -> Path:
    """Write a long video that plays a clip so many times, without encoding it again."""
    with av.open(str(clip)) as source, av.open(str(path), "w") as output:
        video = source.streams.video[0]
        stream = output.add_stream_from_template(video)
        packets = [(bytes(x), x.pts, x.dts, x.duration, x.is_keyframe) for x in source.demux(video) if x.size]
        for shift in range(0, times * video.duration, video.duration):
            for data, pts, dts, duration, is_key in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base = stream, video.time_base
                packet.pts, packet.dts, packet.duration, packet.is_keyframe = pts + shift, dts + shift, duration, is_key
                output.mux(packet)
    return path
