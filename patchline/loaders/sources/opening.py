"""Tell which kind of source a user has passed, and open it."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from patchline.configs.build import build_job
from patchline.configs.job import INPUT_RULES, Media, SourceConfig
from patchline.errors import JobError, PatchlineError
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.base import Chained, Listed, Shard, Source, combine
from patchline.loaders.sources.clips import cut_into_windows
from patchline.loaders.sources.frames import is_frame, open_frame
from patchline.loaders.sources.hf_datasets import is_dataset, open_dataset
from patchline.loaders.sources.id_lists import IdSpec
from patchline.loaders.sources.in_memory import is_dict_of_images, is_single_image, is_stack
from patchline.loaders.sources.media import joined_media, warn_of_videos
from patchline.loaders.sources.mixture import Mixture
from patchline.loaders.sources.own_ids import keep_own_ids_apart
from patchline.loaders.sources.paths import is_one_file, is_unnamed_url, open_path
from patchline.loaders.sources.selecting import read_selection, select
from patchline.loaders.sources.streams import UserStream, as_item, path_as_id
from patchline.loaders.sources.subsets import Selection
from patchline.loaders.sources.url_lists import folders_among, is_dead
from patchline.text import split_query

SourceSpec = str | os.PathLike[str] | Iterable[Any]


def open_source(
    source: SourceSpec,
    *,
    image_column: str | None = None,
    id_column: str | None = None,
    include: IdSpec | None = None,
    exclude: IdSpec | None = None,
    media: Media | None = None,
    clip_seconds: float | None = None,
    mask_column: str | None = None,
    group_by_key: bool | None = None,
) -> Source:
    """List a source's images. `Loader` and `embed` do this themselves; call it for a subset, or to name columns.

    Args:
        source: A folder, a glob or brace pattern, a tar, zip or Parquet file, a list file or an image, by path or URL;
            a list of those; a `datasets` data set, a data frame or an Arrow table; or any iterable of paths, encoded
            images, file objects, PIL images, uint8 arrays or tensors, and `Sample`s.
        image_column: The column of a table that holds the images or their paths. By default it is found by its type
            or its name.
        id_column: The column of a table that holds the ids. By default it is `id`, if there is one. With
            `""`, the ids are the paths or the row numbers.
        include: Keeps only these ids, spelled as in an output. A collection, a table's column, a table with a column
            `id`, or the path of a file of ids or of an output. Ids that match nothing give a warning.
        exclude: Leaves these ids out. It takes the same forms.
        media: Which files are inputs: `images`, which is the default, `video` or `all`.
        clip_seconds: Cuts each video into windows of this many seconds, each of which is a sample.
        mask_column: The column of masks. In a folder or an archive, `mask` makes `x.mask.png` the mask of `x.jpg`,
            and no input. In a list or a table, the column's relative paths start where those of the images do.
        group_by_key: In tar shards, makes one sample of all the images that share a key, as `x.0.jpg` and `x.1.jpg` do.

    Returns:
        An iterable of `Sample`, with a `Reject` for each input that is already known to be unusable.

    Raises:
        PatchlineError: If the source does not exist or cannot be read, or if an option does not fit its kind.

    Example:
        >>> source = patchline.open_source("products.parquet", image_column="photo", id_column="sku")
        >>> loader = patchline.Loader(source, processor)
        >>> kept = patchline.open_source("shards/*.tar", include="kept.parquet")
    """
    columns = {"image_column": image_column, "id_column": id_column, "mask_column": mask_column}
    options = _options(source, media=media, clip_seconds=clip_seconds, group_by_key=group_by_key, **columns)
    return _open_request(_Request(source, options, read_selection(include, exclude, options.id_column)))


def open_configured(source: SourceSpec, options: SourceConfig) -> Source:
    """Open a source as `open_source` does, with a job's `source` settings."""
    return _open_request(_Request(source, options, read_selection(options.include, options.exclude, options.id_column)))


def open_mixture(sources: SourceSpec, weights: Sequence[float], **settings: Any) -> Mixture:
    """Open each source of a list by itself, so that two of them may have the same ids. `settings` are `source`'s."""
    if not isinstance(sources, list | tuple):
        whole = open_source(sources, **settings)
        return Mixture(whole.members or [whole], weights)
    options = _options(sources, **settings)
    return Mixture([_open_request(_Request(entry, options, alone=False)) for entry in sources], weights)


class _Request(NamedTuple):
    """What a source is opened from."""

    source: Any
    options: SourceConfig
    selection: Selection | None = None
    alone: bool = True  # as for `open_path`


def _options(source: SourceSpec, **settings: Any) -> SourceConfig:
    """Check Python's arguments. One that is None is not set, and an opened source brings its own media."""
    if isinstance(source, Source) and settings.get("media") is None and source.media != "images":
        settings["media"] = source.media
    return build_job({"source": settings}).source


def _open_request(request: _Request) -> Source:
    source, options, selection, alone = request
    if isinstance(source, Source) and source.request is not None:
        whole = _with_rules(source, options)
        if selection is None:
            return whole
    else:
        is_path = isinstance(source, str | os.PathLike)
        whole = open_path(os.fspath(source), options, alone=alone) if is_path else _open(source, options)
        if whole.skipped_videos:
            warn_of_videos(options)
        if options.clip_seconds is not None:
            is_wanted = dataclasses.replace(selection or Selection(None, frozenset()), has_windows=True).keeps
            whole = cut_into_windows(whole, options, is_wanted)
        _record_rules(whole, options)
    opened = whole
    if selection is not None:
        opened = select(whole, dataclasses.replace(selection, has_windows=whole.media != "images"))
    if opened is not source:
        opened.request = request
    return opened


def _with_rules(source: Source, options: SourceConfig) -> Source:
    """An opened source as it is, or opened again if the options state other rules, as a Loader's `media` may."""
    stated = options.model_dump(include=set(INPUT_RULES), exclude_unset=True, exclude_none=True)
    if all(value == source.rules.get(key, INPUT_RULES[key]) for key, value in stated.items()):
        return source
    earlier = source.request.options.model_dump(exclude_unset=True)
    return _open_request(source.request._replace(options=build_job({"source": earlier | stated}).source))


def _record_rules(source: Source, options: SourceConfig) -> None:
    """Give a source, and those that it joins, the rules that they were opened under. An opened one keeps its own."""
    for each in (*source.members, source):
        if each.request is None:
            media = {} if each.media == "images" else {"media": each.media}
            each.set_rules({**each.rules, **options.rules, **media})


def _open(source: Any, options: SourceConfig) -> Source:
    if isinstance(source, Source):
        return source if source.request is None else _with_rules(source, options)
    if isinstance(source, str | os.PathLike):
        return open_path(os.fspath(source), options, alone=True)
    if is_dataset(source):
        return open_dataset(source, options)
    if is_frame(source):
        return open_frame(source, options)
    if is_stack(source):
        source = list(source)
    if not isinstance(source, Iterable) or is_single_image(source):
        raise PatchlineError(
            f"a source is a path, a URL, a table or an iterable of images, not a {type(source).__name__}. "
            "Give one image as [image], and a stack of grey ones as list(stack)"
        )
    if is_dict_of_images(source):
        raise PatchlineError(
            "the source is a dict that holds images, and its keys would be read as paths: give a patchline.Sample "
            "for each image, or dataset.select(range(n)) in place of dataset[:n]"
        )
    if not isinstance(source, list | tuple):
        return Chained(type(source).__name__, [UserStream(source)])
    if not source:
        raise PatchlineError("the source is an empty list: give at least one path")
    if len(source) == 1 and isinstance(source[0], str | os.PathLike):
        only = os.fspath(source[0])
        if not (is_one_file(only, options) or (is_unnamed_url(only, options) and is_dead(only))):
            return open_path(only, options, alone=True)
    return _open_entries(source, options)


def _open_entries(source: Sequence[Any], options: SourceConfig) -> Source:
    """Join the entries of a Python list, each of which is a single image or a source of many."""
    urls = (entry for entry in source if isinstance(entry, str) and "://" in entry)
    unnamed = [url for url in urls if is_unnamed_url(url, options)]
    unnamed_images = set(unnamed) - (folders_among(unnamed) if len(source) > 1 else set())

    parts: list[Source] = []
    singles: list[Sample | Reject] = []
    by_path: list[tuple[str, Source]] = []
    has_numbered_table = False
    for index, entry in enumerate(source):
        path = os.fspath(entry) if isinstance(entry, str | os.PathLike) else None
        if isinstance(entry, Source):
            entry = _open(entry, options)
        elif path is None and (is_frame(entry) or is_dataset(entry)):
            entry = _open(entry, options)
            if isinstance(entry, Listed) and not entry.has_own_ids:
                if has_numbered_table:
                    raise PatchlineError(
                        "the source has two tables without an id column, so both would number their rows from 0: "
                        "concatenate them, give them ids, or mix them with weights"
                    )
                has_numbered_table = True
        if path is not None and path not in unnamed_images and (many := _open_entry(path, options)) is not None:
            by_path.append((path_as_id(path).rstrip("/"), many))
            entry = many
        if isinstance(entry, Source):
            if not all(isinstance(part, Listed | Shard) for part in entry.parts):
                raise PatchlineError(
                    f"entry {index} of the source, {entry.name}, is a stream, which cannot be joined to others: "
                    "give it alone, or mix the sources with weights"
                )
            parts += [Listed("the source", singles), entry]
            singles = []
        else:
            singles.append(as_item(entry, index, options.root))
    keep_own_ids_apart(by_path)
    whole = combine("the source", [*parts, Listed("the source", singles)])
    if len(parts) == 2 * len(source):  # No entry is a single image.
        whole.members = parts[1::2]
    opened = whole.members or parts or [whole]
    whole.media = joined_media(options.media if part.request is None else part.media for part in opened)
    return whole


def _open_entry(path: str, options: SourceConfig) -> Source | None:
    """Open one path of a list. None means that it names a single image, which need not exist."""
    if is_one_file(path, options):
        return None
    try:
        return open_path(path, options, alone=False)
    except JobError:
        raise
    except PatchlineError:
        address = split_query(path)[0]
        if is_one_file(address.replace("[", ""), options):  # A name such as photo[1].jpg has failed as a pattern too.
            return None
        raise
