"""One HTTP request: its URL is sent as it was written, and its failure says whether it may pass."""

import base64
import contextlib
import functools
import math
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.client import responses
from typing import Any
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection

from patchline.errors import first_line
from patchline.io.retries import UNTIL_SERVED, RefusedError, UnavailableError
from patchline.io.waiting import current_timeout, raise_if_stopped
from patchline.text import is_http

_HEADERS = {"User-Agent": "patchline", "Accept": "*/*", "Accept-Encoding": "identity"}
_NO_RETRIES = urllib3.Retry(False)  # `retrying` also covers the body, and stops when its reader has gone.
_MAX_REDIRECTS = 10
_MAX_RETRY_AFTER_SECONDS = 60
_SERVING_SECONDS = 5.0  # A host that has answered another request this recently is working through a queue.
_MIN_BYTES_PER_SECOND = 1024
_PIECE_BYTES = 2**18
_DRAINED_BYTES = 2**14  # An unwanted body up to this size is read, which keeps its connection.
_HOSTS_PER_THREAD = 2  # one for a URL and one for where it redirects to. Each holds a file handle.
_NOT_ALLOWED_IN_URL = re.compile(r"[^!-~]+")
_LONE_PERCENT_SIGN = re.compile("%(?![0-9A-Fa-f]{2})")
_PASSING_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)

_this_thread = threading.local()
_last_served: dict[str, float] = {}  # by `time.monotonic`, for each host that has answered 429


class _Verbatim(HTTPConnection):
    """urllib3 respells escapes, which breaks signatures. So it gets the target escaped once more, which this undoes."""

    def putrequest(self, method: str, url: str, skip_host: bool = False, skip_accept_encoding: bool = False) -> None:
        super().putrequest(method, unquote(url), skip_host, skip_accept_encoding)


class _SecureVerbatim(HTTPSConnection, _Verbatim):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Verbatim


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureVerbatim


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """All connections share this, because loading the system's certificates takes longer than a request."""
    return ssl.create_default_context()


_tls_lock = threading.Lock()


def _pool(scheme: str, host: str) -> urllib3.HTTPConnectionPool:
    """This thread's connection to a host. Each thread keeps only its latest, and a forked child makes its own."""
    if getattr(_this_thread, "process", None) != os.getpid():
        _this_thread.process = os.getpid()
        _this_thread.pool = functools.lru_cache(_HOSTS_PER_THREAD)(_new_pool)
    return _this_thread.pool(scheme, host)


def _new_pool(scheme: str, host: str) -> urllib3.HTTPConnectionPool:
    address = urllib3.util.parse_url(f"{scheme}://{host if host.isascii() else host.encode('idna').decode()}")
    if scheme == "http":
        return _Pool(address.host or "", address.port)
    with _tls_lock:
        return _SecurePool(address.host or "", address.port, ssl_context=_tls_context())


def send(method: str, url: str, headers: Mapping[str, str], accepted: tuple[int, ...] = ()) -> BaseHTTPResponse:
    """Make a request and follow its redirects. The body is left for `body` or `discard`.

    Raises:
        FileNotFoundError, RefusedError, UnavailableError: There was no answer, or its status is neither a success nor
            one of those `accepted`.
    """
    headers = _HEADERS | dict(headers)
    for _ in range(_MAX_REDIRECTS + 1):
        with _translated_errors():
            parts = urlsplit(url)
            credentials, _, host = parts.netloc.rpartition("@")
            if credentials:
                headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(credentials)).decode()}"
            response = _pool(parts.scheme, host).urlopen(
                method,
                quote(_target(parts), "/?"),  # `_Verbatim` undoes this.
                headers=headers,
                retries=_NO_RETRIES,
                redirect=False,
                assert_same_host=False,
                timeout=current_timeout(),
                preload_content=False,
            )
            if response.status < HTTPStatus.MULTIPLE_CHOICES or response.status in accepted:
                if host in _last_served:
                    _last_served[host] = time.monotonic()
                return response
            discard(response)
            location = response.get_redirect_location()
            if not location:
                raise _status_error(response, host)
            # Headers are decoded as Latin-1, and a server that puts other letters into a URL means UTF-8.
            url = urljoin(url, location.encode("latin-1").decode(errors="surrogateescape"))
            if not is_http(url):
                raise RefusedError("it redirects to a URL that is not HTTP")
            if urlsplit(url)[:2] != parts[:2]:  # Credentials stay with the host that they were given for.
                headers = {name: text for name, text in headers.items() if name in _HEADERS or name == "Range"}
    raise RefusedError(f"it redirects more than {_MAX_REDIRECTS} times")


def _target(url: SplitResult) -> str:
    """The path and the query as they were written, with only that escaped which no request may hold."""
    target = _LONE_PERCENT_SIGN.sub("%25", url.path or "/") + (f"?{url.query}" if url.query else "")
    return _NOT_ALLOWED_IN_URL.sub(lambda found: quote(found[0], errors="surrogateescape"), target)


def body(response: BaseHTTPResponse) -> Iterator[bytes]:
    """Yield a body as it arrives. The timeout is for silence, so a trickle is cut off by a least speed."""
    credit = current_timeout()
    try:
        while credit > 0:
            raise_if_stopped()
            started = time.monotonic()
            with _translated_errors():
                piece = response.read1(_PIECE_BYTES, decode_content=True)
            if not piece:
                return
            credit += len(piece) / _MIN_BYTES_PER_SECOND - (time.monotonic() - started)
            yield piece
        raise UnavailableError(f"the server sends less than {_MIN_BYTES_PER_SECOND:,} bytes a second", tries=1)
    finally:
        response.close()  # A body that was read to its end has already given its connection back.


def discard(response: Any) -> None:
    """Finish with a response whose body is not wanted."""
    if response.length_remaining is not None and response.length_remaining <= _DRAINED_BYTES:
        response.drain_conn()
    response.close()


def _status_error(response: BaseHTTPResponse, host: str) -> OSError:
    status = response.status
    answer = f"the server answered {status} {responses.get(status, '')}".strip()
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return MissingError(answer)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # Signatures expire, and some hosts throttle so.
        return UnavailableError(answer, tries=2)
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_CLIENT_ERRORS:
        return RefusedError(answer)
    seconds = 0.0
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError):
        seconds = _NO_RETRIES.get_retry_after(response) or 0.0
    if seconds > _MAX_RETRY_AFTER_SECONDS:
        return UnavailableError(f"{answer}, and asks for a pause of {seconds:,.0f} s", tries=1)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        is_serving = time.monotonic() - _last_served.setdefault(host, -math.inf) < seconds + _SERVING_SECONDS
        return UnavailableError(answer, UNTIL_SERVED if is_serving else None, seconds)
    return UnavailableError(answer, retry_after=seconds)


class MissingError(FileNotFoundError):
    """The server has said that there is no such file."""


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """Turn urllib3's errors into ours. The cause is kept, since it shows a lack of file handles."""
    try:
        yield
    except ValueError as error:
        raise RefusedError(f"the URL or a header is malformed ({type(error).__name__})") from None
    except urllib3.exceptions.DecodeError as error:
        raise RefusedError("the server's compression is damaged") from error
    except urllib3.exceptions.NewConnectionError as error:
        cause = error.__cause__ or error
        is_unknown_host = isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN
        raise UnavailableError(f"no connection ({first_line(cause)})", 1 if is_unknown_host else None) from error
    except urllib3.exceptions.TimeoutError as error:
        silence = f"the server was silent for {current_timeout():g} s (loader.url_timeout)"
        raise UnavailableError(silence, tries=1) from error
    except urllib3.exceptions.HTTPError as error:
        cause = next((x for x in error.args if isinstance(x, Exception)), error)
        is_untrusted = isinstance(cause, ssl.SSLCertVerificationError)
        raise UnavailableError(f"the connection failed ({first_line(cause)})", 1 if is_untrusted else None) from error
