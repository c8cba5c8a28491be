"""One exchange with a web server, over a connection that its thread keeps for the next."""

import contextlib
import functools
import io
import os
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from http import HTTPStatus
from http.client import (
    BadStatusLine,
    HTTPConnection,
    HTTPException,
    HTTPResponse,
    HTTPSConnection,
    IncompleteRead,
    InvalidURL,
)
from typing import Any, NamedTuple

from patchline.errors import first_line
from patchline.io.retries import RefusedError, UnavailableError
from patchline.io.waiting import current_timeout, raise_if_stopped

_MIN_BYTES_PER_SECOND = 1024
_MAX_INTERIM_ANSWERS = 32
_HOSTS_PER_THREAD = 2  # one for a URL and one for where it redirects to. Each holds a file handle.
_this_thread = threading.local()
_tls_lock = threading.Lock()


class Server(NamedTuple):
    """Whom a connection serves. A forked child has another `process`, so it never uses its parent's."""

    is_secure: bool
    host: str
    port: int
    timeout: float
    process: int


class _IdleConnections(dict[Server, HTTPConnection]):
    def __del__(self) -> None:
        for connection in self.values():
            connection.close()


def _idle() -> _IdleConnections:
    return _this_thread.__dict__.setdefault("idle", _IdleConnections())


class _FinalResponse(HTTPResponse):
    """Skips interim answers such as 103 Early Hints. `http.client` would hand the real answer to the next request."""

    def begin(self) -> None:
        for _ in range(_MAX_INTERIM_ANSWERS):
            super().begin()
            if self.status >= HTTPStatus.OK:
                return
            self.headers = None  # type: ignore[assignment]  # `begin` does nothing while there are headers.
        raise HTTPException("the server sends only interim answers")


class Response(io.RawIOBase):
    """A status, headers, and the body as the server sends it. Reading the body to its end keeps the connection."""

    def __init__(self, received: HTTPResponse, server: Server, connection: HTTPConnection) -> None:
        self._received = received
        self._server = server
        self._connection = connection
        self._credit = server.timeout  # in seconds. The timeout is for silence, so a least speed cuts off a trickle.
        self._has_ended = False
        self.status = received.status
        self.headers = received.headers
        self.stated_length = received.length

    def read1(self, limit: int) -> bytes:
        """Return up to `limit` bytes as soon as any arrive, and none at the end of the body."""
        raise_if_stopped()
        if self._credit <= 0:
            raise UnavailableError(f"the server sends less than {_MIN_BYTES_PER_SECOND:,} bytes a second", tries=1)
        started = time.monotonic()
        with TranslatedErrors():
            piece = self._received.read1(limit)
            if not piece and self._received.length:
                raise IncompleteRead(b"", self._received.length)
        self._credit += len(piece) / _MIN_BYTES_PER_SECOND - (time.monotonic() - started)
        self._has_ended = not piece
        return piece

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self.read1(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self._received.close()
        idle = _idle()
        if not self._has_ended or self._received.will_close or self._server in idle:
            self._connection.close()
            return
        idle[self._server] = self._connection
        if len(idle) > _HOSTS_PER_THREAD:
            idle.pop(next(iter(idle))).close()


def exchange(is_secure: bool, host: str, port: int, method: str, target: str, headers: Mapping[str, str]) -> Response:
    """Send one request, and wait for the headers of its answer."""
    server = Server(is_secure, host, port, current_timeout(), os.getpid())

    def over(connection: HTTPConnection) -> Response:
        try:
            connection.request(method, target, headers=headers)
            return Response(connection.getresponse(), server, connection)
        except BaseException:
            connection.close()
            raise

    if (kept := _idle().pop(server, None)) is not None:
        # A server closes an idle connection whenever it likes, so that failure is not counted as a try.
        with TranslatedErrors(), contextlib.suppress(ConnectionError, ssl.SSLError):
            return over(kept)
    with TranslatedErrors("no connection"):
        connection = _connect(server)
    with TranslatedErrors():
        return over(connection)


def _connect(server: Server) -> HTTPConnection:
    connection = HTTPConnection(server.host, server.port, server.timeout)
    if server.is_secure:
        with _tls_lock:
            connection = HTTPSConnection(server.host, server.port, timeout=server.timeout, context=_tls_context())
    connection.response_class = _FinalResponse
    connection.connect()
    return connection


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """All connections share this, because loading the system's certificates takes longer than a request."""
    return ssl.create_default_context()


class TranslatedErrors:
    """Turns the errors of sockets and `http.client` into ours. The cause is kept: it may be a lack of file handles.

    As a generator it would form a cycle with the error in Python 3.12, and keep all its callers' data alive.
    """

    def __init__(self, failure: str = "the connection failed") -> None:
        self._failure = failure

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TimeoutError):
            silence = f"the server was silent for {current_timeout():g} s (loader.url_timeout)"
            raise UnavailableError(silence, tries=1) from error
        if isinstance(error, OSError | HTTPException) and not isinstance(error, InvalidURL):
            is_unknown_host = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
            is_hopeless = is_unknown_host or isinstance(error, ssl.SSLCertVerificationError)
            raise UnavailableError(f"{self._failure} ({_in_words(error)})", 1 if is_hopeless else None) from error
        if isinstance(error, InvalidURL | ValueError):
            raise RefusedError(f"the URL or a header is malformed ({type(error).__name__})") from None


def _in_words(error: Exception) -> str:
    if isinstance(error, IncompleteRead):
        return "the answer is cut off"
    return "the answer is not HTTP" if type(error) is BadStatusLine else first_line(error)
