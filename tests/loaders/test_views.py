import numpy as np
import pytest

import patchline
from patchline.configs.job import AugmentConfig
from patchline.loaders.geometry_table import GeometryTable
from patchline.loaders.views import ViewPlanner
from tests.helpers import processor_folder
from tests.loaders.chunks import chunk_of

AUGMENT = AugmentConfig(crop=True, flip=True)


@pytest.fixture
def native(tmp_path):
    return patchline.load_processor(processor_folder(tmp_path, "Qwen2VL", patch_size=8, merge_size=1, min_pixels=64))


def decoded(sizes, orientations=1):
    chunk = chunk_of([b""] * len(sizes))
    chunk.headers["size"], chunk.headers["orientation"] = sizes, orientations
    return chunk


def plan(chunk, processor, augment=None, max_patches=None):
    return ViewPlanner(GeometryTable(processor, max_patches), augment, 0, 0)(chunk)


def test_a_view_shows_the_whole_upright_image(native):
    table, rows, numbers = plan(decoded([(16, 40)] * 8, range(1, 9)), native)
    assert table["stored"].tolist() == [[16, 40]] * 8
    assert table["size"].tolist() == table["canvas"].tolist() == [[16, 40]] * 4 + [[40, 16]] * 4
    assert (table["corner"].any(), table["flip"].any(), rows.tolist(), numbers) == (False, False, [*range(8)], None)


@pytest.mark.parametrize("augment", [None, AUGMENT])
def test_rejects_and_refused_sizes_get_no_view(native, augment):
    chunk = decoded([(16, 16), (16, 16), (1, 900), (80, 80), (8, 24)])
    chunk.reject(1, "earlier: so")
    views = plan(chunk, native, augment, max_patches=99)
    assert views.rows.tolist() == chunk.live_rows().tolist() == [0, 4]
    assert views.table["canvas"].tolist() == [[16, 16], [8, 24]]
    assert chunk.samples[1].reason == "earlier: so"
    assert "refused by the processor" in chunk.samples[2].reason
    assert "100 patches" in chunk.samples[3].reason
    assert len(plan(decoded([(1, 900)]), native, augment).table) == 0


def test_a_crop_lies_inside_its_image_and_fills_the_canvas(tmp_path):
    processor = patchline.load_processor(processor_folder(tmp_path, "CLIP", size=40, crop_size=32))
    generator = np.random.default_rng(0)
    sizes, orientations = generator.integers(1, 200, (300, 2)), generator.integers(1, 9, 300)
    table = plan(decoded(sizes, orientations), processor, AUGMENT).table
    upright = np.where(orientations[:, None] > 4, sizes[:, ::-1], sizes)
    assert ((table["corner"] >= 0) & (table["size"] >= 1) & (table["corner"] + table["size"] <= upright)).all()
    assert all((table[field] == 32).all() for field in ("resized", "length", "canvas"))
    assert not any(table[field].any() for field in ("start", "offset"))


def test_a_view_does_not_depend_on_the_other_rows(native):
    whole, thinned = decoded([(64, 48)] * 6), decoded([(64, 48)] * 6)
    thinned.reject(1, "bad: so")
    assert np.array_equal(plan(thinned, native, AUGMENT).table, np.delete(plan(whole, native, AUGMENT).table, 1))
