"""URLs with queries, dead URLs and mistyped ones, against a server on the loopback address."""

import http.server
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from patchline.io.files import unreadable
from tests.helpers import jpeg, load_all, reasons, tar_of, write_files


@pytest.fixture
def site(tmp_path):
    """The URL at which the test's folder is served, with ranges."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.partition("?")[0].lstrip("/")
            if not path.is_file():
                return self.send_error(404)
            first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
            data = path.read_bytes()[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.command == "GET" and self.wfile.write(data)

        def do_HEAD(self):
            self.do_GET()

    write_files(tmp_path, {"a.jpg": jpeg(), "17": jpeg()})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("kind", ["python", "list.txt", "list.parquet"])
def test_each_dead_or_mistyped_url_is_a_reject(tmp_path, site, vit, kind):
    dead = [f"{site}/gone.jpg?w=200", f"{site}/gone/17", "htps://127.0.0.1/a.jpg", "htps://127.0.0.1/17"]
    urls = [*dead, f"{site}/a.jpg", f"{site}/17"]
    write_files(tmp_path, {"list.txt": "\n".join(urls)})
    pq.write_table(pa.table({"id": urls, "url": urls}), tmp_path / "list.parquet")
    pixels, _, loader = load_all(urls if kind == "python" else tmp_path / kind, vit, backend="pillow")
    assert (list(pixels), list(reasons(loader))) == (urls[4:], dead)
    assert [reason.partition(":")[0] for reason in reasons(loader).values()] == 2 * ["not found"] + 2 * ["unreadable"]


def test_a_query_after_the_extension_stays_out_of_the_ids(tmp_path, site, vit):
    write_files(tmp_path, {"a.tar": tar_of({"x.jpg": jpeg()}), "a.jsonl": '{"path": "a.jpg"}'})
    pq.write_table(pa.table({"image": [jpeg()]}), tmp_path / "a.parquet")
    urls = [f"{site}/a.tar?sig=1", f"{site}/a.parquet?download=true", f"{site}/a.jsonl?sig=a/b"]
    ids = ["a.tar/x.jpg", "a.parquet/0", "a.jpg"]
    assert [list(load_all(url, vit, backend="pillow")[0]) for url in urls] == [[id_] for id_ in ids]
    assert list(load_all(urls, vit, backend="pillow")[0]) == [f"{site}/{id_}" for id_ in ids]


def test_a_reason_has_no_secret():
    assert unreadable(OSError("503, url='http://me:pw@host/a.tar?sig=1'")) == "unreadable: 503, url='http://host/a.tar'"
