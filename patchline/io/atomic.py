"""Write a file, local or remote, so that it appears whole or not at all."""

import contextlib
import errno
import os
import time
import uuid
from http import HTTPStatus
from typing import Any

from patchline.io.files import File
from patchline.io.remote_files import RemoteFile
from patchline.io.retries import retrying

TEMPORARY = ".patchline-"  # Parquet readers pass over names that start with a dot.
_STALE_SECONDS = 3600
_OBJECT_STORES = {"s3", "gs", "abfs", "memory"}
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


def write_atomically(file: File, data: bytes, *, replace: bool) -> None:
    """Write a file and any missing folders above it. Without `replace`, an existing file raises FileExistsError."""
    if isinstance(file, RemoteFile):
        _write_remote(file.filesystem, file.path, data, replace)
    else:
        _write_local(file.location, data, replace)


def remove_stale_temporaries(folder: str) -> None:
    """Remove the temporary files that killed writers have left under a local folder."""
    for parent, _, names in os.walk(folder):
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
    """Name a file unless the name is taken. That is atomic wherever the file system has hard links."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.rename(temporary, path)


def _write_remote(filesystem: Any, path: str, data: bytes, replace: bool) -> None:
    """An object store writes whole objects itself. Any other file system gets a temporary file and a rename."""
    protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
    if protocols & _OBJECT_STORES:
        retrying(lambda: _put_object(filesystem, path, data, replace))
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


def _put_object(filesystem: Any, path: str, data: bytes, replace: bool) -> None:
    """Write an object. s3fs knows a lost create only by the body of Amazon's answer, so here the status decides."""
    try:
        filesystem.pipe_file(path, data, mode="overwrite" if replace else "create")
    except OSError as error:
        response = getattr(error.__cause__, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        if status == HTTPStatus.PRECONDITION_FAILED and not replace:
            raise FileExistsError(path) from error
        raise
