"""A web server's index pages as folders. A file's name is its link with its `%` escapes, as stored ids have it."""

import html
import re
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from patchline.io import downloads
from patchline.io.retries import RefusedError
from patchline.text import split_query

_MAX_PAGE_BYTES = 2**28
_MAX_DEPTH = 64
_LINK = re.compile(r"""<a\s(?:[^>]{0,1000}?\s)?href=(?:"([^"]+)|'([^']+)|([^\s"'>]+))""", re.IGNORECASE)
_CHARACTER_REFERENCE = re.compile(r"&#?\w+;")  # `html.unescape` alone would also change the name `a&copy.jpg`.
_NOT_BELOW = ("#", "?", "../", "mailto:", "javascript:", "tel:")
_URL_IN_TEXT = re.compile(r"https?://[-\w@:%+.~#?&/=]+", re.ASCII)


def entries(url: str) -> set[str]:
    """The links of a page that lead below it, relative to it. A folder's name ends in a slash."""
    length, data = downloads.whole(url, _MAX_PAGE_BYTES)
    if length > _MAX_PAGE_BYTES:
        raise RefusedError(f"the index page has over {_MAX_PAGE_BYTES:,} bytes")
    page = data.decode(errors="ignore")
    folder = split_query(url)[0].rstrip("/") + "/"
    parts = urlsplit(folder)
    names = set()
    for written in [*map("".join, _LINK.findall(page)), *_URL_IN_TEXT.findall(page)]:
        link = _CHARACTER_REFERENCE.sub(lambda found: html.unescape(found[0]), written).removeprefix("./")
        if link.startswith(("http://", "https://")):
            link = link.partition(":")[2]
            prefix = f"//{parts.netloc.rpartition('@')[2]}{parts.path}"
        else:
            prefix = parts.path if link.startswith("/") else ""
        if link.startswith(prefix):
            names.add(link.removeprefix(prefix))
    return {name for name in names if name not in ("", ".", "..") and not name.startswith(_NOT_BELOW)}


def walk(url: str, top: set[str], enter: Callable[[list[str]], bool]) -> Iterator[str]:
    """Yield the names of the files below a page whose entries are `top`. `enter` is given a folder's path in parts."""
    address, query = split_query(url)
    pending = [("", top)]
    seen = set()
    while pending:
        prefix, names = pending.pop()
        for name in sorted(prefix + name for name in names if prefix + name not in seen):
            seen.add(name)
            parents = name.split("/")[:-1]
            if not enter(parents) or {".", "..", ""}.intersection(parents):
                continue
            if len(parents) > _MAX_DEPTH:
                raise RefusedError(f"its folders nest more than {_MAX_DEPTH} deep")
            if not name.endswith("/"):
                yield name
                continue
            try:
                pending.append((name, entries(f"{address.rstrip('/')}/{name}{query}")))
            except FileNotFoundError:  # A dead link to a folder has no files.
                continue
