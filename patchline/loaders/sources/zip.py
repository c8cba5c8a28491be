"""Zip files, which are listed as folders are, and read in place in any order."""

import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fsspec.utils import glob_translate

from patchline.configs.job import SourceConfig
from patchline.errors import BadImageError, PatchlineError, first_line
from patchline.io.files import File, LocalFile, unreadable
from patchline.io.locations import locate
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources import sidecars
from patchline.loaders.sources.base import Listed, shared_folder
from patchline.loaders.sources.bulk import build_objects, build_samples
from patchline.loaders.sources.listing import expand_braces, is_pattern, look_at_many, natural_order
from patchline.loaders.sources.masks import pair_masks, with_mask
from patchline.loaders.sources.media import KINDS, Kinds
from patchline.loaders.sources.shard_names import shards_among, unread_shards_message
from patchline.loaders.sources.zip_member import ENCRYPTED, OVERLAPPING, RemoteZipMember, ZipMember

_CHAINED_URL = re.compile(r"zip:///*(?P<folder>(?:[^*?\[{:]*/)?)(?P<pattern>.*?)::(?P<archive>.+)")
_IS_ENCRYPTED, _HAS_UTF8_NAME = 0x1, 0x800  # flags
_ENTRY_SIGNATURE = b"PK\1\2"
# A zip often has one of these for each image, and looking inside a remote one would cost a request.
_TEXTS = (".txt", ".json", ".cls", ".xml", ".csv")
_MAX_SIDECARS_BYTES = 2**30  # of one zip file together, since they are held in memory

_Entries = list[tuple[str, ZipMember]]


def split_zip_pattern(path: str) -> tuple[str, str, str] | None:
    """The parts of `zip://folder/*.jpg::archive`. None for any other path, such as one that names a member."""
    match = _CHAINED_URL.fullmatch(path)
    if match is None or not is_pattern(match["pattern"]):
        return None
    is_name = not {"*", "?"} & set(match["pattern"]) and locate(path).exists()  # such as `photo[1].jpg`
    return None if is_name else (match["folder"], match["pattern"], match["archive"])


def open_zip(
    name: str, file: File, id_prefix: str, options: SourceConfig, folder: str = "", pattern: str = ""
) -> Listed:
    """List a zip file's images, or those within `folder` that match `pattern`. Ids have their paths within `folder`.

    A file without a readable directory is a single reject.
    """
    try:
        entries = _read_directory(file if file.remote else LocalFile(os.path.abspath(file.location)))
    except PatchlineError:
        raise
    except (OSError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        return Listed(name, [Reject(id_prefix or "./", _why_unlisted(error))])
    within = [(path.removeprefix(folder), member) for path, member in entries if path.startswith(folder)]
    chosen = _matching(pattern, within) if pattern else within
    if pattern and not chosen:
        example = "".join(f", whose members are like {path!r}" for path, _ in entries[-1:])
        raise PatchlineError(
            f"{folder}{pattern} matches nothing in {name}{example}. For all images, give just the file"
        )

    each = look_at_many if file.remote else map
    files = [(path, member) for path, member in chosen if not f"/{path}".endswith("/")]
    images, repeats = _unique(id_prefix, _inputs_among(files, KINDS[options.media], each))
    masks = pair_masks(images, options.mask_column) if options.mask_column else {}
    images = {path: images[path] for path in masks} if options.mask_column else images
    texts = sidecars.group(within, keep_first=True)
    paired = [sidecars.of_image(path, texts) if texts else {} for path in images]
    items = build_samples([id_prefix + as_id(path) for path in images], list(images.values()), paired)
    used = {member for members in paired for member in members.values()} | set(filter(None, masks.values()))
    sizes = (member.range[2] for member in used)  # One that is too large by itself is a reject, and is never read.
    if sum(size for size in sizes if size <= sidecars.MAX_SIDECAR_BYTES) > _MAX_SIDECARS_BYTES:
        raise PatchlineError(f"the sidecars in {name} have over {_MAX_SIDECARS_BYTES:,} bytes together: use tar shards")
    if used:
        items = list(each(_with_sidecars_read, items))
    if column := options.mask_column:
        items = list(each(lambda pair: with_mask(pair[0], column, pair[1]), zip(items, masks.values(), strict=True)))

    source = Listed(name, items + repeats, sum(member not in used for _, member in files) - len(items) - len(repeats))
    if source.skipped and options.media == "images":
        videos = (path for path, _ in files if path not in images and KINDS["video"].is_named(path))
        source.skipped_videos = sum(not _is_hidden(path) for path in videos)
    if images and source.skipped:
        _warn_of_unread_shards(name, (path for path, _ in files if path not in images))
    root = "" if pattern else shared_folder(images)  # `zip -r` puts the class folders into a single one.
    source.folder = file
    source.id_prefix = id_prefix + as_id(root)
    parts = (path.removeprefix(root).partition("/") for path, _ in chosen if path.startswith(root))
    source.subfolders = {as_id(top) for top, slash, _ in parts if slash and not _is_hidden(f"{top}/")}
    return source


def _warn_of_unread_shards(name: str, paths: Iterable[str]) -> None:
    if shards := [path for path in shards_among(paths) if not _is_hidden(f"{path}/")]:
        warnings.warn(unread_shards_message(name, shards, "unpack it and give them as the source"), stacklevel=1)


def _read_directory(file: File) -> _Entries:
    """All members and folders, in the order in which they are stored."""
    with file.open() as stream, zipfile.ZipFile(stream) as directory:
        listed = directory.infolist()
    # An entry with a damaged length takes the rest of the directory for its own, and zipfile does not notice.
    if any(_ENTRY_SIGNATURE in last.orig_filename.encode() + last.extra + last.comment for last in listed[-1:]):
        raise zipfile.BadZipFile("an entry runs into the later ones")
    infos = sorted(listed, key=lambda info: info.header_offset)
    path = None if file.remote else file.location
    ranges = []
    for info, following in itertools.zip_longest(infos, infos[1:]):
        method = ENCRYPTED if info.flag_bits & _IS_ENCRYPTED else info.compress_type
        if following and info.header_offset + info.compress_size >= following.header_offset:
            method = OVERLAPPING
        ranges.append((path, info.header_offset, info.file_size, info.compress_size, method, info.CRC))
    kind = RemoteZipMember if file.remote else ZipMember
    members = build_objects(kind, len(infos), archive=[file] * len(infos), range=ranges)
    return list(zip(map(_member_name, infos), members, strict=True))


def _why_unlisted(error: Exception) -> str:
    for cause in (error, error.__context__):  # zipfile reports a failed read as a bad file.
        if isinstance(cause, OSError):
            return unreadable(cause)
    return f"damaged: the zip file's directory is unreadable ({first_line(error)}), as if it were cut short"


def _member_name(info: zipfile.ZipInfo) -> str:
    """Linux and macOS write names in UTF-8 without always saying so, and some Windows programs write backslashes."""
    name = info.orig_filename
    if not (name.isascii() or info.flag_bits & _HAS_UTF8_NAME):
        name = name.encode("cp437").decode(errors="surrogateescape")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _matching(pattern: str, entries: _Entries) -> _Entries:
    """The entries that match a pattern, or are in a folder that does."""
    if any("**" in part and part != "**" for part in pattern.split("/")):
        raise PatchlineError(f"pattern {pattern}: ** must stand alone between slashes, as in zip://**/*.jpg::a.zip")
    globs = (glob + inside for glob in expand_braces(pattern.rstrip("/")) for inside in ("", "/**"))
    wanted = re.compile("|".join(map(glob_translate, globs)))
    return [(path, member) for path, member in entries if wanted.match(path)]


def _is_hidden(path: str) -> bool:
    """Whether a member is in a hidden folder, or in the one in which macOS keeps its resource forks."""
    folder = f"/{path.rpartition('/')[0]}/"
    return "/." in folder.replace("/../", "/") or "/__MACOSX/" in folder


def _inputs_among(files: _Entries, kinds: Kinds, each: Callable[[Any, Iterable[Any]], Iterator[Any]]) -> _Entries:
    visible = [(path, member) for path, member in files if not (_is_hidden(path) or path.lower().endswith(_TEXTS))]
    visible = [(path, member) for path, member in visible if kinds.may_be_input(path)]
    unsure = [member for path, member in visible if not kinds.is_named(path)]
    verdicts = dict(zip(unsure, each(lambda member: member.starts_as(kinds), unsure), strict=True))
    return [(path, member) for path, member in visible if verdicts.get(member, True)]


def _unique(id_prefix: str, images: _Entries) -> tuple[dict[str, ZipMember], list[Reject]]:
    """The first image of each name, in natural order, and a reject for each that repeats a name."""
    firsts: dict[str, Any] = {}
    repeats = []
    for position, (path, member) in enumerate(images):
        if firsts.setdefault(path, member) is not member:
            reason = "duplicate: an earlier member of the zip file has this name. Rename one of them to read both"
            repeats.append(Reject(f"{id_prefix}{as_id(path)}#{position}", reason))
    return {path: firsts[path] for path in natural_order(list(firsts))}, repeats


def _with_sidecars_read(sample: Any) -> Sample | Reject:
    """The sample with each sidecar's value in place of its member."""
    try:
        return Sample(sample.id, sample.image, sidecars.read(sample.metadata))
    except BadImageError as error:
        return Reject(sample.id, str(error))
