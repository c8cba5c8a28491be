"""Small generated videos whose frames show their own number."""

import io
from fractions import Fraction

import av
import numpy as np

BITS = 10
COLOUR = (200, 60, 40)
# FFmpeg's code for each matrix, and the weights of red and blue in its luma.
MATRICES = {"bt601": (6, 0.299, 0.114), "bt709": (1, 0.2126, 0.0722), "bt2020": (9, 0.2627, 0.0593)}
_CODECS = {"webm": "libvpx-vp9", "avi": "mpeg4", "mpeg": "mpeg2video", "vob": "mpeg2video", "asf": "wmv2"}


def numbered_frame(number, height=48, width=80, colour=COLOUR):
    """The top half has the number's bits as bars. Below are a patch of `colour`, and a ramp that moves."""
    frame = np.empty((height, width, 3), np.uint8)
    bits = number >> np.arange(width) * BITS // width & 1
    frame[: height // 2] = (30 + 195 * bits)[:, None]
    frame[height // 2 :] = (64 + (np.arange(width) + number) * 4 % 128)[:, None]
    frame[height // 2 :, : width // 2] = colour
    return frame


def number_of(frame):
    """The number that an upright uint8 frame of [height, width, 3] shows, at any size."""
    frame = np.asarray(frame)
    height, width, _ = frame.shape
    bars = frame[height // 4, ((np.arange(BITS) + 0.5) * width / BITS).astype(int)].mean(1)
    return sum(1 << bit for bit in range(BITS) if bars[bit] > 128)


def numbers_of(frames):
    return [number_of(frame) for frame in frames]


def colour_of(frame):
    """The middle of a frame's patch of colour."""
    height, width, _ = frame.shape
    return np.asarray(frame)[height * 3 // 4, width // 4].astype(int)


def clip(
    frames=30,
    container="mp4",
    codec=None,
    *,
    height=48,
    width=80,
    fps=25,
    times=None,
    gop=12,
    b_frames=2,
    open_gop=False,
    pixel_format="yuv420p",
    matrix=None,
    full_range=False,
    rotation=0,
    mirror=False,
    audio=False,
    muxer_options=None,
    codec_parameters="",
):
    """The bytes of a video.

    `frames` is a count, or a list of numbers to show or of RGB arrays. `times` gives each frame's start, in units of
    1 / `fps`: in MP4, an edit list hides those below zero. Without a `matrix` the colours are BT.601 and untagged.
    `rotation` is the tag's angle, anticlockwise.
    """
    frames = range(frames) if isinstance(frames, int) else frames
    pictures = [x if isinstance(x, np.ndarray) else numbered_frame(x, height, width) for x in frames]
    codec = codec or _CODECS.get(container, "libx264")
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxer_options or {}) as output:
        stream = output.add_stream(codec, fps, _codec_options(codec, gop, b_frames, open_gop, codec_parameters))
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        if matrix:
            stream.codec_context.colorspace = MATRICES[matrix][0]
        if full_range:
            stream.codec_context.color_range = 2
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        if audio:
            _add_silence(output, len(pictures) / fps)
        for picture, time in zip(pictures, times or range(len(pictures)), strict=True):
            frame = _to_yuv(picture, matrix or "bt601", full_range).reformat(format=pixel_format, threads=1)
            frame.pts = time
            frame.time_base = 1 / Fraction(fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def _codec_options(codec, gop, b_frames, open_gop, extra):
    shared = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={int(open_gop)}"
    shared = ":".join(filter(None, [shared, extra]))
    if codec == "libx264":
        return {"preset": "veryfast", "crf": "12", "x264-params": shared}
    if codec == "libx265":
        return {"preset": "ultrafast", "crf": "12", "x265-params": f"{shared}:log-level=none:pools=none"}
    if codec.startswith("libvpx"):
        return {"g": str(gop), "deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "1M"}
    if codec == "libsvtav1":
        return {"g": str(gop), "preset": "12", "svtav1-params": "lp=1"}
    options = {"g": str(gop), "qmax": "3", "bf": str(b_frames if codec in ("mpeg4", "mpeg2video") else 0)}
    return options if codec in ("ffv1", "mjpeg") else options | {"sc_threshold": "1000000000"}


def _to_yuv(picture, matrix, full_range):
    """The standards' own arithmetic, so that a test of colours does not rest on FFmpeg's."""
    _, red_weight, blue_weight = MATRICES[matrix]
    red, green, blue = picture.transpose(2, 0, 1) / 255
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    black, luma_span, chroma_span = (0, 255, 255) if full_range else (16, 219, 224)
    planes = [
        black + luma_span * luma,
        128 + chroma_span * (blue - luma) / (2 - 2 * blue_weight),
        128 + chroma_span * (red - luma) / (2 - 2 * red_weight),
    ]
    return av.VideoFrame.from_ndarray(np.stack(planes).round().clip(0, 255).astype(np.uint8), "yuv444p")


def _add_silence(output, seconds):
    stream = output.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * seconds)), np.float32), "fltp", "mono")
    frame.sample_rate = 8000
    frame.pts = 0
    output.mux([*stream.encode(frame), *stream.encode()])


def audio_only(container="mp4"):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        _add_silence(output, 0.5)
    return file.getvalue()


def remux(data, container="mp4", change=lambda number, packet: packet, cover_art=False):
    """Copy a file's packets into a new one. `change` gives what to write for each, or None to leave it out."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as output:
        cover = _add_cover_art(output) if cover_art else []
        stream = output.add_stream_from_template(source.streams[0])
        output.mux(cover)
        for number, original in enumerate(packet for packet in source.demux(source.streams[0]) if packet.size):
            if (packet := change(number, original)) is not None:
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


def _add_cover_art(output):
    stream = output.add_stream("png")
    stream.codec_context.height = stream.codec_context.width = 128
    stream.codec_context.pix_fmt = "rgb24"
    stream.disposition = av.stream.Disposition.attached_pic
    return [*stream.encode(av.VideoFrame.from_ndarray(numbered_frame(999, 128, 128), "rgb24")), *stream.encode()]


def with_broken_packet(data, number):
    """An MP4 in which one packet, counted in the file's order, is overwritten."""
    with av.open(io.BytesIO(data)) as source:
        at, size = [(packet.pos, packet.size) for packet in source.demux(video=0) if packet.size][number]
    return data[:at] + b"\xff" * size + data[at + size :]


def decode_all(data):
    """Every frame as FFmpeg gives it from start to end, in RGB and as stored: the reference for the decoder."""
    with av.open(io.BytesIO(data)) as source:
        source.streams.video[0].codec_context.thread_count = 1
        return [
            frame.to_ndarray(format="rgb24", interpolation="BICUBIC", threads=1) for frame in source.decode(video=0)
        ]
