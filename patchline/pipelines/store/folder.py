"""The output's files, on the local disk or behind a URL. A file appears whole or not at all."""

import os

from patchline.errors import JobError, PatchlineError, first_line
from patchline.io.atomic import TEMPORARY, remove_stale_temporaries, write_atomically
from patchline.io.files import File, LocalFile
from patchline.io.locations import locate_in_store
from patchline.io.remote_files import RemoteFile
from patchline.io.retries import retrying
from patchline.text import without_secrets


class Folder:
    """The folder that holds a job's output."""

    def __init__(self, location: str) -> None:
        if not location:
            raise PatchlineError("the output is an empty path: name a folder")
        self.name = without_secrets(location)
        self._root = locate_in_store(os.path.expanduser(location))
        if isinstance(self._root, LocalFile):  # A worker has another working directory.
            self._root = LocalFile(os.path.abspath(self._root.location))

    def file(self, name: str) -> File:
        root = self._root
        if isinstance(root, RemoteFile):
            return RemoteFile(f"{self.name.rstrip('/')}/{name}", root.filesystem, f"{root.path.rstrip('/')}/{name}")
        return LocalFile(os.path.join(root.location, name))

    def files(self, subfolder: str = "") -> dict[str, File]:
        """List a subfolder's current files by name, leaving out temporary ones."""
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
        """Write a file whole. Without `replace`, only the first of several writers succeeds: the others get False."""
        file = self.file(name)
        try:
            write_atomically(file, data, replace=replace)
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
            remove_stale_temporaries(self._root.location)
