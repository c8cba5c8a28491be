"""Order, ranks and resume, as properties over every kind of source."""

import itertools
import json
import math
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import patchline
from patchline import PatchlineError, Sample
from patchline.loaders.read import Reader
from patchline.loaders.schedule.shuffle import permutation, shuffled_stream
from patchline.loaders.sources.tar import TarShard
from tests.helpers import encode, jpeg, picture, processor_folder, tar_of, write_files

pytestmark = pytest.mark.filterwarnings("ignore:.* no usable image")

SIZES = [(16, 16), (32, 16), (24, 40), (48, 48), (8, 8)]
IMAGES = [encode(picture(n, SIZES[n % 5]), "PNG" if n % 2 else "JPEG") for n in range(10)]
BUDGET = 40  # The images have 1 to 36 patches.
PERMUTATION, MIXED = [5, 2, 6, 4, 7, 0, 3, 1], [2, 1, 3, 5, 4, 6, 0, 7]
STATE = {
    "format_version": 1,
    "data_set": {
        "names": "da1c38aba113be323e479e338c6e98e3",
        "spot_checks": [1118801772, 2635290796, 648488621, 4179358061],
    },
    "order": {"shuffle": True, "seed": 1},
    "epoch": 2,
    "consumed": 2,
    "last_id": None,
    "within": 0,
}


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = processor_folder(tmp_path_factory.mktemp("native"), "Qwen2VL", patch_size=8, merge_size=1, min_pixels=64)
    return patchline.load_processor(folder)


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Case:
    """A data set of some kind, in which input `n` is known by the number in its id."""

    def __init__(self, data, processor, kinds=("list", "tar", "parquet", "stream"), **options):
        self.count = data.draw(st.integers(1, 26), label="count")
        self.bad = data.draw(st.sets(st.integers(1, self.count - 1)), label="bad") if self.count > 1 else set()
        self.good = set(range(self.count)) - self.bad
        self.kind = data.draw(st.sampled_from(kinds), label="kind")
        self.world_size = data.draw(st.integers(1, 4), label="world size")
        batching = [{"batch_size": size} for size in (1, 2, 3, 5)] + [{"max_patches": BUDGET}]
        self.options = options | data.draw(st.sampled_from(batching), label="batching")
        self.options["shuffle_buffer"] = data.draw(st.sampled_from([1, 3, 100]), label="buffer")
        self.processor, self._scratch = processor, tempfile.TemporaryDirectory()
        files = {f"{n}.jpg": b"" if n in self.bad else IMAGES[n % 10] for n in range(self.count)}
        if self.kind in ("list", "stream"):
            samples = [Sample(*pair) for pair in files.items()]
            self.source = samples if self.kind == "list" else Stream(samples)
            return
        self.source = Path(self._scratch.name)
        cuts = sorted({0, self.count, *data.draw(st.sets(st.integers(0, self.count), max_size=4), label="cuts")})
        for start, stop in itertools.pairwise(cuts):
            shard = dict(list(files.items())[start:stop])
            if self.kind == "tar":
                write_files(self.source, {f"{start}.tar": tar_of(shard)})
            else:
                table = pa.table({"id": list(shard), "image": list(shard.values())})
                pq.write_table(table, self.source / f"{start}.parquet", row_group_size=3)

    def loaders(self, world_size=None):
        world_size, route = world_size or self.world_size, {"device": "cpu", "backend": "pillow", "threads": 1}
        return [
            patchline.Loader(self.source, self.processor, rank=rank, world_size=world_size, **route, **self.options)
            for rank in range(world_size)
        ]


def number(id_):
    return int(id_.rpartition("/")[2].removesuffix(".jpg"))


def originals(batches):
    return [number(id_) for batch in batches for id_ in batch.ids[: len(batch) - batch.repeats]]


def rejected(loaders):
    return [number(reject.id) for loader in loaders for reject in loader.rejects]


def contents(batches):
    return [(batch.ids, batch.repeats, batch.pixels.numpy().tobytes()) for batch in batches]


@given(st.data())
def test_in_training_all_ranks_take_the_same_steps(native, data):
    drop_last = data.draw(st.booleans(), label="drop_last")
    case = Case(data, native, shuffle=True, drop_last=drop_last)
    loaders, size = case.loaders(), case.options.get("batch_size")
    has_length = case.kind == "list" or (size and case.kind != "stream")
    lengths = [len(loader) for loader in loaders] if has_length else None
    epochs = [list(loader) for loader in loaders]
    batches, steps = [*itertools.chain(*epochs)], len(epochs[0])

    assert [len(epoch) for epoch in epochs] == (lengths or [steps] * case.world_size) == [steps] * case.world_size
    seen = Counter(originals(batches) + rejected(loaders))
    assert set(seen.values()) <= {1}
    assert set(rejected(loaders)) <= case.bad
    assert {number(id_) for batch in batches for id_ in batch.ids} <= case.good
    if not drop_last:
        assert set(seen) == set(range(case.count))
        assert all(batch.repeats == 0 or len(batch) == 1 for batch in batches)
    if size:
        assert steps == (math.floor if drop_last else math.ceil)(case.count / (size * case.world_size))
        assert all(len(batch) == size if drop_last else 1 <= len(batch) <= size for batch in batches)
        if not case.bad and (drop_last or (size > 1 and case.count >= case.world_size)):
            assert not any(batch.repeats for batch in batches)
    else:
        assert all(0 < len(batch.pixels) == batch.cu_seqlens[-1] <= BUDGET for batch in batches)


@given(st.data())
def test_in_evaluation_every_image_is_seen_exactly_once(native, data):
    limit = data.draw(st.sampled_from([1500, 10**6]), label="max_batch_pixels")
    case = Case(data, native, max_batch_pixels=limit)
    loaders = case.loaders()
    epochs = [list(loader) for loader in loaders]
    assert sorted(number(id_) for epoch in epochs for batch in epoch for id_ in batch.ids) == sorted(case.good)
    assert sorted(rejected(loaders)) == sorted(case.bad)
    assert all(len(batch) == 1 or batch.pixels.numel() <= 3 * limit for epoch in epochs for batch in epoch)
    if case.kind == "list" and not case.bad and limit > 1500:
        assert [len(loader) for loader in loaders] == [len(epoch) for epoch in epochs]


@given(st.data())
def test_a_resumed_loader_goes_on_with_the_same_batches(native, data):
    options = {"shuffle": data.draw(st.booleans()), "drop_last": data.draw(st.booleans()), "seed": 7}
    options["max_batch_pixels"] = data.draw(st.sampled_from([1500, 10**6]))
    case = Case(data, native, augment={"crop": True, "flip": True}, **options)
    rank = data.draw(st.integers(0, case.world_size - 1), label="rank")
    first, second = case.loaders()[rank], case.loaders()[rank]
    first.set_epoch(3)
    states, batches = [json.dumps(first.state_dict())], []
    for batch in first:
        batches.append(batch)
        states.append(json.dumps(first.state_dict()))
    at = data.draw(st.integers(0, len(batches)), label="resume point")
    assert len(states[at]) < 500
    second.load_state_dict(json.loads(states[at]))
    assert contents(second) == contents(batches[at:])
    assert (first.epoch, second.epoch) == (4, 4)
    assert contents(second) == contents(first)


@given(st.data())
def test_resuming_at_another_world_size_loses_and_repeats_nothing(native, data):
    case = Case(data, native, kinds=["list"], shuffle=True)
    before = case.loaders()
    steps = data.draw(st.integers(0, len(before[0])), label="steps")
    batches = [batch for loader in before for batch in itertools.islice(loader, steps)]
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    after = case.loaders(data.draw(st.integers(1, 5), label="new world size"))
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    epochs = [list(loader) for loader in after]
    assert len({len(epoch) for epoch in epochs}) == 1
    assert sorted(originals(itertools.chain(batches, *epochs))) == sorted(case.good)


@settings(max_examples=60)
@given(st.data())
def test_an_evaluation_state_resumes_exactly_or_is_refused(native, data):
    """Each rank stops at a batch of its own, which the limit on pixels may have cut short."""
    case = Case(data, native, max_batch_pixels=data.draw(st.sampled_from([1500, 10**6]), label="max_batch_pixels"))
    before, seen = case.loaders(), []
    for loader in before:
        length = len(list(loader))
        assume(length)  # A rank that has finished, or has not begun, is at the start of an epoch.
        loader.set_epoch(0)
        seen += originals(itertools.islice(loader, data.draw(st.integers(1, length), label="batches")))
    world_size = data.draw(st.just(case.world_size) | st.integers(1, 4), label="new world size")
    batching = data.draw(st.just({}) | st.sampled_from([{"batch_size": 2}, {"batch_size": 4}]), label="new batching")
    case.options |= batching
    after = case.loaders(world_size)
    try:
        for loader, saved in zip(after, itertools.cycle(before)):
            loader.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    except PatchlineError:
        assert batching or world_size != case.world_size
    else:
        assert sorted(seen + originals(itertools.chain(*after))) == sorted(case.good)


def test_a_state_within_a_step_resumes_only_with_the_same_steps(vit):
    def loader(**options):
        return patchline.Loader(IMAGES, vit, device="cpu", **{"batch_size": 5} | options)

    first = loader(max_batch_pixels=2 * 96**2)
    assert next(iter(first)).ids == ["0", "1"]
    state, resumed = first.state_dict(), loader()
    resumed.load_state_dict(state)
    assert [batch.ids for batch in resumed] == [list("234"), list("56789")]
    for options in ({"batch_size": 4}, {"rank": 0, "world_size": 2}, {"even_steps": True}):
        with pytest.raises(PatchlineError, match="lost or repeated"):
            loader(**options).load_state_dict(state)
    for key in state.keys() - {"cuts"}:
        with pytest.raises(PatchlineError, match="not a loader's state"):
            resumed.load_state_dict({name: value for name, value in state.items() if name != key})


@given(st.integers(0, 200), st.integers(1, 12), st.data())
def test_the_shuffle_buffer_resumes_anywhere(count, size, data):
    whole, skip = (
        list(shuffled_stream(lambda start: range(start, count), size, "key", 0)),
        data.draw(st.integers(0, count)),
    )
    assert sorted(whole) == list(range(count))
    assert list(shuffled_stream(lambda start: range(start, count), size, "key", skip)) == whole[skip:]


def test_saved_states_keep_their_meaning(vit):
    """What a released version wrote must lead to the same batches for ever."""
    assert permutation(8, 1, 2).tolist() == PERMUTATION
    assert list(shuffled_stream(lambda start: range(start, 8), 3, "1/2/0", 0)) == MIXED
    loader = small([Sample(str(n), b"P6 1 1 255\n" + bytes([n] * 3)) for n in range(8)], vit, seed=1)
    loader.load_state_dict(STATE)
    assert [int(id_) for batch in loader for id_ in batch.ids] == PERMUTATION[2:]


def small(source, processor, **options):
    defaults = {"batch_size": 2, "device": "cpu", "backend": "pillow", "shuffle": True}
    return patchline.Loader(source, processor, **defaults | options)


def ids(batches):
    return [id_ for batch in batches for id_ in batch.ids]


def test_each_pass_is_a_new_epoch_unless_one_is_set(vit):
    loader = small(IMAGES, vit)
    first, second = ids(loader), ids(loader)
    assert first != second != ids(small(IMAGES, vit, seed=1)) != first
    loader.set_epoch(0)
    assert ids(itertools.islice(loader, 2)) == first[:4]
    assert loader.epoch == 1
    assert ids(loader) == second


def test_one_look_at_a_batch_uses_up_no_epoch_but_a_loop_of_looks_gets_on(vit):
    loader, expected = small(IMAGES, vit), ids(small(IMAGES, vit))
    assert (next(iter(loader)).ids, loader.epoch, ids(loader)) == (expected[:2], 0, expected)
    assert len({tuple(next(iter(loader)).ids) for _ in range(6)}) > 3


def test_setting_the_epoch_of_a_running_pass_leaves_its_state_right(vit):
    loader = small(Stream(IMAGES), vit)
    batches = iter(loader)
    next(batches)
    loader.set_epoch(np.int64(0))
    next(batches)
    assert (loader.state_dict()["epoch"], loader.state_dict()["consumed"]) == (0, 4)


def test_drop_last_drops_other_rows_of_a_single_shard_in_each_epoch(vit, tmp_path):
    pq.write_table(pa.table({"image": IMAGES + IMAGES[:1]}), tmp_path / "a.parquet")
    loader = small(tmp_path, vit, batch_size=4, drop_last=True, rank=0, world_size=2)
    assert len({id_ for _ in range(20) for id_ in ids(loader)}) == 11


def test_a_file_that_was_unreadable_once_leaves_no_trace_in_the_budget(native, tmp_path):
    write_files(tmp_path, {f"{n}.jpg": image for n, image in enumerate(IMAGES)})
    ours, theirs = (small(tmp_path, native, batch_size=None, max_patches=BUDGET) for _ in range(2))
    (tmp_path / "3.jpg").rename(tmp_path / "away")
    len(ours)
    (tmp_path / "away").rename(tmp_path / "3.jpg")
    assert contents(ours) == contents(theirs)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_does_not_wait_for_the_shuffle_buffer(vit):
    def endless():
        for count in itertools.count():
            if count == 10:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.001)
            yield IMAGES[0]

    with pytest.raises(KeyboardInterrupt):
        next(iter(small(endless(), vit, shuffle_buffer=10**6)))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("patchline")]


def test_set_epoch_keeps_a_loaded_position_only_for_its_own_epoch(vit):
    loader = small(IMAGES, vit)
    whole = ids(loader)
    after_the_epoch, second = loader.state_dict(), ids(loader)
    loader.set_epoch(0)
    next(iter(loader))
    within = loader.state_dict()
    for state, epoch, expected in [(within, 0, whole[2:]), (within, 1, second), (after_the_epoch, None, second)]:
        loader.load_state_dict(state)
        if epoch is not None:
            loader.set_epoch(epoch)
        assert ids(loader) == expected


def test_resuming_reads_nothing_that_was_skipped(vit, tmp_path, monkeypatch):
    write_files(tmp_path, {f"{s}.tar": tar_of({f"{n}.jpg": IMAGES[n] for n in range(10)}) for s in range(8)})
    probed, opened, probe, open_shard = [], [], Reader.__call__, TarShard.__iter__
    for source in (IMAGES * 8, tmp_path):
        loader = small(source, vit, shuffle_buffer=3)
        list(itertools.islice(loader, 37))
        resumed = small(source, vit, shuffle_buffer=3)
        resumed.load_state_dict(loader.state_dict())
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "__call__", lambda self, chunk: probed.extend(chunk.samples) or probe(self, chunk))
            patch.setattr(TarShard, "__iter__", lambda self: opened.append(self.name) or open_shard(self))
            patch.setattr(TarShard, "measure", None)  # The counts come from the cache.
            assert sorted(ids(resumed)) == sorted(item.id for item in probed)
        assert len(probed) == 6
        probed.clear()
    assert 1 <= len(opened) <= 2


def test_each_rank_reads_only_its_own_shards(vit, tmp_path, monkeypatch):
    write_files(tmp_path, {f"{s}.tar": tar_of({f"{n}.jpg": IMAGES[n] for n in range(4)}) for s in range(8)})
    opened, open_shard = [], TarShard.__iter__
    monkeypatch.setattr(TarShard, "__iter__", lambda self: opened.append(self.name) or open_shard(self))
    assert len({id_ for rank in range(4) for id_ in ids(small(tmp_path, vit, rank=rank, world_size=4))}) == 32
    assert len(opened) <= 8 + 4  # Two ranks share a shard where their stretches meet.


def test_a_shard_that_vanishes_costs_rejects_and_no_steps(vit, tmp_path):
    write_files(tmp_path, {f"{s}.tar": tar_of({f"{n}.jpg": IMAGES[n] for n in range(4)}) for s in range(3)})
    loader = small(tmp_path, vit)
    assert len(loader) == 6
    (tmp_path / "1.tar").unlink()
    assert (len(list(loader)), len(loader.rejects)) == (6, 4)


def test_a_state_from_elsewhere_is_refused(vit, tmp_path):
    def state_of(source, **options):
        next(iter(loader := small(source, vit, **options)))
        return loader.state_dict()

    shards = write_files(tmp_path, {"a.tar": tar_of({f"{n}.jpg": image for n, image in enumerate(IMAGES)})})
    for state, loader, message in [
        (state_of(IMAGES[:9]), small(IMAGES, vit), "another data set"),
        (state_of(IMAGES[::-1]), small(IMAGES, vit), "another data set"),
        (state_of(IMAGES, seed=4), small(IMAGES, vit), "seed=4, not 0"),
        (state_of(shards, rank=0, world_size=2), small(shards, vit), "world_size=2, not 1"),
        (state_of(shards), small(shards, vit, rank=0, world_size=2), "world_size=1, not 2"),
        ({"epoch": 1}, small(IMAGES, vit), "not a loader's state"),
    ]:
        with pytest.raises(PatchlineError, match=message):
            loader.load_state_dict(state)
    small([b"", *IMAGES[1:]], vit).load_state_dict(state_of(IMAGES))
    stream = small(Stream([Sample(f"x{n}", image) for n, image in enumerate(IMAGES)]), vit)
    stream.load_state_dict(state_of(Stream(IMAGES)))
    with pytest.raises(PatchlineError, match="another data set"):
        next(iter(stream))


def test_a_token_budget_packs_without_padding(native, route):
    sizes = [(64, 64), (128, 64), (200, 200), (64, 128), (64, 64), (96, 96)]
    loader = patchline.Loader([jpeg(0, size) for size in sizes], native, max_patches=256, **route)
    assert len(loader) == 3
    first, second, third = loader
    assert (first.ids, second.ids, third.ids) == (["0", "1"], ["3", "4"], ["5"])
    assert (first.cu_seqlens.tolist(), first.max_seqlen, len(first.pixels)) == ([0, 64, 192], 128, 192)
    assert (first.cu_seqlens.dtype, first.cu_seqlens.device) == (torch.int32, first.pixels.device)
    assert [(reject.id, "625 patches" in reject.reason) for reject in loader.rejects] == [("2", True)]


def test_training_on_nothing_but_rejects_is_an_error(vit):
    with pytest.raises(PatchlineError, match=r"no usable image.*empty"):
        list(small([b""] * 5, vit, rank=1, world_size=2))
    with pytest.warns(UserWarning, match=r"rank 1 no usable image.*empty"):
        list(small([b""] * 5, vit, rank=1, world_size=2, shuffle=False))
