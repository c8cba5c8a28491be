"""The video decoder's worker processes, and what happens when they die."""

import gc
import os
import signal
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from patchline.errors import BadImageError
from patchline.loaders.decode.video import decoder as module
from patchline.loaders.decode.video.decoder import VideoDecoder
from tests.clips import clip, decode_all, numbers_of
from tests.loaders.decode.video import faults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are worker processes only on Linux")
DATA = clip(30, "webm", height=47, width=81)


@pytest.fixture(scope="module")
def decoder():
    with closing(VideoDecoder(2, max_pixels=5000)) as decoder:
        yield decoder


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Gives the path of a good video with a name, which `faults.faulty_probe` acts on."""
    monkeypatch.setattr(module, "probe", faults.faulty_probe)

    def named(name):
        (tmp_path / name).write_bytes(DATA)
        return tmp_path / name

    return named


def test_every_kind_of_location_gives_the_same_frames(decoder, tmp_path, monkeypatch):
    expected = np.stack(decode_all(DATA))[[0, 13, 13, 29]]
    decoder.probe(DATA)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "http:a%d.webm").write_bytes(DATA)
    (tmp_path / "shard.tar").write_bytes(b"x" * 512 + DATA + clip(3, "webm"))
    locations = ["http:a%d.webm", tmp_path / "http:a%d.webm", ("shard.tar", 512, len(DATA))]
    locations += [DATA, memoryview(DATA), np.frombuffer(DATA, np.uint8)]
    results = [decoder.decode(location, decoder.probe(location), np.array([0, 13, 13, 29])) for location in locations]
    for frames in results:
        assert frames.dtype == np.uint8
        assert frames.flags.writeable
        assert np.array_equal(frames, expected)


def test_rejects_come_back_with_their_cause_and_leave_nothing_open(decoder):
    info = decoder.probe(DATA)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for data, cause in [(b"", "empty"), (DATA[:-200], "truncated"), (clip(1, height=96), "too large")]:
        with pytest.raises(BadImageError, match=f"^{cause}: "):
            decoder.probe(data)
    with pytest.raises(BadImageError, match=r"^truncated: "):
        decoder.decode(DATA[:-200], info, [0])
    assert numbers_of(decoder.decode(DATA, info, [4])) == [4]
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_wrong_indices_are_the_callers_fault(decoder):
    info = decoder.probe(DATA)
    assert decoder.decode(DATA, info, []).shape == (0, 47, 81, 3)
    for indices in ([-1], [30], [2, 1]):
        with pytest.raises(IndexError, match="must ascend from 0 to 29"):
            decoder.decode(DATA, info, indices)


def test_calls_run_side_by_side_in_processes_without_torch(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "probe", faults.meet)
    with ThreadPoolExecutor(2) as threads:
        pids, modules = zip(*threads.map(decoder.probe, [tmp_path] * 2), strict=True)
    assert len({*pids, os.getpid()}) == 3
    assert "torch" not in modules[0] | modules[1]
    monkeypatch.undo()
    for pid in pids:  # A worker that dies between two files is the fault of neither.
        os.kill(pid, signal.SIGSEGV)
    assert decoder.probe(DATA).num_frames == 30


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("SIGSEGV", BadImageError, "^damaged: it crashes the decoder"),
        ("SIGKILL", MemoryError, "the system killed a worker"),
        ("SIGTERM", BrokenExecutor, "SIGTERM"),
    ],
)
def test_only_a_crash_is_the_fault_of_the_file(decoder, faulty, name, error, message):
    with pytest.raises(error, match=message):
        decoder.probe(faulty(name))
    assert decoder.probe(faulty("good")).num_frames == 30


def test_a_hang_is_a_reject_but_a_slow_disk_or_a_long_video_is_not(decoder, faulty, monkeypatch):
    decoder.probe(faulty("good"))
    monkeypatch.setattr(module, "_HANG_SECONDS", 0.2)
    assert decoder.probe(faulty("slow")).num_frames == 30
    with pytest.raises(BadImageError, match=r"^damaged: it hangs the decoder"):
        decoder.probe(faulty("hang"))


def test_the_calling_thread_decodes_where_no_worker_can_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with closing(VideoDecoder(1)) as decoder:
        assert numbers_of(decoder.decode(DATA, decoder.probe(DATA), [1, 1, 25])) == [1, 1, 25]
    with pytest.raises(RuntimeError, match="closed"):
        decoder.probe(DATA)
