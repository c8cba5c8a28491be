"""One HTTP request: its URL is sent as it was written, and its failure says whether it may pass."""

import base64
import contextlib
import email.utils
import gzip
import io
import math
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.client import HTTP_PORT, HTTPS_PORT, responses
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from patchline.io.connections import Response, TranslatedErrors, exchange
from patchline.io.retries import UNTIL_SERVED, RefusedError, UnavailableError
from patchline.text import is_http

GZIP_ENCODINGS = ("gzip", "x-gzip")
_HEADERS = {"User-Agent": "patchline", "Accept": "*/*", "Accept-Encoding": "identity"}
_MAX_REDIRECTS = 10
_MAX_RETRY_AFTER_SECONDS = 60
_SERVING_SECONDS = 5.0  # A host that has answered another request this recently is working through a queue.
_PIECE_BYTES = 2**18
_DRAINED_BYTES = 2**14  # An unwanted body up to this size is read, which keeps its connection.
_NOT_ALLOWED_IN_URL = re.compile(r"[^!-~]+")
_LONE_PERCENT_SIGN = re.compile("%(?![0-9A-Fa-f]{2})")
_PASSING_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)

# For each host that has ever answered 429, the `time.monotonic` of its latest success.
_last_served: dict[str, float] = {}


class MissingError(FileNotFoundError):
    """The server has said that there is no such file."""


def send(method: str, url: str, headers: Mapping[str, str], accepted: tuple[int, ...] = ()) -> Response:
    """Make a request and follow its redirects. The body is left for `body` or `discard`.

    Raises:
        FileNotFoundError, RefusedError, UnavailableError: There was no answer, or its status is neither a success nor
            one of those `accepted`.
    """
    headers = _HEADERS | dict(headers)
    for _ in range(_MAX_REDIRECTS + 1):
        with TranslatedErrors():
            parts = urlsplit(url)
            address = _address(parts)
            target = _target(parts)
        credentials, _, host = parts.netloc.rpartition("@")
        if credentials:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(credentials)).decode()}"
        response = exchange(*address, method, target, headers)
        if response.status < HTTPStatus.MULTIPLE_CHOICES or response.status in accepted:
            if host in _last_served:
                _last_served[host] = time.monotonic()
            return response
        discard(response)
        location = response.headers.get("Location")
        if not location or response.status >= HTTPStatus.BAD_REQUEST:
            raise _status_error(response, host)
        with TranslatedErrors():
            # Headers are decoded as Latin-1, and a server that puts other letters into a URL means UTF-8.
            url = urljoin(url, location.encode("latin-1").decode(errors="surrogateescape"))
        if not is_http(url):
            raise RefusedError("it redirects to a URL that is not HTTP")
        with TranslatedErrors():
            is_same_server = _address(urlsplit(url)) == address
        if not is_same_server:  # Credentials stay with the server that they were given for.
            headers = {name: text for name, text in headers.items() if name in _HEADERS or name == "Range"}
    raise RefusedError(f"it redirects more than {_MAX_REDIRECTS} times")


def _address(url: SplitResult) -> tuple[bool, str, int]:
    """Whether the connection is secure, and its host and port."""
    if not (host := url.hostname):
        raise ValueError("the URL has no host")
    is_secure = url.scheme == "https"
    return is_secure, host, url.port or (HTTPS_PORT if is_secure else HTTP_PORT)


def _target(url: SplitResult) -> str:
    """The path and the query as they were written, with only that escaped which no request may hold."""
    target = _LONE_PERCENT_SIGN.sub("%25", url.path or "/") + (f"?{url.query}" if url.query else "")
    return _NOT_ALLOWED_IN_URL.sub(lambda found: quote(found[0], errors="surrogateescape"), target)


def body(response: Response) -> Iterator[bytes]:
    """Yield a body as it arrives. gzip is unpacked, since object stores send it unasked for files uploaded so."""
    with response:
        encoding = response.headers.get("Content-Encoding", "").lower()
        if encoding in ("br", "zstd", "deflate"):
            raise RefusedError(f"the server compresses the file with {encoding}, which was not asked for")
        stream = gzip.GzipFile(fileobj=io.BufferedReader(response)) if encoding in GZIP_ENCODINGS else response
        try:
            while piece := stream.read1(_PIECE_BYTES):
                yield piece
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise RefusedError("the server's compression is damaged") from error


def discard(response: Response) -> None:
    """Finish with a response whose body is not wanted."""
    is_short = response.stated_length is not None and response.stated_length <= _DRAINED_BYTES
    with response, contextlib.suppress(UnavailableError):
        while is_short and response.read1(_DRAINED_BYTES):
            pass


def _status_error(response: Response, host: str) -> OSError:
    status = response.status
    answer = f"the server answered {status} {responses.get(status, '')}".strip()
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return MissingError(answer)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # Signatures expire, and some hosts throttle so.
        return UnavailableError(answer, tries=2)
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_CLIENT_ERRORS:
        return RefusedError(answer)
    seconds = _asked_pause(response.headers.get("Retry-After", "").strip())
    if seconds > _MAX_RETRY_AFTER_SECONDS:
        return UnavailableError(f"{answer}, and asks for a pause of {seconds:,.0f} s", tries=1)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        is_serving = time.monotonic() - _last_served.setdefault(host, -math.inf) < seconds + _SERVING_SECONDS
        return UnavailableError(answer, UNTIL_SERVED if is_serving else None, seconds)
    return UnavailableError(answer, retry_after=seconds)


def _asked_pause(retry_after: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date. It is 0 for anything else."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return 0.0
