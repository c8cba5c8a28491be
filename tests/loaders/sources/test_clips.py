"""`clip_seconds` cuts the videos of every kind of source into the same windows."""

import functools
import gzip
import itertools
import os
import pickle
import zipfile
from threading import Event

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Reject, Sample
from patchline.configs.job import LoaderConfig
from patchline.loaders.decode.video import decoder
from patchline.loaders.labels import Labels
from patchline.loaders.schedule.order import Order, Position
from patchline.loaders.sources import open_mixture
from patchline.loaders.sources.clips import window_times
from patchline.loaders.sources.counts import count_shards
from patchline.loaders.sources.durations import Prober
from patchline.loaders.sources.members import Member
from tests.clips import clip
from tests.helpers import jpeg, tar_of, write_files, zip_of
from tests.loaders.decode.video import faults

CLIPS = {"media": "all", "clip_seconds": 1}
IDS = ["a.mp4#t=0,1", "a.mp4#t=1,2", "a.mp4#t=2,3.2", "b.jpg", "c.mp4", "d.mkv#t=0,1", "d.mkv#t=1,1.6"]


@functools.cache
def video(frames, container="mp4"):
    return clip(frames, container, fps=5, height=16, width=16)


def files():
    return {"a.mp4": video(16), "b.jpg": jpeg(), "c.mp4": video(16)[:-99], "d.mkv": video(8, "matroska")}


@pytest.fixture(scope="module", autouse=True)
def _kept_workers():
    """Holding the prober saves starting its workers for each test."""
    prober = Prober.shared()
    yield
    del prober


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    packed = {"x.tar": tar_of(files()), "x.tgz": gzip.compress(tar_of(files())), "x.zip": zip_of(files())}
    packed |= {"stored.zip": zip_of(files(), zipfile.ZIP_STORED), "outer.tar": tar_of({"x.tar": packed["x.tar"]})}
    write_files(root, packed | {f"loose/{name}": data for name, data in files().items()})
    table = pa.table({"id": list(files()), "video": list(files().values())})
    pq.write_table(table, root / "x.parquet", row_group_size=2)
    return {name: root / name for name in (*packed, "loose", "x.parquet")} | {"table": table, "stream": Stream()}


class Stream:
    def __iter__(self):
        return itertools.starmap(Sample, files().items())


KINDS = ["loose", "x.tar", "x.tgz", "outer.tar", "x.zip", "stored.zip", "x.parquet", "table", "stream"]


def names(items):
    return [item.id.rpartition("/")[2] for item in items]


@pytest.mark.parametrize(
    ("duration", "seconds", "ends"),
    [
        (30, 10, [10, 20, 30]),
        (34.9, 10, [10, 20, 34.9]),
        (35, 10, [10, 20, 30, 35]),
        (0.04, 10, [0.04]),
        (1.0004, 1 / 3, [0.333, 0.667, 1.001]),
    ],
)
def test_windows_cover_the_video_and_a_short_rest_joins_the_last(duration, seconds, ends):
    assert window_times(duration, seconds) == list(itertools.pairwise([0, *ends]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_video_gives_its_windows_or_one_reject(sources, kind):
    items = list(patchline.open_source(sources[kind], **CLIPS))
    assert names(items) == IDS
    last, image, reject = items[2:5]
    assert (last.image.start, last.image.end, dict(last.metadata)) == (2, 3.2, {"start": 2, "end": 3.2})
    assert last.image.read(2**20) == files()["a.mp4"]
    assert "start" not in image.metadata
    assert reject.reason.startswith("truncated: ")


@pytest.mark.parametrize("kind", ["x.tar", "x.tgz", "outer.tar", "stored.zip"])
def test_members_are_not_read_whole(sources, kind, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for each in Member.__subclasses__():
        monkeypatch.setattr(each, "read", None)
    assert names(patchline.open_source(sources[kind], **CLIPS)) == IDS


@pytest.mark.parametrize("kind", KINDS)
def test_a_subset_names_windows_or_whole_videos(sources, kind):
    prefix = next(iter(patchline.open_source(sources[kind], media="all"))).id.removesuffix("a.mp4")

    def kept(**named):
        named = {key: [prefix + id_ for id_ in ids] for key, ids in named.items()}
        return names(patchline.open_source(sources[kind], **CLIPS, **named))

    assert kept(include=["d.mkv", "c.mp4#t=0,1", "a.mp4#t=1,2"], exclude=["d.mkv#t=0,1"]) == [IDS[1], IDS[4], IDS[6]]
    assert kept(exclude=["a.mp4"]) == IDS[3:]


def steps(source, vit, rank=0, world_size=1, start=None, **options):
    order = Order(source, patchline.load_processor(vit), LoaderConfig(batch_size=2, **options))
    return list(order.steps(0, start or Position(), rank, world_size, Event()))


@pytest.mark.parametrize("kind", ["loose", "x.tar", "x.parquet", "stream"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_the_windows_and_resume(sources, vit, kind, shuffle):
    found = []
    for rank in range(2):
        walk = functools.partial(steps, vit=vit, rank=rank, world_size=2, shuffle=shuffle)
        first, *rest = walk(patchline.open_source(sources[kind], **CLIPS))
        resumed = walk(patchline.open_source(sources[kind], **CLIPS), start=first.tag)
        assert [names(step.samples) for step in resumed] == [names(step.samples) for step in rest]
        found += names(sample for step in (first, *rest) for sample in step.samples)
    assert sorted(found) == IDS


def test_a_mixture_weighs_windows(sources, vit):
    mixture = open_mixture([sources["loose"], sources["x.tar"]], [1, 1], **CLIPS)
    found = names(sample for step in steps(mixture, vit, weights=[1, 1]) for sample in step.samples)
    assert (mixture.media, sorted(found)) == ("all", sorted(IDS * 2))


def test_a_source_that_is_cut_is_not_cut_again(sources):
    cut = [
        patchline.open_source(sources[kind], **CLIPS, exclude=[id_])
        for kind, id_ in [("loose", "b.jpg"), ("x.tar", "x.tar/b.jpg")]
    ]
    assert names(patchline.open_source([*cut, sources["x.zip"]], **CLIPS)) == 2 * (IDS[:3] + IDS[4:]) + IDS


def test_windows_have_their_videos_label_and_columns(tmp_path):
    folder = write_files(tmp_path / "classes", {"cats/a.mp4": video(10), "dogs/a.mp4": video(5)})
    shard = write_files(tmp_path, {"x.tar": tar_of({"a.mp4": video(10), "a.cls": "7"})}) / "x.tar"
    table = pa.table({"video": [video(10)], "start": ["noon"], "heavy": [bytes(5000)]})
    for source, name, expected in [
        (folder, "folders", [0, 0, 1]),
        (shard, "cls", [7, 7]),
        (table, "source_start", ["noon"] * 2),
    ]:
        source = patchline.open_source(source, **CLIPS)
        assert Labels(name, source).look_up(list(source))[1] == expected
    assert [pickle.loads(pickle.dumps(window)).metadata["start"] for window in source] == [0, 1]


def test_a_shard_is_probed_once_and_a_list_of_paths_each_time(tmp_path, monkeypatch):
    write_files(tmp_path, {"x.tar": tar_of({"a.mp4": video(10)}), "a.mp4": video(10)})
    pq.write_table(pa.table({"video": ["a.mp4"]}), tmp_path / "x.parquet")

    def count(name):
        [shard] = patchline.open_source(tmp_path / name, **CLIPS).parts
        count_shards([shard := pickle.loads(pickle.dumps(shard))])
        assert len(list(shard)) == shard.count
        return shard.count

    assert (count("x.tar"), count("x.parquet")) == (2, 2)
    write_files(tmp_path, {"a.mp4": video(16)})
    assert count("x.parquet") == 3
    monkeypatch.setattr(decoder.VideoDecoder, "duration", None)
    assert count("x.tar") == 2


def test_a_crash_and_an_absurd_length_cost_only_their_video(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "read_duration", faults.faulty_duration)
    years = clip(2, "matroska", times=[0, 10**9], b_frames=0, height=16, width=16)
    write_files(tmp_path, {"SIGSEGV.mp4": video(5), "good.mp4": video(5), "years.mkv": years})
    crash, good, long = patchline.open_source(tmp_path, **CLIPS)
    assert (crash, good.id) == (Reject("SIGSEGV.mp4", "damaged: it crashes the decoder"), "good.mp4#t=0,1")
    assert long.reason.startswith("too large: ")


def test_ranks_refuse_a_video_whose_server_is_down(site, vit, monkeypatch):
    site.files = {"a.mp4": video(10), "b": video(5), "c": jpeg()}
    urls = [f"{site.url}/{name}" for name in (*site.files, "gone.mp4")]
    assert names(patchline.open_source(urls, **CLIPS)) == ["a.mp4#t=0,1", "a.mp4#t=1,2", "b#t=0,1", "c", "gone.mp4"]
    site.faults["a.mp4"] = [503] * 99
    source = patchline.open_source(urls, **CLIPS)
    assert steps(source, vit)[0].samples[0].reason.startswith("unavailable: ")
    with pytest.raises(PatchlineError, match=r"a\.mp4 cannot be cut into windows"):
        steps(source, vit, world_size=2)


@pytest.mark.parametrize("options", [{"clip_seconds": 1}, {"media": "video", "clip_seconds": 0}, {"media": "videos"}])
def test_wrong_settings_are_named(options):
    with pytest.raises(PatchlineError, match=list(options)[-1]):
        patchline.open_source(os.devnull, **options)
