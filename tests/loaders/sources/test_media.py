"""Videos are inputs only on request, in every kind of source."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError
from patchline.loaders.probe import compiled
from patchline.loaders.sample import read_bytes
from patchline.loaders.sources.counts import count_shards, shard_ids
from tests.clips import clip
from tests.helpers import jpeg, tar_of, write_files, zip_of
from tests.outputs import embed

VIDEO = clip(3, height=16, width=16)
FILES = {
    "1.jpg": jpeg(1),
    "2.MP4": VIDEO,
    "3.ts": clip(3, "mpegts", height=16, width=16),
    "4": VIDEO,
    "5.webm": b"",
    "code.ts": "let x = 1;",
    "._2.MP4": b"\0\5\26\7",
}
INPUTS = {"images": ["1.jpg"], "video": ["2.MP4", "3.ts", "4", "5.webm"]}
INPUTS["all"] = INPUTS["images"] + INPUTS["video"]
HINT = r"set media \(--media\) to video or all"


@pytest.fixture(params=["folder", "glob", "x.tar", "x.tar without C", "x.tgz", "x.zip", "web"])
def pack(request, tmp_path, monkeypatch):
    """Makes a source of some files."""
    name = request.param.split()[0]
    if "without C" in request.param:
        monkeypatch.setattr(compiled, "extension", None)
        monkeypatch.setattr(compiled, "_has_warned", True)
    packers = {"x.tar": tar_of, "x.tgz": lambda files: gzip.compress(tar_of(files)), "x.zip": zip_of}

    def make(files):
        if name in packers:
            return write_files(tmp_path, {name: packers[name](files)}) / name
        if name == "web":
            site = request.getfixturevalue("site")
            site.files = {f"a/{key}": x.encode() if isinstance(x, str) else x for key, x in files.items()}
            return f"{site.url}/a/"
        return write_files(tmp_path, files) / ("*" if name == "glob" else "")

    return make


def contents(source, **options):
    return {x.id.rpartition("/")[2]: read_bytes(x, 2**20) for x in patchline.open_source(source, **options)}


def test_media_decides_which_files_are_inputs(pack):
    source = pack(FILES)
    for media, names in INPUTS.items():
        assert list(contents(source, media=media).items()) == [(name, FILES[name]) for name in names]


def test_passing_over_videos_says_how_to_include_them(pack):
    with pytest.warns(UserWarning, match=HINT):
        assert list(contents(pack(FILES))) == ["1.jpg"]


@pytest.mark.filterwarnings("ignore:the source holds videos")
def test_so_does_the_error_for_a_source_of_nothing_else(pack, vit):
    with pytest.raises(PatchlineError, match=HINT):
        list(patchline.Loader(pack({"a.mp4": VIDEO}), vit, device="cpu", backend="pillow"))


@pytest.mark.filterwarnings("ignore:the source holds videos")
def test_and_that_of_a_job(tmp_path, tiny_vit):
    write_files(
        tmp_path, {"x.tar": tar_of({"a.mp4": VIDEO}), "a.mp4": VIDEO, "x.csv": "video\na.mp4", "x.txt": "a.mp4"}
    )
    for name in ("x.tar", "a.mp4", "x.csv", "x.txt"):
        with pytest.raises(PatchlineError, match=HINT):
            embed(tmp_path / name, tmp_path / f"{name}.out", tiny_vit)


def test_a_shards_counts_and_ids_are_kept_apart_by_media(tmp_path):
    path = write_files(tmp_path, {"x.tar": tar_of(FILES | {"2.txt": "a cat"})}) / "x.tar"
    for media in (*INPUTS, "images"):
        [shard] = patchline.open_source(path, media=media).parts
        count_shards([shard])
        assert (shard.count, shard_ids(shard)) == (len(INPUTS[media]), [f"x.tar/{x}" for x in INPUTS[media]])
    assert next(iter(patchline.open_source(path, media="video"))).metadata == {"txt": "a cat"}


def test_a_tables_column_of_videos_is_found(tmp_path):
    write_files(tmp_path, {"a.mp4": VIDEO, "x.csv": "title\nvideo_path,n\na.mp4,1", "x.txt": "My videos\na.mp4"})
    write_files(tmp_path, {"x.jsonl": json.dumps({"video": "a.mp4", "url": "a page"})})
    both = pa.table({"image": [jpeg(0)], "video": [{"bytes": VIDEO, "path": None}]})
    pq.write_table(both, tmp_path / "x.parquet")
    pq.write_table(pa.table({"video": ["a.mp4"]}), tmp_path / "paths.parquet")
    tables = [both, both.to_pandas(), pa.table({"data": [VIDEO]}), [tmp_path / "a.mp4"], [VIDEO]]
    for source in (*tmp_path.glob("*.*"), *tables):
        assert list(contents(source, media="video").values()) == [VIDEO]
    assert list(contents(tmp_path / "x.parquet").values()) == [jpeg(0)]
    with pytest.warns(UserWarning, match="from the column 'video', and not from 'image'"):
        contents(both, media="all")


def test_the_videos_of_a_data_set_are_not_decoded():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset(pa.table({"video": [{"bytes": VIDEO, "path": "a.mp4"}]}))
    rows = rows.cast_column("video", datasets.Video())
    for source in (rows, rows.to_iterable_dataset()):
        assert contents(source, media="video") == {"0": VIDEO}


def test_listing_urls_of_videos_makes_no_request(site):
    urls = [f"{site.url}/a.mp4?key=1", f"{site.url}/b.webm"]
    assert [sample.id for sample in patchline.open_source(urls, media="video")] == urls
    assert site.requests == []


def test_an_opened_source_keeps_its_media_unless_another_is_stated(tmp_path):
    videos = patchline.open_source(write_files(tmp_path / "a", FILES), media="video", exclude=["4"])
    images = write_files(tmp_path / "b", {"6.jpg": jpeg(6)})
    assert patchline.open_source(videos) is videos
    assert list(contents(videos, media="all")) == ["1.jpg", "2.MP4", "3.ts", "5.webm"]
    assert [patchline.open_source(x).media for x in ([videos], [videos, images], [images])] == [
        "video",
        "all",
        "images",
    ]


def test_states_and_outputs_record_media_only_where_it_is_set(tmp_path, tiny_vit):
    folder = write_files(tmp_path / "a", {"1.jpg": jpeg(1)})
    plain, mixed = (patchline.Loader(folder, tiny_vit, device="cpu", media=media) for media in (None, "all"))
    assert plain.state_dict()["data_set"].keys() == {"names", "spot_checks"}
    with pytest.raises(PatchlineError, match="saved with media=images, not all"):
        mixed.load_state_dict(plain.state_dict())
    with pytest.raises(PatchlineError, match="saved with media=all, not images"):
        plain.load_state_dict(mixed.state_dict())

    embed(folder, tmp_path / "out", tiny_vit)
    stored = json.loads((tmp_path / "out/_manifest.json").read_text())["config"]["source"]
    assert stored.keys() == {"paths", "root", "image_column", "id_column", "include", "exclude"}
    with pytest.raises(PatchlineError, match=r"source\.media is images there and all here"):
        embed(folder, tmp_path / "out", tiny_vit, {"source.media": "all"})
