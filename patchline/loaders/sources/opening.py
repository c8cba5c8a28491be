"""Tell which kind of source a user has passed, and open it."""

import dataclasses
import functools
import os
import posixpath
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from patchline.configs.build import build_job
from patchline.configs.job import INPUT_RULES, Media, SourceConfig
from patchline.errors import JobError, PatchlineError
from patchline.io.files import File, unreadable
from patchline.io.locations import has_unknown_scheme, locate, within
from patchline.io.remote_files import HttpFile, UnreachableError
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources.base import Chained, Listed, Shard, Source, combine
from patchline.loaders.sources.bulk import build_samples
from patchline.loaders.sources.clips import cut_into_windows
from patchline.loaders.sources.frames import is_frame, open_frame
from patchline.loaders.sources.hf_datasets import is_dataset, is_saved_dataset, open_dataset, open_saved_dataset
from patchline.loaders.sources.id_lists import IdSpec
from patchline.loaders.sources.in_memory import is_dict_of_images, is_single_image, is_stack
from patchline.loaders.sources.listing import Listing, is_pattern, list_folder, list_pattern, look_at_many
from patchline.loaders.sources.lists import open_list
from patchline.loaders.sources.masks import pair_masks, used_masks
from patchline.loaders.sources.media import KINDS, Kinds, joined_media, warn_of_videos
from patchline.loaders.sources.mixture import Mixture
from patchline.loaders.sources.own_ids import keep_own_ids_apart
from patchline.loaders.sources.parquet import open_parquet
from patchline.loaders.sources.selecting import read_selection, select
from patchline.loaders.sources.shard_names import PARQUET, SHARDS, TARS, ZIPS, shards_among, unread_shards_message
from patchline.loaders.sources.streams import UserStream, as_item, path_as_id
from patchline.loaders.sources.subsets import Selection
from patchline.loaders.sources.tar import TarShard
from patchline.loaders.sources.tar_of_tars import with_random_access
from patchline.loaders.sources.url_lists import folders_among, is_dead
from patchline.loaders.sources.zip import open_zip, split_zip_pattern
from patchline.text import is_http, is_url, split_query, without_secrets

SourceSpec = str | os.PathLike[str] | Iterable[Any]

_LISTS = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".lst")
_CONTAINERS = SHARDS + _LISTS
_OUR_FIRST_PLAN = "_plans/plan-000000.parquet"  # This file marks an output of ours, whose parts are not shards.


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
    alone: bool = True  # as for `_open_path`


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
        whole = _open_path(os.fspath(source), options, alone=alone) if is_path else _open(source, options)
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
        return _open_path(os.fspath(source), options, alone=True)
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
        if not (_is_one_file(only, options) or (_is_unnamed_url(only, options) and is_dead(only))):
            return _open_path(only, options, alone=True)
    return _open_entries(source, options)


def _open_entries(source: Sequence[Any], options: SourceConfig) -> Source:
    """Join the entries of a Python list, each of which is a single image or a source of many."""
    urls = (entry for entry in source if isinstance(entry, str) and "://" in entry)
    unnamed = [url for url in urls if _is_unnamed_url(url, options)]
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
    if _is_one_file(path, options):
        return None
    try:
        return _open_path(path, options, alone=False)
    except JobError:
        raise
    except PatchlineError:
        address = split_query(path)[0]
        if _is_one_file(address.replace("[", ""), options):  # A name such as photo[1].jpg has failed as a pattern too.
            return None
        raise


def _is_one_file(path: str, options: SourceConfig) -> bool:
    """Whether a path names a single input. Only the name counts, so a long list costs no look at the disk."""
    name = path.partition("?")[0] if is_url(path) else path
    return KINDS[options.media].has_extension(name) and not is_pattern(name)


def _is_unnamed_url(path: str, options: SourceConfig) -> bool:
    """Whether a web or mistyped URL is named as neither an image, a folder, a pattern nor a file of many images."""
    is_named = _is_one_file(path, options) or _container_name(path, options)
    if is_named or is_pattern(without_secrets(path)) or path.endswith("/"):
        return False
    return is_http(path) or has_unknown_scheme(path)


def _container_name(path: str, options: SourceConfig) -> str | None:
    """The name that a shard or list has in ids, or None if it is neither. A query after its extension is left out."""
    if path.startswith("zip://") and without_secrets(path).lower().endswith(ZIPS):  # It names a member of one.
        return None
    if is_http(path) and _is_one_file(path, options):  # Its query may name anything.
        return None
    return next((name for name in (path, without_secrets(path)) if name.lower().endswith(_CONTAINERS)), None)


def _open_path(path: str, options: SourceConfig, *, alone: bool) -> Source:
    """Open a path or URL. Unless it is `alone`, its ids start with the path as typed, which keeps sources apart."""
    path = os.path.expanduser(path) if path.startswith("~") and not os.path.lexists(path) else path
    if chained := split_zip_pattern(path):
        return _open_zip_pattern(*chained, options, alone)
    file = locate(within(options.root, path))
    try:
        is_folder = file.is_folder()
        exists = is_folder or file.exists()
    except UnreachableError:  # A bucket answers 403 for a name that it lacks, as it will for a pattern.
        if not is_pattern(path):
            raise
        is_folder = exists = False
    if is_folder:
        listing = list_folder(path, file)
        if is_saved_dataset(listing):
            return open_saved_dataset(path, listing, options, _id_prefix(path, alone))
        source = _from_listing(path, listing, options, alone, (TARS, PARQUET, ZIPS))
        source.folder = file
        source.id_prefix = _id_prefix(path, alone)
        return source
    if not exists:
        if is_pattern(path):
            return _from_listing(path, list_pattern(path, options.root), options, alone, (TARS, PARQUET, _LISTS, ZIPS))
        raise PatchlineError(
            f"{file.location or repr(path)} does not exist: give a folder, a glob, a shard or a list of images"
        )
    kinds = KINDS[options.media]
    if container := _container_name(path, options):
        name = posixpath.basename(path_as_id(container)) if alone else path_as_id(container)
        part = _open_container(name, file, options)
        part = with_random_access(part) if isinstance(part, TarShard) and not options.group_by_key else part
        if alone and part.count == 0 and name.lower().endswith(ZIPS):
            way_out = f". {HOW_TO_INCLUDE_VIDEOS}" if part.skipped_videos else ": unpack what holds them"
            raise PatchlineError(f"{name} holds no {kinds.noun} ({part.skipped} other entries){way_out}")
        return combine(path, [part]) if part.folder is None else part
    if alone and not kinds.has_extension(split_query(path)[0]):
        if _look_inside(kinds, file) in (False, None):
            raise PatchlineError(_why_no_source(path, kinds))
        if isinstance(file, HttpFile):
            file.size()  # Outputs know such a file by its size and ETag, which count only once they are looked up.
    return Listed(path, [Sample(path_as_id(path), file)])


def _why_no_source(path: str, kinds: Kinds) -> str:
    if KINDS["video"].has_extension(split_query(path)[0]):
        return f"{without_secrets(path)} is not an image. {HOW_TO_INCLUDE_VIDEOS}"
    wanted = "an image" if kinds.takes_images else "a video"
    return f"{path} is not {wanted}, and its name ends in none of {', '.join(_CONTAINERS)}: unpack or convert it"


def _open_zip_pattern(folder: str, pattern: str, archive: str, options: SourceConfig, alone: bool) -> Source:
    """Ids are those that fsspec's URL of the pattern's fixed folder gives."""
    file = locate(within(options.root, os.path.expanduser(archive)))
    name = without_secrets(archive)
    if not file.exists():
        raise PatchlineError(f"{without_secrets(file.location)} does not exist: give the zip file after the ::")
    return open_zip(name, file, _id_prefix(f"zip://{folder.rstrip('/')}::{name}", alone), options, folder, pattern)


def _id_prefix(folder: str, alone: bool) -> str:
    return "" if alone or path_as_id(folder) == "." else path_as_id(folder).rstrip("/") + "/"


def _open_container(name: str, file: File, options: SourceConfig) -> Source:
    if name.lower().endswith(TARS):
        return TarShard(name, file, options)
    if name.lower().endswith(ZIPS):
        return open_zip(name, file, f"{name}/", options)
    if name.lower().endswith(PARQUET):
        return open_parquet(name, file, options)
    return open_list(name, file, options, posixpath.dirname(name))


def _look_inside(kinds: Kinds, file: File) -> bool | str | None:
    """Whether the file starts as an input does, or the reason why that cannot be told. None if it is not there."""
    if isinstance(file, HttpFile) and split_query(file.location)[0].lower().endswith(SHARDS):
        return False  # This saves each shard a request.
    try:
        return kinds.sniff(file.head(kinds.head_bytes)) is not None
    except FileNotFoundError:
        return None
    except Exception as error:
        return unreadable(error)


def _warn_of_unread_shards(path: str, listing: Listing, names: Sequence[str]) -> None:
    """Warn of shards beside loose images, and give the pattern that reads them."""
    if shards := shards_among(names):
        first = next((name for name in shards if name.lower().endswith(TARS)), shards[0])
        extension = next(first[-len(x) :] for x in SHARDS if first.lower().endswith(x))
        pattern = posixpath.join(without_secrets(listing.base), f"**/*{extension}")
        way_out = f"give {pattern!r} as the source"
        warnings.warn(unread_shards_message(without_secrets(path), shards, way_out), stacklevel=1)


def _from_listing(
    path: str, listing: Listing, options: SourceConfig, alone: bool, container_kinds: Sequence[tuple[str, ...]]
) -> Source:
    """Make a source of the images in a listing or, if it has none, of the first of `container_kinds` that it has."""
    prefix = _id_prefix(listing.base, alone)
    names = listing.names()
    files = listing.files
    kinds = KINDS[options.media]
    unsure = [name for name in names if not kinds.is_named(name)]
    looked_at = list(filter(kinds.may_be_input, unsure))
    each: Any = look_at_many if looked_at and files[looked_at[0]].remote else map
    found = each(functools.partial(_look_inside, kinds), map(files.__getitem__, looked_at))
    verdicts: dict[str, bool | str | None] = dict.fromkeys(unsure, False) | dict(zip(looked_at, found, strict=True))

    images = [name for name in names if verdicts.get(name, True) is True] if verdicts else names
    items, masks = _loose_samples(prefix, images, files, options.mask_column)
    videos = sum(verdicts[name] is False and KINDS["video"].is_named(name) for name in unsure)
    unlisted = [Reject(prefix + reject.id, reject.reason) for reject in listing.rejects]
    rest = Listed(path, unlisted)
    rest.skipped_videos = videos
    rest.broken_links = [prefix + as_id(n) for n in unsure if verdicts[n] is None and not files[n].remote]
    outputs = tuple(name.removesuffix(_OUR_FIRST_PLAN) for name in unsure if f"/{name}".endswith(f"/{_OUR_FIRST_PLAN}"))
    visible = [name for name in unsure if not (posixpath.basename(name).startswith(".") or name.startswith(outputs))]
    if items:
        _warn_of_unread_shards(path, listing, visible)
    for extensions in () if items else container_kinds:
        if shards := [name for name in visible if name.lower().endswith(extensions)]:
            parts = [_open_container(prefix + as_id(name), files[name], options) for name in shards]
            return combine(path, [*parts, rest], listing.skipped + len(names) - len(shards))
    items += [Reject(prefix + as_id(name), verdict) for name, verdict in verdicts.items() if isinstance(verdict, str)]
    skipped = listing.skipped + len(names) - len(items) - masks
    if not items and not unlisted:
        raise PatchlineError(_why_no_inputs(path, kinds, skipped, videos))
    source = Listed(path, items + unlisted, skipped)
    source.skipped_videos = videos
    source.broken_links = rest.broken_links
    return source


def _loose_samples(
    prefix: str, names: list[str], files: dict[str, File], mask_column: str | None
) -> tuple[list[Sample | Reject], int]:
    """The samples of the named files, and how many of the files have become their masks instead."""
    metadata: list[dict[str, str]] = [{} for _ in names]
    masks = {}
    if mask_column is not None:
        masks = pair_masks({name: files[name] for name in names}, mask_column)
        names = list(masks)
        metadata = [{} if mask is None else {mask_column: mask.location} for mask in masks.values()]
    ids = [prefix + as_id(name) for name in names]
    return build_samples(ids, [files[name] for name in names], metadata), used_masks(masks.values())


def _why_no_inputs(path: str, kinds: Kinds, skipped: int, videos: int) -> str:
    if videos:
        return f"{path} holds no images, but {videos:,} video{'s' * (videos > 1)}. {HOW_TO_INCLUDE_VIDEOS}"
    found = f"{skipped} other entries" if skipped else "it is empty"
    wanted = "JPEG, PNG or other image" if kinds.takes_images else "MP4, WebM or other video"
    return f"{path} holds no {kinds.noun} ({found}): give a folder with {wanted} files"
