"""One frame that stands for a video or a window of it, for the page of search results."""

from PIL import ExifTags, Image, ImageOps

from patchline.configs.job import MAX_FILE_BYTES
from patchline.loaders.clip_frames import frames_of
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.sample import Sample
from patchline.loaders.sources.videos import fetch_video
from patchline.loaders.window import Window


def middle_frame(sample: Sample, decoder: VideoDecoder) -> Image.Image:
    """The upright frame that is on screen halfway through the sample. Raises BadImageError."""
    image = sample.image
    video = fetch_video(image, MAX_FILE_BYTES)
    info = decoder.probe(video.location)
    start, end = (image.start, min(image.end, info.end)) if isinstance(image, Window) else (0, info.end)
    index = max(info.index_at((start + end) / 2), frames_of(image, info).start)
    frame = Image.fromarray(decoder.decode(video.location, info, [index])[0])
    frame.getexif()[ExifTags.Base.Orientation] = info.orientation
    return ImageOps.exif_transpose(frame)
