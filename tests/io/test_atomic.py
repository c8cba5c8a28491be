"""Creating a file in an S3-compatible store that words its answers in its own way."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

from patchline.io.atomic import write_atomically
from patchline.io.remote_files import RemoteFile


class Store(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.conditions.append(self.headers["If-None-Match"])
        status, body = self.server.answer
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (412, b"", FileExistsError),
        (412, b"<Error><Code>PreconditionFailed</Code></Error>", FileExistsError),
        (412, b"<Error><Code>ConditionNotMet</Code></Error>", FileExistsError),
        (403, b"", PermissionError),
    ],
)
def test_any_412_for_a_create_means_that_the_file_exists(monkeypatch, status, body, error):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.answer = (status, body)
        server.conditions = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        filesystem = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{server.server_port}", key="a", secret="b")
        try:
            with pytest.raises(error):
                write_atomically(RemoteFile("s3://bucket/part", filesystem, "bucket/part"), b"rows", replace=False)
        finally:
            server.shutdown()
    assert server.conditions == ["*"]
