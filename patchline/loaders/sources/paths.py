"""Tell which kind of source a path or a URL names, and open it."""

import functools
import os
import posixpath
import warnings
from collections.abc import Sequence
from typing import Any

from patchline.configs.job import SourceConfig
from patchline.errors import PatchlineError
from patchline.io.files import File, unreadable
from patchline.io.locations import has_unknown_scheme, locate, within
from patchline.io.remote_files import HttpFile, UnreachableError
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources.base import Listed, Source, combine
from patchline.loaders.sources.bulk import build_samples
from patchline.loaders.sources.hf_datasets import is_saved_dataset, open_saved_dataset
from patchline.loaders.sources.listing import Listing, is_pattern, list_folder, list_pattern, look_at_many
from patchline.loaders.sources.lists import open_list
from patchline.loaders.sources.masks import pair_masks, used_masks
from patchline.loaders.sources.media import KINDS, Kinds
from patchline.loaders.sources.parquet import open_parquet
from patchline.loaders.sources.shard_names import PARQUET, SHARDS, TARS, ZIPS, shards_among, unread_shards_message
from patchline.loaders.sources.streams import path_as_id
from patchline.loaders.sources.tar import TarShard
from patchline.loaders.sources.tar_of_tars import with_random_access
from patchline.loaders.sources.zip import open_zip, split_zip_pattern
from patchline.text import is_http, is_url, split_query, without_secrets

_LISTS = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".lst")
_CONTAINERS = SHARDS + _LISTS
_OUR_FIRST_PLAN = "_plans/plan-000000.parquet"  # This file marks an output of ours, whose parts are not shards.


def is_one_file(path: str, options: SourceConfig) -> bool:
    """Whether a path names a single input. Only the name counts, so a long list costs no look at the disk."""
    name = path.partition("?")[0] if is_url(path) else path
    return KINDS[options.media].has_extension(name) and not is_pattern(name)


def is_unnamed_url(path: str, options: SourceConfig) -> bool:
    """Whether a web or mistyped URL is named as neither an image, a folder, a pattern nor a file of many images."""
    is_named = is_one_file(path, options) or _container_name(path, options)
    if is_named or is_pattern(without_secrets(path)) or path.endswith("/"):
        return False
    return is_http(path) or has_unknown_scheme(path)


def _container_name(path: str, options: SourceConfig) -> str | None:
    """The name that a shard or list has in ids, or None if it is neither. A query after its extension is left out."""
    if path.startswith("zip://") and without_secrets(path).lower().endswith(ZIPS):  # It names a member of one.
        return None
    if is_http(path) and is_one_file(path, options):  # Its query may name anything.
        return None
    return next((name for name in (path, without_secrets(path)) if name.lower().endswith(_CONTAINERS)), None)


def open_path(path: str, options: SourceConfig, *, alone: bool) -> Source:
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
        raise PatchlineError(_why_no_inputs(path, kinds, skipped, videos, is_output=_OUR_FIRST_PLAN in unsure))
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


def _why_no_inputs(path: str, kinds: Kinds, skipped: int, videos: int, *, is_output: bool) -> str:
    if is_output:
        return (
            f"{path} is an output, and holds no {kinds.noun}: give the source that it was made from. "
            "To check an output's files, run `patchline info OUTPUT --check`"
        )
    if videos:
        return f"{path} holds no images, but {videos:,} video{'s' * (videos > 1)}. {HOW_TO_INCLUDE_VIDEOS}"
    found = f"{skipped} other entries" if skipped else "it is empty"
    wanted = "JPEG, PNG or other image" if kinds.takes_images else "MP4, WebM or other video"
    return f"{path} holds no {kinds.noun} ({found}): give a folder with {wanted} files"
