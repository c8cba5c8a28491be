"""Data sets of Hugging Face's `datasets`: in memory, mapped from disk, and streamed."""

import pickle
import shutil

import datasets
import numpy as np
import pytest

import patchline
from benchmarks.data_sets import write_dataset
from patchline import PatchlineError
from patchline.loaders.sample import read_bytes
from patchline.loaders.sources.members import MemoryRange
from tests.helpers import assert_same_pixels, jpeg, load_all, write_files

JPEGS = [jpeg(seed) for seed in range(9)]


@pytest.fixture(scope="module")
def dataset():
    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(9)})
    cells = [{"bytes": content, "path": f"{n}.jpg"} for n, content in enumerate(JPEGS)]
    return datasets.Dataset.from_dict({"photo": cells, "label": range(9)}, features)


@pytest.fixture(scope="module")
def saved(dataset, tmp_path_factory):
    dataset.save_to_disk(folder := tmp_path_factory.mktemp("saved"), num_shards=3)
    return folder


def rows(source):
    return [(x.id, read_bytes(x, 10**6), x.metadata["label"]) for x in patchline.open_source(source)]


def expected(labels):
    return [(str(position), JPEGS[label], label) for position, label in enumerate(labels)]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.select(range(2, 7)),
        lambda x: x.select([8, 0, 8]),
        lambda x: (
            x.shuffle(0, keep_in_memory=True).filter(lambda row: row["label"] % 2, keep_in_memory=True).shard(2, 1)
        ),
        lambda x: datasets.concatenate_datasets([x.select([5, 1]), x]).with_format("numpy"),
    ],
)
def test_the_stored_bytes_in_the_data_sets_order(dataset, saved, change):
    for changed in map(change, (dataset, datasets.load_from_disk(saved))):
        assert rows(changed) == expected(changed.with_format(None)["label"])


def test_the_extension_alone_hands_the_bytes_to_each_decoder(dataset, saved, vit, route, monkeypatch):
    monkeypatch.delattr(MemoryRange, "read")
    files = load_all(JPEGS * 2, vit, **route)[0]
    pixels, metadata, _ = load_all([dataset, saved], vit, **route)
    assert_same_pixels(pixels, files)
    assert metadata["4"] == metadata[f"{saved}/4"] == {"label": 4, "path": "4.jpg"}


def test_an_image_folder_holds_only_paths(tmp_path):
    write_files(tmp_path / "in", {"a/1.jpg": JPEGS[0], "b/1.jpg": JPEGS[1]})
    paths = sorted(map(str, tmp_path.glob("in/*/*")))
    dataset = datasets.Dataset.from_dict({"image": paths, "label": [0, 1]}).cast_column("image", datasets.Image())
    assert rows(dataset) == rows(dataset.to_iterable_dataset()) == expected([0, 1])


def test_a_saved_folder_and_its_samples_in_another_process(saved):
    assert rows(saved) == expected(range(9))
    sent = pickle.dumps(list(patchline.open_source(saved)))
    assert len(sent) < len(JPEGS[0])
    assert rows(pickle.loads(sent)) == expected(range(9))


def test_the_benchmarks_folder_is_one_that_datasets_reads(tmp_path):
    folder = write_dataset(tmp_path / "data", [("jpg", content) for content in JPEGS], 9)
    assert rows(folder) == rows(datasets.load_from_disk(folder)) == expected(range(9))


@pytest.mark.parametrize("damage", [lambda x: x.unlink(), lambda x: x.write_bytes(x.read_bytes()[:-2000])])
def test_a_lost_or_cut_file_is_named(saved, tmp_path, damage):
    damage(shutil.copytree(saved, tmp_path / "copy") / "data-00001-of-00003.arrow")
    with pytest.raises(PatchlineError, match=r"data-00001-of-00003\.arrow is unreadable"):
        patchline.open_source(tmp_path / "copy")


def test_what_would_be_left_out_is_an_error(dataset, tmp_path):
    splits = datasets.DatasetDict(train=dataset, test=dataset)
    splits.save_to_disk(tmp_path)
    for source, problem in [
        (splits, r"has the splits \['train', 'test'\]"),
        (tmp_path, r"has the splits \['test', 'train'\]"),
        (dataset.with_transform(dict), "has a transform"),
        (dataset.cast_column("photo", datasets.Image(mode="L")), "to the mode L"),
    ]:
        with pytest.raises(PatchlineError, match=problem):
            patchline.open_source(source)


def test_a_stream_gives_bytes_and_follows_its_epoch(dataset):
    stream = dataset.to_iterable_dataset(3).shuffle(0).with_format("torch")
    source, orders = patchline.open_source(stream), []
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        orders.append([int(row["label"]) for row in stream])
        assert rows(source) == expected(orders[-1])
    assert orders[0] != orders[1]


@pytest.mark.parametrize("keeps_features", [False, True])
def test_what_a_streams_map_makes_is_not_encoded_again(dataset, vit, keeps_features):
    features = dataset.features if keeps_features else None
    stream = dataset.to_iterable_dataset().filter(lambda row: row["photo"].width > 0 and row["label"] < 3)
    stream = stream.map(lambda row: {"photo": row["photo"].rotate(10)}, features=features)
    arrays = [np.asarray(dataset[n]["photo"].rotate(10)) for n in range(3)]
    assert_same_pixels(load_all(stream, vit, backend="pillow")[0], load_all(arrays, vit, backend="pillow")[0])
