"""Tell which URLs of a Python list are single images, without a request for each of them."""

import re
from collections.abc import Sequence

from patchline.io.locations import has_unknown_scheme, locate
from patchline.io.remote_files import HttpFile, UnreachableError
from patchline.loaders.sources.listing import look_at_many

_SAMPLED = 8
_WEB_PAGES = (".html", ".htm", ".php", ".asp", ".aspx", ".jsp")


def folders_among(urls: Sequence[str]) -> set[str]:
    """Find the folders among URLs whose names do not say what they are. If a sample has none, all are images."""
    sample = urls[:: len(urls) // (_SAMPLED + 1) + 1]
    folders = _folders(sample)
    return _folders(urls) if folders and len(sample) < len(urls) else folders


def is_dead(url: str) -> bool:
    """Whether a URL is mistyped, or its server does not give it."""
    try:
        return has_unknown_scheme(url) or not locate(url).exists()
    except UnreachableError:
        return True


def _folders(urls: Sequence[str]) -> set[str]:
    return {url for url, is_folder in zip(urls, look_at_many(_is_folder, urls), strict=True) if is_folder}


def _is_folder(url: str) -> bool:
    """A page that links only to other pages is no folder: many sites answer so for an image that is gone."""
    if has_unknown_scheme(url):
        return False
    file = locate(url)
    try:
        if not file.is_folder():
            return False
    except UnreachableError:  # Reading it as an image gives the reject.
        return False
    return not isinstance(file, HttpFile) or not all(map(_is_web_page, file.entries))


def _is_web_page(link: str) -> bool:
    return re.split("[?#]", link)[0].lower().endswith(_WEB_PAGES)
