"""Lists in a column, and a tar key's members, give samples of several images."""

import functools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.loaders.probe import compiled
from patchline.loaders.sample import read_bytes
from patchline.loaders.sources.counts import count_shards
from tests.helpers import jpeg, tar_of, write_files
from tests.outputs import embed, stored

IMAGES = [jpeg(n, (40 + 8 * n, 32)) for n in range(6)]
NUMBERS = {"a": [0, 1], "b": [], "c": [2], "d": [3, 4, 5]}
EXPECTED = {id_: [IMAGES[n] for n in numbers] for id_, numbers in NUMBERS.items()}
BY_KEY = {"d.10.jpg": IMAGES[5], "d.2.jpg": IMAGES[4], "d.1.jpg": IMAGES[3]}
BY_KEY = {"a.0.jpg": IMAGES[0], "b.txt": "only text", "c.jpg": IMAGES[2], **BY_KEY, "a.1.jpg": IMAGES[1]}


def table(cell, column="images"):
    return pa.table({"id": list(NUMBERS), column: [list(map(cell, numbers)) for numbers in NUMBERS.values()]})


def struct(number):
    return {"bytes": IMAGES[number], "path": None}


def parquet(folder, rows):
    pq.write_table(rows, folder / "x.parquet", row_group_size=3)
    return folder / "x.parquet"


def data_set():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset(table(struct, "pictures")).cast_column("pictures", datasets.List(datasets.Image()))


def saved(folder):
    data_set().save_to_disk(folder / "saved")
    return folder / "saved"


def json_lines(folder):
    rows = table("{}.jpg".format).to_pylist()
    return write_files(folder, {"x.jsonl": "\n".join(map(json.dumps, rows))}) / "x.jsonl"


def shard(folder, files=BY_KEY, **options):
    return patchline.open_source(write_files(folder, {"x.tar": tar_of(files)}) / "x.tar", group_by_key=True, **options)


SOURCES = {
    "Parquet of bytes": lambda folder: parquet(folder, table(IMAGES.__getitem__, "image")),
    "Parquet of structs": lambda folder: parquet(folder, table(struct, "pictures")),
    "Parquet of paths": lambda folder: parquet(folder, table("{}.jpg".format)),
    "JSON Lines": json_lines,
    "sliced table": lambda folder: pa.concat_tables([table(struct)[:1], table(struct)[1:]]),
    "data frame": lambda folder: table(struct).to_pandas(),
    "data frame of paths": lambda folder: table(lambda n: str(folder / f"{n}.jpg")).to_pandas(),
    "data set": lambda folder: data_set(),
    "streamed data set": lambda folder: data_set().to_iterable_dataset(),
    "saved data set": saved,
    "tar": shard,
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "in", {f"{n}.jpg": image for n, image in enumerate(IMAGES)})


def contents(source):
    return {x.id.rpartition("/")[2]: [read_bytes(Sample("", image), 2**20) for image in x.image] for x in source}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_row_or_a_key_is_one_sample(folder, kind):
    assert contents(patchline.open_source(SOURCES[kind](folder))) == EXPECTED


def test_a_missing_list_or_element_is_a_reject(folder):
    rows = pa.table({"images": [None, ["0.jpg", None], ["1.jpg"]]})
    lines = write_files(folder, {"x.jsonl": "\n".join(map(json.dumps, rows.to_pylist()))}) / "x.jsonl"
    for source in (rows, rows.to_pandas(), parquet(folder, rows), lines):
        no_list, no_element, sample = patchline.open_source(source)
        assert no_list.reason.startswith("empty: ")
        assert no_element.reason == "empty: there is neither an image nor a path (image 2 of 2)"
    assert (sample.id, sample.metadata) == ("x.jsonl:3", {"images": ["1.jpg"]})


def test_a_column_of_single_images_still_comes_first(folder):
    rows = pa.table({"images": [IMAGES[:2]], "path": [str(folder / "3.jpg")]})
    for source in (rows, parquet(folder, rows)):
        with pytest.warns(UserWarning, match="not from the lists in 'images'"):
            [sample] = patchline.open_source(source)
        assert read_bytes(sample, 2**20) == IMAGES[3]
        assert list(contents(patchline.open_source(source, image_column="images")).values()) == [IMAGES[:2]]


@pytest.mark.parametrize("has_extension", [True, False])
def test_a_keys_members_and_sidecars(tmp_path, monkeypatch, has_extension):
    if not has_extension:
        monkeypatch.setattr(compiled, "extension", None)
    source = shard(tmp_path, BY_KEY | {"a.txt": "both", "a.0.txt": "first", "a.cls": "4", "._a.txt": "", "e.npy": "?"})
    assert {x.id: x.metadata for x in source} == {
        "x.tar/a": {"txt": "both", "0.txt": "first", "cls": 4, "members": ["0.jpg", "1.jpg"]},
        "x.tar/b": {"txt": "only text", "members": []},
        "x.tar/c": {"members": ["jpg"]},
        "x.tar/d": {"members": ["1.jpg", "2.jpg", "10.jpg"]},
    }
    count_shards(source.parts)
    assert source.parts[0].count == 4
    inner = shard(tmp_path, {"in.tar": tar_of(BY_KEY)}, exclude=["x.tar/in/c"])
    assert contents(pickle.loads(pickle.dumps(inner))) == {id_: EXPECTED[id_] for id_ in "abd"}


def test_a_key_next_to_damage_is_a_reject(tmp_path):
    whole = tar_of({"a.jpg": IMAGES[0], "b.0.jpg": IMAGES[1], "b.1.jpg": IMAGES[2]})
    path = write_files(tmp_path, {"x.tar": whole[: whole.index(b"b.1.jpg")]}) / "x.tar"
    good, cut, _ = patchline.open_source(path, group_by_key=True)
    assert (len(good.image), cut.id, cut.reason[:8]) == (1, "x.tar/b", "damaged:")


@pytest.mark.parametrize("kinds", [["JSON Lines"], ["tar"], ["Parquet of bytes", "data frame"]], ids=str)
def test_samples_stay_whole_across_ranks_and_resume(folder, vit, kinds):
    sources = [SOURCES[kind](folder) for kind in kinds]
    options = {"weights": [1] * len(kinds), "shuffle": True, "shuffle_buffer": 3, "batch_size": 1, "world_size": 2}
    found = []
    for rank in range(2):
        make = functools.partial(
            patchline.Loader, sources, vit, rank=rank, device="cpu", backend="pillow", threads=1, **options
        )
        with make() as loader, make() as resumed:
            batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
            resumed.load_state_dict(json.loads(json.dumps(states[0])))
            assert [(x.ids, x.sizes) for x in resumed] == [(x.ids, x.sizes) for x in batches[1:]]
        found += [(batch.ids[0][-1], [(width - 40) // 8 for width, _ in batch.sizes]) for batch in batches]
    assert sorted(found) == sorted(list(NUMBERS.items()) * len(kinds))


def test_a_job_stores_the_mean_and_notices_a_change_in_any_image(folder, tmp_path, tiny_vit, run):
    plain = {"features.normalize": False}
    embed(folder, tmp_path / "alone", tiny_vit, plain)
    alone = np.stack(stored(tmp_path / "alone")[0]["embedding"])
    embed(json_lines(folder), tmp_path / "out", tiny_vit, plain)
    rows, rejects = stored(tmp_path / "out")
    means = [alone[numbers].mean(0) for numbers in NUMBERS.values() if numbers]
    np.testing.assert_allclose(np.stack(rows["embedding"]), means, atol=1e-5)
    assert list(rows["width"]) == [40, 56, 64]
    assert rejects["reason"].to_dict() == {"b": "empty: the sample has no image"}

    assert run("search", "out", "--image", folder / "2.jpg", "--html", "page.html")[0] == 0
    assert (tmp_path / "page.html").read_text().count("<img") == 4
    status, printed, _ = run("verify", folder / "x.jsonl", "--model", tiny_vit, "--device", "cpu")
    assert (status, printed[:10]) == (0, "Compared 6")
    write_files(folder, {"4.jpg": IMAGES[0]})
    assert embed(folder / "x.jsonl", tmp_path / "out", tiny_vit, plain).changed == ["d"]


def test_tokens_are_stored_only_for_one_image(tmp_path, tiny_vit):
    report = embed(table(struct), tmp_path / "out", tiny_vit, {"features.pooling": "tokens"})
    causes = {reject.id: reject.reason.partition(":")[0] for reject in report.rejects}
    assert (report.embedded, causes) == (1, {"a": "unsupported", "b": "empty", "d": "unsupported"})


def test_keys_are_not_grouped_among_videos(tmp_path):
    with pytest.raises(PatchlineError, match="group_by_key is for still images"):
        shard(tmp_path, media="all")
