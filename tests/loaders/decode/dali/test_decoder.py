"""Which of DALI's decoders and graphs an image gets."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from patchline.loaders.graph_pool import GraphPool

import patchline
from patchline import Sample
from patchline.loaders import graph_pool
from patchline.loaders.schedule.steps import Step
from tests.helpers import encode, jpeg, load_all, picture

pytest.importorskip("nvidia.dali")
FILES = [Sample(str(n), jpeg(n, subsampling=n % 3, progressive=n % 7 == 0)) for n in range(48)]
FILES += [Sample("grey", encode(picture().convert("L"))), Sample("png", encode(picture(), "PNG"))]


@pytest.mark.parametrize("augment", [None, {"crop": True, "flip": True}])
def test_pixels_do_not_depend_on_batch_mates(vit, device, augment, capfd):
    options = {"device": device, "augment": augment}
    together, *_ = load_all(FILES, vit, **options)
    apart, *_ = load_all(FILES[::-1], vit, batch_size=3, **options)
    by_pillow, *_ = load_all(FILES, vit, backend="pillow", augment=augment)
    assert [name for name in together if not torch.equal(together[name], apart[name])] == []
    assert max((together[name].float() - by_pillow[name]).abs().mean() for name in by_pillow) <= 0.5
    assert "WARNING" not in capfd.readouterr().err


def test_a_short_first_batch_changes_no_later_pixels(vit, device, monkeypatch):
    monkeypatch.setattr(GraphPool, "kept_waiting", lambda self, seconds: None)
    good = [Sample(str(n), jpeg(n)) for n in range(32)]
    expected, *_ = load_all(good, vit, batch_size=32, device=device)
    bad = [Sample(f"empty {n}", b"") for n in range(31)]
    pixels, *_ = load_all([Sample("alone", jpeg()), *bad, *good], vit, batch_size=32, device=device)
    assert [name for name in expected if not torch.equal(pixels[name], expected[name])] == []


def test_a_second_decoder_starts_only_for_a_mixed_batch(vit, monkeypatch):
    from patchline.loaders.dali_graph import DaliGraph

    built, build = [], DaliGraph._build
    monkeypatch.setattr(DaliGraph, "_build", lambda self, splits: built.append(splits) or build(self, splits=splits))
    monkeypatch.setattr(GraphPool, "kept_waiting", lambda self, seconds: None)
    with patchline.Loader(files := [jpeg(n) for n in range(16)], vit, batch_size=16, device="cpu") as loader:
        engine = loader._engine
        for items in ([Sample("same", file) for file in files], FILES[:16], FILES[:2]):
            with contextlib.closing(engine.run([Step(items)])) as steps:
                assert sum(len(batch) for _, batch, _ in steps) == len(items)
    assert built == [False, True]


def graphs_after(monkeypatch, batches, starting=0.0):
    """Each batch is the seconds that the consumer waits for it, then those that it spends on it."""
    clock, graphs = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(graph_pool, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def new_graph():
        clock.now += starting
        graphs.append(object())
        return graphs[-1]

    pool = GraphPool(new_graph, dict)
    for waiting, working in batches:
        asked = clock.now
        with pool.borrow():
            clock.now += waiting
        pool.kept_waiting(clock.now - asked)
        clock.now += working
    return len(graphs)


def test_more_graphs_start_only_while_the_consumer_waits(monkeypatch):
    assert graphs_after(monkeypatch, [(0.1, 0.1)] * 5) == 1
    assert graphs_after(monkeypatch, [(0.1, 0.1)] * 10 + [(0, 0.1)] * 100) == 2
    assert graphs_after(monkeypatch, [(0.1, 0.1)] * 100) == graph_pool.MOST_GRAPHS


def test_a_start_or_a_rare_wait_is_no_reason_for_another_graph(monkeypatch):
    assert graphs_after(monkeypatch, [(0, 0.1)] * 100, starting=3) == 1
    assert graphs_after(monkeypatch, [(0.3, 20)] * 100) == 1


@pytest.mark.parametrize(("error", "is_kept"), [(KeyError, False), (graph_pool.DaliError, True)])
def test_a_graph_is_replaced_after_an_error_that_is_not_its_batchs(error, is_kept):
    pool = GraphPool(object, dict)
    with pytest.raises(error), pool.borrow() as first:
        raise error
    with pool.borrow() as second:
        assert (second is first) == is_kept
    assert [pool.release(), pool.release()] == [True, False]
