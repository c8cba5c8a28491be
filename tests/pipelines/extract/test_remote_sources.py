"""Jobs whose source is on a web server."""

import signal
import subprocess
import sys
import threading

import pytest

from tests.helpers import parquet_of, tar_of, write_files
from tests.outputs import assert_same, embed, photos, snapshot, stored
from tests.web import cut_after, silence

IMAGES = photos(6)
SHARDS = {"a.tar": tar_of(IMAGES), "a.parquet": parquet_of(IMAGES.values())}


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_plain_rerun_retries_only_what_was_unavailable(tmp_path, site, tiny_vit, wrap):
    site.files = IMAGES
    urls = [f"{site.url}/{name}" for name in [*IMAGES, "gone.jpg"]]
    embed(wrap(urls), tmp_path / "expected", tiny_vit)
    site.faults.update({"001.jpg": [503] * 8, "004.jpg": [403] * 2})
    causes = []
    for _ in range(3):
        site.requests.clear()
        causes.append(sorted(x.reason.partition(":")[0] for x in embed(wrap(urls), tmp_path / "out", tiny_vit).rejects))
    assert causes == [["not found", *["unavailable"] * count] for count in (2, 1, 0)]
    assert set(site.gets()) == {"/001.jpg"} | ({"/gone.jpg"} if wrap is iter else set())
    assert_same(tmp_path / "out", tmp_path / "expected")
    site.requests.clear()
    assert (embed(wrap(urls), tmp_path / "out", tiny_vit).written, site.gets()) == (0, [])


def serve(handler, data):
    handler.serve(data)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("a.tar", []),
        ("a.tar", [cut_after(3000)]),
        ("a.tar", [cut_after(4200)]),
        ("a.parquet", []),
        ("a.parquet", [serve]),
    ],
)
def test_a_plain_rerun_completes_a_shard_whose_server_failed(tmp_path, site, tiny_vit, name, first):
    site.files = IMAGES | SHARDS
    source = [f"{site.url}/{name}", f"{site.url}/000.jpg"]
    embed(source, tmp_path / "expected", tiny_vit)
    site.faults[name] = first + [503] * 100
    assert any(x.reason.startswith("unavailable") for x in embed(source, tmp_path / "out", tiny_vit).rejects)
    site.faults.clear()
    report = embed(source, tmp_path / "out", tiny_vit)
    assert (report.finished, report.changed, report.removed) == (True, [], [])
    assert_same(tmp_path / "out", tmp_path / "expected")


def test_the_settings_come_from_yaml_and_set_and_no_signature_is_shown(tmp_path, run, site, tiny_vit):
    site.files = IMAGES | {"list.csv": b"id,url\n0,000.jpg?sig=secret\n1,001.jpg?sig=secret"}
    site.faults["001.jpg"] = [silence] * 2
    source = f"{site.url}/list.csv?sig=secret"
    loader = "{backend: pillow, url_timeout: 0.2, url_concurrency: 2}"
    write_files(tmp_path, {"job.yaml": f"source: {source}\nmodel: {tiny_vit}\noutput: out\nloader: {loader}"})
    shown = [run("run", "job.yaml"), run("run", "job.yaml", "--set", "loader.url_timeout=0.3")]
    assert "silent for 0.2 s" in shown[0][1]
    assert "silent for 0.3 s" in shown[1][1]
    assert "Run the same command again" in shown[1][1]
    shown += [run("run", "job.yaml", "--dry-run"), run("info", "out"), run("run", "job.yaml", "--json")]
    assert ({code for code, _, _ in shown}, len(stored("out")[0])) == ({0}, 2)
    assert "secret" not in repr(shown)
    assert not any(b"secret" in content for path, content in snapshot("out").items() if "part-" not in path.name)


def test_verify_heeds_the_timeout(run, site, vit):
    site.files = IMAGES
    site.faults["001.jpg"] = [silence]
    urls = [f"{site.url}/{name}?sig=secret" for name in ("000.jpg", "001.jpg")]
    _, shown, _ = run("verify", *urls, "--model", vit, "--set=loader.url_timeout=0.2", "--set=loader.backend=pillow")
    assert ("silent for 0.2 s" in shown, "secret" in shown) == (True, False)


def test_the_first_ctrl_c_stops_a_job_that_a_silent_server_holds(tmp_path, site, tiny_vit):
    stalled = threading.Semaphore(0)
    site.files = IMAGES | SHARDS
    for name in ("005.jpg", "a.tar"):
        site.faults[name] = [lambda *request: (stalled.release(), silence(*request))]
    urls = [f"{site.url}/{name}" for name in [*IMAGES, "a.tar"]]
    # A test run in the background inherits a SIGINT that is ignored.
    script = "import signal, patchline.cli; signal.signal(2, signal.default_int_handler); patchline.cli.main()"
    options = ["--set=loader.url_timeout=600", "--set=loader.backend=pillow", "--set=output.rows_per_part=2"]
    command = [sys.executable, "-c", script, "embed", *urls, "-o", tmp_path, "--model", tiny_vit, *options]
    with subprocess.Popen(command) as process:
        try:
            assert stalled.acquire(timeout=120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    site.faults.clear()
    report = embed(urls, tmp_path, tiny_vit)
    assert (report.embedded, report.rejects) == (12, [])
