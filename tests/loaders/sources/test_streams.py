"""A generator may reuse whatever it puts in a sample, although the loader reads ahead."""

import array
import threading
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import patchline
from patchline import Sample
from tests.helpers import jpeg, load_all

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Record:
    values: list


def test_a_reused_metadata_dict(vit):
    def samples():
        metadata = {}
        for number in range(10):
            metadata["n"] = number
            yield Sample(str(number), jpeg(), metadata)

    assert [row["n"] for row in load_all(samples(), vit, batch_size=5)[1].values()] == list(range(10))


@pytest.mark.parametrize(
    "cell",
    [
        [0],
        {0: 0},
        deque([0]),
        bytearray(1),
        memoryview(bytearray(1)),
        array.array("i", [0]),
        np.zeros(1),
        torch.zeros(1),
    ],
    ids=lambda cell: type(cell).__name__,
)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda cell: cell, lambda value: value),
        (lambda cell: [({"a": cell},)], lambda value: value[0][0]["a"]),
        (lambda cell: OrderedDict(a=Pair(1, cell)), lambda value: value["a"].second),
        (lambda cell: MappingProxyType({"a": cell}), lambda value: value["a"]),
        (lambda cell: SimpleNamespace(a=Record(cell)), lambda value: value.a.values),
    ],
)
def test_reused_containers_and_buffers_at_any_depth(cell, wrap, unwrap):
    def samples():
        metadata = {"value": wrap(cell)}
        for number in range(3):
            cell[0] = number
            yield Sample(str(number), b"", metadata)

    cells = [unwrap(sample.metadata["value"]) for sample in list(patchline.open_source(samples()))]
    assert [(type(copied), int(copied[0])) for copied in cells] == [(type(cell), number) for number in range(3)]


def test_a_reused_image_buffer():
    def images():
        buffer = bytearray(1)
        for number in range(4):
            buffer[0] = number
            yield memoryview(buffer) if number % 2 else buffer

    assert [sample.image for sample in list(patchline.open_source(images()))] == [bytes([n]) for n in range(4)]


def test_other_objects_are_shared_and_cycles_are_kept():
    metadata = {"lock": threading.Lock(), "size": torch.Size([2, 3])}
    metadata["self"] = metadata
    (sample,) = patchline.open_source(iter([Sample("a", b"", metadata)]))
    assert sample.metadata["self"] is sample.metadata is not metadata
    assert sample.metadata["lock"] is metadata["lock"]
    assert sample.metadata["size"].numel() == 6


@pytest.mark.parametrize("wrap", [list, iter])
def test_surrogates_in_ids_and_no_metadata(tmp_path, tiny_vit, wrap):
    samples = [Sample("a\ud83d", jpeg(), None), Sample("caf\udce9", jpeg(), None)]
    expected = ["a\\ud83d", "caf\\xe9"]
    assert load_all(wrap(samples), tiny_vit, backend="pillow")[1] == {sample.id: {} for sample in samples}
    patchline.embed(wrap(samples), tmp_path / "out", model=str(tiny_vit))
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == expected


def test_a_samples_image_is_any_kind_of_bytes_or_the_error_names_its_type(tiny_vit):
    samples = [Sample("a", bytearray(jpeg())), Sample("b", memoryview(jpeg()))]
    assert list(load_all(samples, tiny_vit, backend="pillow")[1]) == ["a", "b"]
    with pytest.raises(patchline.PatchlineError, match="'c', has a NoneType as its image"):
        load_all([Sample("c", None)], tiny_vit)


def test_a_column_of_integers_past_int64_is_a_list(tiny_vit):
    [batch] = patchline.Loader([Sample("a", jpeg(), {"hash": 2**63 + 5})], tiny_vit)
    assert batch.column("hash") == [2**63 + 5]
