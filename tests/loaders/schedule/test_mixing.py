"""Mixtures and subsets under shuffling, ranks and resume. The properties take steps without decoding them."""

import itertools
import json
from collections import Counter
from threading import Event

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import patchline
from patchline import PatchlineError, Sample, open_source
from patchline.configs.job import LoaderConfig
from patchline.loaders.schedule import mixing
from patchline.loaders.schedule.order import Order, Position
from patchline.loaders.sources import open_mixture
from tests.helpers import jpeg, processor_folder, reasons, tar_of, write_files

QUICK = {"device": "cpu", "backend": "pillow", "threads": 1}
FILES = {f"{n}.jpg": jpeg(n, (8 + 8 * (n % 3), 16)) for n in range(12)}
KINDS = ("folder", "tar", "parquet")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = processor_folder(tmp_path_factory.mktemp("native"), "Qwen2VL", patch_size=8, merge_size=1, min_pixels=64)
    return patchline.load_processor(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same twelve images as a folder, as three tar shards and as three Parquet files."""
    root = tmp_path_factory.mktemp("mixing")
    write_files(root / "folder", FILES)
    (root / "parquet").mkdir()
    for start, stop in itertools.pairwise((0, 5, 6, 12)):
        shard = dict(list(FILES.items())[start:stop])
        write_files(root, {f"tar/{start}.tar": tar_of(shard)})
        pq.write_table(
            pa.table({"id": list(shard), "image": list(shard.values())}), root / f"parquet/{start}.parquet", 2
        )
    return root


class Stream:
    def __iter__(self):
        return itertools.starmap(Sample, FILES.items())


def draw_subset(data, root, kinds=KINDS):
    kind = data.draw(st.sampled_from(kinds), label="kind")
    source = Stream() if kind == "stream" else root / kind
    ids = [item.id for item in open_source(source)]
    kept = data.draw(st.sets(st.sampled_from(ids), min_size=1), label="kept")
    return open_source(source, **data.draw(st.sampled_from([{"include": kept}, {"exclude": set(ids) - kept}]))), kept


def draw_config(data, **options):
    batching = data.draw(st.sampled_from([{"batch_size": 1}, {"batch_size": 3}, {"max_patches": 9}]))
    shuffling = {"shuffle": data.draw(st.booleans()), "shuffle_buffer": data.draw(st.sampled_from([2, 100]))}
    return LoaderConfig(**batching | shuffling | options)


def steps_of(order, epoch, rank=0, world_size=1, start=None):
    steps = order.steps(epoch, start or Position(), rank, world_size, Event())
    return [([(x.metadata.get("source_index"), x.id, getattr(x, "turn", 0)) for x in s.samples], s.tag) for s in steps]


@settings(max_examples=40)
@given(st.data())
def test_ranks_share_a_subset_in_even_steps(root, native, data):
    subset, kept = draw_subset(data, root, (*KINDS, "stream"))
    order, world_size = Order(subset, native, draw_config(data, even_steps=True)), data.draw(st.integers(1, 3))
    ranks = [steps_of(order, 1, rank, world_size) for rank in range(world_size)]
    assert sorted(id_ for steps in ranks for inputs, _ in steps for _, id_, _ in inputs) == sorted(kept)
    assert {len(steps) for steps in ranks} == {order.length(1, 0, world_size) or len(ranks[0])}
    at = data.draw(st.integers(1, len(ranks[-1])))
    assert steps_of(order, 1, world_size - 1, world_size, ranks[-1][at - 1][1]) == ranks[-1][at:]


@settings(max_examples=40)
@given(st.data())
def test_ranks_give_each_source_its_share_and_all_its_images_before_any_repeats(root, native, data):
    subsets, kept = zip(*(draw_subset(data, root) for _ in range(data.draw(st.integers(1, 3)))), strict=True)
    weights = [data.draw(st.sampled_from([0.1, 1, 2.5])) for _ in subsets]
    order = Order(open_mixture(subsets, weights), native, draw_config(data, even_steps=True))
    world_size, total, seen = data.draw(st.integers(1, 3)), sum(map(len, kept)), []
    for epoch in range(3):
        ranks = [steps_of(order, epoch, rank, world_size) for rank in range(world_size)]
        assert {len(steps) for steps in ranks} == {order.length(epoch, 0, world_size) or len(ranks[0])}
        seen += [entry for steps in ranks for inputs, _ in steps for entry in inputs]
        assert len(set(seen)) == len(seen) == (epoch + 1) * total
        for index, ids in enumerate(kept):
            counts = Counter(id_ for source, id_, _ in seen if source == index)
            assert counts.keys() <= ids
            assert abs(counts.total() - len(seen) * weights[index] / sum(weights)) <= 1
            assert max(counts[id_] for id_ in ids) - min(counts[id_] for id_ in ids) <= 1


@settings(max_examples=60)
@given(st.data())
def test_a_mixture_resumes_at_any_step(root, native, data):
    subsets = [draw_subset(data, root, (*KINDS, "stream"))[0] for _ in range(2)]
    mixture = open_mixture(subsets, [data.draw(st.sampled_from([0.2, 1, 3])), 1])
    config, world_size = draw_config(data, drop_last=data.draw(st.booleans())), data.draw(st.integers(1, 3))
    rank = data.draw(st.integers(0, world_size - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixing, "_BLOCK", data.draw(st.sampled_from([4, 4096])))
        steps = steps_of(Order(mixture, native, config), 2, rank, world_size)
        for at in range(0, len(steps), len(steps) // 3 + 1):
            assert steps_of(Order(mixture, native, config), 2, rank, world_size, steps[at][1]) == steps[at + 1 :]


def test_every_step_and_every_rank_has_the_weights(native):
    sources = [[Sample(str(n), b"") for n in range(count)] for count in (9000, 1000)]
    order = Order(open_mixture(sources, [1, 1]), native, LoaderConfig(batch_size=50, shuffle=True))
    ranks = [[sum(x[0] for x in inputs) for inputs, _ in steps_of(order, 0, rank, 2)] for rank in range(2)]
    assert {first + second for first, second in zip(*ranks, strict=True)} == {50}
    assert 2400 < sum(ranks[0]) < 2600


def test_the_order_that_saved_states_rely_on(root, native):
    config = LoaderConfig(batch_size=24, shuffle=True, seed=5, shuffle_buffer=3)
    ((inputs, _),) = steps_of(Order(open_mixture([root / "folder", root / "tar"], [1, 2]), native, config), 1)
    found = " ".join("ab"[source] + id_.rpartition("/")[2].removesuffix(".jpg") for source, id_, _ in inputs)
    assert found == "b0 a0 b11 b2 a9 b3 b1 b6 a7 b5 a4 b4 b4 b6 a6 a4 b3 b7 b10 a1 b11 b9 a0 b8"


def test_a_stream_ends_the_epoch(root, vit):
    loader = patchline.Loader([Stream(), root / "tar"], vit, weights=[1, 3], shuffle=True, **QUICK)
    first, second = ([id_ for batch in loader for id_ in batch.ids] for _ in range(2))
    assert sorted(id_ for id_ in first if id_ in FILES) == sorted(FILES)
    assert 48 <= len(first) <= 52
    assert first != second
    with pytest.raises(TypeError, match="not known"):
        len(loader)


def test_a_loader_resumes_with_the_same_pixels_and_refuses_other_weights(root, vit, monkeypatch):
    monkeypatch.chdir(root)  # Crops are drawn from the ids, which start with the paths as they are given.

    def loader(weights, sources=("folder", "tar"), **options):
        options |= {"shuffle": True, "augment": {"crop": True}, "batch_size": 5}
        return patchline.Loader(list(sources), vit, weights=weights, **options, **QUICK)

    def pixels(batches):
        return [image.numpy().tobytes() for batch in batches for image in batch.pixels]

    first, second = loader([0.7, 0.3]), loader([7, 3])
    batches = iter(first)
    before = pixels(itertools.islice(batches, 2))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    after = pixels(batches)
    assert pixels(second) == after
    assert len(set(before + after)) == 24  # The folder's images that come twice have two crops.
    for saved in (state, first.state_dict()):
        with pytest.raises(PatchlineError, match=r"weights=\[0.7, 0.3\], not \[0.5, 0.5\]"):
            loader([1, 1]).load_state_dict(saved)
    for other in (loader(None), loader([7, 3], ("tar", "folder")), loader([7, 3], ("folder", "parquet"))):
        with pytest.raises(PatchlineError, match="another data set"):
            other.load_state_dict(state)


def test_sources_with_the_same_ids_keep_their_own_patch_counts(native):
    sources = [[jpeg(0, size)] * 4 for size in ((8, 8), (16, 16))]
    loader = patchline.Loader(sources, native, weights=[1, 1], max_patches=5, **QUICK)
    assert [(len(batch.pixels), batch.column("source_index").tolist()) for batch in loader] == [(5, [0, 1])] * 4
    assert len(loader) == 4


def test_stand_ins_keep_a_mixture_even(tmp_path, vit):
    write_files(tmp_path, {"bad.tar": tar_of({"a.jpg": b"", "b.jpg": b""}), "good/cat/1.jpg": jpeg()})
    sources = [tmp_path / "bad.tar", tmp_path / "good"]
    loader = patchline.Loader(sources, vit, weights=[9, 1], batch_size=1, shuffle=True, labels="source_index", **QUICK)
    assert [(batch.labels.tolist(), batch.repeats) for batch in loader] == [([1], 1)] * 3
    assert len(reasons(loader)) == 2


def test_a_job_file_mixes_a_subset(root, vit, tmp_path):
    job = f"source: {{root: {root}, paths: [folder, tar, parquet], include: kept.txt}}\nmodel: {vit}\n"
    job += "loader.weights: [1, 2, 0]"
    write_files(tmp_path, {"job.yaml": job, "kept.txt": "folder/3.jpg\nfolder/4.jpg\ntar/5.tar/5.jpg\n"})
    (batch,) = patchline.Loader.from_config(tmp_path / "job.yaml", **QUICK)
    assert batch.ids == ["tar/5.tar/5.jpg", "folder/3.jpg", "tar/5.tar/5.jpg"]
    with pytest.raises(PatchlineError, match="source 2 of the mixture, parquet, has no images"):
        list(patchline.Loader.from_config(tmp_path / "job.yaml", {"loader.weights": [1, 1, 1]}, **QUICK))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "1 numbers for 2 sources"),
        ([1, -1], "loader.weights.1 is -1"),
        ([1, float("nan")], "finite"),
        ([0, 0], "above 0"),
        (0.5, "valid list"),
    ],
)
def test_bad_weights(root, vit, weights, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.Loader([root / "folder", root / "tar"], vit, weights=weights, **QUICK)
