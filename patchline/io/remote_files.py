"""Files in an fsspec file system or on a web server, read with retries."""

import io
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from patchline.errors import BadImageError, PatchlineError, first_line
from patchline.io import downloads, web_folders
from patchline.io.files import MISSING, File, check_length, raise_if_machine_fault, unreadable
from patchline.io.http import MissingError
from patchline.io.retries import FINAL_ERRORS, UnavailableError, retrying
from patchline.text import split_query

T = TypeVar("T")

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")
_READ_AHEAD_BYTES = 2**16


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
        self._ranges = self._ranges or downloads.Ranges(self.location, self._found().is_compressed)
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
