"""The errors that patchline raises on purpose."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pydantic

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
# A query has a value or is a long token, unlike the wildcard in `shard-?.tar`. The sentence's punctuation is left.
_QUERY = re.compile(r"""\?(?=[^\s'"]{0,200}=|[\w%-]{16})[^\s'"]*[^\s'":,.)]""")


def scrubbed(message: str) -> str:
    """Take the passwords out of a message's URLs, and their queries too, which may be signatures."""
    before, mark, after = _CREDENTIALS.sub("", message).partition("://")
    return before + mark + _QUERY.sub("?...", after)


class PatchlineError(ValueError):
    """An input, setting or environment that patchline cannot work with. The message says what to change.

    It is a `ValueError`. A URL in its message is shown without its password and its query, which may be a signature.

    Example:
        >>> try:
        ...     patchline.embed("no-such-folder/", "features/")
        ... except patchline.PatchlineError as error:
        ...     print(error)
    """

    def __init__(self, *parts: object) -> None:
        super().__init__(*(scrubbed(part) if isinstance(part, str) else part for part in parts))


class BadImageError(PatchlineError):
    """One image cannot be used. The loader turns this into a reject, with the message as its reason."""


class NoNativePlanError(PatchlineError):
    """A processor's class or settings are ones that transformers takes, but that patchline does not implement."""


class JobError(PatchlineError):
    """What stops a whole job, where another error would cost only the unit in hand."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return str(error.strerror)
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def first_problem(error: "pydantic.ValidationError") -> tuple[str, str]:
    """The dotted key of the first value that pydantic has refused, and its reason."""
    problem = error.errors()[0]
    return ".".join(map(str, problem["loc"])), problem["msg"]
