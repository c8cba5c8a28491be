"""Whole passes over a live stream, across a fork, inside a `DataLoader`, and over extreme sizes."""

import multiprocessing
import threading

import pytest
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import patchline
from patchline import PatchlineError
from patchline.loaders.engine import Pass
from tests.helpers import encode, jpeg, picture, processor_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
PATIENCE = 60  # seconds, after which a test that would hang fails
FILES = [encode(picture(n, (64, 64)), "PNG" if n % 2 else "JPEG") for n in range(8)] * 10


@pytest.fixture(params=["dali", "pillow"])
def on_cpu(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return {"backend": request.param, "device": "cpu"}


@pytest.mark.parametrize(
    ("options", "length", "needed"),
    [
        ({"batch_size": 1}, 1, 0),
        ({"batch_size": 4}, 4, 0),
        ({"batch_size": 4, "drop_last": True}, 4, 0),
        ({"max_patches": 3 * 64}, 3, 0),
        ({"max_patches": 1000, "batch_size": 2}, 2, 0),
        ({"max_patches": 3 * 64 + 1}, 3, 1),  # Only the next entry shows that this batch is full.
    ],
    ids=str,
)
def test_a_live_streams_full_batch_waits_for_no_later_entry(tmp_path, on_cpu, options, length, needed):
    model = processor_folder(tmp_path, "Qwen2VL", patch_size=8, merge_size=1, min_pixels=64)
    allowed, stalls = threading.Semaphore(length + needed), []

    def camera():
        for index, data in enumerate(FILES[: 3 * length]):
            if not (stalls or allowed.acquire(timeout=PATIENCE)):
                stalls.append(index)
            yield data

    ids = []
    with patchline.Loader(camera(), model, **on_cpu, **options) as loader:
        for batch in loader:
            ids.append(list(map(int, batch.ids)))
            allowed.release(length)
    assert stalls == []
    assert ids == [list(range(start, start + length)) for start in range(0, 3 * length, length)]


def contents(batches):
    return [(batch.ids, batch.pixels.numpy().tobytes()) for batch in batches]


def assert_passes_in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(PATIENCE)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.parametrize("threads", [1, 3], ids=["threads", "processes"])
def test_a_fork_after_a_pass_and_in_the_middle_of_one(vit, on_cpu, threads):
    def makes_a_pass():
        with loader:
            assert contents(loader) == expected

    def cannot_go_on_but_can_start_again():
        with pytest.raises(PatchlineError, match="has forked"):
            next(batches)
        makes_a_pass()

    with patchline.Loader(FILES, vit, batch_size=2, threads=threads, **on_cpu) as loader:
        expected = contents(loader)
        assert_passes_in_a_fork(makes_a_pass)
        first = next(batches := iter(loader))
        assert_passes_in_a_fork(cannot_go_on_but_can_start_again)
        assert contents([first, *batches]) == expected


class Ids(IterableDataset):
    def __init__(self, get_loader):
        self.get_loader = get_loader

    def __iter__(self):
        return (int(id_) for batch in self.get_loader() for id_ in batch.ids)


def through_data_loader(get_loader, workers):
    options = {"multiprocessing_context": "fork", "timeout": PATIENCE} if workers else {}
    return sorted(DataLoader(Ids(get_loader), batch_size=None, num_workers=workers, **options))


def test_a_data_loader_gives_each_image_once_or_raises(vit):
    with patchline.Loader([jpeg()] * 5, vit, device="cpu") as loader:
        assert through_data_loader(lambda: loader, 0) == through_data_loader(lambda: loader, 1) == [*range(5)]
        with pytest.raises(PatchlineError, match="2 workers would yield every image"):
            through_data_loader(lambda: loader, 2)


def test_a_data_loaders_workers_may_be_ranks(vit):
    def own_share():
        return patchline.Loader(FILES, vit, device="cpu", threads=3, rank=get_worker_info().id, world_size=2)

    assert through_data_loader(own_share, 2) == list(range(len(FILES)))


def test_a_pass_that_is_dropped_in_a_thread_on_which_it_waits_does_not_deadlock(vit, on_cpu, monkeypatch):
    dropped, in_time, closed = threading.Event(), [], threading.Event()

    def close(self, original=Pass.close):
        in_time.append(dropped.wait(PATIENCE))
        original(self)
        closed.set()

    monkeypatch.setattr(Pass, "close", close)
    held = [iter(patchline.Loader(FILES, vit, batch_size=2, **on_cpu))]
    next(held[0])
    threading.Thread(target=lambda: (held.clear(), dropped.set())).start()
    assert closed.wait(2 * PATIENCE)
    assert in_time == [True]


@pytest.mark.parametrize(
    "content",
    [
        b"qoif" + b"\xff" * 8 + b"\3\0" + bytes(50),
        b"P6 4000000000 4000000000 255\n" + bytes(99),
        encode(Image.new("L", (1, 12_000_000)), "PNG"),
    ],
    ids=["qoi", "pnm", "line"],
)
def test_sizes_that_overflow_an_integer_are_rejects(vit, on_cpu, content):
    loader = patchline.Loader([jpeg(), content], vit, **on_cpu)
    assert [batch.ids for batch in loader] == [["0"]]
    assert [reject.reason.partition(":")[0] for reject in loader.rejects] == ["too large"]
