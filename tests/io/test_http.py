"""Single requests, against a server on the loopback address."""

import datetime
import email.utils
import gzip
import ipaddress
import random
import socket
import ssl
import time

import fsspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from patchline.errors import BadImageError
from patchline.io import connections, downloads, retries
from patchline.io.locations import locate
from patchline.io.waiting import url_timeout
from patchline.loaders.sample import Sample, read_bytes
from tests.web import cut_after, serving

DATA = bytes(range(256)) * 40


def fetch(url, limit=2**20):
    """The file's bytes, or the reason for its reject."""
    try:
        return locate(url).read(limit)
    except BadImageError as error:
        return str(error)


@pytest.fixture(autouse=True)
def _one_file(site):
    site.files = {"a": DATA}


@pytest.fixture
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(retries, "pause", asked.append)
    return asked


@pytest.mark.parametrize(
    "target", ["/a?sig=a%2Fb", "/a?sig=a%2fb%7E+%2B&x=[1]|{2}&y=100%", "/x%2fy/../%41;v=1/./a", "/a//b", "/a??=/"]
)
def test_a_url_is_sent_byte_for_byte_also_after_a_redirect(site, target):
    fetch(site.url + target)
    site.faults["a"] = [(302, {"Location": f"{site.url}/b?to=a%2fb"})]
    fetch(f"{site.url}/a")
    assert site.gets() == [target, "/a", "/b?to=a%2fb"]


def test_only_what_no_request_may_hold_is_escaped(site):
    site.files = {"é 100%.jpg": DATA}
    assert fetch(f"{site.url}/é 100%.jpg#part") == DATA
    assert site.gets() == ["/%C3%A9%20100%25.jpg"]


def test_requests_share_a_connection(site):
    clients = set()
    site.faults["a"] = [lambda handler, data: (clients.add(handler.client_address), handler.serve(data))] * 3
    assert ([fetch(f"{site.url}/a") for _ in range(3)], len(clients)) == ([DATA] * 3, 1)


def test_a_connection_that_the_server_closed_while_idle_costs_no_try(site, pauses):
    site.faults["a"] = [cut_after(len(DATA))]
    assert ([fetch(f"{site.url}/a") for _ in range(2)], pauses) == ([DATA] * 2, [])


def test_an_unfinished_body_never_answers_a_later_request(site):
    site.files = {"a": DATA * 400, "b": DATA[::-1]}
    stream = locate(f"{site.url}/a").stream()
    assert (stream.read(10), fetch(f"{site.url}/b"), stream.read()) == (DATA[:10], DATA[::-1], (DATA * 400)[10:])


@pytest.mark.parametrize("status", [100, 102, 103])
def test_an_interim_answer_is_not_the_file_nor_is_the_file_the_next_answer(site, status):
    def hint_first(handler, data):
        handler.wfile.write(b"HTTP/1.1 %d Wait\r\nLink: </style.css>\r\n\r\n" % status * 2)
        site.ended.wait(0.05)
        handler.serve(data)

    site.files["b"] = b"another file"
    site.faults["a"] = [hint_first]
    first = fetch(f"{site.url}/a")
    assert (fetch(f"{site.url}/b"), first) == (b"another file", DATA)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"HTTP/1.1 103 Wait\r\n\r\n" * 99, "the server sends only interim answers"),
        (b"SSH-2.0\r\n", "the answer is not HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc", "the answer is cut off"),
        (b"", "Remote end closed connection without response"),
    ],
    ids=["hints", "other protocol", "cut", "nothing"],
)
def test_a_broken_answer_is_named_in_words(site, sent, cause):
    def send_and_close(handler, data):
        handler.wfile.write(sent)
        handler.close_connection = True

    site.faults["a"] = [send_and_close] * 5
    assert fetch(f"{site.url}/a") == f"unavailable: the connection failed ({cause})"


def test_pauses_grow_and_heed_retry_after(site, pauses, monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_PAUSES", (1, 2, 4))
    monkeypatch.setattr(retries, "_JITTER", 0)
    date = email.utils.formatdate(time.time() + 50, usegmt=True)
    site.faults["a"] = [500, (503, {"Retry-After": "soon"}), 502]
    assert (fetch(f"{site.url}/a"), pauses) == (DATA, [1, 2, 4])
    site.faults["a"] = [(429, {"Retry-After": "7"}), (503, {"Retry-After": date})]
    assert (fetch(f"{site.url}/a"), pauses[3], 7 < pauses[4] <= 50) == (DATA, 7, True)


def test_a_long_pause_is_left_to_a_later_run(site, pauses):
    site.faults["a"] = [(429, {"Retry-After": "3600"})]
    reason = "unavailable: the server answered 429 Too Many Requests, and asks for a pause of 3,600 s"
    assert (fetch(f"{site.url}/a"), pauses) == (reason, [])


def test_a_throttled_request_keeps_its_turn_while_others_are_served(site, monkeypatch):
    site.files["b"] = DATA
    site.faults["a"] = [429] * 10
    monkeypatch.setattr(retries, "pause", lambda seconds: fetch(f"{site.url}/b"))
    assert fetch(f"{site.url}/a") == DATA


@pytest.mark.parametrize(("status", "cause"), [(404, "not found"), (410, "not found"), (400, "unreadable")])
def test_a_final_answer_is_not_retried(site, status, cause):
    site.faults["a"] = [status]
    assert fetch(f"{site.url}/a").startswith(f"{cause}: the server answered {status} ")


@pytest.mark.parametrize("states_lengths", [True, False])
def test_a_cut_or_an_oversized_body_is_never_taken_for_the_file(site, states_lengths):
    site.states_lengths = states_lengths
    site.faults["a"] = [cut_after(100)] * 5
    assert fetch(f"{site.url}/a").startswith("unavailable: the connection failed")
    assert fetch(f"{site.url}/a", len(DATA)) == DATA
    assert fetch(f"{site.url}/a", len(DATA) - 1).startswith("too large")


def test_a_compressed_body_is_unpacked_within_the_limit(site):
    site.faults["a"] = [(200, {"Content-Encoding": "gzip"}, gzip.compress(DATA))] * 2
    assert fetch(f"{site.url}/a") == DATA
    assert fetch(f"{site.url}/a", 1000).startswith("too large")


@pytest.mark.parametrize(
    ("encoding", "sent", "result"),
    [
        ("gzip", gzip.compress(DATA[:99]) + gzip.compress(DATA[99:]), DATA),
        ("gzip", gzip.compress(DATA)[:-9], "unreadable: the server's compression is damaged"),
        ("br", DATA, "unreadable: the server compresses the file with br, which was not asked for"),
        ("UTF-8", DATA, DATA),
    ],
    ids=["two members", "cut", "brotli", "no compression"],
)
def test_content_encodings(site, encoding, sent, result):
    site.faults["a"] = [(200, {"Content-Encoding": encoding}, sent)]
    assert fetch(f"{site.url}/a") == result


def test_a_trickle_is_given_up(site):
    def trickle(handler, data):
        handler.serve(data, 0)
        while not site.ended.wait(0.01):
            handler.wfile.write(b"x")

    site.faults["a"] = [trickle]
    with url_timeout(0.2):
        assert fetch(f"{site.url}/a").startswith("unavailable: the server")


def test_a_download_never_joins_two_versions_of_a_file(site):
    site.faults["a"] = [cut_after(100), lambda handler, data: handler.serve(data[::-1])]
    with pytest.raises(OSError, match="changed on the server"):
        locate(f"{site.url}/a").stream().read()


def in_small_ranges(handler, data):
    first = int(handler.headers["Range"].removeprefix("bytes=").partition("-")[0])
    handler.headers.replace_header("Range", f"bytes={first}-{first + 7}")
    handler.serve(data)


def test_a_server_may_send_less_than_the_range_that_was_asked_for(site):
    site.files["a"] = DATA[:200]
    site.faults["a"] = [cut_after(100)] + [in_small_ranges] * 13
    assert locate(f"{site.url}/a").stream().read() == DATA[:200]
    site.files["a"] = DATA
    site.faults["a"] = [in_small_ranges] * len(DATA)
    assert locate(f"{site.url}/a").range(1, 9000) == DATA[1:9000]


@pytest.mark.parametrize("values", [2, 256], ids=["packs well", "does not pack"])
def test_a_file_that_is_stored_compressed_is_never_read_by_its_ranges(site, monkeypatch, values):
    data = bytes(random.Random(0).choices(range(values), k=50_000))
    site.files["a"] = packed = gzip.compress(data)
    site.headers = {"Content-Encoding": "gzip"}
    site.faults["a"] = [cut_after(len(packed) // 2)]
    file = locate(f"{site.url}/a")
    assert file.stream().read() == data
    assert file.head(32) == data[:32]
    opened = file.open()
    monkeypatch.setattr(downloads, "_latest_copies", [])  # Later shards have displaced its copy.
    opened.seek(40_000)
    assert opened.read() == data[40_000:]


def test_credentials_follow_a_redirect_that_spells_out_their_host(site):
    site.faults["b"] = [(301, {"Location": f"{site.url}/a"})]
    assert fetch(f"{site.url.replace('://', '://me:p%40ss@')}/b") == DATA
    assert [headers["Authorization"] for _, _, headers in site.requests] == ["Basic bWU6cEBzcw=="] * 2


@pytest.mark.parametrize("settings", [{}, {"client_kwargs": {}}], ids=["own client", "fsspec"])
def test_a_scheme_may_have_capitals(site, monkeypatch, settings):
    monkeypatch.setitem(fsspec.config.conf, "http", settings)
    sample = Sample("id", f"{site.url.replace('http', 'Http')}/a")
    assert read_bytes(sample, len(DATA)) == DATA


def test_credentials_and_headers_stay_with_their_host(site, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Key": "1"}})
    with serving() as other:
        other.files = site.files
        site.faults.update(a=[(301, {"Location": "/b"})], b=[(307, {"Location": f"{other.url}/a"})])
        assert fetch(f"{site.url.replace('://', '://me:p%40ss@')}/a") == DATA
    sent = [(headers["Authorization"], headers["X-Key"]) for _, _, headers in site.requests + other.requests]
    assert sent == [("Basic bWU6cEBzcw==", "1")] * 2 + [(None, None)]


def test_other_fsspec_settings_keep_its_own_client(site, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"X-Key": "1"}}})
    assert (fetch(f"{site.url}/a"), site.requests[-1][2]["X-Key"]) == (DATA, "1")


@pytest.mark.parametrize(("location", "reason"), [("/a", "more than 10 times"), ("file:///a", "is not HTTP")])
def test_a_redirect_that_leads_to_no_file(site, location, reason):
    site.faults["a"] = [(302, {"Location": location})] * 11
    assert fetch(f"{site.url}/a").endswith(reason)


def test_a_closed_port_may_open_and_a_malformed_url_stays_so():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert fetch(f"http://127.0.0.1:{reserved.getsockname()[1]}/a").startswith("unavailable: no connection")
    for url in ("http:///a", "http://127.0.0.1:port/a", "http://[/a"):
        assert fetch(url).startswith("unreadable: the URL or a header is malformed")


def write_certificate(path):
    """A self-signed certificate for the loopback address, with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    years = (datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).add_extension(address, False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return path


@pytest.mark.parametrize("is_trusted", [True, False])
def test_https_checks_the_certificate(tmp_path, monkeypatch, is_trusted):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(write_certificate(tmp_path / "site.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / ("site.pem" if is_trusted else "none.pem")))
    monkeypatch.setattr(connections, "_tls_context", connections._tls_context.__wrapped__)
    with serving(tls) as secure:
        secure.files = {"a": DATA}
        result = fetch(f"{secure.url}/a?sig=a%2fb")
    if is_trusted:
        assert (result, secure.gets()) == (DATA, ["/a?sig=a%2fb"])
    else:
        assert "certificate verify failed" in result
