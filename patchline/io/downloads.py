"""What is asked of a web server: a file's details, all of it, a range of it, or a download that outlasts failures."""

import contextlib
import functools
import io
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import IO, Any, NamedTuple

import fsspec

from patchline.errors import JobError, first_line
from patchline.io.connections import Response
from patchline.io.http import GZIP_ENCODINGS, body, discard, send
from patchline.io.retries import RefusedError, UnavailableError, retrying

_CONTENT_RANGE = re.compile(r"bytes (?:([0-9]+)-[0-9]+|\*)/([0-9]+|\*)")
_ASKS_FOR_PATIENCE = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
# After these answers to a HEAD, a GET may still succeed.
_NO_HEAD = tuple(status for status in range(400, 600) if status not in _ASKS_FOR_PATIENCE)
_PAST_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
_BLOCK_BYTES = 2**20
_KEPT_COPIES = 4


class Details(NamedTuple):
    """What the headers of a response say about the whole file."""

    size: int | None
    etag: str
    modified: str
    media_type: str
    is_compressed: bool  # The server's sizes and ranges then count the compressed bytes.

    @classmethod
    def of(cls, response: Response) -> "Details":
        headers = response.headers
        stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        length = stated[2] if stated else headers.get("Content-Length", "")
        encoding = headers.get("Content-Encoding", "")
        is_compressed = encoding.lower() in GZIP_ENCODINGS
        size = int(length) if encoding in ("", "identity") and re.fullmatch("[0-9]{1,19}", length) else None
        media_type = headers.get("Content-Type", "").partition(";")[0]
        return cls(size, headers.get("ETag", ""), headers.get("Last-Modified", ""), media_type, is_compressed)


def is_left_to_fsspec() -> bool:
    """Whether the user has given fsspec settings for HTTP that only its own client understands."""
    return bool(_settings().keys() - {"headers"})


def _settings() -> dict[str, Any]:
    return fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})


def _get(url: str, start: int = 0, end: int | None = None) -> Response:
    headers = _settings().get("headers", {})
    if not start and end is None:
        return send("GET", url, headers)
    return send("GET", url, headers | {"Range": f"bytes={start}-{'' if end is None else end - 1}"}, (_PAST_THE_END,))


def _body_from(response: Response, start: int) -> Iterator[bytes]:
    """Yield a file from byte `start` on, whether or not the server has heeded the range that was asked for."""
    if response.status == _PAST_THE_END:
        discard(response)
        return
    at = 0
    if response.status == HTTPStatus.PARTIAL_CONTENT:
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        at = int(stated[1]) if stated and stated[1] else start
    if at > start:
        response.close()
        raise RefusedError(f"the server sent the file from byte {at}, where {start} was asked for")
    for piece in body(response):
        if at + len(piece) > start:
            yield piece[max(start - at, 0) :]
        at += len(piece)


def _first_bytes(pieces: Iterable[bytes], count: int) -> bytes:
    kept = []
    for piece in pieces:
        kept.append(piece[:count])
        count -= len(piece)
        if count < 0:  # At exactly 0, one more turn finds the body's end, which keeps the connection for reuse.
            break
    return b"".join(kept)


def details(url: str) -> Details:
    """Ask for a file's details. A signed URL is often good only for GET, which then asks for one byte."""

    def ask() -> Details:
        response = send("HEAD", url, _settings().get("headers", {}), _NO_HEAD)
        discard(response)
        if response.status in _NO_HEAD or Details.of(response).size is None:
            response = _get(url, 0, 1)
            discard(response)
        found = Details.of(response)
        return found._replace(size=0) if response.status == _PAST_THE_END else found

    return retrying(ask)


def whole(url: str, limit: int) -> tuple[int, bytes]:
    """Fetch a file in one request. Returns its length and its bytes, or a length over `limit` and some of them."""

    def fetch() -> tuple[int, bytes]:
        response = _get(url)
        size = response.stated_length or 0
        if size > limit:
            response.close()
            return size, b""
        data = _first_bytes(body(response), limit + 1)
        return len(data), data

    return retrying(fetch)


def head(url: str, count: int) -> bytes:
    """Fetch a file's first `count` bytes."""

    def fetch() -> bytes:
        response = _get(url, 0, count)
        if response.status == HTTPStatus.PARTIAL_CONTENT and Details.of(response).is_compressed:
            discard(response)
            response = _get(url)
        return _first_bytes(_body_from(response, 0), count)

    return retrying(fetch)


class Download(io.RawIOBase):
    """A file from start to end in one request. After a failure, another goes on from the byte that was reached."""

    def __init__(self, url: str, response: Response | None = None) -> None:
        self._url = url
        self._at = 0
        self._version = None if response is None else Details.of(response)
        self._pieces = None if response is None else body(response)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(self.next_block())
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    def next_block(self) -> bytes:
        """The next bytes, which are none only at the end of the file."""
        return retrying(self._receive)

    def _receive(self) -> bytes:
        block = bytearray()
        try:
            self._pieces = self._pieces or self._request()
            for piece in self._pieces:
                block += piece
                if len(block) >= _BLOCK_BYTES:
                    break
            else:  # A server may send less than the range that was asked for.
                if self._version is not None and self._at + len(block) < (self._version.size or 0):
                    raise UnavailableError("the server's answer ends before the file does")
        except BaseException as error:
            self._pieces = None
            if not (block and isinstance(error, UnavailableError)):  # Any progress earns new tries.
                raise
        self._at += len(block)
        return bytes(block)

    def _request(self) -> Iterator[bytes]:
        is_compressed = self._version is not None and self._version.is_compressed
        response = _get(self._url, 0 if is_compressed else self._at)
        version = Details.of(response)
        if self._at and self._version is not None and not _is_same_file(self._version, version):
            response.close()
            raise UnavailableError("the file changed on the server during its download", tries=1)
        self._version = version
        return _body_from(response, self._at)


def _is_same_file(first: Details, later: Details) -> bool:
    pairs = ((first.size, later.size), (first.etag, later.etag), (first.modified, later.modified))
    return all(one == other for one, other in pairs if one and other)


class Ranges:
    """Ranges of one file. If its server ignores them, the first answer is kept as a temporary file for the others.

    A file that `is_compressed` for the transfer is always read from such a copy.
    """

    def __init__(self, url: str, is_compressed: bool) -> None:
        self._url = url
        self._is_compressed = is_compressed
        self._lock = threading.Lock()
        self._copy: Callable[[], _Copy | None] = lambda: None  # a weak reference, once there is a copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranges, (self._url, self._is_compressed)

    def read(self, start: int, end: int) -> bytes:
        pieces = []
        # A server may send less than was asked for.
        while start < end and (piece := retrying(functools.partial(self._read, start, end))):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def size(self) -> int:
        """Measure a file whose server states no size, by downloading it."""
        return retrying(lambda: self._copied(None).size)

    def _read(self, start: int, end: int) -> bytes:
        copy = self._copied(None) if self._is_compressed else self._copy()
        if copy is None:
            response = _get(self._url, start, end)
            if response.status != HTTPStatus.OK:
                return _first_bytes(_body_from(response, start), end - start)
            copy = self._copied(response)
        return copy.read(start, end)

    def _copied(self, response: Response | None) -> "_Copy":
        with self._lock:
            copy = self._copy()
            if copy is None:
                copy = _Copy(Download(self._url, response))
                self._copy = weakref.ref(copy)
                _latest_copies.append(copy)
                del _latest_copies[:-_KEPT_COPIES]
            elif response is not None:  # Another thread has made the copy meanwhile.
                response.close()
            return copy


class _Copy:
    """A download in a temporary file, which any thread may read."""

    def __init__(self, download: Download) -> None:
        self._lock = threading.Lock()
        with _own_fault():
            self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        while block := download.next_block():
            with _own_fault():
                while block:
                    block = block[self._file.write(block) :]
        self.size = self._file.tell()

    def read(self, start: int, end: int) -> bytes:
        with self._lock, _own_fault():
            self._file.seek(start)
            return self._file.read(end - start)


_latest_copies: list[_Copy] = []  # Only these are kept, which bounds the disk space however many shards there are.


@contextlib.contextmanager
def _own_fault() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"a download cannot be kept in a temporary file ({first_line(error)}): "
            "set TMPDIR to a writable folder with room for a few shards, and run again"
        ) from error
