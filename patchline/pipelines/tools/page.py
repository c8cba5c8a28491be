"""Search results as one self-contained HTML page, with thumbnails from the output's source."""

import base64
import contextlib
import dataclasses
import html
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from patchline.configs.job import MAX_FILE_BYTES, MAX_IMAGE_PIXELS, Media, SourceConfig
from patchline.errors import BadImageError, PatchlineError, first_line
from patchline.io.locations import within
from patchline.loaders.decode.cpu.pillow import to_rgb
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.probe.pillow_header import blame_the_file, open_image
from patchline.loaders.sample import Sample, as_id, images_of, read_bytes
from patchline.loaders.sources import open_configured
from patchline.loaders.sources.base import Listed
from patchline.loaders.sources.videos import is_video
from patchline.loaders.window import video_id_of, window_of
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import Ledger
from patchline.pipelines.store.manifest import require_manifest, stored_models
from patchline.pipelines.store.parts import part_numbers
from patchline.pipelines.tools.query import query_sample
from patchline.pipelines.tools.search import Match, choose_model, time_span
from patchline.pipelines.tools.video_frame import middle_frame

_SIDE = 320
_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="patchline">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 80rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 }
header p { margin: .25rem 0 1.5rem; opacity: .7 }
header img { width: 8rem; margin-bottom: 1.5rem }
ol { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: 1.25rem; padding: 0 }
li { list-style: none }
img, .missing { width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882; border-radius: .4rem }
img, .missing, bdi { display: grid }
.missing { place-items: center }
</style>
"""


def check_page_path(path: str, output: str) -> None:
    """Refuse a path inside the output, and one that holds anything but an earlier page of results."""
    if Path(path).resolve().is_relative_to(Path(output).expanduser().resolve()):
        raise PatchlineError(
            f"{path} is inside the output, where Parquet readers would fail on it: choose another place"
        )
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(200)
        if start and b'name="generator" content="patchline"' not in start:
            raise PatchlineError(f"{path} exists, and is not a page of search results: choose another name")


def write_page(
    path: str, output: str, matches: Sequence[Match], text: str | None, image: str | None, column: str | None = None
) -> int:
    """Write the matches as a page. Returns how many of their images could not be shown."""
    folder = Folder(output)
    manifest = require_manifest(folder)
    source = SourceConfig(**manifest["config"]["source"])
    firsts = (Sample(x.id, first) for x in _originals(folder, source, matches) for first in images_of(x)[:1])
    with contextlib.closing(VideoDecoder(1, MAX_IMAGE_PIXELS)) as decoder:
        pictures = {sample.id: _thumbnail(sample, source.media, decoder) for sample in firsts}
        query = _thumbnail(*query_sample(image), decoder) if image else ""
    items = [
        f"<li>{pictures.get(match.id) or '<div class=missing>not found</div>'}"
        f"<b>{place}. {match.score:.4f}</b> {time_span(match)}<bdi>{_text(match.id)}</bdi></li>\n"
        for place, match in enumerate(matches, 1)
    ]
    title = _text(text or f"Like {image}")
    column = choose_model(folder, manifest, column)
    about = _text(
        f"The {len(matches)} nearest in {folder.name}, by cosine, with {stored_models(manifest)[column]['model']}"
    )
    header = f"<title>{title}</title>\n<header><h1>{title}</h1><p>{about}</p>{query}</header>"
    page = f"{_START}{header}\n<ol>\n{''.join(items)}</ol>\n"
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise PatchlineError(f"{path} cannot be written ({first_line(error)}): choose another path") from error
    return sum(not pictures.get(match.id) for match in matches)


def _text(text: str) -> str:
    return html.escape(as_id(text))


def _originals(folder: Folder, options: SourceConfig, matches: Sequence[Match]) -> Iterator[Sample]:
    """Find the matches' images in the source. Only the shards that hold a match are read."""
    if options.clip_seconds is not None:  # A window's id has its times, so no video need be probed.
        windows = [dataclasses.replace(match, id=video_id_of(match.id)) for match in matches]
        videos = {x.id: x for x in _originals(folder, options.model_copy(update={"clip_seconds": None}), windows)}
        yield from (
            window_of(videos[x.id], match.id) for x, match in zip(windows, matches, strict=True) if x.id in videos
        )
        return
    wanted = {match.id for match in matches}
    if not options.paths:  # The manifest omits the paths of a long Python list, but its ids are those paths.
        paths = {id_: within(options.root, id_) for id_ in wanted}
        yield from (Sample(id_, path) for id_, path in paths.items() if os.path.isfile(path))
        return
    with contextlib.suppress(PatchlineError):
        parts = open_configured(options.paths, options.without_subset()).parts
        units = Ledger(folder).units
        shards = {units[numbers[0]].shard for match in matches if (numbers := part_numbers(match.part))}
        for part in parts:
            ranges = [(shard.start or 0, shard.stop) for shard in shards if shard and shard.name == part.name]
            for start, stop in [(0, None)] if isinstance(part, Listed) else ranges:
                yield from (item for item in part.slice(start, stop) if item.id in wanted and isinstance(item, Sample))


def _upright_image(sample: Sample) -> Image.Image:
    file = open_image(read_bytes(sample, MAX_FILE_BYTES))
    if file.width * file.height > MAX_IMAGE_PIXELS:
        raise BadImageError("too large: it has more pixels than a thumbnail is made from")
    file.draft("RGB", (_SIDE, _SIDE))
    with blame_the_file(file.format):
        return ImageOps.exif_transpose(to_rgb(file))


def _thumbnail(sample: Sample, media: Media, decoder: VideoDecoder) -> str:
    """Return an `img` element with the picture inlined, or an empty string if it cannot be decoded."""
    try:
        is_clip = is_video(sample, media)
        picture = middle_frame(sample, decoder) if is_clip else _upright_image(sample)
    except PatchlineError:
        return ""
    picture.thumbnail((_SIDE, _SIDE))
    picture.info.clear()
    data = io.BytesIO()
    picture.save(data, "JPEG", quality=85)
    return f'<img alt="{_text(sample.id)}" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'
