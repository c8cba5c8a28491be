"""Which files a folder, a glob or a brace pattern means, in natural order."""

import fnmatch
import heapq
import itertools
import os
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fsspec.utils import glob_translate

from patchline.errors import PatchlineError, first_line
from patchline.io import web_folders
from patchline.io.files import File, LocalFile, unreadable
from patchline.io.locations import locate, within
from patchline.io.remote_files import HttpFile, RemoteFile
from patchline.io.retries import retrying
from patchline.io.waiting import DaemonThreads
from patchline.loaders.sample import Reject, as_id
from patchline.loaders.sources.bulk import build_objects
from patchline.text import split_query

T = TypeVar("T")

_GLOB = re.compile(r"[*?\[]")
_PATTERN = re.compile(r"[*?\[{]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_DIGITS = re.compile(r"([0-9]+)")
_NUMBER_WIDTH = 24
_REMOTE_LOOKS = 32  # at a time
_MAX_PATHS_TO_A_FOLDER = 1000
_SEPARATOR = "\ud800"  # No file name decodes to this surrogate.


@dataclass
class Listing:
    """The files found under `base`, the folder as it was typed. Their names are relative to it, and use `/`."""

    base: str
    files: dict[str, File] = field(default_factory=dict)
    rejects: list[Reject] = field(default_factory=list)  # folders that could not be listed
    skipped: int = 0  # hidden folders, link loops and what is not a regular file

    def names(self) -> list[str]:
        return natural_order(list(self.files))


def natural_order(names: list[str]) -> list[str]:
    """The names in natural order, in which `2.jpg` comes before `10.jpg`. Saved states depend on this order."""
    # Padding the numbers of all names in one text is several times as fast as padding them name by name.
    pieces = _DIGITS.split(_SEPARATOR.join(names))
    pieces[1::2] = map(str.zfill, pieces[1::2], itertools.repeat(_NUMBER_WIDTH))
    keys = "".join(pieces).split(_SEPARATOR)
    order = list(range(len(names)))
    if len(set(keys)) < len(names):  # `01.jpg` and `1.jpg` have the same key, and the plain order decides.
        order.sort(key=names.__getitem__)
    order.sort(key=keys.__getitem__)
    return list(map(names.__getitem__, order))


def is_pattern(text: str) -> bool:
    text = split_query(text)[0]
    return bool(_GLOB.search(text) or _BRACES.search(text))


def list_folder(path: str, folder: File) -> Listing:
    listing = Listing(path)
    listing.files.update(_walk(folder, listing, lambda depth, name: not name.startswith(".")))
    return listing


def list_pattern(pattern: str, root: str | None) -> Listing:
    """List the files that match a pattern. As after a shell's expansion, a matching folder brings all its files."""
    pattern, query = split_query(pattern)
    pattern = pattern.replace(os.sep, "/")
    base = pattern[: _PATTERN.split(pattern, maxsplit=1)[0].rfind("/") + 1]
    listing = Listing(base)

    def look(variant: str) -> tuple[str, File | None]:
        """Find the one file that a variant names. There is none if it is a folder or a glob."""
        file = locate(within(root, base + variant + query))
        if _GLOB.search(variant) or file.is_folder():
            return variant, None
        if not file.exists():
            raise PatchlineError(f"{base}{variant} does not exist, but is part of {pattern}: correct the pattern")
        return variant, file

    folder = locate(within(root, (base or ".") + query))
    variants = expand_braces(pattern[len(base) :].rstrip("/"))
    for variant, file in look_at_many(look, variants) if isinstance(folder, HttpFile) else map(look, variants):
        listing.files.update(_glob(folder, variant, listing) if file is None else {variant: file})
    if not listing.files:
        raise PatchlineError(f"{pattern} is not a path, and as a pattern matches no file: check the spelling")
    return listing


def look_at_many(look: Callable[[Any], T], subjects: Iterable[Any]) -> Iterator[T]:
    """`map` for a function that waits for a server. It runs only a little ahead, so an error ends it early."""
    started: deque[Future[T]] = deque()
    with DaemonThreads(_REMOTE_LOOKS, "patchline-remote") as threads:
        for subject in subjects:
            started.append(threads.submit(look, subject))
            if len(started) > 2 * _REMOTE_LOOKS:
                yield started.popleft().result()
        yield from (future.result() for future in started)


def expand_braces(pattern: str) -> Iterator[str]:
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, choices = match.groups()
    if choices is not None:
        options = iter(choices.split(","))
    else:
        options = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    for option in options:
        yield from expand_braces(pattern[: match.start()] + option + pattern[match.end() :])


def _glob(base: File, pattern: str, listing: Listing) -> Iterator[tuple[str, File]]:
    parts = pattern.split("/")
    if any("**" in part and part != "**" for part in parts):
        raise PatchlineError(f"pattern {pattern}: ** must stand alone between slashes, as in photos/**/*.jpg")
    fixed = parts[: parts.index("**")] if "**" in parts else parts
    wanted = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}")

    def enter(depth: int, name: str) -> bool:
        part = fixed[depth] if depth < len(fixed) else "*"
        return fnmatch.fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))

    skipped = listing.skipped
    if base.is_folder():
        yield from ((name, file) for name, file in _walk(base, listing, enter, len(fixed)) if wanted.match(name))
    listing.skipped = skipped  # What the pattern leaves out was never an input.


def _walk(
    folder: File, listing: Listing, enter: Callable[[int, str], bool], fixed_depth: int = 0
) -> Iterator[tuple[str, File]]:
    """The files under a folder. `enter` says of a subfolder's depth and name whether to list it.

    `fixed_depth` is the number of a pattern's parts before `**`. Within it, what matches depends on the depth, so a
    folder that links reach at two depths is listed at both.
    """
    if isinstance(folder, HttpFile):
        return _walk_pages(folder, listing, enter)
    if isinstance(folder, RemoteFile):
        return _walk_remote(folder, listing, enter)
    root = os.path.abspath(folder.location)
    try:
        found = _walk_local(root, enter, fixed_depth, once=False)
    except _TangledLinksError:
        warnings.warn(
            f"the folders in {folder.location} link to each other, so each is listed once, by its most direct path. "
            "An image has no further ids under the other links",
            stacklevel=1,
        )
        found = _walk_local(root, enter, fixed_depth, once=True)
    listing.rejects += found.rejects
    listing.skipped += found.skipped
    return iter(found.files.items())


class _TangledLinksError(Exception):
    """Listing every path would multiply the files: links form a cycle together, or reach one folder very often."""


def _walk_local(root: str, enter: Callable[[int, str], bool], fixed_depth: int, *, once: bool) -> Listing:
    """List a folder under every path that does not lead back to an ancestor or, with `once`, under its most direct."""
    found = Listing(root)
    visits: Counter[tuple[tuple[int, int], int]] = Counter()
    # An entry is the number of links in a path, the path, and that number for each ancestor by its device and inode.
    stack: list[tuple[int, str, dict[tuple[int, int], int]]] = [(0, "", {})]
    postponed: list[tuple[int, str, dict[tuple[int, int], int]]] = []
    while stack or postponed:
        links, prefix, ancestors = stack.pop() if stack else heapq.heappop(postponed)
        try:
            status = os.stat(os.path.join(root, prefix))
            entries = list(os.scandir(os.path.join(root, prefix)))
        except OSError as error:
            found.rejects.append(Reject(as_id(prefix or "./"), unreadable(error)))
            continue
        identity = (status.st_dev, status.st_ino)
        place = (identity, min(len(ancestors), fixed_depth))
        visits[place] += identity not in ancestors
        if not once and (links - ancestors.get(identity, links) > 1 or visits[place] > _MAX_PATHS_TO_A_FOLDER):
            raise _TangledLinksError
        if identity in ancestors or (once and visits[place] > 1):
            found.skipped += 1
            continue
        files = []
        for entry in entries:
            # A link to nothing, or to itself, is listed as a file: reading it tells the user so.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                files.append(entry)
            elif enter(len(ancestors), entry.name):
                inner = (links + entry.is_symlink(), f"{prefix}{entry.name}/", ancestors | {identity: links})
                if once and entry.is_symlink():
                    heapq.heappush(postponed, inner)
                else:
                    stack.append(inner)
            else:
                found.skipped += 1
        names = [prefix + entry.name for entry in files]
        paths = [entry.path for entry in files]
        found.files.update(zip(names, build_objects(LocalFile, len(files), location=paths), strict=True))
    return found


def _enters_all(parents: list[str], enter: Callable[[int, str], bool], left_out: set[tuple[str, ...]]) -> bool:
    """Whether every folder of a path is to be entered. The first that is not is added to `left_out`."""
    for depth, parent in enumerate(parents):
        if not enter(depth, parent):
            left_out.add(tuple(parents[: depth + 1]))
            return False
    return True


def _walk_pages(folder: HttpFile, listing: Listing, enter: Callable[[int, str], bool]) -> Iterator[tuple[str, File]]:
    left_out: set[tuple[str, ...]] = set()
    try:
        names = list(web_folders.walk(folder.location, folder.entries, lambda path: _enters_all(path, enter, left_out)))
    except OSError as error:
        raise PatchlineError(f"{folder.location} cannot be listed ({first_line(error)}): check your access") from error
    listing.skipped += len(left_out)
    address, query = split_query(folder.location)
    # An index page gives no sizes, and stored stamps depend on none being looked up.
    return ((name, HttpFile(f"{address.rstrip('/')}/{name}{query}", {"size": None})) for name in names)


def _walk_remote(folder: RemoteFile, listing: Listing, enter: Callable[[int, str], bool]) -> Iterator[tuple[str, File]]:
    try:
        found = retrying(lambda: folder.filesystem.find(folder.path, detail=True))
    except Exception as error:
        raise PatchlineError(f"{folder.location} cannot be listed ({first_line(error)}): check your access") from error
    left_out: set[tuple[str, ...]] = set()
    for path, details in found.items():
        name = path.removeprefix(folder.path.rstrip("/")).lstrip("/")
        if _enters_all(name.split("/")[:-1], enter, left_out) and name and not name.endswith("/"):
            location = f"{folder.location.rstrip('/')}/{name}"
            yield name, RemoteFile(location, folder.filesystem, path, details)
    listing.skipped += len(left_out)
