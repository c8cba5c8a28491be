"""A tar with a tar for each class, as ImageNet is shipped."""

import gzip

import pytest

import patchline
from patchline import Reject, Sample
from patchline.loaders.probe import compiled
from patchline.loaders.sources.base import Listed
from tests.helpers import jpeg, tar_of, write_files

INNER = {
    "n02.tar": tar_of({"c.JPEG": jpeg(2)}),
    "n01.tar": tar_of({"a.JPEG": jpeg(0), "a.cls": "7", "b.JPEG": jpeg(1)}),
}
EXPECTED = [("n02/c.JPEG", jpeg(2), {}), ("n01/a.JPEG", jpeg(0), {"cls": 7}), ("n01/b.JPEG", jpeg(1), {})]


@pytest.fixture(params=["extension", "tarfile"])
def indexer(request, monkeypatch):
    if request.param == "tarfile":
        monkeypatch.setattr(compiled, "extension", None)


def opened(folder, content, name="x.tar"):
    return patchline.open_source(write_files(folder, {name: content}) / name)


def rows(source):
    return [(x.id.partition("/")[2], x.image.read(10**6), x.metadata) for x in source if isinstance(x, Sample)]


def test_a_plain_one_has_random_access_and_any_other_is_a_shard_with_the_same_images(tmp_path, site, indexer):
    site.files["x.tar"] = content = tar_of({"README": "hello"} | INNER)
    plain = opened(tmp_path, content)
    assert isinstance(plain, Listed)
    others = [patchline.open_source(source) for source in (tmp_path, f"{site.url}/x.tar")]
    for source in (plain, *others, opened(tmp_path, gzip.compress(content), "x.tgz")):
        assert (rows(source), source.skipped) == (EXPECTED, 1)
    assert others[0].parts[0].measure() == 3


@pytest.mark.parametrize("top", ["", "winter21/"])
def test_the_inner_tars_are_the_classes(tmp_path, vit, top):
    source = opened(tmp_path, tar_of({top + name: tar for name, tar in (INNER | {"n00.tar": tar_of({})}).items()}))
    with patchline.Loader(source, vit, labels="folders", backend="pillow", device="cpu") as loader:
        assert loader.classes == ["n00", "n01", "n02"]
        assert next(iter(loader)).labels.tolist() == [2, 1, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_tars_are_read_beside_a_teaser_but_not_as_a_sidecar_of_each_image(tmp_path, indexer):
    assert rows(opened(tmp_path, tar_of({"teaser.jpg": jpeg()} | INNER))) == [("teaser.jpg", jpeg(), {}), *EXPECTED]
    source = opened(tmp_path, tar_of({"1.tar": INNER["n01.tar"], "1.npy": "", "1.jpg": jpeg()}))
    assert not isinstance(source, Listed)
    assert (rows(source), source.skipped) == ([("1.jpg", jpeg(), {})], 2)


def test_damage_costs_only_what_it_covers(tmp_path, indexer):
    two = tar_of({"1.jpg": jpeg(0), "2.jpg": jpeg(1)})
    second = two.index(b"2.jpg")
    inner = {"cut.tar": two[: second + 1000], "torn.tar": b"?" * 9 + two[9:], "packed.tgz": gzip.compress(two)}
    content = tar_of(inner | {"last.tar": two})
    source = opened(tmp_path, content[: content.rindex(b"2.jpg") + 1000])
    assert [row[:2] for row in rows(source)] == [
        ("cut/1.jpg", jpeg(0)),
        ("torn/2.jpg", jpeg(1)),
        ("last/1.jpg", jpeg(0)),
    ]
    assert [(x.id.partition("@")[0], x.reason.partition(":")[0]) for x in source if isinstance(x, Reject)] == [
        ("x.tar/cut/2.jpg", "truncated"),
        ("x.tar/cut.tar", "truncated"),
        ("x.tar/torn.tar", "damaged"),
        ("x.tar/packed.tgz", "unsupported"),
        ("x.tar/last/2.jpg", "truncated"),
        ("x.tar/last.tar", "truncated"),
        ("x.tar", "truncated"),
    ]


def test_large_members_before_the_tars_keep_random_access(tmp_path):
    source = opened(tmp_path, tar_of({"paper.pdf": bytes(10**5), "licence.pdf": bytes(10**5)} | INNER))
    assert isinstance(source, Listed)
    assert rows(source) == EXPECTED


def test_tars_beside_as_many_images_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"x.tar has loose images, so its shards are not read: n01.tar\."):
        source = opened(tmp_path, tar_of({"teaser.jpg": jpeg(), "n01.tar": INNER["n01.tar"]}))
    assert [item.id for item in source] == ["x.tar/teaser.jpg"]
