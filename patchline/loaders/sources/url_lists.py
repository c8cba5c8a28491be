"""Tell which URLs of a Python list are single images, without a request for each of them."""

from collections.abc import Sequence

from patchline.io.locations import has_unknown_scheme, locate
from patchline.io.remote_files import UnreachableError
from patchline.loaders.sources.listing import look_at_many

_SAMPLED = 8


def folders_among(urls: Sequence[str]) -> set[str]:
    """Find the folders among URLs whose names do not say what they are. If a sample has none, all are images."""
    sample = urls[:: len(urls) // (_SAMPLED + 1) + 1]
    folders = _folders(sample)
    return _folders(urls) if folders and len(sample) < len(urls) else folders


def is_dead(url: str) -> bool:
    try:
        return has_unknown_scheme(url) or not locate(url).exists()
    except UnreachableError:
        return True


def _folders(urls: Sequence[str]) -> set[str]:
    return {url for url, is_folder in zip(urls, look_at_many(_is_folder, urls), strict=True) if is_folder}


def _is_folder(url: str) -> bool:
    try:
        return not has_unknown_scheme(url) and locate(url).is_folder()
    except UnreachableError:  # Reading it as an image gives the reject.
        return False
