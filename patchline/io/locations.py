"""From a path or a URL to the kind of file that reads it."""

import os
import posixpath
import zipfile

import fsspec

from patchline.errors import BadImageError, PatchlineError, first_line, scrubbed
from patchline.io import downloads
from patchline.io.files import Blob, File, LocalFile, raise_if_machine_fault
from patchline.io.remote_files import HttpFile, RemoteFile
from patchline.text import is_http, is_url


def within(root: str | None, path: str) -> str:
    """Where `path` is, if relative paths start at `root`."""
    if root is None or not path or is_url(path):
        return path
    return posixpath.join(root, path) if is_url(root) else os.path.join(root, path)


def has_unknown_scheme(location: str) -> bool:
    """Whether a URL has a scheme that no package provides, such as a mistyped `htps://`."""
    if is_http(location):
        return False
    scheme = location.partition("://")[0]
    return is_url(location) and scheme not in fsspec.registry and scheme not in fsspec.available_protocols()


def locate(location: str | os.PathLike[str]) -> File:
    """Find the input that a path or URL names."""
    text = os.fspath(location)
    return HttpFile(text) if is_http(text) and not downloads.is_left_to_fsspec() else locate_in_store(text)


def locate_in_store(text: str) -> File:
    """Find a local file, or one in an fsspec file system. Only `scheme://` goes there, which would misread others."""
    if not is_url(text):
        return LocalFile(text)
    scheme, mark, rest = text.partition("://")
    try:
        filesystem, path = fsspec.core.url_to_fs(scheme.lower() + mark + rest if is_http(text) else text)
    except (OSError, zipfile.BadZipFile) as error:  # A chained URL opens its archive at once.
        raise_if_machine_fault(error)
        raise PatchlineError(f"{scrubbed(text)} cannot be opened ({first_line(error)}): check its archive") from error
    except (ImportError, ValueError) as error:
        raise PatchlineError(
            f"{text} cannot be opened ({first_line(error)}): check the scheme, and install its fsspec package"
        ) from error
    return LocalFile(path) if "local" in filesystem.protocol else RemoteFile(text, filesystem, path)


def sibling(owner: File, written: str) -> File:
    """Find the file that a list stored in `owner` means by `written`."""
    if is_url(written):
        return locate(written)
    if isinstance(owner, LocalFile):
        return LocalFile(os.path.join(os.path.dirname(owner.location), written))
    if is_http(owner.location):
        return locate(posixpath.join(posixpath.dirname(owner.location.partition("?")[0]), written))
    folder = posixpath.dirname(owner.location)
    # An object store would take `..` for a part of the key.
    while written.startswith("../") and "/" in folder.partition("://")[2]:
        folder = posixpath.dirname(folder)
        written = written.removeprefix("../")
    return locate(posixpath.join(folder, written))


def content_of(image: bytes | str | os.PathLike[str] | Blob) -> bytes | Blob:
    """A sample's image as bytes, or as a blob that can read them."""
    if isinstance(image, str) and has_unknown_scheme(image):
        raise BadImageError(f"unreadable: {image.partition('://')[0]}:// is no known scheme. Check the URL's spelling")
    return image if isinstance(image, bytes | Blob) else locate(image)
