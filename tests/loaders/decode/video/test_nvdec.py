"""NVDEC gives the CPU's pixels, and whatever it cannot do costs no file. Without a GPU, a stand-in takes its place."""

import contextlib
import functools
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import numpy as np
import pytest

from patchline.errors import BadImageError
from patchline.loaders.decode.video import nvdec, nvdec_worker
from patchline.loaders.decode.video.decoder import VideoDecoder
from patchline.loaders.probe.video import probe
from tests.clips import clip, decode_all, numbered_frame, numbers_of, remux, with_broken_packet
from tests.loaders.decode.video import software_nvdec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are worker processes only on Linux")
COUNT = 40
SIZE = {"height": 180, "width": 328}  # NVDEC takes no tiny frames. Neither side is a whole number of blocks.
make = functools.partial(clip, COUNT, **SIZE)
UNEVEN = [number + 7 * (number // 5) for number in range(COUNT)]
ON_NVDEC = {
    "untagged": make,
    "bt601": lambda: make(matrix="bt601"),
    "bt709": lambda: make(matrix="bt709"),
    "full range": lambda: make(matrix="bt709", full_range=True),
    "a rotation tag": lambda: make(rotation=90),
    "a pyramid of B-frames": lambda: make(b_frames=5),
    "open GOPs": lambda: make(open_gop=True, b_frames=3, gop=10),
    "variable rate": lambda: make(times=UNEVEN),
    "an edit list": lambda: clip([900] * 17 + [*range(COUNT)], times=range(-17, COUNT), **SIZE),
    "mkv": lambda: make("matroska", open_gop=True),
    "ts": lambda: make("mpegts"),
    "hevc": lambda: make(codec="libx265", open_gop=True, b_frames=3, gop=10),
    "10-bit hevc": lambda: make(codec="libx265", pixel_format="yuv420p10le", matrix="bt2020"),
    "vp9": lambda: make("webm"),
    "vp9 in bt709 and full range": lambda: make("webm", matrix="bt709", full_range=True),
}
ON_THE_CPU = {
    "10-bit h264": lambda: make(pixel_format="yuv420p10le"),
    "av1": lambda: clip(COUNT, codec="libsvtav1", height=64),
    "an odd size": lambda: clip(COUNT, "webm", height=181, width=327),
    "interlaced": lambda: make(codec_parameters="interlaced=1"),
    "mpeg-4": lambda: make("avi"),
}


class WatchedDecoder(VideoDecoder):
    """Its NVDEC has started, takes a format's first video, and notes whether it has decoded each one."""

    def __init__(self, set_up):
        super().__init__(8, gpu=0)
        self.outcomes = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nvdec_worker, "set_up", set_up)
            self._nvdec._reserve(None)
            self._nvdec._starting.join()

    def _decode_on_nvdec(self, *arguments):
        block = super()._decode_on_nvdec(*arguments)
        self.outcomes.append(block is not None)
        return block

    def frames(self, data, indices):
        return self.decode(data, probe(data), indices)


@pytest.fixture(autouse=True, scope="module")
def _no_waiting():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvdec, "_VIDEOS_BEFORE_NVDEC", 0)
        yield


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def running(request, _no_waiting):
    set_up = nvdec_worker.set_up if request.param == "cuda" else software_nvdec.set_up_and_grow
    with closing(WatchedDecoder(set_up)) as decoder:
        yield decoder


@pytest.fixture
def decoder(running):
    running.outcomes.clear()
    return running


@pytest.mark.parametrize("kind", ON_NVDEC | ON_THE_CPU)
def test_any_choice_of_frames_has_the_pixels_of_the_cpu(decoder, kind):
    data = (ON_NVDEC | ON_THE_CPU)[kind]()
    expected = np.stack(decode_all(data))
    generator = random.Random(0)
    for indices in [range(COUNT), [COUNT - 1], *(sorted(generator.choices(range(COUNT), k=4)) for _ in range(4))]:
        assert np.array_equal(decoder.frames(data, indices), expected[indices])
    assert decoder.outcomes == [kind in ON_NVDEC] * 6


def test_videos_share_decoders_without_mixing_their_frames(decoder):
    videos = {first: clip(range(first, first + COUNT), **SIZE) for first in range(0, 400, 100)}
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda first: numbers_of(decoder.frames(videos[first], [0, 15, 39])), [*videos] * 8)
        assert list(found) == [[first, first + 15, first + 39] for first in videos] * 8
    assert any(decoder.outcomes)


def test_engines_are_shared_out_among_processes_and_as_many_videos_again_may_wait(monkeypatch):
    data, decoding, go_on = make(), [], threading.Event()
    info, real_ask = probe(data), nvdec._ask

    def ask(process, *arguments):
        decoding.append(process)
        go_on.wait(60)
        return real_ask(process, *arguments)

    monkeypatch.setattr(nvdec, "_ask", ask)
    with closing(WatchedDecoder(software_nvdec.set_up_three_engines)) as decoder, ThreadPoolExecutor(13) as threads:
        futures = [threads.submit(decoder.decode, data, info, [index]) for index in range(13)]
        next(as_completed(futures, 60))  # This one found no room, and went to the CPU.
        assert sorted(Counter(decoding).values()) == [2, 4]
        go_on.set()
        assert [numbers_of(future.result()) for future in futures] == [[index] for index in range(13)]
    assert decoder.outcomes == [False] + [True] * 12


def test_a_further_process_that_does_not_start_leaves_the_first_at_work(monkeypatch):
    real_set_up = nvdec.Nvdec._set_up

    def only_the_first(self, process):
        if process is not self._processes[0]:
            raise MemoryError
        return real_set_up(self, process)

    monkeypatch.setattr(nvdec.Nvdec, "_set_up", only_the_first)
    with pytest.warns(UserWarning, match="engines stay idle.*MemoryError"):
        decoder = WatchedDecoder(software_nvdec.set_up_three_engines)
    with closing(decoder):
        assert (numbers_of(decoder.frames(make(), [7])), decoder.outcomes) == ([7], [True])


def test_videos_that_wait_for_a_worker_that_fails_go_to_the_cpu(monkeypatch):
    monkeypatch.setattr(nvdec_worker, "start_decoding", software_nvdec.hang)
    data = make()
    with closing(WatchedDecoder(software_nvdec.set_up)) as decoder, ThreadPoolExecutor(4) as threads:
        monkeypatch.setattr(nvdec, "_HANG_SECONDS", 1)
        with pytest.warns(UserWarning, match="without NVDEC"):
            found = list(threads.map(lambda index: numbers_of(decoder.frames(data, [index])), range(4)))
    assert found == [[0], [1], [2], [3]]


def test_frames_keep_their_memory_while_any_view_of_them_lives(decoder):
    data = make()
    kept = decoder.frames(data, [3, 4])[1:, ::-1][:, ::-1]
    addresses = {decoder.frames(data, [7, 8]).ctypes.data for _ in range(3)}
    assert (numbers_of(kept), len(addresses)) == ([4], 1)


def test_parameters_from_within_one_video_do_not_reach_the_next(decoder):
    noise = np.random.default_rng(0).integers(0, 40, (SIZE["height"], SIZE["width"], 3), np.uint8)
    pictures = [numbered_frame(number, **SIZE) // 2 + noise for number in range(24)]
    plain = clip(pictures, b_frames=0)
    others = []
    remux(clip(pictures, b_frames=0, codec_parameters="cabac=0:repeat-headers=1"), change=lambda _, x: others.append(x))

    def second_half_from_the_other(number, packet):
        return packet if number < 12 else others[number]

    changing = remux(plain, change=second_half_from_the_other)
    assert probe(changing).format == probe(plain).format
    assert np.array_equal(decoder.frames(changing, [23])[0], decode_all(changing)[23])
    assert np.array_equal(decoder.frames(plain, [5])[0], decode_all(plain)[5])
    assert decoder.outcomes == [True, True]


def test_the_cpu_judges_what_nvdec_cannot_decode(decoder):
    good = make(b_frames=0)
    assert numbers_of(decoder.frames(with_broken_packet(good, COUNT - 1), [COUNT - 1])) == [COUNT - 2]
    assert numbers_of(decoder.frames(good, [20])) == [20]
    with pytest.raises(BadImageError, match=r"^damaged: "):
        decoder.frames(with_broken_packet(good, 14), [20])
    assert numbers_of(decoder.frames(good, [20])) == [20]
    assert decoder.outcomes == [False, True, False, True]


def test_a_format_that_is_always_refused_is_tried_ever_more_rarely(monkeypatch):
    data = make()
    with closing(WatchedDecoder(software_nvdec.set_up)) as decoder:
        tried = []
        monkeypatch.setattr(nvdec, "_ask", lambda _, __, ___, indices, ____: tried.extend(indices) or "refused")
        for index in range(16):
            decoder.frames(data, [index])
    assert tried == [0, 1, 3, 12]


def test_a_slow_video_is_no_hang(monkeypatch):
    monkeypatch.setattr(nvdec_worker, "start_decoding", software_nvdec.crawl)
    with closing(WatchedDecoder(software_nvdec.set_up)) as decoder:
        monkeypatch.setattr(nvdec, "_HANG_SECONDS", 1)
        assert (numbers_of(decoder.frames(make(gop=250), [COUNT - 1])), decoder.outcomes) == ([COUNT - 1], [True])


def test_a_pipe_that_a_forked_child_holds_open_delays_nothing(monkeypatch):
    real_pipe = os.pipe
    with closing(WatchedDecoder(software_nvdec.set_up)) as decoder, contextlib.ExitStack() as held:
        data = make()
        info = decoder.probe(data)

        def inherited_pipe():
            reading, writing = real_pipe()
            held.callback(os.close, os.dup(writing))
            return reading, writing

        monkeypatch.setattr(os, "pipe", inherited_pipe)
        assert (numbers_of(decoder.decode(data, info, [5])), decoder.outcomes) == ([5], [True])


def test_closing_does_not_wait_for_a_start_that_hangs(monkeypatch):
    monkeypatch.setattr(nvdec_worker, "set_up", software_nvdec.stall)
    monkeypatch.setattr(nvdec, "_HANG_SECONDS", 3600)
    with closing(nvdec.Nvdec(0, threads=1)) as engines:
        assert engines._processes[0].start()
        with engines.place_for(probe(make())) as process:
            assert process is None
    assert not engines._starting.is_alive()


@pytest.mark.parametrize(
    "fault",
    [
        software_nvdec.crash,
        software_nvdec.hang,
        software_nvdec.stall,
        software_nvdec.lack_handles,
        software_nvdec.lose_the_decoders,
    ],
)
def test_a_fault_of_the_worker_costs_no_file(monkeypatch, fault):
    monkeypatch.setattr(nvdec_worker, "start_decoding", fault)
    with closing(WatchedDecoder(software_nvdec.set_up)) as decoder:
        monkeypatch.setattr(nvdec, "_HANG_SECONDS", 0.2)
        with pytest.warns(UserWarning, match="without NVDEC.*its worker process has failed"):
            assert numbers_of(decoder.frames(make(), [7])) == [7]
        assert numbers_of(decoder.frames(make(), [8])) == [8]


def test_a_machine_without_nvdec_gets_one_warning_and_its_frames():
    with closing(VideoDecoder(1, gpu=99)) as decoder, pytest.warns(UserWarning, match="NVIDIA_DRIVER_CAP") as caught:  # noqa: PT031
        for index in (3, 4):
            assert numbers_of(decoder.decode(make(), probe(make()), [index])) == [index]
            decoder._nvdec._starting.join()
    assert len(caught) == 1


def test_a_rare_format_does_not_start_nvdec(monkeypatch):
    monkeypatch.setattr(nvdec, "_VIDEOS_BEFORE_NVDEC", 2)
    with closing(nvdec.Nvdec(0, threads=1)) as engines:
        for info in [probe(make()), probe(make(matrix="bt709"))] * 2:
            with engines.place_for(info) as process:
                assert process is None
        assert engines._starting is None


def test_the_decoders_that_were_used_last_are_kept_and_a_failed_one_is_not(monkeypatch):
    monkeypatch.setattr(nvdec_worker, "_new_decoder", lambda stream, gpu: object())
    kept = nvdec_worker.KeptDecoders(0, limit=2)

    def borrowed(stream):
        with kept.borrow(stream) as decoder:
            return decoder

    first, second = borrowed("a"), borrowed("b")
    assert borrowed("a") is first
    borrowed("c")
    assert borrowed("a") is first
    assert borrowed("b") is not second
    with pytest.raises(OSError, match="lost"), kept.borrow("a"):
        raise OSError("lost")
    assert borrowed("a") is not first
