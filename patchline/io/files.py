"""Files on the local disk or behind a URL, read with a size limit and, when remote, with retries."""

import errno
import io
import os
import posixpath
import stat
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile

from patchline.errors import BadImageError, JobError, PatchlineError, first_line, scrubbed
from patchline.io import downloads, web_folders
from patchline.io.http import MissingError
from patchline.io.retries import FINAL_ERRORS, UnavailableError, retrying
from patchline.text import is_http, is_url, split_query

T = TypeVar("T")

MISSING = "missing"
UNAVAILABLE = "unavailable: "  # This starts the reason of a reject that a plain rerun tries again.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")
_READ_AHEAD_BYTES = 2**16
# Without O_NONBLOCK, opening a named pipe would wait for ever.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_SHORTAGES = {
    errno.EMFILE: "raise the limit with `ulimit -n`",
    errno.ENFILE: "close other programs",
    errno.ENOSPC: "free some disk space",
    errno.EDQUOT: "free some disk space",
    errno.ENOMEM: "free some memory",
}


class Blob:
    """Bytes that have not been read yet. `read` may be called from any thread."""

    __slots__ = ()
    remote = False

    def read(self, limit: int) -> bytes:
        """Return the bytes, or raise BadImageError if they are missing, unreadable or more than `limit`."""
        raise NotImplementedError


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise BadImageError(f"too large: {length:,} bytes is over the limit of {limit:,} (loader.max_file_bytes)")


def is_remote(image: object) -> bool:
    return image.remote if isinstance(image, Blob) else isinstance(image, str) and is_url(image)


def local_path(image: object) -> str | None:
    """The path at which an image can be read directly, or None if it is not a plain local file."""
    if type(image) is LocalFile:  # A subclass may read in its own way.
        return image.location
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    return path if isinstance(path, str) and not is_url(path) else None


def raise_if_machine_fault(error: BaseException) -> None:
    """Raise if a read failed for lack of file handles, disk space or memory, which says nothing about the input."""
    if isinstance(error, JobError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        subject = error.filename or "an input"
        raise JobError(
            f"{subject} cannot be read ({os.strerror(error.errno)}): {_SHORTAGES[error.errno]}, and run again"
        ) from error
    if error.__cause__ is not None:  # The clients of remote stores wrap the system's errors in their own.
        raise_if_machine_fault(error.__cause__)


def unreadable(error: Exception) -> str:
    """Word a failure to read as a reject's reason. A fault of the machine is raised instead."""
    raise_if_machine_fault(error)
    if isinstance(error, UnavailableError):
        return UNAVAILABLE + scrubbed(first_line(error))
    if isinstance(error, MissingError):
        return f"not found: {error}"
    if isinstance(error, FileNotFoundError):
        return "not found: the file is missing, or is a link to nothing"
    return f"unreadable: {scrubbed(first_line(error))}"


class File(Blob):
    """A file or folder, local or remote, which need not exist."""

    __slots__ = ()
    location: str

    def open(self) -> IO[bytes]:
        """Open the file for reading and seeking."""
        raise NotImplementedError

    def stream(self) -> io.BufferedReader:
        """Open the file to read it once, from its start to its end."""
        opened: Any = self.open()
        return opened if isinstance(opened, io.BufferedReader) else io.BufferedReader(opened)

    def head(self, count: int) -> bytes:
        raise NotImplementedError

    def size(self) -> int | None:
        raise NotImplementedError

    def stamp(self) -> str:
        """Text that changes when the file does, as far as that can be told without reading it."""
        raise NotImplementedError

    def anew(self) -> "File":
        """The same file, with nothing remembered about it."""
        return self

    def exists(self) -> bool:
        raise NotImplementedError

    def is_folder(self) -> bool:
        raise NotImplementedError

    def sibling(self, written: str) -> "File":
        """The file that a list stored in this one means by `written`."""
        if is_url(written):
            return locate(written)
        location = self.location.partition("?")[0] if is_http(self.location) else self.location
        return locate(posixpath.join(posixpath.dirname(location), written))


class LocalFile(File):
    """A path in this machine's file system."""

    __slots__ = ("location",)

    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, limit: int) -> bytes:
        try:
            descriptor = os.open(self.location, _OPEN_FLAGS)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise OSError("it is not a regular file")
                check_length(status.st_size, limit)
                data = os.read(descriptor, status.st_size)
                while len(data) < status.st_size and (more := os.read(descriptor, status.st_size - len(data))):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except BadImageError:
            raise
        except (OSError, ValueError) as error:
            raise BadImageError(unreadable(error)) from error

    def open(self) -> IO[bytes]:
        return open(self.location, "rb")

    def head(self, count: int) -> bytes:
        if os.path.exists(self.location) and not os.path.isfile(self.location):
            return b""
        with self.open() as file:
            return file.read(count)

    def size(self) -> int | None:
        return os.path.getsize(self.location)

    def stamp(self) -> str:
        try:
            status = os.stat(self.location)
        except (OSError, ValueError):
            return MISSING
        return f"{status.st_size}:{status.st_mtime_ns}"

    def exists(self) -> bool:
        return os.path.exists(self.location)

    def is_folder(self) -> bool:
        return os.path.isdir(self.location)

    def sibling(self, written: str) -> File:
        if is_url(written):
            return locate(written)
        return LocalFile(os.path.join(os.path.dirname(self.location), written))


class RemoteFile(File):
    """A path in an fsspec file system. `details` from a listing save the request for its size and stamp."""

    remote = True

    def __init__(self, location: str, filesystem: Any, path: str, details: Mapping[str, Any] | None = None) -> None:
        self.location = location
        self.filesystem = filesystem
        self.path = path
        self._size: int | None = None
        self._stamp: str | None = None
        if details is not None:
            self._remember(details)

    def _remember(self, details: Mapping[str, Any]) -> None:
        self._size = details.get("size")
        self._stamp = f"{self._size}:{next((details[key] for key in _VERSION_KEYS if key in details), '')}"

    @property
    def is_listed(self) -> bool:
        """Whether `size` and `stamp` cost no request."""
        return self._stamp is not None

    def size(self) -> int | None:
        if not self.is_listed:
            self._remember(self._look_up())
        return self._size

    def _look_up(self) -> Mapping[str, Any]:
        return self._request(lambda: self.filesystem.info(self.path))

    def _request(self, action: Callable[[], T]) -> T:
        """Retry a request. fsspec's stores on a network are asynchronous, and what else fails there may pass."""
        try:
            return retrying(action)
        except FINAL_ERRORS:
            raise
        except Exception as error:
            if self.filesystem.async_impl:
                raise UnavailableError(first_line(error)) from error
            raise

    def stamp(self) -> str:
        try:
            self.size()
        except Exception as error:
            raise PatchlineError(f"{self.location}: {unreadable(error)}. Check the URL and your access") from error
        return self._stamp or MISSING

    def anew(self) -> File:
        self.filesystem.invalidate_cache()
        return RemoteFile(self.location, self.filesystem, self.path)

    def range(self, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        return self._request(lambda: self.filesystem.cat_file(self.path, start=start, end=end))

    def read(self, limit: int) -> bytes:
        try:
            length, data = self._fetch(limit)
        except Exception as error:
            raise BadImageError(unreadable(error)) from error
        check_length(length, limit)
        return data

    def _fetch(self, limit: int) -> tuple[int, bytes]:
        """The file's length and its bytes. If the length is over `limit`, neither need be complete."""
        size = self.size()
        if size is not None and size > limit:
            return size, b""
        data = self.head(limit + 1) if size is None else self._request(lambda: self.filesystem.cat_file(self.path))
        return len(data), data

    def open(self) -> IO[bytes]:
        size = self.size()
        return self.filesystem.open(self.path) if size is None else _RetriedFile(self, size)

    def head(self, count: int) -> bytes:
        size = self.size()
        if size is not None:
            return self.range(0, min(count, size))
        with self.open() as file:  # A stream of unknown length gives only what has arrived.
            data = bytearray()
            while len(data) < count and (more := file.read(count - len(data))):
                data += more
            return bytes(data)

    def exists(self) -> bool:
        return self._ask(self.filesystem.exists)

    def is_folder(self) -> bool:
        return self._ask(self.filesystem.isdir)

    def _ask(self, question: Callable[[str], bool]) -> bool:
        self.filesystem.invalidate_cache()
        try:
            return retrying(lambda: question(self.path))
        except Exception as error:
            raise PatchlineError(
                f"{self.location} cannot be reached ({first_line(error)}): check the URL and your credentials"
            ) from error


class HttpFile(RemoteFile):
    """A file or an index page on a web server. Making one is cheap, since a list can have millions."""

    def __init__(self, location: str, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(location, None, location, details)
        self._details: downloads.Details | MissingError | None = None
        self._entries: set[str] | None = None
        self._ranges: downloads.Ranges | None = None

    @property
    def entries(self) -> set[str]:
        """The links of an index page."""
        if self._entries is None:
            self._entries = web_folders.entries(self.location)
        return self._entries

    def _found(self) -> downloads.Details:
        """The answer to one request, which serves all questions about the file."""
        if self._details is None:
            try:
                self._details = downloads.details(self.location)
            except MissingError as error:
                self._details = error
        if isinstance(self._details, MissingError):
            raise self._details
        return self._details

    def _in_ranges(self) -> downloads.Ranges:
        self._ranges = self._ranges or downloads.Ranges(self.location)
        return self._ranges

    def _look_up(self) -> Mapping[str, Any]:
        return {"size": self._found().size, "ETag": self._found().etag}

    def _fetch(self, limit: int) -> tuple[int, bytes]:
        return downloads.whole(self.location, limit)

    def anew(self) -> File:
        return HttpFile(self.location)

    def range(self, start: int, end: int) -> bytes:
        return self._in_ranges().read(start, end)

    def open(self) -> IO[bytes]:
        size = self._found().size
        return _RetriedFile(self, self._in_ranges().size() if size is None else size)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(downloads.Download(self.location))

    def head(self, count: int) -> bytes:
        return downloads.head(self.location, count)

    def exists(self) -> bool:
        def is_there(path: str) -> bool:
            media_type = self._found().media_type
            # A server takes the wildcard in `photos/?.jpg` for a query, and answers with the folder's page.
            return media_type != "text/html" or "?" not in split_query(path)[0]

        return self._ask(is_there)

    def is_folder(self) -> bool:
        def is_page(path: str) -> bool:
            media_type = self._found().media_type
            has_extension = "." in split_query(path)[0].split("/", 3)[-1].rpartition("/")[2]
            return media_type == "text/html" or not (media_type or has_extension)

        return self.exists() and self._ask(lambda path: is_page(path) and bool(self.entries))

    def _ask(self, question: Callable[[str], bool]) -> bool:
        try:
            return question(self.path)
        except MissingError:
            return False
        except OSError as error:
            raise_if_machine_fault(error)
            raise UnreachableError(
                f"{self.location} cannot be read ({error}): check the URL and your access"
            ) from error


class UnreachableError(PatchlineError):
    """A server has neither given a file nor said that there is none."""


class _RetriedFile(AbstractBufferedFile):
    """An open remote file whose every request is retried."""

    def __init__(self, file: RemoteFile, size: int) -> None:
        super().__init__(file.filesystem, file.path, block_size=_READ_AHEAD_BYTES, size=size)
        self._file = file

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.range(start, min(end, self.size))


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
    try:
        filesystem, path = fsspec.core.url_to_fs(text)
    except (OSError, zipfile.BadZipFile) as error:  # A chained URL opens its archive at once.
        raise_if_machine_fault(error)
        raise PatchlineError(f"{scrubbed(text)} cannot be opened ({first_line(error)}): check its archive") from error
    except (ImportError, ValueError) as error:
        raise PatchlineError(
            f"{text} cannot be opened ({first_line(error)}): check the scheme, and install its fsspec package"
        ) from error
    return LocalFile(path) if "local" in filesystem.protocol else RemoteFile(text, filesystem, path)


def content_of(image: bytes | str | os.PathLike[str] | Blob) -> bytes | Blob:
    """A sample's image as bytes, or as a blob that can read them."""
    if isinstance(image, str) and has_unknown_scheme(image):
        raise BadImageError(f"unreadable: {image.partition('://')[0]}:// is no known scheme. Check the URL's spelling")
    return image if isinstance(image, bytes | Blob) else locate(image)
