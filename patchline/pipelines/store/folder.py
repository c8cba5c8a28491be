"""The output's files, on the local disk or behind a URL. A file appears whole or not at all."""

import contextlib
import errno
import os
import time
import uuid
from typing import Any

from patchline.errors import JobError, PatchlineError, first_line
from patchline.io.files import File, LocalFile, RemoteFile, locate, retrying
from patchline.text import without_secrets

TEMPORARY = ".patchline-"  # Parquet readers pass over names that start with a dot.
_STALE_SECONDS = 3600
_OBJECT_STORES = {"s3", "gs", "abfs", "memory"}
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class Folder:
    def __init__(self, location: str) -> None:
        if not location:
            raise PatchlineError("the output is an empty path: name a folder")
        self.name = without_secrets(location)
        self._root = locate(os.path.expanduser(location))
        if isinstance(self._root, LocalFile):  # A worker has another working directory.
            self._root = LocalFile(os.path.abspath(self._root.location))

    def file(self, name: str) -> File:
        root = self._root
        if isinstance(root, RemoteFile):
            return RemoteFile(f"{self.name.rstrip('/')}/{name}", root.filesystem, f"{root.path.rstrip('/')}/{name}")
        return LocalFile(os.path.join(root.location, name))

    def files(self, subfolder: str = "") -> dict[str, File]:
        """What is there now, by name, without temporary files."""
        folder = self.file(subfolder)
        found: dict[str, File] = {}
        try:
            if isinstance(folder, RemoteFile):
                folder.filesystem.invalidate_cache()
                for entry in retrying(lambda: folder.filesystem.ls(folder.path, detail=True)):
                    name = entry["name"].removeprefix(folder.path).strip("/")
                    found[name] = RemoteFile(f"{folder.location}/{name}", folder.filesystem, entry["name"], entry)
            else:
                found = {entry.name: LocalFile(entry.path) for entry in os.scandir(folder.location)}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except Exception as error:
            raise PatchlineError(f"{self.name} cannot be listed ({first_line(error)}): check your access") from error
        return {name: file for name, file in sorted(found.items()) if name and not name.startswith(TEMPORARY)}

    def check_writable(self) -> None:
        if isinstance(self._root, LocalFile):
            existing = self._root.location
            while not os.path.lexists(existing):
                existing = os.path.dirname(existing)
            if not os.path.isdir(existing):
                raise PatchlineError(f"output {self.name}: {existing} is not a folder. Choose another path")
            if not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
                raise PatchlineError(f"output {self.name}: {existing} is not writable. Choose another folder")

    def write(self, name: str, data: bytes, *, replace: bool) -> bool:
        """Without `replace`, only the first of several writers succeeds, and the others get False."""
        file = self.file(name)
        try:
            if isinstance(file, RemoteFile):
                _put(file.filesystem, file.path, data, replace)
            else:
                _write_local(file.location, data, replace)
        except FileExistsError:
            return False
        except Exception as error:
            raise JobError(
                f"{file.location} cannot be written ({first_line(error)}): free some space or check your access, "
                "then run the same command again. What is already written is intact"
            ) from error
        return True

    def sweep(self) -> None:
        """Remove the temporary files of writers that were killed."""
        if isinstance(self._root, LocalFile):
            for parent, _, names in os.walk(self._root.location):
                for path in (os.path.join(parent, name) for name in names if name.startswith(TEMPORARY)):
                    with contextlib.suppress(OSError):
                        if time.time() - os.path.getmtime(path) > _STALE_SECONDS:
                            os.unlink(path)


def _write_local(path: str, data: bytes, replace: bool) -> None:
    parent = os.path.dirname(path)
    if os.path.lexists(parent) and not os.path.isdir(parent):
        raise NotADirectoryError(f"{parent} is not a folder")
    os.makedirs(parent, exist_ok=True)
    temporary = os.path.join(parent, TEMPORARY + uuid.uuid4().hex)
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else _link)(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    with contextlib.suppress(OSError):  # Where folders can be synced, files then outlast a power cut in their order.
        descriptor = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.rename(temporary, path)


def _put(filesystem: Any, path: str, data: bytes, replace: bool) -> None:
    protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
    if protocols & _OBJECT_STORES:
        retrying(lambda: filesystem.pipe_file(path, data, mode="overwrite" if replace else "create"))
        return
    parent = path.rpartition("/")[0]
    temporary = f"{parent}/{TEMPORARY}{uuid.uuid4().hex}"
    filesystem.makedirs(parent, exist_ok=True)
    retrying(lambda: filesystem.pipe_file(temporary, data))
    filesystem.invalidate_cache()
    if not replace and filesystem.exists(path):
        filesystem.rm_file(temporary)
        raise FileExistsError(path)
    filesystem.mv(temporary, path)
