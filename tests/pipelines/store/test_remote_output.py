import pytest

import patchline
from patchline import PatchlineError
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import Ledger
from patchline.pipelines.tools.info import describe_output
from tests.helpers import jpeg
from tests.outputs import assert_same, embed, photos


@pytest.fixture(scope="module")
def bucket(s3_mock):
    s3_mock.mkdir("jobs")
    return s3_mock


def test_from_s3_to_s3_with_an_interruption_and_a_refresh(bucket, tmp_path, tiny_vit):
    def interrupt(done, total):
        if done >= 6:
            raise KeyboardInterrupt

    bucket.pipe({f"jobs/in/{name}": data for name, data in photos(14, bad_every=5).items()})
    source, out = "s3://jobs/in", "s3://jobs/out/"
    with pytest.raises(KeyboardInterrupt):
        embed(source, out, tiny_vit, progress=interrupt)
    assert (describe_output(out)["finished"], describe_output(out)["inputs"]) == (False, 7)
    assert embed(source, out, tiny_vit).written == 6
    bucket.pipe("jobs/in/002.jpg", jpeg(50))
    bucket.rm("jobs/in/003.jpg")
    report = embed(source, out, tiny_vit, refresh=True)
    assert (report.written, report.changed, report.removed) == (1, ["002.jpg"], ["003.jpg"])
    assert patchline.search(out, image="s3://jobs/in/002.jpg", top=1, device="cpu")[0].id == "002.jpg"
    embed(source, tmp_path / "local", tiny_vit)
    bucket.get("jobs/out/", str(tmp_path / "fetched"), recursive=True)
    assert_same(tmp_path / "fetched", tmp_path / "local")


def test_a_part_that_another_run_has_replaced_is_read_afresh(bucket, tiny_vit):
    embed([jpeg(n) for n in range(4)], "s3://jobs/replaced", tiny_vit)
    ((_, part),) = Ledger(Folder("s3://jobs/replaced")).parts()
    embed([jpeg(n) for n in range(3)], "s3://jobs/replaced", tiny_vit, refresh=True)
    assert (part.rows, part.ids()) == (4, ["0", "1", "2"])


def test_someone_elses_prefix_is_refused(bucket, tiny_vit):
    bucket.pipe("jobs/theirs/deep/file", b"x")
    with pytest.raises(PatchlineError, match="holds other files"):
        embed([jpeg()], "s3://jobs/theirs", tiny_vit)
    with pytest.raises(PatchlineError, match="s3://no-bucket/out"):
        embed([jpeg()], "s3://no-bucket/out", tiny_vit)


@pytest.mark.parametrize("location", ["s3://jobs/race", "memory://race", "file://{}", "{}", "not-atomic"])
def test_only_the_first_writer_wins(bucket, tmp_path, location, monkeypatch):
    if location == "not-atomic":
        monkeypatch.setattr("patchline.io.atomic._OBJECT_STORES", set())
        location = "memory://plain"
    folder = Folder(location.format(tmp_path))
    assert [folder.write("a/file", data, replace=False) for data in (b"1", b"2")] == [True, False]
    assert (list(folder.files("a")), folder.file("a/file").read(9)) == (["file"], b"1")
    assert folder.write("a/file", b"3", replace=True)
    assert folder.file("a/file").read(9) == b"3"
