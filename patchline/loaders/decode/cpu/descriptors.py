"""Letting a worker process write to a file that its parent has open, such as shared memory or a pipe."""

import os
from typing import NamedTuple


class SharedDescriptor(NamedTuple):
    """Names one of this process's open files for another process. It can be pickled."""

    path: str
    identity: tuple[int, int]

    @classmethod
    def of(cls, descriptor: int) -> "SharedDescriptor":
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", _identity(descriptor))

    def open(self, flags: int) -> int:
        """Open the file, and return a descriptor that the caller must close. Raises OSError if its owner has closed it.

        A task can still start after its caller has given up on it. By then the number in `path` may belong to any other
        file of the program, which must not be written to.
        """
        descriptor = os.open(self.path, flags)
        if _identity(descriptor) != self.identity:
            os.close(descriptor)
            raise FileNotFoundError(f"{self.path} has been closed")
        return descriptor


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
