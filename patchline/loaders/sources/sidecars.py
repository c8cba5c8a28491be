"""The `.cls`, `.txt` and `.json` files beside an archive's images. extension/shards.c pairs them by the same rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from patchline.errors import BadImageError
from patchline.loaders.sources.members import Member

T = TypeVar("T")

MAX_SIDECAR_BYTES = 2**24
_EXTENSIONS = ("cls", "txt", "json")


def is_sidecar(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _EXTENSIONS


def group(members: Iterable[tuple[str, T]], *, keep_first: bool) -> dict[str, dict[str, T]]:
    """The sidecars among named members, by the name before the extension and then by that extension."""
    groups: dict[str, dict[str, T]] = defaultdict(dict)
    for name, member in members:
        if is_sidecar(name):
            key, _, extension = name.rpartition(".")
            if not (keep_first and extension.lower() in groups[key]):
                groups[key][extension.lower()] = member
    return groups


def of_image(name: str, groups: dict[str, dict[str, T]]) -> dict[str, T]:
    """`a.left.jpg` takes `a.left.jpg.txt`, or else `a.left.txt`, or else `a.txt`."""
    chosen: dict[str, T] = {}
    folder, slash, key = name.rpartition("/")
    while key:
        for extension, member in groups.get(folder + slash + key, {}).items():
            chosen.setdefault(extension, member)
        key = key.rpartition(".")[0]
    return chosen


def read(members: Mapping[str, Member]) -> dict[str, int | str]:
    """An image's columns, from its sidecars by their extensions. Raises BadImageError."""
    columns: dict[str, int | str] = {}
    for extension, member in members.items():
        if member.range[2] > MAX_SIDECAR_BYTES:
            raise BadImageError(f"too large: its .{extension} sidecar has over {MAX_SIDECAR_BYTES:,} bytes")
        text = member.read(MAX_SIDECAR_BYTES).decode("utf-8", "backslashreplace").removeprefix("\ufeff")
        columns[extension] = class_label(text) if extension == "cls" else text
    return columns


def class_label(text: str) -> int | str:
    """A `.cls` sidecar holds a class's number, which must fit 64 bits, or its name."""
    text = text.strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else text
