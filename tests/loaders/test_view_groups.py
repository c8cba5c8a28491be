import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import patchline
from patchline import PatchlineError, Sample
from patchline.configs.build import parse_assignment
from patchline.configs.job import AugmentConfig
from patchline.loaders import draws
from tests.helpers import SAMPLES, encode, picture, processor_folder, write_files

FILES = [Sample(f"f{n}", encode(picture(n, (100 + n, 80)), "PNG"), {"n": n}) for n in range(9)]
LARGE, SMALL = {"count": 2, "size": 48}, {"count": 3, "size": [16, 24], "crop_scale": (0.05, 0.3), "flip": False}
AUGMENT = {"flip": True, "views": [LARGE, SMALL]}


def views_by_id(loader):
    return {id_: [view.pixels[at] for view in batch.views] for batch in loader for at, id_ in enumerate(batch.ids)}


def test_each_view_is_pillows_crop_with_its_own_draw(vit, route):
    source = [*FILES[:4], Sample("bad", b"", {"n": 0}), *FILES[4:]]
    batches = list(patchline.Loader(source, vit, augment=AUGMENT, batch_size=4, labels="n", **route))
    assert [id_ for batch in batches for id_ in batch.ids] == [file.id for file in FILES]
    for batch in batches:
        assert [view.to_hf()["pixel_values"].shape[2:] for view in batch.views] == [(48, 48)] * 2 + [(16, 24)] * 3
        assert batch.pixels is batch.views[0].pixels
        for number, view in enumerate(batch.views):
            assert (view.ids, view.sizes, view.labels.tolist()) == (batch.ids, batch.sizes, batch.labels.tolist())
            numbers = draws.draw_numbers(0, 0, view.ids, number)
            config = AugmentConfig(crop=True, crop_scale=(0.08, 1) if number < 2 else SMALL["crop_scale"])
            canvases = np.tile(view.pixels.shape[2:], (len(view), 1))
            crops = np.hstack(draws.crops(config, numbers, np.array(view.sizes)[:, ::-1], canvases))
            for n, pixels, crop, flip in zip(view.labels, view.pixels.cpu(), crops, draws.flips(numbers), strict=True):
                top, left, height, width = crop
                image = Image.open(io.BytesIO(FILES[n].image)).crop((left, top, left + width, top + height))
                image = image.resize(pixels.shape[:0:-1], Image.Resampling.BICUBIC)
                expected = np.asarray(ImageOps.mirror(image) if flip and number < 2 else image)
                assert np.abs(pixels.permute(1, 2, 0).numpy().astype(int) - expected).mean() < 0.5
        assert len({view.pixels.cpu().numpy().tobytes() for view in batch.views}) == 5


def test_views_do_not_depend_on_batches_and_resume_exactly(vit, device):
    pytest.importorskip("nvidia.dali")
    options = {
        "augment": AUGMENT | {"brightness": 0.4, "blur": 0.5, "solarize": 0.3},
        "shuffle": True,
        "device": device,
    }
    whole = views_by_id(patchline.Loader(FILES, vit, **options))
    first, second = (patchline.Loader(FILES, vit, batch_size=2, max_batch_pixels=1, **options) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    rest = views_by_id(second)
    assert len(rest) == 7
    torch.testing.assert_close(rest, {id_: whole[id_] for id_ in rest}, rtol=0, atol=0)


def test_an_entry_has_its_own_colours(vit, device):
    pytest.importorskip("nvidia.dali")
    augment = {"crop": False, "grayscale": 1, "views": [{"count": 2}, {"grayscale": 0}]}
    [batch], [plain] = (patchline.Loader(FILES, vit, augment=x, device=device) for x in (augment, None))
    assert torch.equal(batch.views[2].pixels, plain.pixels)
    assert all((view.pixels.int().diff(dim=1).abs() <= 1).all() for view in batch.views[:2])
    assert plain.views == []


def test_native_resolution_and_samples_of_several_images(tmp_path):
    model = processor_folder(tmp_path, "Qwen2VL", patch_size=8, merge_size=2)
    source = [Sample("two", [FILES[0].image, FILES[0].image]), Sample("none", []), FILES[1]]
    [batch] = patchline.Loader(source, model, augment={"views": [{"count": 2}, {"size": [16, 32]}]})
    assert [view.grids for view in batch.views] == [[(10, 12)] * 3] * 2 + [[(2, 4)] * 3]
    assert [view.image_counts for view in batch.views] == [[2, 0, 1]] * 3
    assert batch.views[2].to_hf()["image_grid_thw"].tolist() == [[1, 2, 4]] * 3
    with pytest.raises(PatchlineError, match="multiples of 16"):
        patchline.Loader(source, model, augment={"views": [{"size": 24}]})
    with pytest.raises(PatchlineError, match="use batch_size"):
        patchline.Loader(source, model, augment={"views": [{}]}, max_patches=999)


def test_tiled_views_keep_their_layout_and_differ(tmp_path):
    pytest.importorskip("nvidia.dali")
    model = processor_folder(tmp_path, "Idefics3", size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    augment = {"crop": False, "brightness": 0.5, "views": [{"count": 2}]}
    [batch], [plain] = (patchline.Loader(FILES, model, augment=x) for x in (augment, None))
    assert [(view.grids, view.grid_counts) for view in batch.views] == [(plain.grids, plain.grid_counts)] * 2
    assert (batch.views[0].pixels != batch.views[1].pixels).any(1).all()
    with pytest.raises(PatchlineError, match="leave out size"):
        patchline.Loader(FILES, model, augment={"views": [{"size": 32}]})


def test_moving_a_batch_moves_its_views(vit):
    [batch] = patchline.Loader(FILES, vit, augment=AUGMENT, labels="n")
    moved = batch.to("meta")
    assert [(view.pixels.is_meta, view.labels.is_meta) for view in moved.views] == [(True, True)] * 5
    assert moved.pixels is moved.views[0].pixels


def test_yaml_and_set_give_what_python_does(tmp_path, vit):
    entries = "[{count: 2, size: 48}, {count: 3, size: [16, 24], crop_scale: [0.05, 0.3], flip: false}]"
    job = f"source: {SAMPLES}\nmodel: {vit}\nloader:\n  augment:\n    flip: true\n"
    write_files(tmp_path, {"plain.yaml": job, "views.yaml": f"{job}    views: {entries}\n"})
    expected = views_by_id(patchline.Loader(SAMPLES, vit, augment=AUGMENT))
    for name, settings in {
        "views.yaml": [],
        "plain.yaml": [parse_assignment(f"loader.augment.views={entries}")],
    }.items():
        actual = views_by_id(patchline.Loader.from_config(tmp_path / name, dict(settings)))
        torch.testing.assert_close([*actual.values()], [*expected.values()], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (2, "use a list of entries"),
        ([224], "use a list of entries"),
        ({"count": 2}, "use a list of entries"),
        ([{"sise": 8}], r"no key sise \(did you mean size"),
        ([{}, {"count": 0}], r"views\.1\.count is 0"),
        ([{"count": 10**9}], "less than or equal to 64"),
        ([{"size": 0}], r"views\.0\.size"),
        ([{"crop": False, "crop_scale": (0.5, 1)}], "crop_scale has no effect without crop"),
        ([{}, {"blur": 0.5}], "need the backend dali"),
    ],
)
def test_bad_entries_are_refused(vit, views, message):
    with pytest.raises(PatchlineError, match=message):
        patchline.Loader(FILES, vit, augment={"views": views}, backend="pillow")
