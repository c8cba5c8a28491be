"""The hardware decoder's failures, with a stand-in for nvJPEG. test_call.py compares the real one's pixels."""

import functools
from unittest import mock

import pytest
import torch

from patchline.loaders.call import nvjpeg
from patchline.loaders.chunk import Route

NO_MEMORY, NO_HARDWARE, BAD_JPEG = 5, 7, 3
FILE = nvjpeg.Jpeg(0, b"jpeg", 90, 120)


class StandIn:
    """Every function succeeds, unless `statuses` has another result for its next call."""

    def __init__(self):
        self.calls, self.statuses = [], {}
        self.size, self.refusal = (FILE.width, FILE.height), 0

    def __getattr__(self, name):
        def function(*arguments):
            self.calls.append(name)
            if name == "nvjpegJpegStreamGetFrameDimensions":
                arguments[1]._obj.value, arguments[2]._obj.value = self.size
            if name == "nvjpegDecodeBatchedSupported":
                arguments[2]._obj.value = self.refusal
            return self.statuses.pop(name, 0)

        return function


@pytest.fixture
def library(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(nvjpeg, "load_nvjpeg", lambda: stand_in)
    monkeypatch.setattr(nvjpeg, "dali_problem", lambda device: None)
    monkeypatch.setattr(nvjpeg, "_open", functools.cache(nvjpeg._open.__wrapped__))
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: mock.Mock(cuda_stream=0))
    monkeypatch.delenv("PATCHLINE_NO_HARDWARE_DECODER", raising=False)
    return stand_in


def decoder():
    return nvjpeg.hardware_decoder(torch.device("cpu"), Route.SUBSAMPLED)


def test_a_gpu_without_the_hardware_is_asked_once(library):
    library.statuses["nvjpegCreateEx"] = NO_HARDWARE
    assert (decoder(), decoder(), library.calls) == (None, None, ["nvjpegCreateEx"])


def test_a_start_without_enough_memory_is_undone_and_tried_again(library):
    library.statuses["nvjpegDecodeBatchedPreAllocate"] = NO_MEMORY
    assert decoder() is None
    assert library.calls[-3:] == ["nvjpegJpegStreamDestroy", "nvjpegJpegStateDestroy", "nvjpegDestroy"]
    assert decoder() is decoder() is not None


def test_the_switch_turns_the_decoder_off(library, monkeypatch):
    monkeypatch.setenv("PATCHLINE_NO_HARDWARE_DECODER", "1")
    assert (decoder(), library.calls) == (None, [])


@pytest.mark.parametrize("change", [{"size": (FILE.width + 1, FILE.height)}, {"refusal": 1}])
def test_a_file_of_another_size_or_an_unsupported_one_is_not_decoded(library, change):
    vars(library).update(change)
    with pytest.raises(OSError, match="does not take"):
        decoder().decode([FILE])
    assert "nvjpegDecodeBatched" not in library.calls


def test_the_decoder_works_again_after_a_batch_has_failed(library):
    library.statuses["nvjpegDecodeBatched"] = BAD_JPEG
    with pytest.raises(OSError, match="nvjpegDecodeBatched"):
        decoder().decode([FILE])
    decoded = decoder().decode([FILE._replace(row=4), FILE._replace(row=6)])
    assert (decoded.rows.tolist(), decoded.starts.tolist(), len(decoded.pixels)) == ([4, 6], [0, 32400], 64800)
    assert library.calls.count("nvjpegDecodeBatchedInitialize") == 2
