"""Every kind of source over HTTP, against a server on the loopback address."""

import gzip
import pickle
import random
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import PatchlineError, Sample
from tests.helpers import jpeg, load_all, parquet_of, reasons, tar_of, write_files
from tests.web import cut_after, silence, stall_after

IMAGES = {f"{n}.jpg": jpeg(n) for n in range(6)}


SHARDS = {"a.tar": tar_of(IMAGES), "a.tar.gz": gzip.compress(tar_of(IMAGES)), "a.parquet": parquet_of(IMAGES.values())}


@pytest.fixture
def load(vit):
    def pixels_and_reasons(source, **options):
        pixels, _, loader = load_all(source, vit, backend="pillow", threads=1, **options)
        return pixels, reasons(loader)

    return pixels_and_reasons


@pytest.fixture
def gives_the_images(load):
    expected = torch.cat(list(load(list(IMAGES.values()))[0].values()))

    def check(source):
        pixels, rejects = load(source)
        return not rejects and torch.equal(torch.cat(list(pixels.values())), expected)

    return check


def test_a_jpeg_in_chunks_without_a_length_is_the_image(site, gives_the_images):
    site.files, site.states_lengths = IMAGES, False
    assert gives_the_images([f"{site.url}/{name}" for name in IMAGES])


@pytest.mark.parametrize("kind", ["python", "stream", "list"])
@pytest.mark.parametrize("extension", [".jpg", ""])
def test_an_image_takes_one_get(tmp_path, site, load, kind, extension):
    site.files = {f"{n}{extension}": jpeg() for n in range(40)}
    urls = [f"{site.url}/{name}" for name in site.files]
    sources = {
        "python": urls,
        "stream": iter(urls),
        "list": write_files(tmp_path, {"l.txt": "\n".join(urls)}) / "l.txt",
    }
    assert list(load(sources[kind])[0]) == urls
    assert sorted(site.gets()) == sorted(f"/{name}" for name in site.files)
    assert len(site.requests) - len(urls) <= (9 if (kind, extension) == ("python", "") else 0)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("source", ["{}", "", "a.*"])
def test_a_tar_shard_takes_one_download(site, gives_the_images, name, source):
    site.files = {name: SHARDS[name]}
    assert gives_the_images(f"{site.url}/{source.format(name)}")
    assert site.gets().count(f"/{name}") == 1


def test_a_parquet_shard_is_fetched_about_once_and_on_few_connections(site):
    images = [random.Random(n).randbytes(2**19) for n in range(16)]
    site.files = {"a.parquet": parquet_of(images)}
    clients = []
    site.faults["a.parquet"] = [
        lambda handler, data: (clients.append(handler.client_address), handler.serve(data))
    ] * 99
    assert [sample.image for sample in patchline.open_source(f"{site.url}/a.parquet")] == images
    assert site.sent < 1.1 * len(site.files["a.parquet"])
    assert len(set(clients)) <= 3 < len(clients)  # the footer's, and one for each stretch of 4 MiB


def test_a_copy_that_cannot_be_written_is_an_error(tmp_path, site, monkeypatch):
    site.files, site.heeds_ranges = SHARDS, False
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    for name in SHARDS:
        with pytest.raises(PatchlineError, match="TMPDIR"):
            list(patchline.open_source(f"{site.url}/{name}"))


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_that_has_been_read_can_be_sent_to_a_worker(site, name):
    site.files, site.heeds_ranges = SHARDS, False
    (shard,) = patchline.open_source(f"{site.url}/{name}").parts
    ids = [sample.id for sample in shard]
    assert (len(ids), [sample.id for sample in pickle.loads(pickle.dumps(shard))]) == (len(IMAGES), ids)


@pytest.mark.parametrize("name", SHARDS)
@pytest.mark.parametrize("lacks", ["heeds_ranges", "states_lengths", "allows_head"])
def test_shards_are_read_from_a_server_that_lacks_a_feature(site, gives_the_images, name, lacks):
    site.files = SHARDS
    setattr(site, lacks, False)
    assert gives_the_images(f"{site.url}/{name}")
    if lacks == "heeds_ranges":
        assert len(site.gets()) == 1


@pytest.mark.parametrize("name", SHARDS)
@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_a_shard_outlasts_failures(site, gives_the_images, name, heeds_ranges):
    site.files, site.heeds_ranges = SHARDS, heeds_ranges
    site.faults[name] = [503, cut_after(3000), cut_after(5000)]
    assert gives_the_images(f"{site.url}/{name}")
    assert not site.faults[name]


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_status_that_passes_is_retried_and_one_that_stays_is_named(site, load, monkeypatch, status):
    monkeypatch.setattr("patchline.io.http._SERVING_SECONDS", 0)
    site.files = IMAGES
    site.faults.update({"0.jpg": [status], "1.jpg": [status] * 4})
    pixels, rejects = load([f"{site.url}/0.jpg", f"{site.url}/1.jpg"])
    assert list(pixels) == [f"{site.url}/0.jpg"]
    assert rejects[f"{site.url}/1.jpg"].startswith(f"unavailable: the server answered {status} ")


@pytest.mark.parametrize("fault", [silence, stall_after(100)])
@pytest.mark.parametrize("name", ["0.jpg", "a.tar", "a.parquet"])
def test_a_url_that_never_answers_is_a_reject_after_the_timeout(site, load, name, fault):
    site.files = IMAGES | SHARDS
    site.faults[name] = [fault] + [silence] * 9
    pixels, rejects = load([f"{site.url}/{name}", jpeg()], url_timeout=0.2)
    assert list(pixels) == ["1"]
    assert any(x.startswith("unavailable: the server was silent for 0.2 s") for x in rejects.values())


@pytest.mark.parametrize(("setting", "at_once"), [(None, 100), (3, 3)])
def test_the_setting_says_how_many_are_fetched_at_once(site, load, setting, at_once):
    all_here, seats = threading.Barrier(at_once, timeout=20), threading.Semaphore(at_once)

    def meet(handler, data):
        if not seats.acquire(blocking=False):
            return handler.reply(400)
        all_here.wait()
        seats.release()
        return handler.serve(data)

    site.files = {"a.jpg": jpeg(0, (8, 8))}
    site.faults["a.jpg"] = [meet] * 2 * at_once
    pixels, rejects = load(
        [f"{site.url}/a.jpg?n={n}" for n in range(at_once * (2 if setting else 1))], url_concurrency=setting
    )
    assert (len(pixels), rejects) == (len(site.requests), {})


def test_large_downloads_come_as_several_chunks_and_none_is_fetched_twice(site, load, monkeypatch):
    monkeypatch.setattr("patchline.loaders.read._LARGEST_BLOCK", 100)
    site.files = IMAGES
    urls = [f"{site.url}/{name}" for name in IMAGES]
    assert list(load(urls, url_concurrency=2)[0]) == urls
    assert len(site.requests) == len(urls)


LEAVE = """
import os, signal, sys, threading, patchline

def leave():
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGINT)

sys.modules["aiohttp"] = None  # The base install lacks it.
signal.signal(signal.SIGINT, signal.default_int_handler)
model, site = sys.argv[1:]
options = {"device": "cpu", "backend": "pillow", "batch_size": 1, "url_timeout": 600}
left_open = [
    iter(patchline.Loader(iter([f"{site}/0.jpg", f"{site}/1.jpg", f"{site}/2.jpg"]), model, **options)),
    iter(patchline.open_source([f"{site}/a.tar", f"{site}/b.tar"])),
]
list(map(next, left_open))
threading.Thread(target=leave, daemon=True).start()
try:
    list(patchline.Loader([f"{site}/3.jpg", f"{site}/a.tar.gz"], model, **options))
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_neither_ctrl_c_nor_the_exit_waits_for_a_stalled_server(site, vit):
    stalled = threading.Semaphore(0)
    site.files = IMAGES | SHARDS | {"b.tar": SHARDS["a.tar"]}
    for name, fault in {
        "1.jpg": silence,
        "2.jpg": stall_after(100),
        "b.tar": stall_after(100),
        "a.tar.gz": silence,
    }.items():
        site.faults[name] = [lambda *request, fault=fault: (stalled.release(), fault(*request))]
    with subprocess.Popen([sys.executable, "-c", LEAVE, vit, site.url], stdin=subprocess.PIPE) as process:
        try:
            assert all(stalled.acquire(timeout=60) for _ in range(4))
            process.communicate(b"\n", timeout=30)
        finally:
            process.kill()
    assert process.returncode == 7


@pytest.mark.parametrize("kind", ["python", "list.txt", "list.parquet"])
def test_each_dead_or_mistyped_url_is_a_reject(tmp_path, site, load, kind):
    site.files = {"a.jpg": jpeg(), "17": jpeg()}
    dead = [f"{site.url}/gone.jpg?w=200", f"{site.url}/gone/17", "htps://127.0.0.1/a.jpg", "htps://127.0.0.1/17"]
    dead.insert(0, f"{site.url}/gone[1].jpg")
    urls = [*dead, f"{site.url}/a.jpg", f"{site.url}/17"]
    write_files(tmp_path, {"list.txt": "\n".join(urls)})
    pq.write_table(pa.table({"id": urls, "url": urls}), tmp_path / "list.parquet")
    pixels, rejects = load(urls if kind == "python" else tmp_path / kind)
    assert (list(pixels), list(rejects)) == (urls[5:], dead)
    assert [reason.partition(":")[0] for reason in rejects.values()] == 3 * ["not found"] + 2 * ["unreadable"]


def test_dead_names_at_the_top_of_a_list_on_the_server_are_rejects(site, load):
    site.files = {"a.jpg": jpeg(), "l.txt": b"My photos\n# saved\ngone.jpg?w=200\ngone/17\na.jpg"}
    pixels, rejects = load(f"{site.url}/l.txt")
    assert (list(pixels), list(rejects)) == (["a.jpg"], ["gone.jpg?w=200", "gone/17"])


def test_a_list_of_one_dead_url_without_an_extension_has_one_reject(site, vit):
    with patchline.Loader([f"{site.url}/gone/17"], vit, device="cpu", backend="pillow") as loader:
        with pytest.raises(PatchlineError, match="no usable image"):
            list(loader)
        assert reasons(loader) == {f"{site.url}/gone/17": "not found: the server answered 404 Not Found"}


def test_a_query_after_the_extension_stays_out_of_the_ids(site, load):
    site.files = {"a.tar": tar_of({"x.jpg": jpeg()}), "a.parquet": parquet_of([jpeg()]), "a.jpg": jpeg()}
    site.files["a.jsonl"] = b'{"path": "a.jpg"}'
    urls = [f"{site.url}/{name}" for name in ("a.tar?sig=1", "a.parquet?download=true", "a.jsonl?sig=a/b")]
    ids = ["a.tar/x.jpg", "a.parquet/0", "a.jpg"]
    assert [list(load(url)[0]) for url in urls] == [[id_] for id_ in ids]
    assert list(load(urls)[0]) == [f"{site.url}/{id_}" for id_ in ids]


@pytest.mark.parametrize("pattern", ["s/{0..1}.tar", "s/{0,1}.tar", "s/*.tar", "s/"])
def test_a_query_after_a_pattern_goes_with_every_request(site, load, pattern):
    site.files = {f"s/{n}.tar": tar_of({"x.jpg": jpeg()}) for n in range(2)}
    query = "?sig=a%2fb/{c,d}*[e]"
    assert list(load(f"{site.url}/{pattern}{query}")[0]) == ["0.tar/x.jpg", "1.tar/x.jpg"]
    assert all(target.endswith(query) for _, target, _ in site.requests)


@pytest.mark.parametrize(
    ("source", "ids"),
    [
        ("p", ["2.jpg", "10.jpg", "a%20b/c.jpg", "bare"]),
        ("p/*.jpg", ["2.jpg", "10.jpg"]),
        ("p/?.jpg", ["2.jpg"]),
        ("p/**/c.jpg", ["a%20b/c.jpg"]),
    ],
)
def test_index_pages_are_folders(site, load, source, ids):
    site.files = dict.fromkeys(["p/2.jpg", "p/10.jpg", "p/a b/c.jpg", "p/bare", "p/.hidden/x.jpg"], jpeg())
    site.files["p/notes"] = b"text"
    assert list(load(f"{site.url}/{source}")[0]) == ids


def test_folders_and_images_without_extensions_share_a_list(site, load):
    site.files = {"jan/a.jpg": jpeg(), "17": jpeg()}
    assert list(load([f"{site.url}/jan", f"{site.url}/17"])[0]) == [f"{site.url}/jan/a.jpg", f"{site.url}/17"]


def page(html):
    return 200, {"Content-Type": "text/html"}, html.encode()


def test_links_as_servers_write_them(site, load):
    names = ["a&b.jpg", "bare.jpg", "c&copy.jpg", "dot.jpg", "full.jpg", "it's.jpg", "sub/x.jpg"]
    site.files = {f"p/{name}": jpeg() for name in names}
    links = ['"a&amp;b.jpg"', "bare.jpg", "'c&copy.jpg'", '"./dot.jpg"', f'"{site.url}/p/full.jpg"', '"it\'s.jpg"']
    links += ['"./sub/"', '"./"', '"?C=N;O=D"', '"#top"', '"mailto:me@localhost"']
    site.faults["p"] = [page("".join(f"<a href={link}>x</a>" for link in links))]
    assert list(load(f"{site.url.replace('://', '://me:word@')}/p/")[0]) == names
    assert len(site.gets()) == len(names) + 2


@pytest.mark.parametrize("link", ["#top", "?lang=de", "javascript:back()", "../home/", "index.html", "login.php?to=1"])
def test_a_web_page_among_the_urls_of_a_list_is_a_reject_and_no_folder(site, load, link):
    site.files = {"17": jpeg(), "18/index.html": b"Sorry"}
    site.faults["18"] = [page(f'<html>This photo is gone. <a href="{link}">Back</a></html>')] * 9
    pixels, rejects = load([f"{site.url}/17", f"{site.url}/18"])
    assert list(pixels) == [f"{site.url}/17"]
    assert rejects[f"{site.url}/18"].startswith("not an image")


def test_a_compressed_shard_that_its_server_calls_encoded(site, gives_the_images):
    site.files = SHARDS
    site.headers = {"Content-Encoding": "gzip"}
    assert gives_the_images(f"{site.url}/a.tar.gz")


def test_a_subfolder_that_cannot_be_listed_is_an_error(site):
    site.files = {"a.jpg": jpeg(), "more/b.jpg": jpeg()}
    site.faults["more"] = [503] * 4
    with pytest.raises(PatchlineError, match=r"cannot be listed \(the server answered 503"):
        patchline.open_source(site.url)


@pytest.mark.parametrize("name", ["gone.tar", "gone", "gone.jpg", "{0..1}.tar", "text.csv", "text"])
def test_no_message_has_a_secret(site, load, name):
    site.files = {"text.csv": b"a,b\n1,2", "text": b"a"}
    url = f"{site.url.replace('://', '://me:secret@')}/{name}?sig=secret"
    for source in (url, [url], [Sample("id", url)]):
        with pytest.raises(PatchlineError) as raised:
            load(source, strict=True)
        assert "secret" not in str(raised.value)


def test_a_query_does_not_make_a_shard_of_an_image(site, load):
    site.files = {"a.jpg": jpeg()}
    url = f"{site.url}/a.jpg?from=x/y.tar"
    assert list(load(url)[0]) == [url]
