"""A web server on the loopback address that can misbehave as real ones do."""

import contextlib
import hashlib
import http.server
import threading
from collections import defaultdict
from urllib.parse import quote, unquote


class Site:
    """Serves `files`, with index pages. `faults[name]` lists what the next GETs of a file get in its place.

    A fault is a status, a status with headers, or a function of the request's handler and the file's bytes.
    """

    def __init__(self):
        self.files = {}
        self.faults = defaultdict(list)
        self.requests = []  # each one's method, target and headers
        self.heeds_ranges = self.states_lengths = self.allows_head = True
        self.headers = {}  # sent with every file
        self.sent = 0  # bytes of bodies
        self.ended = threading.Event()
        self.url = ""

    def gets(self):
        return [target for method, target, _ in self.requests if method == "GET"]

    def content(self, name):
        inside = [key.removeprefix(folder) for key in self.files if key.startswith(folder := f"{name}/".lstrip("/"))]
        if name in self.files or not inside:
            return self.files.get(name), "application/octet-stream"
        links = {"".join(key.partition("/")[:2]) for key in inside} | {"../"}
        return "".join(f'<a href="{quote(link)}">x</a>' for link in sorted(links)).encode(), "text/html"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(OSError):  # The client has left.
            super().handle()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        site = self.site = self.server.site
        site.requests.append((self.command, self.path, self.headers))
        name = unquote(self.path.partition("?")[0]).strip("/")
        data, self.media_type = site.content(name)
        if self.command == "HEAD" and not site.allows_head:
            return self.reply(403)
        fault = site.faults[name].pop(0) if site.faults[name] and self.command == "GET" else None
        if callable(fault):
            return fault(self, data)
        if fault or data is None:
            return self.reply(*fault) if isinstance(fault, tuple) else self.reply(fault or 404)
        return self.serve(data)

    def serve(self, data, cut=None):
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "Content-Type": self.media_type}
        headers |= self.site.headers
        if "Range" not in self.headers or not self.site.heeds_ranges:
            return self.reply(200, headers, data, cut)
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        part = data[int(first) : int(last) + 1 if last else None]
        if not part:
            return self.reply(416, {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return self.reply(206, headers, part, cut)

    def reply(self, status, headers=None, data=b"", cut=None):
        """With `cut`, only that many bytes are sent, and the connection then closes."""
        is_chunked = not self.site.states_lengths
        framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(data)}
        self.send_response(status)
        for name, value in (framing | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut is not None
        if self.command == "HEAD":
            return
        data = data[:cut]
        self.site.sent += len(data)
        if not is_chunked:
            self.wfile.write(data)
            return
        size = len(data) // 4 + 1
        for chunk in [data[at : at + size] for at in range(0, len(data), size)] + [b""] * (cut is None):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.site.ended.wait(0.005)


def silence(handler, data):
    handler.site.ended.wait()
    handler.close_connection = True


def cut_after(count):
    return lambda handler, data: handler.serve(data, count)


def stall_after(count):
    return lambda handler, data: (handler.serve(data, count), silence(handler, data))


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def serving(tls=None):
    with Server(("127.0.0.1", 0), Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.site = site = Site()
        site.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield site
        finally:
            site.ended.set()
            server.shutdown()
