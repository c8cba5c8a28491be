"""Decode the text files that users save, and recognise the URLs that they type."""

import codecs
import re

from patchline.errors import PatchlineError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_HTTP = re.compile(r"https?://", re.IGNORECASE | re.ASCII)


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_http(location: str) -> bool:
    return _HTTP.match(location) is not None


def split_query(location: str) -> tuple[str, str]:
    """Split an HTTP URL before its query. In `shard-?.tar`, as in any other location, `?` is a wildcard instead."""
    address, mark, query = location.partition("?")
    if is_http(location) and ("=" in query or "." in address.split("/", 3)[-1].rpartition("/")[2]):
        return address, mark + query
    return location, ""


def without_secrets(location: str) -> str:
    """A path or URL that may be stored and shown: no token or password, and no signed query."""
    if not is_url(location):
        return location
    if location.startswith("zip://") and "::" in location:
        member, _, archive = location.partition("::")
        return f"{member}::{without_secrets(archive)}"
    location = re.sub(r"(?<=://)[^/]*@", "", location)
    return location.partition("?")[0] if is_http(location) else location


def decode_text(name: str, data: bytes) -> str:
    """Decode UTF-8, or the encoding that a byte order mark names, and make every line end in a newline."""
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PatchlineError(f"{name}, line {line}: the text is not {error.encoding}. Save it as UTF-8") from None
    if "\0" in text:
        raise PatchlineError(f"{name} is binary, or UTF-16 without a byte order mark. Save it as UTF-8")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
