"""What every file offers, the local kind, and the reasons that a failed read gives."""

import errno
import io
import os
import stat
from typing import IO, Any

from patchline.errors import BadImageError, JobError, first_line, scrubbed
from patchline.io.http import MissingError
from patchline.io.retries import UnavailableError
from patchline.text import is_url

MISSING = "missing"
UNAVAILABLE = "unavailable: "  # This starts the reason of a reject that a plain rerun tries again.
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

    def place(self) -> tuple[str, int, int] | None:
        """Return a path, an offset and a length, if the bytes lie as they are within a local file.

        A video is decoded from there, without being read whole. The path holds while this object is kept.
        """
        return None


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
