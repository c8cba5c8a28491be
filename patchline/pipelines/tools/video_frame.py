"""One frame that stands for a video or a window of it, for the page of search results."""

from PIL import ExifTags, Image, ImageOps

from patchline.configs.job import MAX_FILE_BYTES
from patchline.loaders.clip_frames import window_of
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.probe.video_rows import video_in_place
from patchline.loaders.sample import Sample, read_bytes
from patchline.loaders.window import Window


def middle_frame(sample: Sample, decoder: VideoDecoder) -> Image.Image:
    """The upright frame that is on screen halfway through the sample. Raises BadImageError."""
    image = sample.image
    location = video_in_place(image, "video") or read_bytes(sample, MAX_FILE_BYTES)
    info = decoder.probe(location)
    start, end = (image.start, min(image.end, info.duration)) if isinstance(image, Window) else (0, info.duration)
    index = max(info.index_at((start + end) / 2), window_of(image, info).start)
    frame = Image.fromarray(decoder.decode(location, info, [index])[0])
    frame.getexif()[ExifTags.Base.Orientation] = info.orientation
    return ImageOps.exif_transpose(frame)
